"""A large model on a CPU reuses its freed memory, but only where there is room for that."""

import psutil
import pytest
import torch

from lockstep.executor.memory.host import free_at_once
from lockstep.tools.training.heap import KeepHeapIfRoomy
from tests.launch import launch


def bytes_kept_of_a_freed_tensor(local_ranks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_WORLD_SIZE", str(local_ranks))
        free_at_once()
        torch.ones(2**26)  # This is the step.
        KeepHeapIfRoomy().on_step_end(None)
    before = psutil.Process().memory_info().rss
    torch.ones(2**25)
    return psutil.Process().memory_info().rss - before


@pytest.mark.parametrize(("local_ranks", "is_kept"), [(1, True), (10**6, False)])
def test_freed_memory_is_kept_only_if_the_ranks_have_room(local_ranks, is_kept):
    (kept,) = launch(bytes_kept_of_a_freed_tensor, 1, local_ranks).results
    assert (kept > 2**26) == is_kept
