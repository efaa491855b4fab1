"""A step of a fine-tune: another command of Lockstep's, which is printed and then run in this process."""

import gc
import importlib
import os
import shlex
from dataclasses import dataclass

import torch

from lockstep.executor.secrets import safe_message

from ..core.recipe import schema_for

#: The commands that all ranks take part in.
_SHARED = ("prepare", "train", "score")


@dataclass(frozen=True)
class Command:
    tool: str
    words: list[str]

    def __str__(self) -> str:
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if self.tool in _SHARED else 1
        launcher = f"torchrun --nproc_per_node={ranks} -m " * (ranks > 1)
        return f"{launcher}lockstep {shlex.join([self.tool, *map(safe_message, self.words)])}"

    def run(self) -> None:
        importlib.import_module(f"lockstep.tools.{self.tool}").main(self.words)
        free_memory()


def announce(title: str, *commands: Command, done: bool = False) -> None:
    print(f"\n== {title}{' (done before)' * done}", *commands, sep="\n", flush=True)


def free_memory() -> None:
    """The next step has the device to itself."""
    schema_for.cache_clear()  # A schema holds its family's class, and that may hold a model.
    gc.collect()
    torch.cuda.empty_cache()
