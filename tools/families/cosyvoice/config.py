"""This module loads a CosyVoice YAML. That runs its code, so the path comes only from the command line."""

import io
import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lockstep.conf.loader import RecipeError, text_of
from lockstep.executor.seeding import kept_random_state, seed_all
from lockstep.tools.core.errors import SetupError, UsageError
from lockstep.tools.core.options import ModelOptions

from .folder import YAMLS, Folder
from .imports import lean_imports

log = logging.getLogger("lockstep.tools")

TEXT_MODEL_FOLDER = "CosyVoice-BlankEN"
_BUILT = {"llm": ("llm",), "flow": ("flow",), "hifigan": ("hift", "hifigan")}
_CHECKOUTS = {
    "cosyvoice": "Clone https://github.com/FunAudioLLM/CosyVoice with --recursive, and put it on PYTHONPATH.",
    "matcha": "Put CosyVoice's third_party/Matcha-TTS on PYTHONPATH; `git submodule update --init` fills it.",
}
_INSTALL = 'Install what CosyVoice imports. In the Lockstep checkout, run: pip install ".[cosyvoice]"'


@dataclass(frozen=True)
class Yaml:
    path: Path
    text: str
    #: For `qwen_pretrain_path`. None where the YAML has no such key, or names the folder itself.
    text_model: Path | None

    @classmethod
    def of(cls, options: ModelOptions, folder: Folder | None, files: Path | None) -> "Yaml":
        """Return that of --config, or else the `folder`'s. `files` is where the text model may lie."""
        path = folder.yaml if folder and not options.config else Path(str(options.config)).expanduser()
        text, given = text_of(path), _path_flag(options, "qwen_pretrain_path")
        if "qwen_pretrain_path" not in _blocks(text):
            return cls(path, text, None)
        if folder and (folder.path / TEXT_MODEL_FOLDER).is_dir():  # As in AutoModel, whatever the YAML says.
            given = given or folder.path / TEXT_MODEL_FOLDER
        return cls(path, text, _text_model(given, files, text))

    def run(self, *built: str) -> dict[str, Any]:
        """Return the top-level keys. Of the networks, only those in `built` are made."""
        unwanted = {key for keys in _BUILT.values() for key in keys} - set(built)
        overrides: dict[str, Any] = dict.fromkeys(unwanted & _blocks(self.text).keys())
        if self.text_model is not None:
            overrides["qwen_pretrain_path"] = str(self.text_model)
        return _run(self.text, overrides, self.path)

    def run_aside(self, *built: str) -> dict[str, Any]:
        """Do what `run` does, and change no random state. The YAML seeds the generators of all GPUs."""
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with kept_random_state(torch.device("cpu")), torch.random.fork_rng(gpus):
            return self.run(*built)

    def completed(self, part: str, version: int) -> "Yaml":
        """Return the YAML with what it lacks to train `part`, from the checkout's recipe for that version."""
        own, gan = _blocks(self.text), "_gan" * (part == "hifigan")
        needed = [key for key in (part, f"data_pipeline{gan}", f"train_conf{gan}") if key not in own]
        if not needed or not _can_import("cosyvoice"):
            return self
        checkout, name = Path(str(find_spec("cosyvoice").origin)).parent.parent, Path(YAMLS[version])  # type: ignore[union-attr]
        example = checkout / "examples" / "libritts" / name.stem / "conf" / name
        theirs, added = _blocks(text_of(example)) if example.is_file() else {}, {}
        while needed:
            if (key := needed.pop()) in theirs and key not in own and key not in added:
                added[key] = theirs[key]
                needed += re.findall(r"<(\w+)>", theirs[key])
        if added:
            log.info("%s lacks %s, so they come from %s.", self.path, ", ".join(sorted(added)), example)
        return replace(self, text="\n".join([self.text, *(theirs[key] for key in theirs if key in added)]))


@dataclass
class CosyVoiceConfig:
    yaml: Yaml
    part: str
    #: The YAML's top-level keys, with all networks left unbuilt.
    values: dict[str, Any]
    #: The folder with the ONNX files.
    pretrained: Path | None
    #: Whether the command has --pretrained, and so gets the defaults of a fine-tune.
    fine_tunes: bool = False
    _model_is_taken: bool = False

    @classmethod
    def load(
        cls, options: ModelOptions, part: str, folder: Folder | None, weights: Path | None = None
    ) -> "CosyVoiceConfig":
        """Read the YAML that the flags name. Without a `folder`, ONNX files are sought beside `weights`."""
        given = _path_flag(options, "onnx_path") or (folder.path if folder else None)
        yaml = Yaml.of(options, folder, pretrained := _pretrained_folder(given, weights))
        yaml = yaml.completed(part, folder.version) if folder else yaml
        if part not in _blocks(yaml.text):
            raise RecipeError(
                f"{yaml.path} has no `{part}`. With --model, --config is CosyVoice's YAML, such as "
                "cosyvoice2.yaml. For a recipe of Lockstep's, leave --model out."
            )
        return cls(yaml, part, yaml.run(), pretrained, folder is not None)

    def new_model(self) -> Any:
        """Return a model that nothing else trains. The first is `model` itself."""
        taken, self._model_is_taken = self._model_is_taken, True
        return self._build() if taken else self.model

    @property
    def path(self) -> Path:
        return self.yaml.path

    @property
    def kind(self) -> str:
        """The name of the model's class. The YAML's text usually tells it, so that nothing need be built."""
        named = re.match(r"\w+ *: *!new:[\w.]*\.(\w+)", _blocks(self.yaml.text)[self.part])
        return named[1] if named else type(self.model).__name__

    @cached_property
    def model(self) -> Any:
        return self._build()

    def _build(self) -> nn.Module:
        if not isinstance(model := self.yaml.run(*_BUILT[self.part])[self.part], nn.Module):
            raise RecipeError(
                f"{self.path}: `{self.part}` is no model. Build it with !new:, as CosyVoice does."
            )
        return model

    def section(self, name: str, kind: type) -> Any:
        """Return `train_conf` or `data_pipeline`, in the form that this part takes."""
        key = f"{name}_gan" if self.part == "hifigan" else name
        if not isinstance(self.values.get(key), kind):
            raise RecipeError(
                f"{self.path} has no {key}, which --model {self.part} needs. Take the YAML from CosyVoice's "
                "examples/libritts."
            )
        return self.values[key]


def _path_flag(options: ModelOptions, name: str) -> Path | None:
    return Path(value).expanduser() if (value := options.family_flags.get(name)) else None


def take_onnx_path() -> str | None:
    """Remove $onnx_path, with which CosyVoice would open ONNX files on a GPU as soon as it is imported."""
    return os.environ.pop("onnx_path", None)


def _pretrained_folder(given: Path | None, weights: Path | None) -> Path | None:
    inherited = take_onnx_path()
    if given := given or (Path(inherited) if inherited else None):
        if not given.is_dir():
            raise UsageError(f"--onnx_path {given} is no folder. Give the pretrained model's folder.")
        return given
    return weights.parent if weights is not None and any(weights.parent.glob("*.onnx")) else None


def _text_model(given: Path | None, pretrained: Path | None, text: str) -> Path | None:
    """Return the text model's folder, or None where the YAML names that itself."""
    if given is None and not re.search(r"""^qwen_pretrain_path *: *(''|"")? *(#.*)?$""", text, re.MULTILINE):
        return None
    folder = given or (pretrained and pretrained / TEXT_MODEL_FOLDER)
    if folder is None or not folder.is_dir():
        problem = f"There is no folder {folder}" if given else "The YAML needs its text model and tokenizer"
        raise UsageError(
            f"{problem}. Give the pretrained model's {TEXT_MODEL_FOLDER} as --qwen_pretrain_path."
        )
    return folder


def _blocks(text: str) -> dict[str, str]:
    """Return the lines of each top-level key."""
    return {found[1]: found[0] for found in re.finditer(r"(?ms)^(\w+) *:.*?(?=^\w+ *:|\Z)", text)}


@contextmanager
def quiet() -> Iterator[None]:
    """CosyVoice would set the whole program's logging to DEBUG, and its dependencies warn of deprecations."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        with warnings.catch_warnings():
            for category in (FutureWarning, UserWarning, DeprecationWarning):
                warnings.simplefilter("ignore", category)
            yield
    finally:
        root.removeHandler(handler)


def _run(text: str, overrides: dict[str, Any], path: Path) -> dict[str, Any]:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads would not survive a worker's fork.
    take_onnx_path()
    seed_all(torch.device("cpu"), "cosyvoice")  # For a YAML that sets no seed of its own.
    try:
        with quiet(), lean_imports():
            from hyperpyyaml import load_hyperpyyaml

            return load_hyperpyyaml(io.StringIO(text), overrides=overrides)
    except Exception as error:  # The YAML's code can fail in any way.
        raise explained(error, path) from error


def explained(error: BaseException, path: Path) -> Exception:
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
        beside = (path.parent / f"{package}.py").is_file() and f"Put {path.parent} on PYTHONPATH."
        advice = _CHECKOUTS.get(package) or beside or _INSTALL
        return SetupError(f"{path} needs {missing}, which Python cannot find. {advice}")
    advice = f" {_INSTALL}" if isinstance(error, ImportError) and not named else ""
    return RecipeError(f"{path} cannot be loaded. {type(error).__name__}: {error}.{advice}")


def _can_import(package: str) -> bool:
    spec = find_spec(package)
    # Any folder of that name, such as exp/cosyvoice, counts as a package without an origin.
    return spec is not None and spec.origin is not None
