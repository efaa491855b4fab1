"""A model's loss on CV data, computed as training computes it, and kept per example."""

import copy
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lockstep.executor.batches import (
    count_examples,
    explaining_memory,
    read_result,
    tensors_in,
    to_floats,
    utterances_in,
)
from lockstep.executor.distributed.ranks import Ranks
from lockstep.executor.evaluation import evaluating, with_derived
from lockstep.executor.metrics.accumulator import Means
from lockstep.executor.seeding import seed_all

from ..errors import UsageError
from ..training.tasks import Task

log = logging.getLogger("lockstep.tools")

MEMORY_SHARE = 0.25  # Of the machine's, for the batches that all its ranks keep.

#: By the name of each example: its `speaker`, and for each measure a value and a weight.
Examples = dict[str, dict[str, Any]]


class Features:
    """This rank's batches, each with its number over all ranks. They are computed once, if they fit."""

    def __init__(self, task: Task, data: Any, ranks: Ranks) -> None:
        self._task, self._data, self._ranks = task, data, ranks
        self._kept: list[tuple[int, Any]] | None = None
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._budget = MEMORY_SHARE * machine / int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        for index, batch in self._compute() if self._kept is None else self._kept:
            yield index, copy.deepcopy(batch)  # A model may change its batch.

    def _compute(self) -> Iterator[tuple[int, Any]]:
        rank, world_size = self._ranks.rank, self._ranks.world_size
        loader = self._task.loader(self._data, train=False, rank=rank, world_size=world_size)
        numbers = range(rank, self._task.recipe.train_conf.max_cv_batches or 2**62, world_size)
        kept, size = [], 0
        try:
            for index, batch in zip(numbers, loader, strict=False):
                if batch is not None:
                    size += sum(tensor.nbytes for _, tensor in tensors_in(batch))
                    kept.append((index, batch))
                    if size > self._budget:
                        kept.clear()
                    yield index, batch
        finally:
            loader.close()
        if size <= self._budget:
            self._kept = kept
        elif self._budget:
            log.warning(
                "The CV data's features do not fit into memory, so each checkpoint computes them anew."
            )
            self._budget = 0


@contextmanager
def full_precision() -> Iterator[None]:
    """Without TF32, whose rounding depends on a batch's shape."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before


def evaluate(
    model: nn.Module, features: Features, task: Task, ranks: Ranks
) -> tuple[dict[str, float], Examples]:
    """The weighted means and each example's loss. All ranks take part, and all get the result."""
    own = []
    with evaluating(model):
        for index, batch in features:
            seed_all(ranks.device, task.recipe.train_conf.seed, "cv", index)
            with explaining_memory(batch, task.memory_advice):
                result = model(batch, ranks.device)
            count, scalars = read_result(result, batch)
            weight, *values = to_floats([count, *scalars.values()])
            means = dict(zip(scalars, values, strict=True))
            own.append((index, weight, means, _examples(result, batch, index, means["loss"], weight)))

    total = Means()
    examples: Examples = {}
    for _, weight, means, rows in sorted(batch for part in ranks.all_gather(own) for batch in part):
        total.add(means, weight)
        for name, row in rows:
            examples[name if name not in examples else f"{name} ({len(examples)})"] = row
    if not total.sums:
        raise UsageError("The CV data gave no batch to score. Check --cv_data.")
    return with_derived(model, total.result()), examples


def _examples(
    result: Mapping[str, Any], batch: Any, index: int, loss: float, weight: float
) -> list[tuple[str, dict[str, Any]]]:
    """A model that gives no `per_example` has the whole batch as its example."""
    utts = [str(utt) for utt in utterances_in(batch)]
    if result.get("per_example") is None:
        return [(utts[0] if len(utts) == 1 else f"batch {index}", {"speaker": "", "loss": (loss, weight)})]
    losses = torch.as_tensor(result["per_example"]).flatten().tolist()
    weights = result.get("per_example_weight")
    weights = [weight / len(losses)] * len(losses) if weights is None else torch.as_tensor(weights).tolist()
    if len(weights) != len(losses) or (utts and len(utts) != len(losses)):
        raise UsageError(
            f"The model gave {len(losses)} per_example losses and {len(weights)} weights for a batch of "
            f"{count_examples(batch)}. Return one of each for every example."
        )
    names = utts or [f"batch {index} row {row}" for row in range(len(losses))]
    speakers = (batch.get("speakers") if isinstance(batch, Mapping) else None) or [""] * len(losses)
    rows = zip(names, speakers, losses, weights, strict=True)
    return [
        (name, {"speaker": str(who), "loss": (value, count)}) for name, who, value, count in rows if count
    ]
