"""Command lines: flags with dashes or underscores, never abbreviated, with overrides anywhere among them."""

import argparse
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from lockstep.conf.loader import nearest, parse_overrides
from lockstep.storage import is_address

from . import registry
from .errors import UsageError
from .options import Flag

OVERRIDE = re.compile(r"[A-Za-z_]\w*(\.\w+)*=")
_URL = re.compile(r"""(?:^|[\s\[{,'"])([A-Za-z][A-Za-z0-9+.-]+)://""")
#: Flags and keys that hold no path: what is spoken, and what a user's code or a tracker gets.
_NO_PATH = re.compile(
    r"--(text|prompt_text|instruct|speaker|language|emotion)$|(.*\b)?(args|loggers|hooks|metadata|listening|instruct)\b"
)
_FULL_HELP = "--help_families"
EXAMPLES = {
    "demo": "--model_dir exp/demo",
    "finetune": "--pretrained CosyVoice2-0.5B --data ann.mp3 --out ann-voice",
    "prepare": "book.mp3 --out me --speaker ann",
    "train": "--config sentences --train_data me/train --cv_data me/cv --model_dir exp/voice",
    "status": "exp/voice",
    "score": "--checkpoint exp/voice --cv_data me/cv --rank_by wer --html scores.html",
    "synthesize": '--checkpoint exp/voice --speaker ann --text "Hello." --out hello.wav',
    "serve": "--checkpoint exp/voice --speaker ann --port 8000",
    "export": "--checkpoint exp/voice --out my-voice --onnx",
    "generate": '--checkpoint exp/gpt --text "ROMEO:" --max_tokens 300',
    "average": "--src_path exp/voice --dst_model exp/voice/average.pt --num 5 --val_best",
    "check_data": "--config sentences me/train --cv_data me/cv",
    "pack_shards": "me/train --out_dir shards --embeddings",
    "cache": "--prune --older_than 30",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, tool: str, description: str | None, overrides: bool = True) -> None:
        epilog = "Any key of the recipe can be set as section.key=value.\n\n" * overrides
        epilog += f"Example:\n  lockstep {tool} {EXAMPLES[tool]}" if tool in EXAMPLES else ""
        options: dict[str, Any] = {
            "allow_abbrev": False,
            "formatter_class": argparse.RawDescriptionHelpFormatter,
        }
        super().__init__(prog=f"lockstep {tool}", description=description, epilog=epilog, **options)
        self._tool, self._overrides = tool, overrides
        self._family_flags: list[str] | None = None
        self._paths: list[str] = []

    def add_device(self) -> None:
        self.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")

    def add_data(self, flag: str, purpose: str, required: bool = False) -> None:
        help_text = f"{purpose}; repeat the flag for several sources"
        self.add_argument(flag, action="extend", nargs="+", required=required, metavar="DATA", help=help_text)

    def add_family_flags(self) -> None:
        """Take the flags that families declare. `parse` returns those that are given as `family_flags`."""
        self._family_flags = []
        self._add_flags(registry.built_in_flags())
        if names := ", ".join(registry.installed()):
            purpose = f"show this help with the flags of the installed families: {names}"
            self.add_argument(_FULL_HELP, action="help", help=purpose)

    def _add_flags(self, by_family: Mapping[str, Sequence[Flag]]) -> None:
        assert self._family_flags is not None
        for family, flags in by_family.items():
            group = self.add_argument_group(f"flags of the family {family}")
            for flag in flags:
                metavar = "PATH" if flag.is_path else None
                group.add_argument(f"--{flag.name}", help=flag.help, choices=flag.choices, metavar=metavar)
                if flag.is_path:
                    self._paths.append(f"--{flag.name}")
                self._family_flags.append(flag.name)

    def _needs_installed_flags(self, argv: Sequence[str]) -> bool:
        """Installed families are slow to import, so only an unknown flag or the full help does that."""
        known = {flag for action in self._actions for flag in action.option_strings} - {_FULL_HELP}
        given = (word[2:].partition("=")[0] for word in argv if word.startswith("--"))
        return any(f"--{name.replace('-', '_')}" not in known for name in given)

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        """Return the flags, with the `section.key=value` arguments as `overrides`. Addresses are fetched."""
        fetches: list[Callable[[], object]] = []
        if self._family_flags is not None and self._needs_installed_flags(argv):
            self._add_flags(registry.installed_flags())
        actions = {flag: action for action in self._actions for flag in action.option_strings}
        words, overrides, value_due, flag = [], [], False, ""
        for word in argv:
            if not value_due and self._overrides and OVERRIDE.match(word):
                key, _, value = word.partition("=")
                # In a value such as {loggers: [...]}, the keys go on.
                self._refuse_url(key, "" if _NO_PATH.match(value.partition("://")[0]) else value)
                overrides.append(word)
                continue
            owner, value, value_due = flag if value_due else "", word, False
            if word.startswith("--") and len(word) > 2 and " " not in word.partition("=")[0]:
                name, equals, value = word[2:].partition("=")
                flag = "--" + name.replace("-", "_")
                if flag not in actions:
                    guess = nearest(flag, actions)
                    self.error(f"unknown flag --{name}" + (f"; did you mean {guess}?" if guess else ""))
                word, value_due = flag + equals + value, not equals and actions[flag].nargs != 0
                owner = flag
            # A flag with several values goes on until the next one.
            owner = owner or (flag if flag and actions[flag].nargs == "+" else "")
            if value.startswith("file://") and not _NO_PATH.match(owner):
                word = word.replace("file://", "", 1)
            elif is_address(value) and (local := _local_for(self._tool, owner, value, owner in self._paths)):
                word = word.removesuffix(value) + str(local[0])
                fetches.append(local[1])
            else:
                self._refuse_url(owner, value)
            words.append(word)
        arguments = self.parse_intermixed_args(words)
        arguments.overrides = overrides
        given = {name: vars(arguments)[name] for name in self._family_flags or ()}
        arguments.family_flags = {name: value for name, value in given.items() if value is not None}
        for fetch in fetches:
            fetch()
        return arguments

    def _refuse_url(self, name: str, value: str) -> None:
        """As a path, s3://bucket would be a local folder named `s3:`, which is lost with its machine."""
        if not _NO_PATH.match(name) and (found := _URL.search(value)):
            raise UsageError(
                f"{name or 'An argument'} is a URL ({found[1]}://...), which it does not take. Give a local "
                "path. docs/storage.md lists the flags that take one."
            )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nSee `{self.prog} --help`.")


def _local_for(
    tool: str, flag: str, address: str, is_path: bool
) -> tuple[Path | str, Callable[[], object]] | None:
    from .addresses import local_for  # Most commands need none of what it imports.

    return local_for(tool, flag, address, is_path)


def setting(key: str, value: Any) -> str:
    """The override that gives a dotted key this value."""
    is_plain = isinstance(value, str) and re.fullmatch(r"[\w./-]+", value) and _read(value) == value
    return f"{key}={value if is_plain else json.dumps(value, ensure_ascii=False)}"


def _read(value: str) -> Any:
    return parse_overrides([f"key={value}"]).values["key"]


def positive(text: str) -> int:
    """An argparse type."""
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)
