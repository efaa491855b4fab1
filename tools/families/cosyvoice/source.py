"""`lockstep score --model`: the CV loss of CosyVoice checkpoints, whichever executor trained them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from lockstep.executor.distributed.ranks import Ranks

from lockstep.tools.core.errors import UsageError
from lockstep.tools.scoring.checkpoints import Checkpoint
from lockstep.tools.scoring.options import Options
from lockstep.tools.scoring.scorer import Scorer
from lockstep.tools.core.data import Task
from .config import CosyVoiceConfig
from .parts import fitted
from .recipe import recipe_of
from .run_folder import is_cosyvoice, read_any_info
from .task import CosyVoiceTask

#: What a run's CV went by, besides the YAML. These are plain values, and name no code.
_INHERITED = ("train_conf.seed", "train_conf.loss_weight", "model.instruct", "data.max_frames")


class CosyVoiceScorer(Scorer):
    """All checkpoints get the same batches and noise: those of the first one's CV."""

    def __init__(self, options: Options, ranks: Ranks, args: Any) -> None:
        super().__init__(options, ranks, args.rank_by)
        self._config = CosyVoiceConfig.load(args, args.checkpoint[0])
        self._task: CosyVoiceTask | None = None
        self._network: nn.Module | None = None

    @staticmethod
    def describe(path: Path) -> dict[str, Any]:
        """A file without a YAML, such as a pretrained one, is a run of its own."""
        if not path.is_file():
            raise UsageError(f"{path} is no checkpoint file. Check the path.")
        if not is_cosyvoice(info := read_any_info(path)):
            raise UsageError(f"{path} holds one of Lockstep's own models. Score it without --model.")
        return info or {"run_id": path.name}

    def agree_on_terms(self, infos: Mapping[Path, dict[str, Any]]) -> None:
        pass

    def read(self, path: Path) -> Checkpoint:
        checkpoint = super().read(path)
        checkpoint.weights = fitted(checkpoint.weights, self._config.model.state_dict())
        return checkpoint

    def _task_of(self, path: Path, info: dict[str, Any]) -> Task:
        if self._task is None:
            stored = {
                key: info.get("recipe", {}).get(key.split(".")[0], {}).get(key.split(".")[1])
                for key in _INHERITED
            }
            inherited = [
                f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in stored.items() if value
            ]
            recipe = recipe_of(self._config, [*inherited, *self.options.overrides])
            self._task = CosyVoiceTask(self._config, recipe, self._ranks.device)
        return self._task

    def _model_of(self, task: Task) -> nn.Module:
        if self._network is None:
            self._network = super()._model_of(task)
            if self._config.part == "hifigan":
                self._network.register_forward_hook(_without_discriminator)
        return self._network


def _without_discriminator(model: nn.Module, inputs: Any, result: dict[str, Any]) -> dict[str, Any]:
    """Each checkpoint has another discriminator, or none, so vocoders are compared by their mel loss."""
    if "loss_mel" not in result:
        return result
    return {
        "loss": result["loss_mel"],
        **{key: result[key] for key in ("loss_mel", "loss_f0", "weight") if key in result},
    }
