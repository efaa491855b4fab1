"""Cross-validation: the weighted mean of a model's scalars over all ranks' batches."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from .batches import Scalar, explaining_memory, read_result, to_floats
from .distributed.strategy import Pass
from .errors import CvInterrupted
from .metrics.accumulator import Means
from .seeding import kept_random_state, seed_all
from .step import Runner


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients or compiling. Afterwards each module is back in the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        # Graphs for evaluation would use up the few that torch allows a function, and slow training down.
        compiled = "torch._dynamo" in sys.modules
        with torch.no_grad(), torch.compiler.set_stance("force_eager") if compiled else nullcontext():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def validate(runner: Runner, loader: Iterable[Any], interrupted: Callable[[], bool]) -> dict[str, float]:
    """All ranks take part and get the same result; it is empty if no rank had a batch."""
    replicas, config = runner.replicas, runner.config
    ranks = replicas.ranks
    results: list[tuple[Scalar, dict[str, Scalar]]] = []
    with kept_random_state(ranks.device), evaluating(replicas.model), runner.tf32(config.cv_autocast):
        seed_all(ranks.device, config.seed, "cv")
        for index, batch in _passes(runner, loader, interrupted):
            seed_all(ranks.device, config.seed, "cv", index or 0)
            with explaining_memory(batch, config.memory_advice):
                batch = runner.prepare(batch)
                with runner.autocast(config.cv_autocast):
                    result = replicas.call(batch)
            if index is not None:
                results.append(read_result(result, batch))
            ranks.watchdog.tick()
        replicas.after_evaluation()

    numbers = iter(to_floats([value for weight, scalars in results for value in (weight, *scalars.values())]))
    own, everyone = Means(), Means()
    for _, scalars in results:
        weight = next(numbers)
        own.add({name: next(numbers) for name in scalars}, weight)
    for sums, cut_short in ranks.all_gather((own.sums, interrupted())):
        if cut_short:
            raise CvInterrupted
        everyone.merge(sums)
    return with_derived(replicas.model, everyone.result())


def with_derived(model: Any, means: dict[str, float]) -> dict[str, float]:
    """Add what a model works out from its means, such as a perplexity, which cannot be averaged itself."""
    return (
        means | model.derived_metrics(means)
        if "loss" in means and hasattr(model, "derived_metrics")
        else means
    )


def _passes(runner: Runner, loader: Iterable[Any], interrupted: Callable[[], bool]) -> Iterator[Pass]:
    replicas, cap = runner.replicas, runner.config.max_cv_batches
    ranks = replicas.ranks
    start, stride = ranks.rank, ranks.world_size
    indices = itertools.count(start, stride) if cap is None else range(start, cap, stride)
    numbered = itertools.takewhile(lambda _: not interrupted(), zip(indices, loader, strict=False))
    own = ((index, batch) for index, batch in numbered if batch is not None)
    if not replicas.sharded:
        yield from itertools.starmap(Pass, own)
        return
    while True:
        batches = list(itertools.islice(own, 1))
        counts = ranks.all_sum([len(batches) * (rank == ranks.rank) for rank in range(ranks.world_size)])
        if not any(counts):
            return
        yield from replicas.passes(batches, counts)
