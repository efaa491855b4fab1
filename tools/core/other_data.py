"""Finding out whether a user's iterable dataset shares itself out among the ranks."""

import hashlib
import logging
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist

from lockstep.executor.batches import tensors_in, utterances_in
from lockstep.executor.distributed.ranks import Ranks
from lockstep.frontend.loading.indexed import DealtStream

log = logging.getLogger("lockstep.tools")

BATCHES_COMPARED = 3


def splits_by_rank(create: Callable[[], Any], seed: int, device: torch.device) -> bool:
    """Whether the first batches of a fresh copy differ between the ranks. All ranks take part."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return False
    stream, hasher = DealtStream(create(), 0, 1, seed), hashlib.blake2b()
    stream.set_epoch(0)
    for batch in islice(stream, BATCHES_COMPARED):
        tensors = [tensor.detach().cpu().contiguous() for _, tensor in tensors_in(batch)]
        hasher.update(repr(utterances_in(batch) if tensors else batch).encode())
        for tensor in tensors:
            hasher.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    splits = len(set(Ranks(str(device)).all_gather(hasher.hexdigest()))) > 1
    if splits and dist.get_rank() == 0:
        log.warning(
            "The dataset gives each rank other batches, so it is taken to split itself, and each rank "
            "trains on all that it gets. Set dataset.splits_by_rank to true or false to say which is meant."
        )
    return splits
