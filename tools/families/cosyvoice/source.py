"""What the commands make of --model, --pretrained and the other flags of CosyVoice's scripts."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.runs import read_any_info
from lockstep.tools.core.source import Source
from lockstep.tools.core.stored_recipe import Asked
from lockstep.tools.core.table import has_family
from lockstep.tools.core.trained import Trained

from .config import CosyVoiceConfig
from .export import export
from .family import CosyVoice
from .recipe import asked_of

log = logging.getLogger("lockstep.tools")

#: What a run's CV went by, besides the YAML. These are plain values, and name no code.
_INHERITED = ("train_conf.seed", "train_conf.loss_weight", "model.instruct", "data.max_frames")


class CosyVoiceSource(Source):
    yaml_for_epochs_only = takes_amp = True

    def __init__(self, flags: Any, overrides: Sequence[str]) -> None:
        # `precision` goes first, so that an override of it wins.
        super().__init__(
            flags, [*["train_conf.precision=bf16"] * getattr(flags, "use_amp", False), *overrides]
        )
        self._config: CosyVoiceConfig | None = None
        self._scored: CosyVoice | None = None

    def ask(self, start: dict[str, Any]) -> Asked:
        for key in ("checkpoint", "init_from"):
            path = start.get(key)
            if (
                path
                and path.name == "hifigan.pt"
                and not path.exists()
                and path.with_name("hift.pt").is_file()
            ):
                start[key] = path.with_name("hift.pt")
                log.info("There is no %s, so the generator starts from the hift.pt beside it.", path)
        self._config = self._config or CosyVoiceConfig.load(
            self.flags, start.get("checkpoint") or start.get("init_from")
        )
        return asked_of(self._config, self.overrides, CosyVoice.of(self._config))

    def describe(self, path: Path) -> dict[str, Any]:
        """A file without a YAML, such as a pretrained one, is a run of its own."""
        if not path.is_file():
            raise UsageError(f"{path} is no checkpoint file. Check the path.")
        if has_family(info := read_any_info(path)):
            raise UsageError(f"{path} holds one of Lockstep's own models. Score it without --model.")
        return info or {"run_id": path.name}

    def open_file(
        self, path: Path, info: dict[str, Any] | None, device: torch.device, terms: list[str]
    ) -> Trained:
        """All checkpoints get the same batches and noise: those of the first one's CV."""
        info = info or self.describe(path)
        if self._scored is None:
            config, stored = (
                CosyVoiceConfig.load(self.flags, self.flags.checkpoint[0]),
                info.get("recipe", {}),
            )
            values = {key: stored.get(key.split(".")[0], {}).get(key.split(".")[1]) for key in _INHERITED}
            kept = [
                f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items() if value
            ]
            recipe = asked_of(config, [*kept, *self.overrides], CosyVoice.of(config, scoring=True)).recipe
            self._scored = recipe.family(recipe, device, {})
        return Trained(path, info, self._scored)

    def export(self) -> None:
        export(self.flags)
