"""A recording's text, from a script, subtitles, a TextGrid, Audacity's labels or Whisper's JSON."""

import html
import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lockstep.decoding import open_text

from ..corpus.formats.timed_labels import without_times
from ..corpus.formats.tree import folded
from ..errors import DataError
from ..text.markup import without_markup
from ..text.vocabulary import normalize

SCRIPTS = (".normalized.txt", ".txt", ".md", ".lab")
TIMED = (".srt", ".vtt", ".ass", ".ssa", ".textgrid", ".json")
_LABEL = re.compile(r"(\d+(?:[.,]\d+)?)\t(\d+(?:[.,]\d+)?)(?:\t(.*))?")
_TIMES = re.compile(r"\s*(?:\d+:)?\d+:\d+[.,]\d+\s*-->\s*(?:\d+:)?\d+:\d+[.,]\d+")
_NOTE = re.compile(r"\[[^\[\]]{,80}\]|【[^【】]{,40}】|[♪♫]")
_NAME = re.compile(r"(?:[-–—]|>>)?\s*(?:((?:[^\W\d_][\w.']* ?){1,3}\d*)(?::(?:\s+|$)|：))?")
_NO_WORDS = {"sil", "sp", "spn", "pau", "<eps>", "<unk>", "<sil>", "<p:>"}


class Cue(NamedTuple):
    """A line of a script, or a subtitle with its times in seconds."""

    text: str
    start: float = math.nan
    end: float = math.nan
    speaker: str = ""
    ends_paragraph: bool = False


def scripts_beside(audio: str, names: Sequence[str], language: str | None, timed_first: bool) -> list[str]:
    """Of the `names` in its folder, the files that may hold a recording's text, the likeliest first."""
    folder, name = os.path.split(audio)
    stem, found = folded(os.path.splitext(name)[0]), list[str]()
    for suffix in TIMED + SCRIPTS if timed_first else SCRIPTS + TIMED:
        plain = [each for each in names if folded(each) in (stem + suffix, folded(name) + suffix)]
        # Downloaders put the language before the suffix.
        pattern = rf"{re.escape(stem)}\.([a-z]{{2}})(-\w+)*{re.escape(suffix)}"
        tagged = {each: match[1] for each in names if (match := re.fullmatch(pattern, folded(each)))}
        fitting = [each for each, code in tagged.items() if language in (None, code)]
        if not found and not plain and len({tagged[each] for each in fitting}) > 1:
            raise DataError(f"{audio} has {' and '.join(fitting)}. Give --language to say which is spoken.")
        found += plain or fitting
    return [os.path.join(folder, each) for each in found]


def read_cues(path: str, encoding: str | None = None) -> list[Cue] | None:
    """None for JSON that is no transcript."""
    with open_text(path, DataError, encoding) as file:
        text = file.read().replace("\ufeff", "").rstrip("\x1a\0")
    suffix = os.path.splitext(path)[1].lower()
    reader: Callable[[str], list[Cue] | None] = _READERS.get(suffix, _plain)
    if suffix == ".txt" and any(map(_TIMES.match, text.splitlines()[:20])):
        reader = _subtitles
    try:
        cues = reader(text)
    except Exception as error:  # The libraries fail in many ways.
        raise DataError(f"{path} cannot be read: {error}. Repair it, or move it away.") from error
    return cues and _spoken(cues)


def cues_of(text: str) -> list[Cue]:
    """Of a transcript that a list has."""
    return _spoken(_lines(text))


def _lines(text: str) -> list[Cue]:
    return [
        Cue(line, ends_paragraph=number == len(lines))
        for paragraph in re.split(r"\n\s*\n", without_markup(text))
        for lines in [paragraph.strip().splitlines()]
        for number, line in enumerate(lines, 1)
    ]


def _plain(text: str) -> list[Cue]:
    # Audacity puts a label's frequencies on a line that starts with a backslash.
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("\\\t")]
    labels = [match for line in lines if (match := _LABEL.fullmatch(line))]
    if len(labels) < len(lines):
        if 2 * len(labels) > len(lines):
            line = next(line for line in lines if not _LABEL.fullmatch(line))
            raise ValueError(f"the line {line[:60]!r} lacks the two times that the other labels have")
        return _lines(without_times(text))
    found = [
        Cue(each[3] or "", float(each[1].replace(",", ".")), float(each[2].replace(",", ".")))
        for each in labels
    ]
    found.sort(key=lambda cue: cue.start)
    following = [*(cue.start for cue in found[1:]), math.inf]  # A point label lasts until the next.
    return [
        cue if cue.end > cue.start else cue._replace(end=end)
        for cue, end in zip(found, following, strict=False)
    ]


def _subtitles(text: str) -> list[Cue]:
    import pysubs2

    for number, line in enumerate(text.splitlines(), 1):
        if "-->" in line and re.search(r"\d:\d", line) and not _TIMES.match(line):
            raise ValueError(f"line {number} has no valid times: {line[:60]!r}")
    kind = "ass" if "[Events]" in text else "srt"
    if text.lstrip().startswith("WEBVTT") or kind == "srt" and not re.search(r"\d:\d\d:\d\d", text):
        # pysubs2 would take notes and the names of cues for text, and drop the names of voices.
        blocks = (re.search(r"(?ms)^[^\n]*-->.*", block) for block in re.split(r"\n\n+", text))
        kind, text = "vtt", "\n\n".join(block[0] for block in blocks if block)
        text = re.sub(r"<v[.\w]* ([^<>]+)>", "\\1\x1f", re.sub(r"</?c[.\w]*>|<[\d:.]+>", "", text))
    cues: list[Cue] = []
    shown = ""
    for event in sorted(pysubs2.SSAFile.from_string(text, kind).get_text_events()):
        voice, _, words = html.unescape(event.plaintext).rpartition("\x1f")
        lines = [line.strip() for line in words.splitlines() if line.strip()]
        # Captions that scroll show each line again, above the next one or for an instant.
        is_repeat = lines[:1] == [shown] and (len(lines) > 1 or event.duration < 50)
        shown = lines[-1] if lines else shown
        said = re.sub(r"(?m)^\([^()]*\)$|\([A-Z ]+\)", "", "\n".join(lines[is_repeat:]))
        if "\x1f" in voice:  # Several voices in one cue.
            said, voice = re.sub("(?m)^.*?\x1f", "", voice + "\x1f") + said, ""
        cues.append(Cue(said, event.start / 1000, event.end / 1000, voice.strip() or event.name))
    return cues


def _textgrid(text: str) -> list[Cue]:
    """Tiers that cover the same times are levels, of which the coarsest is read. Others are speakers."""
    from praatio.utilities.textgrid_io import parseTextgridStr

    tiers = [
        [
            Cue(label, float(start), float(end), tier["name"].removesuffix(" - words"))
            for start, end, label in tier["entries"]
            if label.strip() and label.strip().lower() not in _NO_WORDS
        ]
        for tier in parseTextgridStr(text)["tiers"]
        if tier["class"] == "IntervalTier"
    ]
    taken: list[list[Cue]] = []
    covered: set[int] = set()
    for tier in sorted(filter(None, tiers), key=lambda tier: -sum(len(cue.text) for cue in tier) / len(tier)):
        tenths = {at for cue in tier for at in range(int(cue.start * 10), int(cue.end * 10) + 1)}
        if len(tenths & covered) < len(tenths) / 2:
            taken.append(tier)
            covered |= tenths
    cues = [cue if len(taken) > 1 else cue._replace(speaker="") for tier in taken for cue in tier]
    return sorted(cues, key=lambda cue: cue.start)


def _whisper(text: str) -> list[Cue] | None:
    """As openai-whisper and WhisperX write it, or whisper.cpp, or the pipeline of transformers."""
    found = json.loads(text)
    if isinstance(found, dict):
        found = next((found[key] for key in ("segments", "transcription", "chunks") if key in found), None)
    if not isinstance(found, list) or not all(isinstance(each, dict) and "text" in each for each in found):
        return None

    def times(segment: dict[str, Any]) -> tuple[float, float]:
        if "offsets" in segment:
            return segment["offsets"]["from"] / 1000, segment["offsets"]["to"] / 1000
        start, end = segment.get("timestamp") or (segment["start"], segment["end"])
        return float(start), math.inf if end is None else float(end)

    return [Cue(str(each["text"] or ""), *times(each), str(each.get("speaker") or "")) for each in found]


def _spoken(cues: list[Cue]) -> list[Cue]:
    """Without notes such as [music], the dashes of a dialogue, and the speakers' names before their lines."""
    parsed = [
        [(_NAME.match(line), line) for line in _NOTE.sub("", cue.text).strip().splitlines()] for cue in cues
    ]
    names = Counter(match[1] for lines in parsed for match, _ in lines if match and match[1])
    # A book may begin some of its lines with "Question:", which is read out.
    is_dialogue = names.total() >= len(cues) / 10
    speakers = {
        name for name in names if is_dialogue and names[name] >= 3 or name.isupper() and len(name) > 1
    }
    spoken, speaker = [], ""
    for cue, lines in zip(cues, parsed, strict=True):
        words = []
        for match, line in lines:
            if match and match[1] in speakers:
                speaker, line = match[1].strip() * (len(speakers) > 1), line[match.end() :]
            words += re.sub(r"^\s*(?:[-–—]|>>)(?:\s+|(?=\D))", "", line).split()
        if normalize("".join(words)):
            spoken.append(cue._replace(text=normalize(" ".join(words)), speaker=cue.speaker or speaker))
        elif spoken and cue.ends_paragraph:
            spoken[-1] = spoken[-1]._replace(ends_paragraph=True)
    return spoken


_READERS: dict[str, Callable[[str], list[Cue] | None]] = {
    **dict.fromkeys((".srt", ".vtt", ".ass", ".ssa"), _subtitles),
    ".textgrid": _textgrid,
    ".json": _whisper,
}
