"""Loading a CosyVoice YAML. That runs its code, so the path only ever comes from the command line."""

import io
import logging
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lockstep.conf.loader import RecipeError, text_of
from lockstep.executor.seeding import seed_all
from lockstep.tools.core.errors import UsageError

log = logging.getLogger("lockstep.tools")

TEXT_MODEL_FOLDER = "CosyVoice-BlankEN"
_BUILT = {"llm": ("llm",), "flow": ("flow",), "hifigan": ("hift", "hifigan")}
_CHECKOUTS = {
    "cosyvoice": "Clone https://github.com/FunAudioLLM/CosyVoice with --recursive, and put it on PYTHONPATH.",
    "matcha": "Put CosyVoice's third_party/Matcha-TTS on PYTHONPATH; `git submodule update --init` fills it.",
}
_INSTALL = 'Install what CosyVoice imports. In the Lockstep checkout, run: pip install ".[cosyvoice]"'


@dataclass
class CosyVoiceConfig:
    path: Path
    part: str
    #: The YAML's top-level keys, with all but the part's own model left unbuilt.
    values: dict[str, Any]
    #: The folder with the ONNX files.
    pretrained: Path | None

    @classmethod
    def load(cls, args: Any, weights: Path | None = None) -> "CosyVoiceConfig":
        """From the flags. The pretrained folder is by default the one that holds `weights`."""
        path, pretrained = Path(args.config).expanduser(), _pretrained_folder(args.onnx_path, weights)
        text = text_of(path)
        keys = set(re.findall(r"^(\w+) *:", text, re.MULTILINE))
        if args.model not in keys:
            raise RecipeError(
                f"{path} has no `{args.model}`. With --model, --config is CosyVoice's YAML, such as "
                "cosyvoice2.yaml. For a recipe of Lockstep's, leave --model out."
            )
        unwanted = {key for built in _BUILT.values() for key in built} - set(_BUILT[args.model])
        overrides: dict[str, Any] = dict.fromkeys(unwanted & keys)
        if "qwen_pretrain_path" in keys and (
            folder := _text_model(args.qwen_pretrain_path, pretrained, text)
        ):
            overrides["qwen_pretrain_path"] = str(folder)
        config = cls(path, args.model, _run(text, overrides, path), pretrained)
        if not isinstance(config.model, nn.Module):
            raise RecipeError(f"{path}: `{args.model}` is no model. Build it with !new:, as CosyVoice does.")
        return config

    @property
    def model(self) -> Any:
        return self.values[self.part]

    def section(self, name: str, kind: type) -> Any:
        """`train_conf` or `data_pipeline`, in the form that this part takes."""
        key = f"{name}_gan" if self.part == "hifigan" else name
        if not isinstance(self.values.get(key), kind):
            raise RecipeError(
                f"{self.path} has no {key}, which --model {self.part} needs. Take the YAML from CosyVoice's "
                "examples/libritts."
            )
        return self.values[key]


def _pretrained_folder(given: Path | None, weights: Path | None) -> Path | None:
    # With this variable set, CosyVoice would open the ONNX files itself, on a GPU, as it is imported.
    inherited = os.environ.pop("onnx_path", None)
    if given := given or (Path(inherited) if inherited else None):
        if not given.is_dir():
            raise UsageError(f"--onnx_path {given} is no folder. Give the pretrained model's folder.")
        return given
    return weights.parent if weights is not None and any(weights.parent.glob("*.onnx")) else None


def _text_model(given: Path | None, pretrained: Path | None, text: str) -> Path | None:
    """None where the YAML names the folder itself."""
    if given is None and not re.search(r"""^qwen_pretrain_path *: *(''|"")? *(#.*)?$""", text, re.MULTILINE):
        return None
    folder = given or (pretrained and pretrained / TEXT_MODEL_FOLDER)
    if folder is None or not folder.is_dir():
        problem = f"There is no folder {folder}" if given else "The YAML needs its text model and tokenizer"
        raise UsageError(
            f"{problem}. Give the pretrained model's {TEXT_MODEL_FOLDER} as --qwen_pretrain_path."
        )
    return folder


def _run(text: str, overrides: dict[str, Any], path: Path) -> dict[str, Any]:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads would not survive a worker's fork.
    seed_all(torch.device("cpu"), "cosyvoice")  # For a YAML that sets no seed of its own.
    try:
        with warnings.catch_warnings():
            for category in (FutureWarning, UserWarning):  # Its dependencies' notes on deprecations.
                warnings.simplefilter("ignore", category)
            from hyperpyyaml import load_hyperpyyaml

            return load_hyperpyyaml(io.StringIO(text), overrides=overrides)
    except Exception as error:  # The YAML's code can fail in any way.
        raise _explained(error, path) from error


def _explained(error: BaseException, path: Path) -> Exception:
    cause = getattr(error, "value", None)  # HyperPyYAML imports through pydoc, which wraps the failure.
    error = cause if isinstance(cause, BaseException) else error
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    named = (
        re.search(r"There is no such \w+ as (\w+)\.", str(error)) if isinstance(error, ImportError) else None
    )
    if named and not _can_import(named[1]):
        missing = named[1]
    if missing is not None:
        package = missing.partition(".")[0]
        return UsageError(
            f"{path} needs {missing}, which Python cannot find. {_CHECKOUTS.get(package, _INSTALL)}"
        )
    advice = f" {_INSTALL}" if isinstance(error, ImportError) and not named else ""
    return RecipeError(f"{path} cannot be loaded. {type(error).__name__}: {error}.{advice}")


def _can_import(package: str) -> bool:
    from importlib.util import find_spec

    spec = find_spec(package)
    # Any folder of that name, such as exp/cosyvoice, counts as a package without an origin.
    return spec is not None and spec.origin is not None
