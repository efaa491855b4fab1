"""This module ranks scores and compares them in pairs. Its rows are what `lockstep score --out` writes."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from lockstep.executor.checkpoint import selection
from lockstep.executor.files import write_atomically

from ..core.metrics import SPEECH_METRICS, base_metric
from ..core.runs import Info
from .run_settings import Settings, differing_settings, run_key
from .scores import Example, Score, Weighted, lower_is_better, means_by_group, samples_of

log = logging.getLogger("lockstep.tools")

FORMAT_VERSION = 1
WORST = 10

#: An example as a row shows it: its id as `utt`, its texts, and the plain value of each metric.
ExampleRow = dict[str, str | float]


class Comparison(TypedDict):
    """A Comparison holds the difference of two means. Only paired examples give it a 95% interval."""

    difference: float
    interval: tuple[float, float] | None
    significant: bool | None


class ComparisonWithBest(Comparison):
    best: str
    decided_by_loss: bool


class ComparisonWithSecond(Comparison):
    second: str
    other_metrics: dict[str, Comparison]


class Row(TypedDict):
    """A Row describes one checkpoint or folder of WAVs in a ranking. docs/scoring.md explains its keys."""

    format_version: int
    checkpoint: str
    step: int | None
    epoch: int | None
    ema: bool
    deleted: bool
    baseline: bool
    wavs: bool
    loss_dict: dict[str, float]
    measures: dict[str, float]
    ceiling: dict[str, float]
    synthesis: dict[str, object]
    rank: int
    rank_by: str
    against_best: ComparisonWithBest | None
    against_baseline: dict[str, Comparison] | None
    #: These three have values only among several runs, and only for the best checkpoint of a run.
    run_rank: int | None
    settings: Settings | None
    against_second: ComparisonWithSecond | None
    per_speaker: dict[str, dict[str, float]]
    worst: list[ExampleRow]
    per_utterance: list[ExampleRow]


def ranked(scores: Sequence[Score], metric: str) -> list[Score]:
    """Return the scores with the best first. The loss decides between tied metrics on speech."""
    results, is_noisy = {}, _loss_breaks_ties(scores, metric)
    for number, score in enumerate(scores):
        value = lower_is_better(metric, score.value(metric))
        loss = lower_is_better("loss", score.loss_dict.get("loss", 0.0))
        samples = samples_of(score.per_example(metric).values()) if is_noisy and value < math.inf else []
        results[number] = selection.Result(value, loss, samples)
    # It is strict, since no checkpoint may come before one that the table calls better.
    return [scores[number] for number in selection.ranked(results, strict=True)]


def _loss_breaks_ties(scores: Sequence[Score], metric: str) -> bool:
    has_losses = all(score.loss_dict for score in scores) and len({each.loss_scale for each in scores}) == 1
    return has_losses and base_metric(metric) in SPEECH_METRICS


def compared(difference: float, own: Mapping[str, Weighted], other: Mapping[str, Weighted]) -> Comparison:
    """Give a difference its interval. Pairing the examples by their ids cancels each one's difficulty."""
    if len(own) < 2 or own.keys() != other.keys() or not math.isfinite(difference):
        return Comparison(difference=difference, interval=None, significant=None)
    own_samples, other_samples = (samples_of(each[key] for key in sorted(own)) for each in (own, other))
    margin = selection.margin_of_error(own_samples, other_samples)
    interval = difference - margin, difference + margin
    return Comparison(difference=difference, interval=interval, significant=abs(difference) > margin)


def outcome(metric: str, comparison: Comparison) -> str:
    """Return `better`, `worse` or `no significant difference`."""
    if not comparison["significant"]:
        return "no significant difference"
    return "better" if lower_is_better(metric, comparison["difference"]) < 0 else "worse"


def _against(score: Score, other: Score, metric: str) -> Comparison:
    difference = score.value(metric) - other.value(metric)
    return compared(difference, score.per_example(metric), other.per_example(metric))


def rows_of(scores: Sequence[Score], metric: str, infos: Mapping[str, Info] | None = None) -> list[Row]:
    """Rank the scores by `metric`, and return their rows in the order of `scores`.

    With the checkpoints' YAMLs as `infos`, their runs are compared too.
    """
    order = ranked(scores, metric)
    if len({frozenset(score.examples) for score in scores}) > 1:
        log.warning("These checkpoints were scored on different examples, so their ranking is not paired.")
    places = {id(score): place for place, score in enumerate(order, 1)}
    baseline = next((score for score in scores if score.baseline), None)
    rows = [_row(score, places[id(score)], metric) for score in scores]
    for score, row in zip(scores, rows, strict=True):
        if score is not (best := order[0]):
            against = _against(score, best, metric)
            is_tied = _loss_breaks_ties(scores, metric) and outcome(metric, against) != "worse"
            by_loss = is_tied and score.value("loss") > best.value("loss")
            row["against_best"] = {"best": best.checkpoint, **against, "decided_by_loss": by_loss}
        if baseline is not None and score is not baseline:
            names = _shared_metrics(score, baseline)
            row["against_baseline"] = {name: _against(score, baseline, name) for name in (metric, *names)}
    if infos is not None:
        _compare_runs(order, {row["checkpoint"]: row for row in rows}, metric, infos)
    return rows


def _compare_runs(
    order: Sequence[Score], rows: Mapping[str, Row], metric: str, infos: Mapping[str, Info]
) -> None:
    """Fill in the keys by which runs are compared. A run goes by its first checkpoint in `order`."""
    runs: dict[object, Score] = {}
    for score in order:
        if not score.baseline:
            runs.setdefault(run_key(Path(score.checkpoint), infos[score.checkpoint]), score)
    if len(runs) < 2:
        return
    settings = differing_settings([infos[score.checkpoint] for score in runs.values()])
    for place, (score, own) in enumerate(zip(runs.values(), settings, strict=True), 1):
        rows[score.checkpoint].update({"run_rank": place, "settings": own})
    best, second, *_ = runs.values()
    others = {name: _against(best, second, name) for name in _shared_metrics(best, second) if name != metric}
    against = _against(best, second, metric)
    rows[best.checkpoint]["against_second"] = {
        "second": second.checkpoint,
        **against,
        "other_metrics": others,
    }


def _shared_metrics(score: Score, other: Score) -> list[str]:
    """Return the metrics on speech that both have, and the losses too if those are on one scale."""
    names = list(score.measures)
    if score.loss_scale == other.loss_scale:
        names += ["loss", *(f"{corpus}/loss" for corpus in score.parts)]
    return [name for name in names if name in score.values and name in other.values]


def worst_of(score: Score, metric: str, count: int = WORST) -> list[str]:
    """Return the ids of the examples that are worst by a metric on speech, or else by their loss."""
    key = metric if base_metric(metric) in SPEECH_METRICS else "loss"
    values = score.per_example(key)
    return sorted(values, key=lambda utt: -lower_is_better(key, values[utt][0]))[:count]


def _row(score: Score, place: int, metric: str) -> Row:
    return Row(
        format_version=FORMAT_VERSION,
        checkpoint=score.checkpoint,
        step=score.step,
        epoch=score.epoch,
        ema=score.ema,
        deleted=score.deleted,
        baseline=score.baseline,
        wavs=score.is_folder,
        loss_dict=score.loss_dict,
        measures=score.measures,
        ceiling=score.ceiling,
        synthesis=score.synthesis,
        rank=place,
        rank_by=metric,
        against_best=None,
        against_baseline=None,
        run_rank=None,
        settings=None,
        against_second=None,
        per_speaker=_per_speaker(score),
        worst=[_example_row(utt, score.examples[utt]) for utt in worst_of(score, metric)],
        per_utterance=[_example_row(utt, example) for utt, example in sorted(score.examples.items())],
    )


def _example_row(utt: str, example: Example) -> ExampleRow:
    row: ExampleRow = {"utt": utt}
    row |= {key: value if isinstance(value, str) else value[0] for key, value in example.items()}
    if "loss" in example:
        row["weight"] = example["loss"][1]
    return row


def _per_speaker(score: Score) -> dict[str, dict[str, float]]:
    groups: dict[str, list[str]] = {}
    for utt, example in score.examples.items():
        if speaker := example["speaker"]:
            groups.setdefault(str(speaker), []).append(utt)
    means = means_by_group(score.examples, groups, ["loss", *score.measures])
    return {speaker: {"utterances": len(groups[speaker]), **means[speaker]} for speaker in sorted(groups)}


def write_json(path: Path, rows: Sequence[Row]) -> None:
    """Write the rows as strict JSON, in which what is not finite becomes null."""
    strict = json.loads(json.dumps(rows), parse_constant=lambda _: None)
    write_atomically({path: json.dumps(strict, indent=1, ensure_ascii=False) + "\n"})
