"""This module measures a rank's memory: that of its GPU, or on a CPU the resident size of its process."""

import gc
import os
import threading
from collections.abc import Callable

import psutil
import torch

from .cgroups import spare_bytes
from .host import free_at_once

GIB = 2**30
#: What CUDA and its libraries take beside torch's tensors. No call tells it for one process.
_CUDA_CONTEXT = GIB // 2


def release_cached_memory() -> None:
    """Give the GPU memory that no tensor uses back to the driver. Call it outside any `except` block.

    After running out of memory, torch's cache holds the whole card, and cuBLAS, cuDNN, NCCL and ONNX Runtime
    cannot allocate from that cache. An exception that is being handled keeps the failed work's tensors alive.
    """
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def available_on_host() -> int:
    """Return this rank's share of the bytes that its machine, container or Slurm job has to spare."""
    spare = min([psutil.virtual_memory().available, *spare_bytes()])
    return spare // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


class MemoryMeter:
    """A MemoryMeter knows the `limit` of a rank in bytes, and measures what the rank uses."""

    def __init__(self, device: torch.device, memory_gib: float | None) -> None:
        """Find the limit. If `memory_gib` is given, also configure the allocator to keep within it."""
        self._device, self._process = device, psutil.Process()
        asked = round((memory_gib or 0) * GIB)
        if device.type == "cuda":
            release_cached_memory()
            free, total = torch.cuda.mem_get_info(device)
            free += torch.cuda.memory_reserved(device) + _CUDA_CONTEXT
            self.limit = min(asked or free, free)
            if asked:
                torch.cuda.set_per_process_memory_fraction(max(self.limit - _CUDA_CONTEXT, 0) / total, device)
        else:
            self.limit = asked or available_on_host() + self.used()
            if asked:
                free_at_once()

    def used(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.memory_allocated(self._device) + _CUDA_CONTEXT
        return self._process.memory_info().rss

    def peak_of(self, work: Callable[[], object]) -> int:
        """Run `work`, and return the most bytes that the rank used meanwhile."""
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
            work()
            free = torch.cuda.mem_get_info(self._device)[0] + torch.cuda.memory_reserved(self._device)
            self.limit = min(self.limit, free + _CUDA_CONTEXT)  # Kernels are loaded when they first run.
            return torch.cuda.max_memory_allocated(self._device) + _CUDA_CONTEXT
        peak, done = self.used(), threading.Event()

        def watch() -> None:
            nonlocal peak
            while not done.wait(0.002):
                peak = max(peak, self.used())

        (thread := threading.Thread(target=watch, name="memory", daemon=True)).start()
        try:
            work()
        finally:
            done.set()
            thread.join()
        return max(peak, self.used())
