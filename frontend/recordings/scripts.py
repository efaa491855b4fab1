"""This module reads a recording's text from a script, subtitles, a TextGrid, labels or Whisper's JSON."""

import json
import math
import os
import re
import unicodedata
from collections.abc import Callable, Collection
from itertools import chain
from typing import Any

from lockstep.decoding import open_text

from ..corpus.formats.timed_labels import without_times
from ..errors import DataError
from ..text.languages import word_set
from ..text.markup import split_at, without_markup
from ..text.vocabulary import clean_text
from .cues import Cue, space_between
from .labels import parse_line, speakers_among
from .subtitles import are_subtitles, read_subtitles
from .tags import is_tag, without_tags

# A spreadsheet may have saved Audacity's labels with quotes, or with another mark in place of the tabs.
_LABELS = [
    re.compile(rf'"?({time})"?{mark}"?({time})"?(?:{mark}(?:"((?:[^"]|"")*)"|(.*)))?')
    for mark, time in (("[\t;]", r"\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?"), (",", r"\d+\.\d+(?:[eE][-+]?\d+)?"))
]
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\0\x1a\ufeff]")
_SOUND = r"(?i:laugh|chuckl|applau|music|sigh|cough|gasp|inaudible|crosstalk)\w*"
_NOTE = re.compile(
    r"\[[^\[\]]{,80}\]|【[^【】]{,40}】|[♪♫]|<(?:unk|sil|eps)>"
    rf"|\((?:\w+ )?{_SOUND}(?: \w+)?\)|\*{_SOUND}\*"
)
#: Subtitles have these notes too. Capitals in brackets inside a line are an abbreviation.
_CAPTION_NOTE = re.compile(r"^\([^()]*\)$|^\([A-Z ]+\)|(?<=[.!?] )\([A-Z ]+\)|\([A-Z]+ [A-Z ]+\)")
_LIGATURE = re.compile("[\ufb00-\ufb06]")
_NEXT_CUE = 0.2  # seconds, within which a subtitle may go on with a broken word
_NO_WORDS = {"sil", "sp", "spn", "pau", "<eps>", "<unk>", "<sil>", "<p:>"}
_BROKEN = re.compile(
    r"(?<![^\W\d_])([^\W\d_]+)([-‐\xad¬])[ \t]*\n"
    r"(?:\s*\d{1,4}[ \t]*\n)?\s*"  # A page may end there, with its number.
    r"([^\W\d_]+)(?=(-?))"
)
_WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*")
_CONJUNCTIONS = {"and", "or", "und", "oder", "bzw", "och", "og"}  # as in "pre- and post-war"
_KEEPING = word_set("self well half twenty thirty forty fifty sixty seventy eighty ninety")
_ENDINGS = {"ish", "less", "ness"}


def read_cues(path: str, encoding: str | None = None, tags: Collection[str] = ()) -> list[Cue] | None:
    """Return the spoken words of a file, or None for JSON that is no transcript. `tags` are no notes."""
    with open_text(path, DataError, encoding) as file:
        text = _INVISIBLE.sub("", file.read()).replace("\xa0", " ")
    reader = _READERS.get(os.path.splitext(path)[1].lower()) or (
        read_subtitles if are_subtitles(text) else _plain
    )
    try:
        cues = reader(text)
    except Exception as error:  # The libraries fail in many ways.
        raise DataError(f"{path} cannot be read: {error}. Repair it, or move it away.") from error
    return cues and _spoken(cues, tags)


def cues_of(text: str, tags: Collection[str] = ()) -> list[Cue]:
    """Return the spoken words of a transcript that a list has."""
    return _spoken(_lines(text), tags)


def _without_markup(text: str) -> str:
    if not re.search(r"(?i)<(?:p|div|body|h[1-6])[ >]", text):  # Outside a web page, it is a model's tag.
        text = re.sub("<(/?strong)>", r"&lt;\1&gt;", text)
    return without_markup(_LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text))


def _lines(text: str) -> list[Cue]:
    return [
        Cue(line, ends_paragraph=number == len(lines))
        for paragraph in re.split(r"\n\s*\n", without_line_hyphens(_without_markup(text)))
        for lines in [paragraph.strip().splitlines()]
        for number, line in enumerate(lines, 1)
    ]


def _plain(text: str) -> list[Cue]:
    # Audacity puts a label's frequencies on a line that starts with a backslash.
    lines = [
        line.strip() for line in text.splitlines() if line.strip() and not re.match(r'"?\\"?[\t;,]', line)
    ]
    matches = [next(filter(None, (label.fullmatch(line) for label in _LABELS)), None) for line in lines]
    if len(labels := list(filter(None, matches))) < len(lines):
        if 2 * len(labels) > len(lines):
            line = lines[matches.index(None)]
            raise ValueError(f"the line {line[:60]!r} lacks the two times that the other labels have")
        return _lines(without_times(text))
    found = [
        Cue(plain or quoted.replace('""', '"'), float(start.replace(",", ".")), float(end.replace(",", ".")))
        for start, end, quoted, plain in (each.groups("") for each in labels)
    ]
    found.sort(key=lambda cue: cue.start)
    following = [*(cue.start for cue in found[1:]), math.inf]  # A point label lasts until the next.
    return [
        cue if cue.end > cue.start else cue._replace(end=end)
        for cue, end in zip(found, following, strict=False)
    ]


def _textgrid(text: str) -> list[Cue]:
    """Read the coarsest of the tiers that cover the same times. Tiers with other times are speakers."""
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
    """Read the JSON of openai-whisper, WhisperX, whisper.cpp or the pipeline of transformers."""
    found = json.loads(text)
    if isinstance(found, dict):
        found = next((found[key] for key in ("segments", "transcription", "chunks") if key in found), None)
    if not isinstance(found, list) or not any(isinstance(each, dict) and "text" in each for each in found):
        return [] if found == [] else None
    cues = []
    for number, segment in enumerate(found, 1):
        try:
            words = _without_markup(str(segment["text"] or ""))
            cues.append(Cue(words, *_times(segment), str(segment.get("speaker") or "")))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"its segment {number} lacks a text, a start or an end ({error})") from None
    return cues


def _times(segment: dict[str, Any]) -> tuple[float, float]:
    if "offsets" in segment:
        return segment["offsets"]["from"] / 1000, segment["offsets"]["to"] / 1000
    start, end = segment.get("timestamp") or (segment["start"], segment["end"])
    start, end = float(start), math.inf if end is None else float(end)
    if not math.isfinite(start) or math.isnan(end):
        raise ValueError(f"its times are {start} and {end}")
    return start, end


def _spoken(cues: list[Cue], tags: Collection[str]) -> list[Cue]:
    """Take out notes such as [music], the dashes of a dialogue, and speakers' names before their lines."""
    in_clip = len(cues) == 1 and not cues[0].is_timed
    parsed = [
        [parse_line(line, cue.is_timed or in_clip) for line in _unwrapped(cue.text).splitlines()]
        for cue in cues
    ]
    # "[laugh]: Hello" looks like a name before its line.
    sounds = {tag[1:-1] for tag in tags if any(f"{tag}:" in cue.text for cue in cues)}
    speakers = speakers_among(list(chain(*parsed)), cues) - sounds
    spoken, speaker = list[Cue](), ""
    for cue, lines in zip(cues, parsed, strict=True):
        text = ""
        for line in lines:
            if line.speaker in speakers:
                speaker = line.speaker if len(speakers) > 1 else ""
            words = line.whole
            if line.speaker in speakers or line.speaker in sounds:  # Tags before the colon stay.
                words = " ".join([*split_at(tags, line.whole.removesuffix(line.words))[1::2], line.words])
            words = _NOTE.sub(
                lambda note: note[0] * (note[0] in tags or is_tag(note[0], in_clip)), words
            ).strip()
            words = _CAPTION_NOTE.sub("", words) if cue.is_timed else words
            text += space_between(text, words) + words
        if spoken and cue.start - spoken[-1].end < _NEXT_CUE and text[:1].islower():
            spoken[-1], text = _mended(spoken[-1], text)
        # A tag with no word beside it has no clip to go with.
        if without_tags(text := clean_text(text)):
            spoken.append(cue._replace(text=text, speaker=cue.speaker or speaker))
        elif spoken and cue.ends_paragraph:
            spoken[-1] = spoken[-1]._replace(ends_paragraph=True)
    return spoken


def _mended(cue: Cue, following: str) -> tuple[Cue, str]:
    """Complete a word that is broken at a subtitle's end. Return the cue, and the rest of the next text."""
    if not re.search(r"[^\W\d_]{2}-$", cue.text):
        return cue, following
    end, _, rest = following.partition(" ")
    return cue._replace(text=without_line_hyphens(f"{cue.text}\n{end}")), rest


def _unwrapped(text: str) -> str:
    """Return a cue's text with its broken words joined, and each note in brackets on one line."""
    text = re.sub(r"\[[^\[\]]*\]|\([^()]*\)", lambda note: note[0].replace("\n", " "), text)
    return without_line_hyphens(text) if "\n" in text else text


_READERS: dict[str, Callable[[str], list[Cue] | None]] = {
    **dict.fromkeys((".srt", ".vtt", ".ass", ".ssa", ".sbv"), read_subtitles),
    ".textgrid": _textgrid,
    ".json": _whisper,
}


def without_line_hyphens(text: str) -> str:
    """Return the text with each broken word whole. The hyphen stays where it seems to belong to the word."""
    words = set(_WORD.findall(text.lower())) if _BROKEN.search(text) else set()

    def joined(match: re.Match[str]) -> str:
        first, mark, rest, goes_on = match.groups()
        if mark in "\xad¬" or (first + rest).lower() in words:
            return first + rest
        if rest[0].isupper() and not first.isupper():  # It is Anglo-Saxon, or a speaker who broke off.
            return f"{first}-{rest}" if first[0].isupper() and match[0].count("\n") == 1 else match[0]
        if rest in _CONJUNCTIONS:
            return f"{first}- {rest}"
        is_chain = goes_on or text[match.start() - 1 : match.start()] == "-"
        is_compound = f"{first}-{rest}".lower() in words or first.lower() in _KEEPING and rest not in _ENDINGS
        return f"{first}-{rest}" if is_chain or is_compound or len(first) == 1 else first + rest

    return _BROKEN.sub(joined, text)
