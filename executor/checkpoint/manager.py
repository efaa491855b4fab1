"""What is saved under which name, and taking a run up again."""

import json
from dataclasses import asdict, replace
from typing import Any

from .. import files
from ..metrics.progress import Reports
from . import state_files as states
from .parts import Progress, RunState
from .resume import Origin, find_origin
from .weights_files import EMA_SUFFIX
from .writer import Save, Saver, WeightsFiles, loadable_copy


class Keeper:
    """Owns `model_dir` for a run. All ranks take part in every method."""

    def __init__(self, state: RunState, reports: Reports) -> None:
        self._state, self._reports = state, reports
        self._config, self._ranks = state.config, state.ranks
        self.saver: Saver | None = None
        self._stored: dict[str, Any] | None = None

    def claim(self) -> None:
        if (folder := self._config.model_dir) is not None:
            self._ranks.on_rank_zero(lambda: files.claim(folder))

    def release(self) -> None:
        if self._config.model_dir is not None and self._ranks.rank == 0:
            files.release(self._config.model_dir)

    def open(self, progress: Progress, origin: Origin | None) -> Progress:
        """Load whatever the run starts from. Nothing in `model_dir` changes unless all ranks succeed."""
        config, ranks = self._config, self._ranks
        start = origin or ranks.on_rank_zero(lambda: find_origin(config))
        with ranks.watchdog.patient():
            progress, mark = self._state.restore(start, progress)
        if config.model_dir is None:
            return progress
        if config.keep_states:
            loadable_copy(self._state.meta(progress, {}))
            ranks.barrier()
            ranks.on_rank_zero(lambda: self._tidy(start, mark, progress.step))
        trained = {name for name, _ in self._state.model.named_parameters()}
        self.saver = Saver(config, ranks, progress.run_id, trained)
        self._stored = asdict(progress) if start.kind == "own_state" else None
        return progress

    def save(self, progress: Progress, epoch: int, name: str | None, with_state: bool) -> None:
        """Write the weights as `name`, as `best` if the CV of this step earns it, and perhaps the state."""
        if self.saver is None:
            return
        state, scored = self._state, progress.cv_step == progress.step
        kinds: list[tuple[str, Any, dict[str, float]]] = [("", state.model.state_dict, progress.cv_losses)]
        if state.ema is not None:
            kinds.append((EMA_SUFFIX, state.ema.weights, progress.ema_losses))
        save = Save(progress.step)
        for suffix, weights, losses in kinds:
            names = [] if name is None else [name + suffix]
            if scored and losses and self.saver.is_new_best("best" + suffix, losses["loss"]):
                names.append("best" + suffix)
            if names:
                info = self._info(progress, epoch, losses if scored else {}, ema=bool(suffix))
                save.files.append(WeightsFiles(names, weights(), info))
        with_state = with_state and self._config.keep_states > 0 and self._stored != asdict(progress)
        if not save.files and not with_state:
            return
        state.tally.settle()
        with self._reports.off_the_clock():
            if with_state:
                curves = self._reports.curves
                save.tensors, save.meta = state.capture(progress, curves.mark() if curves else {})
                self._stored = asdict(progress)
            self.saver.start(save)

    def finish(self) -> None:
        """Return when everything is on the disk."""
        if self.saver is not None:
            self.saver.finish()
        if self._reports.curves is not None:
            self._reports.curves.flush()

    def _info(self, progress: Progress, epoch: int, losses: dict[str, float], ema: bool) -> dict[str, Any]:
        config = self._config
        head = {
            "epoch": epoch,
            "step": progress.step,
            "tag": "CV" if losses else "TRAIN",
            "loss_dict": losses,
        }
        position = asdict(replace(progress.position, hooks_due=False))
        tail = {"ema": ema, "position": position, "identity": {"seed": config.seed, **config.identity}}
        info = {**head, **config.metadata, **head, **tail}
        return json.loads(json.dumps(info, default=str))  # A copy, of values that safe YAML can hold.

    def _tidy(self, origin: Origin, mark: dict[str, Any] | None, step: int) -> None:
        assert self._config.model_dir is not None and self._reports.curves is not None
        states.discard_newer(self._config.model_dir, origin.path if origin.kind == "own_state" else None)
        self._reports.curves.rewind(mark, step)
