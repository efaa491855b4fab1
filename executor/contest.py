"""Which CV result is the better one, where the monitored figure may be a noisy mean over a few samples."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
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

    def beats(self, held: "Standing", earlier: Iterable["Standing"] = (), least: float = 0.0) -> bool:
        """Both are held against the best figure so far, or many small steps could lead far away from it."""
        bar = reach([*earlier, held, self], least)
        return self.figure <= bar < math.inf and (held.figure > bar or self.loss < held.loss)


def reach(standings: Iterable[Standing], least: float = 0.0, unbroken: bool = False) -> float:
    """The worst figure that is not told apart from the best. Every better one then counts as level too.

    Else a result could win over one with a better figure and a lower loss, just by being more erratic.
    With `unbroken` it is the other way round: the first figure that is told apart ends the reach.
    """
    order = sorted(standings, key=attrgetter("figure")) or [Standing()]
    level = (takewhile if unbroken else filter)(lambda each: not each.is_behind(order[0], least), order)
    return max(each.figure for each in level)


def ordered(standings: Mapping[K, Standing], bar: float = -math.inf, unbroken: bool = False) -> list[K]:
    """The best first: each place goes to the lowest loss among those within reach of the best figure.

    `bar` is the reach of the whole run, some of whose files may be gone.
    """
    left, order = sorted(standings, key=lambda key: standings[key][:2]), []
    while any(standings[key].samples for key in left):
        limit = (
            bar if standings[left[0]].figure <= bar else reach(map(standings.__getitem__, left), 0, unbroken)
        )
        level = [key for key in left if standings[key].figure <= limit]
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

    def standings(self, suffix: str = "") -> list[Standing]:
        return list(self.rounds.get(suffix, {}).values())

    def winner(self, least: float = 0.0) -> int | None:
        """The step that has held its place, as the rounds came one by one."""
        step, held, standings = None, Standing(), self.standings()
        for number, (each, standing) in enumerate(self.rounds.get("", {}).items()):
            if standing.beats(held, standings[:number], least):
                step, held = each, standing
        return step

    def level(self, suffix: str = "") -> list[int]:
        """The steps whose figure is within the noise of the best."""
        bar = reach(self.standings(suffix))
        return [step for step, each in self.rounds.get(suffix, {}).items() if each.figure <= bar]

    def state_dict(self) -> dict[str, Any]:
        rounds = {end: [[step, *each] for step, each in own.items()] for end, own in self.rounds.items()}
        return {"basis": [self.terms, self._cv_data], "rounds": rounds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["basis"] == [self.terms, self._cv_data]:
            self.rounds = {
                end: {step: Standing(*each) for step, *each in own} for end, own in state["rounds"].items()
            }
