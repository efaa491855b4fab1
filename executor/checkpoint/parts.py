"""Everything that a run must carry over a restart, and how it is taken out and put back."""

import logging
import uuid
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..config import ExecutorConfig, LoopSettings
from ..distributed.fsdp import cut_like
from ..distributed.ranks import Ranks
from ..hooks import Hook
from ..join import Position
from ..metrics.accumulator import Tally
from ..optim.ema import Ema
from ..optim.state import OptimState
from ..optim.update import LossScale
from .resume import Origin, differences, refuse_changed_identity
from .state_files import StoredState
from .weights_files import load_weights, read_info, read_weights

log = logging.getLogger("lockstep.executor")


@dataclass
class Progress:
    """Equal on all ranks."""

    run_id: str = ""
    step: int = 0
    position: Position = field(default_factory=Position)
    #: The last CV, of the raw weights and of their average.
    cv_step: int = -1
    cv_losses: dict[str, float] = field(default_factory=dict)
    ema_losses: dict[str, float] = field(default_factory=dict)
    #: The step of the last numbered weights file, and whether it has a CV score.
    saved_step: int = -1
    saved_scored: bool = False


@dataclass
class RunState:
    config: ExecutorConfig
    ranks: Ranks
    model: nn.Module
    optim: OptimState
    scale: LossScale | None
    tally: Tally
    hooks: list[Hook]
    ema: Ema | None = None

    def capture(self, progress: Progress, reports: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The large tensors by name, and all the rest."""
        tensors = {f"model/{key}": value for key, value in self.model.state_dict().items()}
        tensors |= self.optim.tensors()
        if self.ema is not None:
            tensors |= {f"ema/{key}": value for key, value in self.ema.averages.items()}
        return tensors, self.meta(progress, reports)

    def meta(self, progress: Progress, reports: dict[str, Any]) -> dict[str, Any]:
        return {
            "progress": asdict(progress),
            "settings": self._settings(),
            "world_size": self.ranks.world_size,
            "identity": self._identity(),
            "metadata": self.config.metadata,
            "optimizer or scheduler": self.optim.meta(),
            "loss_scale": None if self.scale is None else self.scale.state_dict(),
            "tally": self.tally.state_dict(),
            "reports": reports,
            **{name: hook.state_dict() for name, hook in self._named_hooks().items()},
        }

    def restore(self, origin: Origin, progress: Progress) -> tuple[Progress, dict[str, Any] | None]:
        """Start from `origin`. Returns the progress, and where the reports stood if this run had any."""
        progress = replace(
            progress, run_id=self.ranks.broadcast_object(progress.run_id or uuid.uuid4().hex[:12])
        )
        if origin.kind in ("own_state", "state"):
            state = StoredState(origin.path)
            stored = self._restore_state(state)
            if origin.kind == "own_state":
                return stored, state.meta["reports"]
            return replace(progress, step=stored.step, position=stored.position), None
        if origin.kind != "fresh":
            weights, counters = read_weights(origin.path)
            load_weights(self.model, weights, origin.path)
            if origin.kind == "init":
                self._say(logging.INFO, f"Starting from the weights in {origin.path}.")
            else:
                progress = self._continue_from_weights(origin.path, counters, progress)
        return progress, None

    def start_average(self) -> None:
        if self.config.ema_decay is not None and self.ema is None:
            self.ema = Ema(self.model, self.config.ema_decay)

    def _continue_from_weights(self, path: Path, counters: dict[str, int], progress: Progress) -> Progress:
        info = read_info(path)
        refuse_changed_identity(info.get("identity", {}), self._identity(), path)
        step = info.get("step", counters.get("step", 0))
        position = (
            Position(**info["position"]) if "position" in info else Position(counters.get("epoch", -1) + 1)
        )
        self.optim.skip_to(step)
        self._say(
            logging.WARNING,
            f"Continuing from {path} at step {step}, epoch {position.epoch}. "
            "No training state belongs to it, so the optimizer's moments start anew.",
        )
        return replace(progress, step=step, position=position)

    def _restore_state(self, state: StoredState) -> Progress:
        meta, config = state.meta, self.config
        refuse_changed_identity(meta["identity"], self._identity(), state.path)
        load_weights(self.model, state.section("model"), state.path)
        changes = differences(meta["settings"], self._settings())
        changes += self.optim.load(state.section("optimizer"), meta["optimizer or scheduler"])
        self.start_average()
        averages = state.section("ema")
        for name, average in self.ema.averages.items() if self.ema else ():
            if name in averages:
                with torch.no_grad():
                    average.copy_(cut_like(averages[name], average))
        if self.scale is not None and meta["loss_scale"] is not None:
            self.scale.load_state_dict(meta["loss_scale"])
        self.tally.load_state_dict(meta["tally"])
        for name, hook in self._named_hooks().items():
            if name in meta:
                hook.load_state_dict(meta[name])

        progress = Progress(**{**meta["progress"], "position": Position(**meta["progress"]["position"])})
        at = progress.position
        self._say(logging.INFO, f"Resuming from {state.path}: step {progress.step}, epoch {at.epoch}.")
        for change in changes:
            self._say(logging.WARNING, f"Applying a changed setting. {change}")
        before, now = stored_step_size(meta), config.step_size(self.ranks.world_size)
        if before != now:
            self._say(
                logging.WARNING,
                f"The effective batch has changed: a step took {before} batches and now takes {now}. "
                f"Set batches_per_step={before} and no accum_grad to keep it.",
            )
        return progress

    def _settings(self) -> dict[str, Any]:
        return self.config.model_dump(include=set(LoopSettings.model_fields))

    def _identity(self) -> dict[str, Any]:
        return {"seed": self.config.seed, **self.config.identity}

    def _named_hooks(self) -> dict[str, Hook]:
        seen: Counter[str] = Counter()
        named = {}
        for hook in self.hooks:
            kind = type(hook).__name__
            seen[kind] += 1
            named[f"hook {kind} {seen[kind]}"] = hook
        return named

    def _say(self, level: int, message: str) -> None:
        if self.ranks.rank == 0:
            log.log(level, "%s", message)


def stored_step_size(meta: dict[str, Any]) -> int:
    """The batches in a step of the run that saved `meta`."""
    sizes = {key: meta["settings"][key] for key in ("accum_grad", "batches_per_step")}
    return LoopSettings(**sizes).step_size(meta["world_size"])
