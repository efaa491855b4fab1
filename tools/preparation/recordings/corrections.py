"""This module holds the user's corrections, and applies them to the rows of a newly prepared corpus.

A correction names a stretch of a recording, not a row. So it outlasts new names, a new split and a new cut.
"""

import os
import re
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import product
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, JsonValue

from lockstep.frontend.text.markup import UNSPACED

from .rows import Row, speaker_name

#: This is a line of a list.
Fields = dict[str, JsonValue]
#: This is a recording's path with the hash of its sound.
Audio = tuple[str, str]

_SAME_CUT = 0.25  # seconds by which a clip's edge moves if its silence is trimmed
_SAME_SOUND = 0.03  # seconds by which it may move in a file that has changed
_LONGEST = 30.0  # seconds; no clip that can be kept is longer
_TOKEN = re.compile(rf"(?:[{UNSPACED}]|[^\s{UNSPACED}]+)\s*")


class Place(NamedTuple):
    """A place says where a clip was cut from. Its times are seconds in the source's file."""

    source: str
    audio_hash: str
    source_start: float
    source_end: float

    @property
    def audio(self) -> Audio:
        return self.source, self.audio_hash

    def offset(self, other: "Place") -> float:
        return max(abs(self.source_start - other.source_start), abs(self.source_end - other.source_end))

    def overlap(self, other: "Place") -> float:
        return min(self.source_end, other.source_end) - max(self.source_start, other.source_start)


def place_of(row: Row) -> Place:
    return Place(*(row[key] for key in Place._fields))


class Correction(BaseModel):
    """A correction is one line of corrections.jsonl. A later one goes over an earlier one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    #: It is None for a row that the user has added, which `changes` holds whole.
    place: Place | None
    #: These are the clip's text and speaker before the correction.
    text: str = ""
    speaker: str = ""
    #: `kept` leaves the choice between train and cv to the split, and None leaves all to the filters.
    goes_to: Literal["train", "cv", "kept", "rejected"] | None = None
    #: These are the row's new values. None takes a key out.
    changes: Fields = {}
    #: This is when it was made on the page, in UTC and ISO 8601.
    time: str = ""
    #: This is a digest of the line that it was taken from, so that no line is taken twice.
    origin: str = ""


def merged(stored: Sequence[Correction], new: Iterable[Correction]) -> list[Correction]:
    """Add the `new` corrections, each before those made after it, so that files may come in any order."""
    waiting, result = deque(sorted(new, key=lambda each: (not each.time, each.time))), []
    for each in stored:
        while waiting and "" < waiting[0].time < each.time:
            result.append(waiting.popleft())
        result.append(each)
    return [*result, *waiting]


def conflicts(corrections: Sequence[Correction]) -> Iterator[tuple[int, int]]:
    """Yield the indices of a clip's last two texts, if the page and a list gave them independently."""
    by_place = defaultdict(list)
    for at, each in enumerate(corrections):
        if each.place and "text" in each.changes:
            by_place[each.place].append(at)
    for first, second in (own[-2:] for own in by_place.values() if len(own) > 1):
        one, two = corrections[first], corrections[second]
        is_lost = one.changes["text"] not in (one.text, two.text, two.changes["text"])
        if is_lost and bool(one.time) != bool(two.time):
            yield first, second


def new_paths(before: Collection[Audio], known: Iterable[Audio], now: Collection[Audio]) -> dict[Audio, str]:
    """Pair each `known` recording that has gone with one of the same sound that was not there `before`."""
    gone, new = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for source, audio_hash in sorted({*before, *known} - {*now}):
        gone[audio_hash].append(source)
    for source, audio_hash in sorted({*now} - {*before}):
        new[audio_hash].append(source)
    moved: dict[Audio, str] = {}
    for audio_hash, sources in gone.items():
        taken = set()
        for old, path in sorted(product(sources, new[audio_hash]), key=lambda pair: -shared_end(*pair)):
            if (old, audio_hash) not in moved and path not in taken:
                moved[old, audio_hash] = path
                taken.add(path)
    return moved


def shared_end(one: str, other: str) -> int:
    """Return how many characters two paths have in common at their ends."""
    return len(os.path.commonprefix([one[::-1], other[::-1]]))


def updated(corrections: Iterable[Correction], moved: dict[Audio, str]) -> list[Correction]:
    """Return the corrections with their recordings' new paths, and without those that a kill has doubled."""
    result, latest = [], dict[Place | str, Correction]()
    for each in corrections:
        if each.place and each.place.audio in moved:
            each = each.model_copy(update={"place": each.place._replace(source=moved[each.place.audio])})
        if latest.get(subject := each.place or repr(each.changes)) != each:
            result.append(each)
            latest[subject] = each
    return result


def added_rows(corrections: Iterable[Correction]) -> list[Correction]:
    """Return the corrections that each stand for a row which the user has added and not deleted again."""
    latest = {repr(each.changes): each for each in corrections if each.place is None}
    return [each for each in latest.values() if each.goes_to != "rejected"]


class Clips:
    """This index finds the rows that lie at a place."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows: dict[Audio | str, list[Row]] = defaultdict(list)
        for row in sorted((row for row in rows if row["audio"]), key=lambda row: row["source_start"]):
            self._rows[place_of(row).audio].append(row)
            self._rows[row["source"]].append(row)

    def of(self, audio: Audio | str) -> list[Row]:
        """Return the rows of a recording, or of a path whatever its sound."""
        return self._rows.get(audio, [])

    def at(self, place: Place, audio: Audio | str) -> list[Row]:
        """Return the rows that share speech with a place, with the best fit first."""
        rows = self.of(audio)
        first, stop = (
            bisect_left(rows, time, key=lambda row: row["source_start"])
            for time in (place.source_start - _LONGEST, place.source_end)
        )
        found = [row for row in rows[first:stop] if _shares_speech(place, place_of(row))]
        return sorted(found, key=lambda row: place.offset(place_of(row)))


def _shares_speech(one: Place, other: Place) -> bool:
    return one.overlap(other) > min(_SAME_CUT, one.overlap(one) / 2, other.overlap(other) / 2)


def apply(corrections: Sequence[Correction], rows: Sequence[Row], max_seconds: float) -> dict[int, str]:
    """Change the rows as the corrections say. Return why each that cannot be applied cannot, by its index."""
    clips, refusals = Clips(rows), {}
    for number, each in enumerate(corrections):
        if each.place and (why := _apply(each, each.place, clips, max_seconds)):
            refusals[number] = why
    return refusals


def _apply(correction: Correction, place: Place, clips: Clips, max_seconds: float) -> str:
    if not clips.of(place.source):
        return "its recording is not among the sources, or gave no clips"
    if clips.of(place.audio):
        rows = clips.at(place, place.audio)
    else:
        rows = [
            row
            for row in clips.at(place, place.source)
            if place.offset(place_of(row)) <= _SAME_SOUND and row["text"] == correction.text
        ]
        if not rows:
            return "its recording has changed"
    if not rows or place.offset(place_of(rows[0])) > _SAME_CUT:
        return _apply_to_new_cut(correction, place, sorted(rows, key=lambda row: row["source_start"]))
    row = rows[0]
    if row["reason"] and correction.goes_to in ("train", "cv", "kept"):
        if row["source_end"] - row["source_start"] > max_seconds:
            return "its clip is longer than --max_seconds"
        speaker = row["speaker"] or _likeliest_speaker(correction, clips.of(place_of(row).audio))
        text = row["text"] if "text" in row.get("changes", {}) else correction.text
        row.update(reason="", detail="", text=text, speaker=speaker or speaker_name(row["label"]))
    _change(row, correction.goes_to, correction.changes)
    row["is_reviewed"] = True
    return ""


def _likeliest_speaker(correction: Correction, rows: Iterable[Row]) -> str:
    """Return a name for a clip that the filters rejected before the voices were named."""
    names = Counter(row["speaker"] for row in rows if not row["reason"])
    if correction.speaker in names or not names:
        return correction.speaker
    return names.most_common(1)[0][0]


def _change(row: Row, goes_to: str | None, changes: Fields) -> None:
    row["changes"] = row.get("changes", {}) | changes
    row.update({key: str(changes[key] or "") for key in ("text", "speaker") if key in changes})
    if goes_to in ("train", "cv"):
        row["held_out"] = goes_to == "cv"
    elif goes_to == "rejected" and not row["reason"]:
        row.update(reason="deleted", detail="you deleted it")


def _apply_to_new_cut(correction: Correction, place: Place, rows: Sequence[Row]) -> str:
    """Apply a correction whose clip is now several, or a part of a longer one."""
    if correction.goes_to == "rejected":
        for row in rows:
            _change(row, "rejected", {})
        return ""
    refusal = "its recording is now cut in another way"
    others = {key: value for key, value in correction.changes.items() if key != "text"}
    if not rows or any(row["reason"] for row in rows) or others.keys() - {"speaker", "language", "emotion"}:
        return refusal
    first, last = rows[0]["source_start"], rows[-1]["source_end"]
    is_inside = first >= place.source_start - _SAME_CUT and last <= place.source_end + _SAME_CUT
    if not is_inside and (others or correction.goes_to in ("train", "cv")):
        return refusal
    edited = str(correction.changes.get("text", correction.text))
    if (texts := _patched([row["text"] for row in rows], correction.text, edited)) is None:
        return refusal
    for row, text in zip(rows, texts, strict=True):
        _change(row, correction.goes_to, others | {"text": text})
    return ""


def _patched(texts: Sequence[str], before: str, after: str) -> list[str] | None:
    """Make the edit from `before` to `after` in consecutive texts. Return None if its place is unsure."""
    tokens = [(number, token) for number, text in enumerate(texts) for token in _TOKEN.findall(f"{text} ")]
    written = _TOKEN.findall(f"{after} ")
    whole, old, new = (
        [token.strip() for token in each]
        for each in ([token for _, token in tokens], _TOKEN.findall(before), written)
    )
    if len(starts := list(_occurrences(old, whole))) != 1:
        return list(texts) if new == whole else None
    owners = [number for number, _ in tokens]
    for tag, first, stop, new_first, new_stop in reversed(
        SequenceMatcher(None, old, new, False).get_opcodes()
    ):
        if tag == "equal":
            continue
        # New words between two old ones need both of those in one clip.
        around = range(first, stop) or range(max(first - 1, 0), min(first + 1, len(old)))
        if len(clips := {owners[starts[0] + at] for at in around}) != 1:
            return None
        tokens[starts[0] + first : starts[0] + stop] = product(clips, written[new_first:new_stop])
    patched = ["".join(token for owner, token in tokens if owner == at).strip() for at in range(len(texts))]
    return patched if all(patched) else None


def _occurrences(part: list[str], whole: list[str]) -> Iterator[int]:
    return (at for at in range(len(whole)) if part and whole[at : at + len(part)] == part)
