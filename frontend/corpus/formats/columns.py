"""This module infers what a column holds from its values, where no header says so or a name is unclear."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher

import numpy as np
import pyarrow as pa

from ...audio import AUDIO_SUFFIXES, SNDFILE_SUFFIXES
from ...errors import DataError
from . import values
from .fields import as_number
from .paths import seconds_of
from .rows import has_speakers, strings, with_columns
from .values import mostly

logger = logging.getLogger("lockstep.frontend")

_DECIMAL = re.compile(r"\d+[.,]\d+")
_IPA = re.compile("[\u0250-\u02ff]")
#: Media, sites and datasets, in lower case and without separators.
_ORIGINS = re.compile(
    r"(audiobook|podcast|book|movie|film|video|interview|lecture|recording|meeting|call|game)s?"
    r"|news|radio|tv|web|studio|crowd|read|real|human|original|synthetic|tts|asr|manual|unknown|other|tedx?"
    r"|(youtube|bilibili|librivox|wikipedia|commonvoice|librispeech|libritts|ljspeech|voxpopuli|voxceleb"
    r"|gigaspeech|tedlium|aishell|vctk|fleurs|emilia|mls).*|.*(corpus|dataset).*"
)


class Columns:
    """This class names the columns of `rows` of one width. `find` gives the audio file that a cell names."""

    def __init__(self, path: str, rows: list[list[str]], find: Callable[[str], str | None]) -> None:
        self._path, self._rows, self._find = path, rows, find
        self._cells = [[cell.strip() for cell in column] for column in zip(*rows, strict=True)]
        self._known, self._rest = self._audio_and_times()

    def infer(self) -> list[str]:
        """Return the columns' names, or raise if one of them is in doubt."""
        rest, cells = self._rest, self._cells
        if len(rest) == 6 and rest[0] == 1 and self._are_tones_and_counts(*rest[-2:]):
            return self._names({1: "speaker", 2: "language", 3: "text"})  # Bert-VITS2's cleaned list
        if len(rest) == 2 and self._same_words(*rest) and not mostly(cells[rest[0]], values.is_path):
            return self._names({rest[0]: "text", rest[1]: "normalized_text"})  # LJSpeech
        texts = rest
        for could_be_text in (
            lambda at: not mostly(cells[at], str.isdigit),
            lambda at: 2 * len(set(cells[at])) > len(self._rows),
            lambda at: any(" " in value for value in cells[at]),
        ):
            texts = [at for at in texts if could_be_text(at)] or texts
        if len(texts) != 1 or not self._is_surely_text(texts[0]):
            raise self.refusal("its rows do not show which column is the text")
        labels = self._labels(texts[0], surely=True)
        if unknown := [at for at in rest if at != texts[0] and at not in labels]:
            if self._likeliest_text() != texts[0]:
                raise self.refusal("its rows do not show which column is the text")
            raise self.refusal(f"it is not clear what column {unknown[0] + 1} holds")
        return self._names({texts[0]: "text", **labels})

    def refusal(
        self, cause: str, row: str = "Its first row", named: dict[int, str] | None = None
    ) -> DataError:
        """Return an error that shows a row and proposes names. A header may have `named` some columns."""
        if not self._rest:
            return DataError(f"{self._path} has no column of text beside its audio files or ids")
        text = self._likeliest_text()
        likely = {text: "text", **self._labels(text, surely=False)}
        if text + 1 in self._rest and self._same_words(text, text + 1):
            likely[text + 1] = "normalized_text"
        for at in range(len(self._cells) - 1):
            if self._are_times(at, at + 1) and text not in (at, at + 1):
                likely |= {at: "start", at + 1: "end"}
        named = named or {}
        names = [
            named.get(at, "ignore" if name in named.values() else name)
            for at, name in enumerate(self._names(likely))
        ]
        cells = "".join(f"\n  {at}. {cell.strip():.80}" for at, cell in enumerate(self._rows[0], 1))
        return DataError(
            f"{self._path}: {cause}. {row} has these cells:{cells}\n"
            "Name the columns in a header line, or in the recipe. "
            f"Check this proposal: data.columns=[{','.join(names)}]\n"
            "The names are audio, utt, text, speaker, language, emotion, duration, start and end. "
            "ignore skips a column."
        )

    def _names(self, found: dict[int, str]) -> list[str]:
        return [{**self._known, **found}.get(at, "ignore") for at in range(len(self._cells))]

    def _audio_and_times(self) -> tuple[dict[int, str], list[int]]:
        """Return the columns that are plainly audio, ids or durations, and the other filled ones."""
        cells, known = self._cells, {}
        filled = [at for at, column in enumerate(cells) if any(column)]
        paths = [
            at
            for suffixes in (SNDFILE_SUFFIXES, AUDIO_SUFFIXES)
            for at in filled
            if mostly(cells[at], lambda value, suffixes=suffixes: value.lower().endswith(suffixes))
        ]
        rest = [at for at in filled if at not in paths[:1]]
        if paths:
            known[paths[0]] = "audio"
        elif len(rest) > 2 and not self._names_files(rest[0]):
            rest.sort(key=lambda at: not self._names_files(at))
        if rest and (not paths or rest[0] < paths[0] and len(rest) > 1 and values.are_ids(cells[rest[0]])):
            known[rest.pop(0)] = "utt"
        decimals = [at for at in rest if mostly(cells[at], _DECIMAL.fullmatch)][: len(rest) - 1]
        if len(decimals) == 1:  # two may be a start and an end
            known[decimals[0]] = "duration"
            rest.remove(decimals[0])
        return known, sorted(rest)

    def _names_files(self, at: int) -> bool:
        return any(self._find(cell) for cell in self._cells[at][:5] if cell and " " not in cell)

    def _seconds_of(self, name: str) -> float:
        return seconds_of(path) if (path := self._find(name)) else math.nan

    def _are_tones_and_counts(self, tones: int, counts: int) -> bool:
        """Return whether the rows end in phones, their tones, and the count of phones in each character."""
        return values.are_languages(self._cells[2]) and all(
            re.fullmatch(r"[\d ]+", row[tones] + row[counts])
            and len(row[tones].split()) == sum(map(int, row[counts].split()))
            for row in self._rows
        )

    def _are_times(self, first: int, second: int) -> bool:
        starts, ends = self._cells[first], self._cells[second]
        are_decimals = mostly(starts, _DECIMAL.fullmatch, 0.5) and mostly(ends, _DECIMAL.fullmatch, 0.5)
        return are_decimals and all(as_number(a) < as_number(b) for a, b in zip(starts, ends, strict=True))

    def _is_surely_text(self, text: int) -> bool:
        """Return whether a column is the text. Names have spaces too, and Chinese has none."""
        own, others = self._cells[text], [self._cells[at] for at in self._rest if at != text]
        if mostly(own, values.is_path):
            return False
        if not others or not mostly(own, values.is_name):
            return True
        is_repeated = 2 * len(set(own)) <= len(own)
        is_person = mostly(own, values.is_titled) and (is_repeated or values.mean_words(own) >= 2)
        return not is_person and not any(
            values.mean_words(other) > values.mean_words(own)
            or (is_repeated and mostly(other, values.UNSPACED.search))
            for other in others
        )

    def _likeliest_text(self) -> int:
        def likeness(at: int) -> tuple[bool, bool, float, int]:
            column = self._cells[at]
            has_words = not mostly(column, values.is_path) and not mostly(column, values.NUMBER.fullmatch)
            is_prose = mostly(column, values.is_punctuated, 0.5)
            words = 0.5 if mostly(column, values.is_titled) else min(values.mean_words(column), 3)
            return has_words, is_prose, words, len(set(column)) if words < 2 else 0

        return max(self._rest, key=likeness)

    def _labels(self, text: int, surely: bool) -> dict[int, str]:
        """Return the other columns whose values look like a speaker, a language or an emotion."""
        cells, labels = self._cells, dict[int, str]()
        left = [at for at in self._rest if at != text]
        languages = [at for at in left if values.are_languages(cells[at])]
        languages = languages or [at for at in left[1:2] if values.are_languages(cells[at], rare=True)]
        emotions = [at for at in left if values.are_emotions(cells[at])]
        for name, found in (("language", languages[-1:]), ("emotion", emotions[:1])):
            labels |= dict.fromkeys(found, name)
        speakers = [at for at in left if at not in labels and self._is_speaker(at, text, surely)]
        speakers.sort(
            key=lambda at: (
                not surely and not self._is_speaker(at, text, surely=True),
                mostly(cells[at], lambda value: value.lower() in values.GENDERS),
            )
        )
        return labels | dict.fromkeys(speakers[:1], "speaker")

    def _is_speaker(self, at: int, text: int, surely: bool) -> bool:
        (files,) = [self._cells[n] for n, name in self._known.items() if name == self._file_column]
        rows = [row for row in zip(self._cells[at], files, self._cells[text], strict=True) if row[0]]
        names, files, texts = map(list, zip(*rows, strict=True))
        return values.are_speakers(names, files, texts, self._seconds_of, surely)

    @property
    def _file_column(self) -> str:
        return "audio" if "audio" in self._known.values() else "utt"

    def _same_words(self, one: int, other: int) -> bool:
        return same_words(self._cells[one], self._cells[other])


def same_words(one: Sequence[str], other: Sequence[str]) -> bool:
    """Return whether two columns mostly hold one text in two spellings."""
    pairs = [(a.lower()[:200], b.lower()[:200]) for a, b in zip(one, other, strict=True) if a and b][:200]
    alike = (
        a == b or bool(_IPA.search(a)) == bool(_IPA.search(b)) and SequenceMatcher(None, a, b).ratio() > 0.6
        for a, b in pairs
    )
    return 2 * sum(alike) >= len(pairs) > 0


def is_another_layout(pieces: Sequence[str]) -> bool:
    """Return whether a text that surplus separators have cut into `pieces` seems to be several cells."""
    first, second = pieces[0], pieces[1]
    if not first.strip() or not second.strip() or first[-1] == " " or second[0] == " ":
        return False
    if values.is_name(first):  # a speaker before the text
        return second[0].isupper() and not second.isupper() or bool(values.UNSPACED.match(second))
    return values.is_punctuated(first) and (values.is_name(second) or second[:3] == first[:3])


def with_source_as_speaker(table: pa.Table, path: str) -> pa.Table:
    """Take the column for the speakers if no row has one, and if its values look like speakers' names."""
    column = table["maybe_speaker"]
    if column.null_count == len(column) or has_speakers(table):
        return table
    filled = np.flatnonzero(column.is_valid().to_numpy())
    sample = table.select(["maybe_speaker", "path", "text"]).take(filled[:: 1 + len(filled) // values.SAMPLE])
    names, files, texts = sample.to_pydict().values()
    are_origins = any(_ORIGINS.fullmatch(re.sub(r"[\W_]", "", name.lower())) for name in set(names))
    if are_origins or not values.are_speakers(names, files, texts, lambda _: math.nan, surely=False):
        logger.info("%s: the column source, with values such as %.60r, is not read.", path, names[0])
        return table
    logger.warning(
        "%s: the column source, with values such as %.60r, is read as the speaker. If it is none, rename it.",
        *(path, names[0]),
    )
    return with_columns(table, speaker=strings(column.fill_null("").to_pylist()))
