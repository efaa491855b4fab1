"""This module checks that a YAML which came as a checkpoint builds networks and does nothing else.

Only `--pretrained` and `--config` may name other code, since with them the user vouches for the YAML.
"""

import inspect
import pydoc
import re
import sys
from importlib.util import find_spec
from pathlib import Path

from torch import nn

from lockstep.conf.loader import text_of
from lockstep.tools.core.errors import UsageError

from .config import explained, quiet, take_onnx_path
from .imports import lean_imports

_HARMLESS = {
    *("!ref", "!copy", "!tuple", "!new:omegaconf.DictConfig", "!name:whisper.tokenizer.get_tokenizer"),
    *("!apply:random.seed", "!apply:numpy.random.seed", "!apply:torch.manual_seed"),
    "!apply:torch.cuda.manual_seed_all",
    *("!<name>", "!<new>"),  # A comment in the published YAMLs has these, and as tags they mean nothing.
}
_PACKAGES = ("cosyvoice", "matcha")
#: The checkouts' scripts and file helpers start programs and write files.
_SCRIPTS = re.compile(
    r"cosyvoice\.(bin|cli|utils\.(file|train)_utils)\b|matcha\.(?!utils\.audio\b|hifigan\.models\b)"
)
#: A tag, a directive that could disguise one, or a reference that reaches into an object.
_CODE = re.compile(r"![^\s,\]}]+|%TAG|<[^<>\s|]*\.[^<>\s|]*>")


def refuse_other_code(path: Path) -> None:
    """The raw text is searched, so that no difference between YAML parsers can hide a tag."""
    take_onnx_path()
    for tag in dict.fromkeys(_CODE.findall(text_of(path))):
        if tag not in _HARMLESS and not _is_part_of_a_model(tag, path):
            raise UsageError(
                f"{path} holds {tag}, and a checkpoint may not name such code. If you trust the folder, give "
                "it as --pretrained, or as `pretrained=` to Voice.load."
            )


def _is_part_of_a_model(tag: str, path: Path) -> bool:
    kind, _, name = tag.partition(":")
    if kind not in ("!new", "!name") or not re.fullmatch(r"\w+(\.\w+)+", name) or not _is_trusted(name):
        return False
    try:
        with quiet(), lean_imports():
            found = pydoc.locate(name)
    except pydoc.ErrorDuringImport as error:
        raise explained(error, path) from error
    if found is None:  # Loading the YAML will say what to install.
        return True
    is_network = isinstance(found, type) and issubclass(found, nn.Module)
    fits = is_network if kind == "!new" else callable(found) and inspect.isfunction(inspect.unwrap(found))
    return fits and _is_trusted(f"{found.__module__}.")


def _is_trusted(name: str) -> bool:
    """Return whether a dotted name lies in CosyVoice, or in a module that the user has put on PYTHONPATH."""
    package = name.partition(".")[0]
    if package in _PACKAGES:
        return not _SCRIPTS.match(name)
    if package in sys.stdlib_module_names or package == "lockstep":
        return False
    spec = find_spec(package)
    return spec is None or bool(spec.origin) and not re.search("(site|dist)-packages", str(spec.origin))
