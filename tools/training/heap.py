"""This module chooses how a large model's tensors are allocated on a CPU."""

import resource

import psutil
from torch import nn

from lockstep.executor import Executor, Hook
from lockstep.executor.distributed.ranks import Ranks
from lockstep.executor.memory.host import keep_freed
from lockstep.executor.memory.meter import available_on_host
from lockstep.executor.memory.sizes import bytes_of

#: The gaps in the heap can be twice as large as the tensors in it.
_GROWTH = 3


def is_large_on_cpu(model: nn.Module, ranks: Ranks) -> bool:
    return ranks.device.type == "cpu" and bytes_of(model.parameters()) > 2**30


class KeepHeapIfRoomy(Hook):
    """A large model starts with its tensors outside the heap, and page faults then take half of a step.

    The first step shows what a step needs. If there is room for the heap's gaps too, the heap takes over.
    """

    _has_chosen = False

    def on_step_end(self, executor: Executor) -> None:
        if self._has_chosen:
            return
        self._has_chosen, peak = True, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if _GROWTH * (peak - psutil.Process().memory_info().rss) < available_on_host():
            keep_freed()
