"""This module reports what was kept and lost, for the terminal and as a page on which to review it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import jinja2

from .corrections import Correction, Place
from .rows import Row

_FILES_SHOWN = 50
#: The page's script gets these keys of each row.
_COLUMNS = (*Place._fields, "audio", "text", "speaker", "language", "reason", "detail", "is_reviewed")
_MEANINGS = {
    "no_speech": "silence, noise or music",
    "not_in_text": "speech that the script or the subtitles do not have",
    "not_spoken": "text that was not heard",
    "text_differs": "a word is not as the text has it",
    "unsure": "the recogniser was unsure, or invented words",
    "fragment": "the scrap of a sentence whose rest was left out",
    "too_long": "no pause to cut at",
    "two_speakers": "more than one voice",
    "other_speaker": "an unknown voice, or not the one that is named",
    "clipped": "recorded too loud",
    "noisy": "noise or music under the speech",
    "unnatural": "far less natural than the speaker's other clips",
    "deleted": "you dropped it, or deleted its row",
}


class Group(NamedTuple):
    name: str
    meaning: str
    rows: list[Row]

    @property
    def seconds(self) -> float:
        return sum(row["source_end"] - row["source_start"] for row in self.rows if row["audio"])


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


def _groups(rows: Sequence[Row]) -> tuple[list[Group], list[Group]]:
    """Return the kept rows by speaker and the others by reason, with the longest group first."""
    kept, lost = defaultdict[str, list[Row]](list), defaultdict[str, list[Row]](list)
    for row in rows:
        (lost[row["reason"]] if row["reason"] else kept[row["speaker"]]).append(row)
    speakers = [Group(name, "", own) for name, own in kept.items()]
    reasons = [Group(name, _MEANINGS.get(name) or own[0]["detail"], own) for name, own in lost.items()]
    speakers.sort(key=lambda group: -group.seconds)
    reasons.sort(key=lambda group: -group.seconds)
    return speakers, reasons


def summary(rows: Sequence[Row]) -> Iterator[str]:
    speakers, reasons = _groups(rows)
    for title, groups in (("Kept, by speaker", speakers), ("Left out", reasons)):
        if groups:
            yield f"{title}: {clock(sum(group.seconds for group in groups))}"
        for group in groups[:20]:
            amounts = f"{len(group.rows):>7,} {clock(group.seconds):>9}"
            yield f"  {group.name:<16} {amounts}  {group.meaning}".rstrip()


def passed_over_lines(passed_over: dict[str, str], page: Path) -> Iterator[str]:
    for path, why in islice(passed_over.items(), _FILES_SHOWN):
        yield f"Passed over {path}: {why}"
    if len(passed_over) > _FILES_SHOWN:
        yield f"{len(passed_over) - _FILES_SHOWN:,} more files were passed over. {page} names them all."


def _with_certainty(speaker: Group) -> Iterator[tuple[tuple[float, ...], Row]]:
    """Yield a speaker's rows with a key to sort by. Among equals, an odd speaking rate comes first."""
    rates = [
        math.log((len(row["text"]) + 1) / max(row["source_end"] - row["source_start"], 0.01))
        for row in speaker.rows
    ]
    usual = statistics.median(rates)
    for row, rate in zip(speaker.rows, rates, strict=True):
        yield (row.get("is_reviewed", False), -row.get("uncertainty", 0), -abs(rate - usual)), row


def page(
    rows: Sequence[Row],
    corrections: Sequence[Correction],
    notices: Sequence[str],
    passed_over: dict[str, str],
) -> str:
    """Return the page. It lists the kept clips, least certain first, and then the others by their reason."""
    speakers, reasons = _groups(rows)
    ranked = sorted((each for group in speakers for each in _with_certainty(group)), key=lambda each: each[0])
    ordered = [*(row for _, row in ranked), *(row for group in reasons for row in group.rows)]
    columns = {key: [row.get(key, False) for row in ordered] for key in _COLUMNS}
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template("report.html").render(
        speakers=speakers,
        reasons=reasons,
        total=max(sum(group.seconds for group in [*speakers, *reasons]), 1e-9),
        notices=notices,
        passed_over=passed_over,
        clock=clock,
        data={"columns": columns, "applied": [each.time for each in corrections if each.time]},
    )
