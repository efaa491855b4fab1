"""Which CV result is the better one, where the monitored figure may be a noisy mean over a few samples."""

import math
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .config import LoopSettings

K = TypeVar("K")


def noise_of(own: Sequence[float], other: Sequence[float]) -> float:
    """Half the 95% interval of the difference between the means of paired samples, by Student's t."""
    if (free := len(own) - 1) < 1:
        return math.inf
    quantile = {1: 12.71, 2: 4.303}.get(free, 1.96 + 2.37 / free + 2.8 / free**2 + 3.2 / free**3)
    return float(quantile * np.subtract(own, other).std(ddof=1) / math.sqrt(len(own)))


class Standing(NamedTuple):
    #: The monitored figure, signed so that lower is better. Infinite if there is none.
    figure: float = math.inf
    #: It decides between figures that are not told apart.
    loss: float = 0.0
    #: What the figure is the mean of, in an order that is the same for all results. Empty if it is exact.
    samples: Sequence[float] = ()

    @classmethod
    def of(cls, settings: LoopSettings, losses: Mapping[str, float], samples: Sequence[float]) -> "Standing":
        figure, loss = settings.score(losses), losses.get("loss", math.nan)
        if not samples or figure == math.inf:
            return cls(figure)
        return cls(figure, loss if math.isfinite(loss) else math.inf, list(samples))

    @classmethod
    def in_yaml(cls, settings: LoopSettings, info: Mapping[str, Any], terms: str | None) -> "Standing":
        """Of a weights file. A figure from a judge with other `terms` cannot be compared."""
        judged = info.get("judged", {}) if terms else {}
        comparable = judged.get("terms") == terms
        return cls.of(settings, info.get("loss_dict", {}), judged.get("samples", ())) if comparable else cls()

    def is_behind(self, other: "Standing", least: float = 0.0) -> bool:
        """Whether its figure is worse by more than the noise, and by more than `least`."""
        paired = len(self.samples) == len(other.samples) > 0
        return self.figure - other.figure > max(least, noise_of(self.samples, other.samples) if paired else 0)

    def beats(self, held: "Standing", record: "Standing", least: float = 0.0) -> bool:
        """Both are held against the best figure so far, or many small steps could lead far away from it."""
        record = min(record, held, self, key=attrgetter("figure"))
        if self.figure == math.inf or self.is_behind(record, least):
            return False
        return held.is_behind(record, least) or self.loss < held.loss


def ordered(standings: Mapping[K, Standing], record: Standing | None = None) -> list[K]:
    """The best first: each place goes to the lowest loss among those not told apart from the best figure.

    `record` is the best figure of the run, whose file may be gone.
    """
    left, order = sorted(standings, key=lambda key: standings[key][:2]), []
    while any(standings[key].samples for key in left):
        level = [key for key in left if not standings[key].is_behind(standings[left[0]])]
        level = [key for key in level if not (record and standings[key].is_behind(record))] or level
        order.append(min(level, key=lambda key: standings[key].loss))
        left.remove(order[-1])
    return order + left


class Contest:
    """The CVs of a run that a judge has given a figure. It is equal on all ranks."""

    def __init__(self, terms: str | None, cv_data: Any) -> None:
        #: The judge's. None in a run without one.
        self.terms, self._cv_data = terms, cv_data
        #: By the suffix of the weights files, then by step.
        self.rounds: dict[str, dict[int, Standing]] = {}

    @property
    def last_step(self) -> int | None:
        return max(self.rounds.get("", ()), default=None)

    def at(self, step: int, suffix: str = "") -> Standing | None:
        return self.rounds.get(suffix, {}).get(step)

    def record(self, suffix: str = "") -> Standing:
        return min(self.rounds.get(suffix, {}).values(), key=attrgetter("figure"), default=Standing())

    def winner(self, least: float = 0.0) -> int | None:
        """The step that has held its place, as the rounds came one by one."""
        step, held, record = None, Standing(), Standing()
        for each, standing in self.rounds.get("", {}).items():
            if standing.beats(held, record, least):
                step, held = each, standing
            record = min(record, standing, key=attrgetter("figure"))
        return step

    def level(self, suffix: str = "") -> list[int]:
        """The steps whose figure is not told apart from the best."""
        record = self.record(suffix)
        return [step for step, each in self.rounds.get(suffix, {}).items() if not each.is_behind(record)]

    def state_dict(self) -> dict[str, Any]:
        rounds = {end: [[step, *each] for step, each in own.items()] for end, own in self.rounds.items()}
        return {"basis": [self.terms, self._cv_data], "rounds": rounds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["basis"] == [self.terms, self._cv_data]:
            self.rounds = {
                end: {step: Standing(*each) for step, *each in own} for end, own in state["rounds"].items()
            }
