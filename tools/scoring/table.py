"""This module shows a ranking as a table, with sentences that sum it up."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ..core.metrics import SPEECH_METRICS, base_metric
from ..core.runs import named
from .ranking import Comparison, Row, outcome

_MOST_NAMED = 4  # The tied checkpoints that a sentence names.


def summary_of(rows: Sequence[Row]) -> str:
    """Return the table and the conclusions that `lockstep score` prints."""
    lines = [format_table(table_of(rows))]
    if settings := settings_table(rows):
        lines += ["", format_table(settings, left=range(len(settings[0]))), ""]
    return "\n".join([*lines, *conclusions(rows, names_of(rows))])


def short_names(paths: Sequence[str]) -> dict[str, str]:
    """Return each path without the folders that all of them share."""
    shared = os.path.commonpath([os.path.abspath(named(Path(path)).parent) for path in paths])
    return {path: os.path.relpath(named(Path(path)), shared) for path in paths}


def names_of(rows: Sequence[Row]) -> dict[str, str]:
    """Return the name that the table, the page and the conclusions give each checkpoint."""
    names = short_names([row["checkpoint"] for row in rows if not row["baseline"]] or ["."])
    return names | {
        row["checkpoint"]: f"pretrained {Path(row['checkpoint']).name}" for row in rows if row["baseline"]
    }


def table_of(rows: Sequence[Row]) -> list[list[str]]:
    """Return the table's cells: a header, the checkpoints from the best one down, and the ceiling."""
    rows = sorted(rows, key=lambda row: row["rank"])
    names, metric = names_of(rows), rows[0]["rank_by"]
    shown: list[str] = [key for key in ("loss", "perplexity") if key in rows[0]["loss_dict"]]
    shown += [key for key in rows[0]["loss_dict"] if key.endswith("/loss")]
    shown = list(dict.fromkeys([*shown, *rows[0]["measures"], metric]))
    has_baseline = any(row["against_baseline"] for row in rows)
    rival = "the pretrained" if has_baseline else "the best"
    kind = "system" if any(row["wavs"] for row in rows) else "checkpoint"
    table = [["#", kind, "step", *shown, f"{metric} against {rival} [95% interval]"]]
    for row in rows:
        name = names[row["checkpoint"]] + (" (deleted)" if row["deleted"] else "")
        step = "" if row["step"] is None or row["baseline"] else str(row["step"])
        values = _cells({**row["loss_dict"], **row["measures"]}, shown)
        table.append([str(row["rank"]), name, step, *values, _comparison_cell(row, has_baseline)])
    ceilings = [row["ceiling"] for row in rows if row["ceiling"]]
    for cells in dict.fromkeys(tuple(_cells(ceiling, shown)) for ceiling in ceilings):
        table.append(["", "recordings through the vocoder", "", *cells, "ceiling"])
    has_steps = any(cells[2] for cells in table[1:])
    return table if has_steps else [cells[:2] + cells[3:] for cells in table]


def settings_table(rows: Sequence[Row]) -> list[list[str]]:
    """Return a header and a line for each setting in which the runs differ, or nothing if there is none.

    Each run has a column, under the name of its best checkpoint.
    """
    names, order = names_of(rows), sorted(rows, key=lambda row: row["rank"])
    runs = {names[row["checkpoint"]]: row["settings"] for row in order if row["settings"] is not None}
    keys = dict.fromkeys(key for settings in runs.values() for key in settings)
    lines = [
        [key, *(_setting_cell(own[key]) if key in own else "-" for own in runs.values())] for key in keys
    ]
    return [["differing setting", *runs], *lines] if lines else []


def _setting_cell(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cells(values: Mapping[str, float], shown: Sequence[str]) -> list[str]:
    digits = {key: 3 if base_metric(key) in SPEECH_METRICS else 6 for key in shown}
    digits |= {key: 5 for key in shown if base_metric(key) == "seed_wer"}  # As the benchmark prints it.
    return [f"{values[key]:.{digits[key]}f}" if key in values else "" for key in shown]


def _comparison_cell(row: Row, has_baseline: bool) -> str:
    metric = row["rank_by"]
    comparison = (row["against_baseline"] or {}).get(metric) if has_baseline else row["against_best"]
    if comparison is None:
        return "baseline" if has_baseline else "best"
    return _difference(comparison) + (f" {outcome(metric, comparison)}" if comparison["interval"] else "")


def _difference(comparison: Comparison) -> str:
    interval = " [{:+.4f}, {:+.4f}]".format(*comparison["interval"]) if comparison["interval"] else ""
    return f"{comparison['difference']:+.4f}{interval}"


def format_table(table: Sequence[Sequence[str]], left: Collection[int] = ()) -> str:
    """Align the cells in columns, to the right but for those in `left`: by default the second and last."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    left = left or (1, len(widths) - 1)
    lines = (
        "  ".join(cell.ljust(widths[i]) if i in left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in table
    )
    return "\n".join(line.rstrip() for line in lines)


def conclusions(rows: Sequence[Row], names: Mapping[str, str]) -> list[str]:
    """Say whether the loss has decided, and whether the best run beats the second, and its own source."""
    rows = sorted(rows, key=lambda row: row["rank"])
    metric, sentences = rows[0]["rank_by"], []
    if tied := [row for row in rows if row["against_best"] and row["against_best"]["decided_by_loss"]]:
        listed = [names[row["checkpoint"]] for row in (rows[0], *tied)]
        if len(listed) > _MOST_NAMED:
            listed[_MOST_NAMED:] = ["..."]
        sentences.append(
            f"The {metric} of {', '.join(listed)} shows no significant difference, so the loss has decided."
        )
    folders = {row["checkpoint"] for row in rows if row["wavs"]}
    for row in rows:
        if against := row["against_second"]:
            best, second = (
                f"The best run ({names[row['checkpoint']]})",
                f"the second ({names[against['second']]})",
            )
            if folders:
                best, second = names[row["checkpoint"]], names[against["second"]]
            sentences.append(_sentence(best, second, metric, {metric: against, **against["other_metrics"]}))
    for is_folder, kind in ((True, "folder"), (False, "fine-tune")):
        for row in rows:
            if (comparisons := row["against_baseline"]) and row["wavs"] == is_folder:
                subject = f"The {kind} {names[row['checkpoint']]}"
                sentences.append(_sentence(subject, "the pretrained model", metric, comparisons))
                break
    return sentences


def _relation(metric: str, comparison: Comparison) -> str:
    if comparison["interval"] is None:
        return "has no paired comparison with"
    word = outcome(metric, comparison)
    return f"is {word} than" if comparison["significant"] else f"shows {word} from"


def _sentence(subject: str, rival: str, metric: str, comparisons: Mapping[str, Comparison]) -> str:
    outcomes = {each: outcome(each, comparison) for each, comparison in comparisons.items()}
    del outcomes[metric]
    first = comparisons[metric]
    sentence = f"{subject} {_relation(metric, first)} {rival} by {metric} ({_difference(first)})"
    others = {word: [each for each in outcomes if outcomes[each] == word] for word in ("better", "worse")}
    rest = " and ".join(f"{word} by {', '.join(own)}" for word, own in others.items() if own)
    return f"{sentence}; it is {rest}." if rest else f"{sentence}."
