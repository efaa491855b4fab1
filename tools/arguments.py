"""Command lines: flags with dashes or underscores, never abbreviated, with overrides anywhere among them."""

import argparse
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from lockstep.conf.loader import nearest
from lockstep.tools.errors import UsageError

OVERRIDE = re.compile(r"[A-Za-z_]\w*(\.\w+)*=")


class Parser(argparse.ArgumentParser):
    def __init__(self, tool: str, description: str | None, overrides: bool = True) -> None:
        epilog = "Any key of the recipe can be set as section.key=value." if overrides else None
        super().__init__(prog=f"lockstep {tool}", description=description, epilog=epilog, allow_abbrev=False)
        self._overrides = overrides

    def add_device(self) -> None:
        self.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")

    def add_data(self, flag: str, purpose: str, required: bool = False) -> None:
        help_text = f"{purpose}; repeat the flag for several sources"
        self.add_argument(flag, action="extend", nargs="+", required=required, metavar="DATA", help=help_text)

    def parse(self, argv: Sequence[str]) -> Any:
        """The flags, and the words like `section.key=value` as `overrides`."""
        actions = {flag: action for action in self._actions for flag in action.option_strings}
        words, overrides, value_due = [], [], False
        for word in argv:
            if not value_due and self._overrides and OVERRIDE.match(word):
                overrides.append(word)
                continue
            value_due = False
            if word.startswith("--") and len(word) > 2 and " " not in word.partition("=")[0]:
                name, equals, value = word[2:].partition("=")
                flag = "--" + name.replace("-", "_")
                if flag not in actions:
                    guess = nearest(flag, actions)
                    self.error(f"unknown flag --{name}" + (f"; did you mean {guess}?" if guess else ""))
                word, value_due = flag + equals + value, not equals and actions[flag].nargs != 0
            words.append(word)
        arguments = self.parse_intermixed_args(words)
        arguments.overrides = overrides
        return arguments

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nSee `{self.prog} --help`.")


def positive(text: str) -> int:
    """An argparse type."""
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)
