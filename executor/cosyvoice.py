"""The interface of CosyVoice-style training scripts, over Lockstep's loop.

Such a script owns its epochs and loads its own checkpoints, so nothing is resumed here and no training
state is written. Weights are saved under the names that the script expects.
"""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from . import core
from .checkpoint.weights_files import read_info
from .config import ExecutorConfig
from .distributed.ranks import choose_device
from .errors import ExecutorError
from .hooks import Hook
from .metrics.file_loggers import TensorBoardLogger

SHARED_KEYS = (
    "model_dir",
    "accum_grad",
    "grad_clip",
    "log_interval",
    "save_per_step",
    "seed",
    "uneven",
    "precision",
)


class _Loop(core.Executor):
    """The executor with the few extra handles that the adapter needs."""

    def continue_run(self, earlier: "_Loop | None", started: bool) -> None:
        """Keep a restarted script's `best.pt` until it is beaten."""
        if earlier is not None:
            self._progress.run_id = earlier._progress.run_id
        elif started and self.config.model_dir is not None:
            self._progress.run_id = read_info(self.config.model_dir / "best.pt").get("run_id", "")

    def borrow(self, writer: Any) -> None:
        if isinstance(tensorboard := self.logger.members.get("tensorboard"), TensorBoardLogger):
            tensorboard.borrowed = writer

    def validate_and_save(self, cv_loader: Iterable[Any] | None, name: str) -> None:
        self.resume()
        self._validator.loader, self._progress.cv_step = cv_loader, -1
        with self._ranks.watchdog.watching(self.config.timeout):
            self._strategy.align()
            self._validate()
            self._save(name, with_state=False)
            self._checkpoints.finish()
            self.logger.flush()


class _Mirror(Hook):
    """Keeps the script's `info_dict` up to date."""

    def __init__(self) -> None:
        self.info: dict[str, Any] = {}

    def on_batch_end(self, executor: core.Executor, batch: Any, losses: dict[str, Any]) -> None:
        self.info.update(tag="TRAIN", loss_dict=losses)

    def on_step_end(self, executor: core.Executor) -> None:
        self.info.update(
            step=executor.step, epoch=executor.epoch, lr=executor.optimizer.param_groups[0]["lr"]
        )

    def on_cv_end(self, executor: core.Executor, loss_dict: dict[str, float]) -> None:
        self.info.update(tag="CV", step=executor.step, epoch=executor.epoch, loss_dict=loss_dict)


class Executor:
    def __init__(self) -> None:
        self.step = 0
        self.epoch = 0
        self.rank = int(os.environ.get("RANK", 0))
        self.device: torch.device | str | int = choose_device("auto")
        self._mirror = _Mirror()
        self._encoder: Any = None
        self._loop: _Loop | None = None
        self._built_from: tuple[Any, ...] = (None,) * 4

    def train_one_epoch(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: Any,
        train_loader: Iterable[Any],
        cv_loader: Iterable[Any] | None,
        writer: Any,
        info_dict: dict[str, Any],
        spk_enc: Any,
        group_join: Any,
    ) -> None:
        """Train for an epoch, then validate and save. `group_join` is ignored: ranks always join."""
        loop = self._attach(model, optimizer, scheduler, writer, info_dict, spk_enc)
        try:
            loop.train_one_epoch(train_loader, cv_loader)
        finally:
            self.step = loop.step

    def cv(
        self,
        model: nn.Module,
        cv_loader: Iterable[Any] | None,
        writer: Any,
        info_dict: dict[str, Any],
        spk_enc: Any,
        model_name: str = "model",
        on_batch_end: bool = True,
    ) -> None:
        """Validate, leave the result in `info_dict["loss_dict"]`, and save the weights as `model_name`."""
        known_model, optimizer, scheduler, _ = self._built_from
        if known_model is not model:
            optimizer, scheduler = torch.optim.SGD(model.parameters(), lr=0.0), None  # It never takes a step.
        loop = self._attach(model, optimizer, scheduler, writer, info_dict, spk_enc)
        loop.validate_and_save(cv_loader, model_name)

    def _attach(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: Any,
        writer: Any,
        info: dict[str, Any],
        encoder: Any,
    ) -> _Loop:
        if "model_dir" not in info:
            raise ExecutorError("info_dict has no 'model_dir'. Set it to the folder for the checkpoints.")
        settings = {key: info[key] for key in SHARED_KEYS if info.get(key) is not None}
        config = ExecutorConfig(**settings, device=str(torch.device(self.device)), keep_states=0)
        if self._loop is None or self._built_from != (model, optimizer, scheduler, config):
            self._built_from = model, optimizer, scheduler, config
            loop = _Loop(model, optimizer, scheduler, config, frontend=self._embed, hooks=[self._mirror])
            loop.continue_run(self._loop, started=self.step > 0 or self.epoch > 0)
            self._loop = loop
        self._mirror.info, self._encoder = info, encoder
        self._loop.borrow(writer)
        self._loop.step, self._loop.epoch = self.step, self.epoch
        return self._loop

    def _embed(self, batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
        encoder = self._encoder
        if encoder is None:
            return batch
        waves = batch["wav_16k"].to(device)
        if "wav_lengths" in batch and callable(getattr(encoder, "embed", None)):
            batch["embedding"] = encoder.embed(waves, batch["wav_lengths"])
        else:
            batch["embedding"] = encoder(encoder.fbank(waves))
        return batch
