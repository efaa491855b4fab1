"""A Score holds what was measured of one checkpoint, as a whole and for each example."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lockstep.executor.checkpoint.selection import signed

from ..core.errors import UsageError
from ..core.metrics import SPEECH_METRICS, base_metric

#: A metric's value on one example, and the weight of that value in a mean.
Weighted = Sequence[float]
#: An example has its `speaker`, perhaps its `text`, `prompt` and `heard`, and a Weighted for each metric.
Example = dict[str, str | Weighted]
#: These are examples by their ids.
Examples = dict[str, Example]


@dataclass
class Score:
    """A Score has only values that JSON can hold. The score cache stores its fields by these names."""

    checkpoint: str
    step: int | None
    epoch: int | None
    ema: bool
    loss_dict: dict[str, float] = field(default_factory=dict)
    #: Losses can be compared only where this is equal.
    loss_scale: str = ""
    examples: Examples = field(default_factory=dict)
    #: The metrics on the checkpoint's speech, and those on the recordings through the same vocoder.
    measures: dict[str, float] = field(default_factory=dict)
    ceiling: dict[str, float] = field(default_factory=dict)
    deleted: bool = False
    #: Whether these are the weights that the others were fine-tuned from.
    baseline: bool = False
    #: The settings that it spoke with, if it spoke.
    synthesis: dict[str, object] = field(default_factory=dict)
    #: The ids in each of several --cv_data, by its name. Its metrics are `NAME/loss` and so on.
    parts: dict[str, list[str]] = field(default_factory=dict)

    @property
    def values(self) -> dict[str, float]:
        return {**self.loss_dict, **self.measures}

    @property
    def is_folder(self) -> bool:
        """Whether `checkpoint` is a folder of WAVs. A model has a loss, or else has spoken."""
        return not (self.loss_dict or self.synthesis)

    def value(self, metric: str) -> float:
        """Return the mean of a metric, or raise a UsageError that lists those which can be ranked by."""
        if metric not in self.values:
            choices = dict.fromkeys([*self.values, *SPEECH_METRICS])
            raise UsageError(f"Cannot rank by '{metric}'. Use one of {', '.join(choices)}.")
        return self.values[metric]

    def per_example(self, metric: str) -> dict[str, Weighted]:
        """Return the metric of each example that has it, sorted by the examples' ids."""
        corpus, _, key = metric.rpartition("/")
        ids = sorted(self.parts.get(corpus, ()) if corpus else self.examples)
        return values_of(self.examples, key, ids)


def lower_is_better(metric: str, value: float) -> float:
    """Return a metric's value with the sign that makes lower better, or infinity if it is not finite."""
    return signed(value, {**SPEECH_METRICS, "accuracy": "max"}.get(base_metric(metric), "min"))


def values_of(examples: Examples, metric: str, ids: Iterable[str] | None = None) -> dict[str, Weighted]:
    """Return the metric of each example that has it, among those with the `ids` or among all."""
    found = {each: examples.get(each, {}).get(metric) for each in (examples if ids is None else ids)}
    return {each: value for each, value in found.items() if value is not None and not isinstance(value, str)}


def weighted_mean(pairs: Iterable[Weighted]) -> float:
    values, weights = np.array([*pairs, (0.0, 0.0)]).T
    return float(values @ weights / weights.sum()) if weights.sum() else math.nan


def means_of(examples: Examples, metrics: Iterable[str]) -> dict[str, float]:
    """Return the mean of each metric. One that no example has is NaN."""
    return {metric: weighted_mean(values_of(examples, metric).values()) for metric in metrics}


def means_by_group(
    examples: Examples, groups: Mapping[str, Sequence[str]], metrics: Collection[str]
) -> dict[str, dict[str, float]]:
    """Return for each named group of ids the means of those metrics that some of its examples have."""
    return {
        name: {
            metric: weighted_mean(values.values())
            for metric in metrics
            if (values := values_of(examples, metric, ids))
        }
        for name, ids in groups.items()
    }


def corpus_means(
    examples: Examples, corpora: Mapping[str, Sequence[str]], metrics: Collection[str]
) -> dict[str, float]:
    """Return the means over the ids of each named CV corpus, under keys such as `me/wer`."""
    means = means_by_group(examples, corpora, metrics)
    return {f"{name}/{metric}": mean for name, own in means.items() for metric, mean in own.items()}


def samples_of(pairs: Iterable[Weighted]) -> list[float]:
    """Return unweighted values that have the weighted mean of `pairs`, and that mean's standard error."""
    if not (pairs := list(pairs)):
        return []
    values, weights = np.array(pairs, dtype=float).T
    mean = values @ weights / weights.sum()
    return (mean + (values - mean) * weights / weights.mean()).tolist()
