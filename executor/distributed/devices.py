"""Which device a rank computes on."""

import os
import re

import torch

from ..errors import ExecutorError
from . import slurm


def choose_device(name: str) -> torch.device:
    """Turn `auto`, `cpu`, `cuda` or `cuda:N` into this rank's device."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ExecutorError(f"Unknown device '{name}'. Use auto, cpu, cuda or cuda:N.")
    slurm.adopt_step()
    gpus = 0 if name == "cpu" else torch.cuda.device_count()
    if gpus == 0 and name in ("auto", "cpu"):
        return torch.device("cpu")
    if gpus == 0:
        raise ExecutorError(f"Device '{name}' was asked for, but torch sees no GPU. Use --device cpu.")
    index = int(name[5:]) if ":" in name else _own_gpu(gpus)
    if index >= gpus:
        raise ExecutorError(f"There is no device {name}. Use one of cuda:0 to cuda:{gpus - 1}.")
    _start_cuda()
    return torch.device("cuda", index)


def _start_cuda() -> None:
    """torch counts GPUs without starting CUDA, so a driver that is too old shows only now."""
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise ExecutorError(
            f"torch {torch.__version__} cannot start CUDA: {str(error).partition('. ')[0]}. It was built for "
            f"CUDA {torch.version.cuda}, and `nvidia-smi` shows the newest that the driver supports. Update "
            "the driver, install a torch for an older CUDA, or use --device cpu."
        ) from error


def _own_gpu(gpus: int) -> int:
    if gpus == 1 and slurm.tasks_are_ranks():
        return 0  # With --gpus-per-task=1, each task sees only its own.
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    if local_ranks > gpus:
        flag = "--ntasks-per-node" if slurm.tasks_are_ranks() else "--nproc_per_node"
        raise ExecutorError(
            f"This machine runs {local_ranks} ranks but has {gpus} GPU(s). Use {flag}={gpus}, "
            "or --device cpu, or share one GPU with --device cuda:0 --ddp.dist_backend gloo."
        )
    return local_rank
