"""What rank 0 tells people and monitors: the bar or log lines, status.json and the curves."""

import json
import logging
import math
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from ..config import ExecutorConfig
from ..distributed.ranks import Ranks
from ..files import PARTIAL, writing
from .loggers import Curves

log = logging.getLogger("lockstep.executor")

STATUS_VERSION = 1
STATUS_SECONDS = 5.0

#: Dense 16-bit FLOP/s from NVIDIA's data sheets. The first name that is part of the device's counts.
PEAK_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200 NVL": 835e12, "H200": 989e12}
PEAK_FLOPS |= {"A100": 312e12, "V100": 125e12}


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak for part, peak in PEAK_FLOPS.items() if part in name), None)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Reports:
    """On other ranks than 0 its methods do nothing."""

    def __init__(self, config: ExecutorConfig, ranks: Ranks) -> None:
        self._config, self._ranks = config, ranks
        self._active = ranks.rank == 0
        folder = config.model_dir if self._active else None
        self.curves = None if folder is None else Curves(folder, config.tensorboard_dir)
        self._status_path = None if folder is None else folder / "status.json"
        self._status: dict[str, Any] = {"step": 0, "epoch": 0, "steps_per_second": None, "loss": None}
        self._status_written = 0.0
        self._bar: tqdm | None = None
        self._total: int | None = None
        self.begin(0, 0)

    def begin(self, step: int, epoch: int) -> None:
        self._status |= {"step": step, "epoch": epoch}
        self._began = self._window = time.perf_counter(), step

    @contextmanager
    def showing_progress(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._active and sys.stderr.isatty():
                stack.enter_context(logging_redirect_tqdm())
                bar = tqdm(initial=self._status["step"], unit="step", dynamic_ncols=True, smoothing=0.02)
                self._bar = stack.enter_context(bar)
            try:
                yield
            finally:
                self._bar = None

    def expect(self, total: int | None, epoch: int) -> None:
        """Note the step at which the run should end."""
        self._total = self._status["total_steps"] = total
        if self._bar is not None:
            self._bar.total = total
            self._bar.set_description(f"epoch {epoch}")

    def stepped(self, step: int, epoch: int) -> None:
        self._status |= {"step": step, "epoch": epoch}
        if self._bar is not None:
            self._bar.update()
        if time.monotonic() - self._status_written >= STATUS_SECONDS:
            self._status["steps_per_second"] = (step - self._began[1]) / (
                time.perf_counter() - self._began[0]
            )
            self.status("training")

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Keep CV and saving out of the throughput figures."""
        started = time.perf_counter()
        yield
        self._window = self._window[0] + time.perf_counter() - started, self._window[1]

    def train(self, step: int, epoch: int, means: dict[str, float], amounts: dict[str, float]) -> None:
        if not self._active:
            return
        now = time.perf_counter()
        speed = self._speed(amounts, step - self._window[1], max(now - self._window[0], 1e-9))
        self._window = now, step
        self._write("TRAIN", step, epoch, {**means, "epoch": epoch, **speed})
        loss, rate = means.get("loss", math.nan), (step - self._began[1]) / (now - self._began[0])
        self._status |= {"loss": loss if math.isfinite(loss) else None, "steps_per_second": rate}
        if self._bar is not None:
            self._bar.set_postfix_str(f"loss {loss:.4f}, lr {means['lr']:.2e}", refresh=False)
            return
        parts = [f"epoch {epoch} step {step}" + (f"/{self._total}" if self._total else "")]
        parts.append(" ".join(f"{name} {value:.4g}" for name, value in means.items()))
        parts.append(self._describe(speed))
        if self._total and rate:
            parts.append(f"{tqdm.format_interval(max(self._total - step, 0) / rate)} left")
        log.info("TRAIN %s", " | ".join(parts))

    def evaluation(self, tag: str, step: int, epoch: int, losses: dict[str, float]) -> None:
        if self._active and losses:
            self._write(tag, step, epoch, losses)
            log.info(
                "%s epoch %d step %d | %s",
                tag,
                epoch,
                step,
                " ".join(f"{k} {v:.6f}" for k, v in losses.items()),
            )

    def status(self, state: str, reason: str | None = None) -> None:
        self._status_written = time.monotonic()
        if self._status_path is None:
            return
        status = {"format_version": STATUS_VERSION, "state": state, "reason": reason, **self._status}
        status |= {"updated": time.time(), "world_size": self._ranks.world_size}
        status |= {"host": socket.gethostname(), "pid": os.getpid()}
        partial = self._status_path.with_name(f".status.json{PARTIAL}")
        with writing(self._status_path):
            partial.write_text(json.dumps(status, indent=1) + "\n")
            os.replace(partial, self._status_path)

    def failed(self, cause: str) -> None:
        with suppress(Exception):  # A full disk, most likely; `cause` matters more.
            self.status("failed", cause)

    def _write(self, tag: str, step: int, epoch: int, values: dict[str, float]) -> None:
        if self.curves is not None:
            self.curves.write(step, epoch, {f"{tag}/{name}": value for name, value in values.items()})

    def _speed(self, amounts: dict[str, float], steps: int, seconds: float) -> dict[str, float]:
        device, rank_seconds = self._ranks.device, seconds * self._ranks.world_size
        speed = {"steps_per_second": steps / seconds}
        for amount, unit in (("weight", self._config.weight_unit), ("audio_seconds", "audio_seconds")):
            if amount in amounts:
                speed[f"{unit}_per_second"] = amounts[amount] / seconds
        speed |= {f"{wait}_share": amounts.get(wait, 0) / rank_seconds for wait in ("data_wait", "rank_wait")}
        speed["peak_memory_gib"] = peak_memory(device) / 2**30
        if "flops" in amounts and self._config.precision != "fp32" and (peak := peak_flops(device)):
            speed["mfu"] = amounts["flops"] / (rank_seconds * peak)
        return speed

    def _describe(self, speed: dict[str, float]) -> str:
        unit = "audio_seconds" if "audio_seconds_per_second" in speed else self._config.weight_unit
        parts = [
            f"{speed['steps_per_second']:.3g} steps/s",
            f"{speed.get(f'{unit}_per_second', 0):.0f} {unit.replace('_', ' ')}/s",
            f"waits: data {speed['data_wait_share']:.0%} ranks {speed['rank_wait_share']:.0%}",
            f"{speed['peak_memory_gib']:.1f} GiB",
        ]
        return ", ".join(parts + ([f"MFU {speed['mfu']:.0%}"] if "mfu" in speed else []))
