"""Training metrics. They stay on the device until a log point or a save needs them."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..batches import Scalar, name_utterances, to_floats
from ..distributed.ranks import Ranks
from ..errors import ExecutorError
from ..optim.update import Outcome

log = logging.getLogger("lockstep.executor")


class Means:
    """Weighted sums by name. Ranks add up sums and weights, never means."""

    def __init__(self) -> None:
        self.sums: dict[str, list[float]] = {}

    def add(self, values: Mapping[str, float], weight: float = 1.0) -> None:
        if weight != 0:
            self.merge({name: [value * weight, weight] for name, value in values.items()})

    def merge(self, sums: Mapping[str, list[float]]) -> None:
        for name, (total, weight) in sums.items():
            known = self.sums.setdefault(name, [0.0, 0.0])
            known[0] += total
            known[1] += weight

    def result(self) -> dict[str, float]:
        return {name: total / weight for name, (total, weight) in self.sums.items()}


@dataclass
class BatchRecord:
    index: int
    utts: list[str]
    weight: Scalar
    scalars: dict[str, Scalar]

    def describe(self) -> str:
        return f"batch {self.index}" + (f" ({name_utterances(self.utts)})" if self.utts else "")


@dataclass
class StepRecord:
    step: int
    batches: list[BatchRecord]
    outcome: Outcome
    probes: list[Any]
    reduction_wait: Callable[[], float]
    #: Amounts that add up over ranks and steps: seconds waited, audio seconds, FLOPs.
    amounts: dict[str, float] = field(default_factory=dict)

    def values(self) -> list[Scalar]:
        outcome = self.outcome
        head = [outcome.finite, outcome.grad_norm, outcome.lr, outcome.loss_scale]
        body = [value for batch in self.batches for value in (batch.weight, *batch.scalars.values())]
        return [0.0 if value is None else value for value in (*head, *body, *self.probes)]


class Tally:
    def __init__(self, ranks: Ranks, max_nonfinite: int) -> None:
        self._ranks, self._limit = ranks, max_nonfinite
        self._pending: list[StepRecord] = []
        self._means = Means()
        self._latest: dict[str, float] = {}
        self._streak = 0
        self._amounts: Any = Counter()

    def add(self, record: StepRecord) -> None:
        self._pending.append(record)
        # On a CPU, looking costs nothing, so a bad step is reported at once.
        if not record.outcome.finite.is_cuda and not record.outcome.finite:
            self.settle()

    def settle(self) -> None:
        """Read the pending steps, report those that were not finite, and raise after too many in a row.

        All ranks take part.
        """
        records, self._pending = self._pending, []
        if not records:
            return
        numbers = iter(to_floats([value for record in records for value in record.values()]))
        own = Means()
        amounts: Any = Counter()
        steps, suspects = [], {}
        for record in records:
            finite, norm, lr, scale = (next(numbers) for _ in range(4))
            results = [(next(numbers), {name: next(numbers) for name in b.scalars}) for b in record.batches]
            gradient_ok = all([math.isfinite(next(numbers)) for _ in record.probes])
            steps.append((record, bool(finite), norm, lr, scale))
            amounts.update(record.amounts)
            amounts["rank_wait"] += record.reduction_wait()
            amounts["weight"] += sum(weight for weight, _ in results)
            if finite:
                for weight, scalars in results:
                    own.add(scalars, weight)
                if (suspect := self._suspects(record, results, True, only_losses=True))[0]:
                    log.warning(
                        "Step %d had a finite gradient and was taken. Not finite: %s.",
                        record.step,
                        suspect[1],
                    )
            else:
                suspects[record.step] = self._suspects(record, results, gradient_ok)

        gathered = self._ranks.all_gather((own.sums, dict(amounts), suspects))
        for sums, rank_amounts, _ in gathered:
            self._means.merge(sums)
            self._amounts.update(rank_amounts)
        for record, finite, norm, lr, scale in steps:
            self._latest["lr"] = lr
            if record.outcome.loss_scale is not None:
                self._latest["loss_scale"] = scale
            if finite:
                self._streak = 0
                self._means.add({"grad_norm": norm})
            else:
                self._report(record.step, [each[2][record.step] for each in gathered], scale)

    def take(self) -> tuple[dict[str, float], dict[str, float]] | None:
        """The means and amounts since the last call, or None if no step lies between. All ranks take part."""
        self.settle()
        if not self._latest:
            return None
        taken = {**self._means.result(), **self._latest}, dict(self._amounts)
        self._means, self._latest, self._amounts = Means(), {}, Counter()
        return taken

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._means.sums, "latest": self._latest, "streak": self._streak}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._means.merge(state["sums"])
        self._latest, self._streak = dict(state["latest"]), state["streak"]

    def _suspects(
        self,
        record: StepRecord,
        results: list[tuple[float, dict[str, float]]],
        gradient_ok: bool,
        only_losses: bool = False,
    ) -> tuple[int, str]:
        """How sure it is that this rank spoiled the step (0 to 2), and with which batches."""
        pairs = zip(record.batches, results, strict=True)
        bad = [batch for batch, (weight, scalars) in pairs if not math.isfinite(scalars["loss"] + weight)]
        if only_losses and not bad:
            return 0, ""
        named = "; ".join(batch.describe() for batch in bad or record.batches)
        what = "loss" if bad else "gradient"
        return 2 if bad else int(not gradient_ok), named and f"the {what} on rank {self._ranks.rank}, {named}"

    def _report(self, step: int, suspects: list[tuple[int, str]], loss_scale: float) -> None:
        surest = max(certainty for certainty, _ in suspects)
        self._latest["skipped_steps"] = self._latest.get("skipped_steps", 0) + 1
        if surest < 2 and loss_scale > 1:
            return  # An overflow is how fp16 finds its scale.
        self._streak += 1
        where = " or ".join(text for certainty, text in suspects if certainty == surest and text)
        message = f"Step {step} was skipped. Not finite: {where}."
        if self._streak >= self._limit:
            raise ExecutorError(
                f"{message} That makes {self._streak} in a row (max_nonfinite), so the run stops; its "
                "checkpoints are untouched. Check that data, lower the learning rate, or replay with --debug."
            )
        if self._ranks.rank == 0:
            log.warning("%s", message)
