"""What the commands make of --pretrained, --model and the other flags of CosyVoice's scripts."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from lockstep.executor import ExecutorError
from lockstep.executor.checkpoint.state_files import StoredState, list_states
from lockstep.executor.checkpoint.weights_files import read_weights
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.runs import DEEPSPEED_FILE, read_any_info, weights_files
from lockstep.tools.core.source import Source
from lockstep.tools.core.stored_recipe import Asked
from lockstep.tools.core.table import has_family
from lockstep.tools.core.trained import Trained
from lockstep.tools.core.voices import check_names

from . import voices
from .checkpoints import by_part
from .config import CosyVoiceConfig, Yaml
from .engine import Engine, speaker_table
from .export import export
from .family import CosyVoice
from .folder import Folder
from .recipe import asked_of, speaking_recipe
from .speaking import Speaking

log = logging.getLogger("lockstep.tools")

#: What a run's CV went by, besides the YAML. These are plain values, and name no code.
_INHERITED = {
    "train_conf": ("seed", "loss_weight"),
    "model": ("instruct", "use_spk_embedding", "holdout"),
    "data": ("max_frames",),
}


class _Whole(Trained):
    def model(self) -> nn.Module:
        return nn.Module()


class CosyVoiceSource(Source):
    yaml_for_epochs_only = takes_amp = True

    def __init__(self, flags: Any, overrides: Sequence[str]) -> None:
        # `precision` goes first, so that an override of it wins.
        super().__init__(
            flags, [*["train_conf.precision=bf16"] * getattr(flags, "use_amp", False), *overrides]
        )
        self._config: CosyVoiceConfig | None = None
        self._scored: dict[str, CosyVoice] = {}

    @cached_property
    def _folder(self) -> Folder | None:
        name = getattr(self.flags, "pretrained", None)
        return None if name is None else Folder.named(str(name))

    def ask(self, start: dict[str, Any]) -> Asked:
        for key in ("checkpoint", "init_from"):
            if start.get(key):
                start[key] = _weights_meant(start[key], latest=key == "checkpoint")
        weights = start.get("checkpoint") or start.get("init_from")
        if weights is None and self._folder is not None:
            file = self._folder.file(self.flags.model)
            start["init_from"] = file if _began_with(start.get("model_dir"), file.name) else None
        self._config = self._config or CosyVoiceConfig.load(
            self.flags, self.flags.model, self._folder, weights
        )
        return asked_of(self._config, self.overrides, CosyVoice.of(self._config))

    def describe(self, path: Path) -> dict[str, Any]:
        """A file without a YAML, such as a pretrained one, is a run of its own."""
        if not path.is_file():
            raise UsageError(f"{path} is no checkpoint file. Check the path.")
        if has_family(info := read_any_info(path)):
            raise UsageError(f"{path} is one of Lockstep's own models. Leave --model and --pretrained out.")
        return info or {"run_id": str(path)}

    def baselines(self) -> list[Path]:
        if self._folder is None:
            return []
        parts = (self._part_of(path, info) for path, info in self._given())
        part = self.flags.model or next(parts, None)
        return [self._folder.file(part)] if part else []

    def open(self, paths: Sequence[Path], device: torch.device) -> Trained:
        if (folder := self._folder) is None:
            raise UsageError("To speak, CosyVoice's parts need their model's folder as --pretrained.")
        parts = by_part(paths, folder)
        weights = {part: each.weights for part, each in parts.items()}
        engine = Engine(folder, Yaml.of(self.flags, folder, folder.path), weights)
        recipe = speaking_recipe(Speaking, self.overrides, folder.version, voices.instruction_of(parts))
        family = Speaking(recipe, device, {})
        family.engine, family.trained_speakers = engine, voices.speakers_of(parts)
        return _Whole(folder.path, {}, family)

    def open_file(
        self, path: Path, info: dict[str, Any] | None, device: torch.device, terms: list[str]
    ) -> Trained:
        """All checkpoints of a part get the same batches and noise: those of the first one's CV."""
        info = info or self.describe(path)
        if (part := self._part_of(path, info)) not in self._scored:
            config = CosyVoiceConfig.load(self.flags, part, self._folder, self.flags.checkpoint[0])
            recipes = (each.get("recipe", {}) for _, each in (*self._given(), (path, info)))
            stored: Any = next((each for each in recipes if each.get("model", {}).get("part") == part), {})
            kept = [
                f"{section}.{key}={json.dumps(stored[section][key], ensure_ascii=False)}"
                for section, keys in _INHERITED.items()
                for key in keys
                if stored.get(section, {}).get(key) is not None
            ]
            recipe = asked_of(config, [*kept, *self.overrides], CosyVoice.of(config, scoring=True)).recipe
            self._scored[part] = recipe.family(recipe, device, {})
        pretrained = self._folder is not None and path.resolve() == self._folder.file(part).resolve()
        self._scored[part].stand_for(info, pretrained)
        return Trained(path, info, self._scored[part])

    def export(self) -> None:
        assert self._folder is not None
        parts = by_part(self.flags.checkpoint, self._folder)
        with TemporaryDirectory() as scratch:
            speakers = voices.speakers_of(parts)
            if self.flags.train_data:
                config = CosyVoiceConfig.load(self.flags, "flow", self._folder)
                recipe = asked_of(config, [], CosyVoice.of(config)).recipe
                data = recipe.family(recipe, torch.device("cpu"), {}).data
                rows = data.screened(data.index(self.flags.train_data, True, None))
                rows.check()
                speakers |= voices.speakers_in(voices.learn(rows, Path(scratch)))
            elif not speakers and parts.keys() - {"hifigan"}:
                log.warning("These checkpoints store no speakers. To add some, give --train_data.")
            check_names(self.flags.drop_speakers, [*speakers, *speaker_table(self._folder)])
            export(self._folder, parts, speakers, self.flags.out, self.flags.drop_speakers)

    def _given(self) -> Iterator[tuple[Path, dict[str, Any]]]:
        """A file of each --checkpoint that has one."""
        for given in self.flags.checkpoint:
            for path in weights_files(given) if given.is_dir() else [given]:
                with suppress(ExecutorError):
                    yield path, self.describe(path)
                    break

    def _part_of(self, path: Path, info: dict[str, Any]) -> str:
        if part := self.flags.model or info.get("recipe", {}).get("model", {}).get("part"):
            return part
        assert self._folder is not None
        return self._folder.part_of(read_weights(path)[0], path)


def _weights_meant(path: Path, latest: bool) -> Path:
    if path.name == "hifigan.pt" and not path.exists() and path.with_name("hift.pt").is_file():
        log.info("There is no %s, so the generator starts from the hift.pt beside it.", path)
        return path.with_name("hift.pt")
    files = weights_files(path) if latest and path.is_dir() and not list_states(path) else []
    if theirs := [file for file in files if file.name == DEEPSPEED_FILE]:
        return max(theirs, key=lambda file: read_any_info(file).get("step", -1))
    return path


def _began_with(run: Path | None, name: str) -> bool:
    """False for a run that has a state, and began with a file of another name, or with none."""
    for state in list_states(run) if run else ():
        with suppress(Exception):  # A damaged archive fails in many ways.
            return [Path(each).name for each in StoredState(state).read("origin")["paths"][:1]] == [name]
    return True
