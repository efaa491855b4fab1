"""From scores to a ranking: paired intervals, the rows of the JSON file, and the table."""

import json
import logging
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.executor.files import write_atomically

from ..core.errors import UsageError
from .options import MEASURES

log = logging.getLogger("lockstep.tools")

FORMAT_VERSION = 1
HIGHER_IS_BETTER = ("similarity", "accuracy")
RESAMPLES = 2000
WORST = 10

Row = dict[str, Any]


@dataclass
class Score:
    """What is known about one checkpoint, in values that JSON can hold."""

    checkpoint: str
    step: int | None
    epoch: int | None
    ema: bool
    loss_dict: dict[str, float] = field(default_factory=dict)
    #: Losses can be compared only where this is equal.
    loss_scale: str = ""
    #: By name: `speaker`, perhaps `text`, `prompt` and `heard`, and a (value, weight) for each measure.
    examples: dict[str, dict[str, Any]] = field(default_factory=dict)
    measures: dict[str, float] = field(default_factory=dict)
    ceiling: dict[str, float] = field(default_factory=dict)
    #: By utterance, in base64: FLACs `prompt`, `real`, `vocoded` and `synthesised`, and JPEGs `NAME_mel`.
    audio: dict[str, dict[str, str]] = field(default_factory=dict)
    deleted: bool = False
    #: Like `audio`, for the worst utterances of a checkpoint that was the best so far.
    worst_audio: dict[str, dict[str, str]] = field(default_factory=dict)
    #: The settings that it spoke with, if it spoke.
    synthesis: dict[str, Any] = field(default_factory=dict)

    def value(self, measure: str) -> float:
        values = {**self.loss_dict, **self.measures}
        if measure not in values:
            raise UsageError(
                f"Cannot rank by '{measure}'. Use one of {', '.join([*self.loss_dict, *MEASURES])}."
            )
        return values[measure]


def weighted_mean(pairs: Iterable[Sequence[float]]) -> float:
    values, weights = np.array([*pairs, (0.0, 0.0)]).T
    return float(values @ weights / weights.sum()) if weights.sum() else math.nan


def paired_interval(own: np.ndarray, best: np.ndarray) -> tuple[float, float]:
    """The 95% bootstrap interval of a difference of weighted means, from (N, 2) values and weights of each.

    A resample takes the same examples from both, so that their difficulty cancels.
    """
    sums = np.stack([own.prod(1), own[:, 1], best.prod(1), best[:, 1]], axis=1)
    random, count = np.random.default_rng(0), len(sums)
    draws = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
    totals = np.stack([times @ sums for times in draws])
    low, high = np.quantile(totals[:, 0] / totals[:, 1] - totals[:, 2] / totals[:, 3], [0.025, 0.975])
    return float(low), float(high)


def badness(measure: str, value: float) -> float:
    return math.inf if math.isnan(value) else -value if measure in HIGHER_IS_BETTER else value


def ranked(scores: Iterable[Score], measure: str) -> list[Score]:
    """The best first. The loss breaks ties."""
    return sorted(
        scores, key=lambda s: (badness(measure, s.value(measure)), badness("loss", s.value("loss")))
    )


def rows_of(scores: Sequence[Score], measure: str) -> list[Row]:
    """The objects of the JSON file, in the order of `scores`."""
    order = ranked(scores, measure)
    if len({frozenset(score.examples) for score in scores}) > 1:
        log.warning("These checkpoints were scored on different examples, so their ranking is not paired.")
    places = {id(score): place for place, score in enumerate(order, 1)}
    return [_row(score, places[id(score)], order[0], measure) for score in scores]


def worst_of(score: Score, measure: str) -> list[str]:
    """The names of the examples that are worst by a measure on speech, or else by their loss."""
    key = measure if measure in MEASURES else "loss"
    values = {name: example[key][0] for name, example in sorted(score.examples.items()) if key in example}
    return sorted(values, key=lambda name: -badness(key, values[name]))[:WORST]


def _row(score: Score, place: int, best: Score, measure: str) -> Row:
    return {
        "format_version": FORMAT_VERSION,
        **{
            name: getattr(score, name)
            for name in ("checkpoint", "step", "epoch", "ema", "deleted", "loss_dict")
        },
        "measures": score.measures,
        "ceiling": score.ceiling,
        "synthesis": score.synthesis,
        "rank": place,
        "rank_by": measure,
        "against_best": None if score is best else _against(score, best, measure),
        "per_speaker": _per_speaker(score),
        "worst": [_flat(name, score.examples[name]) for name in worst_of(score, measure)],
        "per_utterance": [_flat(name, example) for name, example in sorted(score.examples.items())],
    }


def _flat(name: str, example: dict[str, Any]) -> Row:
    values = {key: value if isinstance(value, str) else value[0] for key, value in example.items()}
    return {"utt": name, **values, **({"weight": example["loss"][1]} if "loss" in example else {})}


def _per_speaker(score: Score) -> dict[str, Row]:
    groups: dict[str, list[dict[str, Any]]] = {}
    for example in score.examples.values():
        if example["speaker"]:
            groups.setdefault(example["speaker"], []).append(example)
    return {
        speaker: {"utterances": len(group)}
        | {
            key: weighted_mean(pairs)
            for key in ("loss", *score.measures)
            if (pairs := [example[key] for example in group if key in example])
        }
        for speaker, group in sorted(groups.items())
    }


def _against(score: Score, best: Score, measure: str) -> Row:
    difference = score.value(measure) - best.value(measure)
    own, other = ({k: v[measure] for k, v in each.examples.items() if measure in v} for each in (score, best))
    interval = None
    if len(own) > 1 and own.keys() == other.keys() and math.isfinite(difference):
        interval = paired_interval(
            *(np.array([pairs[name] for name in sorted(own)]) for pairs in (own, other))
        )
    significant = None if interval is None else not interval[0] <= 0 <= interval[1]
    return {
        "best": best.checkpoint,
        "difference": difference,
        "interval": interval,
        "significant": significant,
    }


def write_json(path: Path, rows: list[Row]) -> None:
    """Strict JSON: what is not finite becomes null."""
    strict = json.loads(json.dumps(rows), parse_constant=lambda _: None)
    write_atomically({path: json.dumps(strict, indent=1, ensure_ascii=False) + "\n"})


def short_names(paths: Sequence[str]) -> dict[str, str]:
    """Each path without the folders that all share."""
    shared = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
    return {path: os.path.relpath(path, shared) for path in paths}


def table_of(rows: list[Row]) -> list[list[str]]:
    """The cells, with a header, the best checkpoint first, and the ceiling last."""
    rows = sorted(rows, key=lambda row: row["rank"])
    names, measure = short_names([row["checkpoint"] for row in rows]), rows[0]["rank_by"]
    shown = [key for key in ("loss", "perplexity") if key in rows[0]["loss_dict"]]
    shown = list(dict.fromkeys([*shown, *rows[0]["measures"], measure]))
    table = [["#", "checkpoint", "step", *shown, f"{measure} against the best [95% interval]"]]
    for row in rows:
        name = names[row["checkpoint"]] + " (deleted)" * row["deleted"]
        values = _cells({**row["loss_dict"], **row["measures"]}, shown)
        table.append([str(row["rank"]), name, str(row["step"]), *values, _verdict(row["against_best"])])
    ceilings = [row["ceiling"] for row in rows if row["ceiling"]]
    for cells in dict.fromkeys(tuple(_cells(ceiling, shown)) for ceiling in ceilings):
        table.append(["", "recordings through the vocoder", "", *cells, "ceiling"])
    return table


def _cells(values: dict[str, float], shown: list[str]) -> list[str]:
    return [f"{values[key]:.{3 if key in MEASURES else 6}f}" if key in values else "" for key in shown]


def _verdict(against: Row | None) -> str:
    if against is None:
        return "best"
    if against["interval"] is None:
        return f"{against['difference']:+.4f}"
    low, high = against["interval"]
    word = "worse" if against["significant"] else "not told apart"
    return f"{against['difference']:+.4f} [{low:+.4f}, {high:+.4f}] {word}"


def format_table(table: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    left = (1, len(widths) - 1)
    lines = (
        "  ".join(cell.ljust(widths[i]) if i in left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in table
    )
    return "\n".join(line.rstrip() for line in lines)
