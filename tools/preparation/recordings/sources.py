"""This module finds what the SOURCE arguments stand for: recordings, each with its track and its text."""

import functools
import json
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

import numpy as np
import xxhash

from lockstep.executor.files import write_atomically
from lockstep.frontend.audio import AUDIO_SUFFIXES, MAX_SECONDS, SNDFILE_SUFFIXES, stream, tracks
from lockstep.frontend.cache import digest
from lockstep.frontend.copies import SHARDS, fetch_on_demand, names_in
from lockstep.frontend.corpus.clips import Clip, ShardBuffer, clips_of
from lockstep.frontend.corpus.config import DataConfig
from lockstep.frontend.corpus.formats import shard_index
from lockstep.frontend.corpus.formats.detection import read_source
from lockstep.frontend.corpus.formats.source import CorpusSource, Tree, folded
from lockstep.frontend.corpus.shard_files import open_shard
from lockstep.frontend.corpus.signatures import Watch, file_signature
from lockstep.frontend.errors import BadClip, DataError
from lockstep.frontend.ffmpeg import Track
from lockstep.frontend.progress import progress
from lockstep.frontend.recordings.cues import Cue
from lockstep.frontend.recordings.scripts import cues_of, read_cues
from lockstep.frontend.recordings.sidecars import SCRIPTS, TIMED, Sidecar, Sidecars, in_order
from lockstep.frontend.text.languages import language_code

from ...core.errors import UsageError
from .options import PrepareOptions

log = logging.getLogger("lockstep.tools")

#: Training skips these rows for their text, which is looked for anew here.
_TEXT_FAULTS = (None, "no_transcript", "line_too_long")
_shards = ShardBuffer(["audio_data"])


@dataclass
class Recording:
    clip: Clip  # where its audio lies, and its labels
    title: str  # of the SOURCE; the name of a voice that has no other
    held_out: bool | None = None  # None unless the SOURCE has splits
    fault: BadClip | None = None
    is_listed: bool = False  # in a list, not found in a folder
    cues: list[Cue] = field(default_factory=list)  # none if it has to be transcribed
    language: str = ""  # if it is stated
    name: str = ""  # unique, and safe in a file's name
    track: int | None = None  # None for the one that a player takes
    file_hash: str = ""

    @functools.cached_property
    def audio_hash(self) -> str:
        """Return a hash of the sound that its times refer to. Moving the file does not change it."""
        clip = self.clip
        return digest(self.file_hash or clip.path, self.track, clip.channel, clip.group, clip.row)

    @functools.cached_property
    def key(self) -> str:
        """Return what the cache knows it by."""
        return digest(self.audio_hash, self.clip.start, self.clip.end)

    @property
    def size(self) -> int:
        """Return what tells a longer clip from a shorter one without reading it."""
        is_measured = not self.clip.text and not self.fault and os.path.isfile(self.clip.path)
        return os.path.getsize(self.clip.path) if is_measured else len(self.clip.text)

    @property
    def is_file(self) -> bool:
        return self.clip.group < 0 and (self.clip.start, self.clip.end, self.clip.channel) == (0, -1, None)

    def read(self, spans: Iterable[tuple[float, float]]) -> Iterator[tuple[np.ndarray, int]]:
        """Yield the samples of each span, as `audio.stream` does, or raise `BadClip`."""
        if self.is_file or self.track:
            first, last = self.clip.start, self.clip.end if self.clip.end >= 0 else math.inf
            moved = ((first + start, min(first + end, last)) for start, end in spans)
            yield from stream(self.clip.path, takewhile(lambda span: span[0] < last, moved), self.track)
            return
        if self.clip.group >= 0:
            _shards.hold([(self.clip.path, self.clip.group)])
            _shards.fill([self.clip])
        samples, rate = self.clip.decode(MAX_SECONDS)
        self.clip.audio_data = None
        for start, end in spans:
            if round(start * rate) >= len(samples):
                return
            yield samples[round(start * rate) : round(end * rate)].numpy(), rate


class Sources:
    """This holds the recordings of the sources, and the files among those that are not used.

    All scripts are read at once, so that a bad one stops the command before the long work.
    """

    def __init__(self, options: PrepareOptions) -> None:
        self._options, self._used, self._texts = options, set[str](), set[str]()
        keys = ("encoding", "format", "columns", "cache_dir")
        self._data = DataConfig.model_validate({key: vars(options)[key] for key in keys})
        self._sidecars, self._tracks = functools.cache(_sidecars_in), functools.cache(_tracks)
        self._has_tracks = False
        #: This says why each file is not used, by its path.
        self.passed_over: dict[str, str] = {}
        paths = [os.path.abspath(os.path.expanduser(each)) for each in options.sources]
        found: dict[object, Recording] = {}
        for path in paths:
            for recording in self._in_source(path):
                clip = recording.clip
                place = clip.path, clip.start, clip.end, clip.channel, clip.group, clip.row
                found[place if clip.path else len(found)] = recording
        self.recordings = sorted(
            found.values(), key=lambda each: (each.clip.path, each.clip.group, each.clip.row)
        )
        for recording in self.recordings:
            recording.language = recording.clip.language or options.language or ""
            self._used.add(recording.clip.path)
            if not recording.fault:
                self._add_track_and_text(recording)
        if (options.track or 1) > 1 and not self._has_tracks:
            raise UsageError(
                f"No recording has a track {options.track}: each has only one. Leave --track out."
            )
        for path in paths:
            self.passed_over = dict(_unused_files(path, self._used)) | self.passed_over
        self.passed_over = {path: why for path, why in self.passed_over.items() if path not in self._texts}

    def _in_source(self, path: str) -> Iterator[Recording]:
        if os.path.isdir(path):
            if self._options.out.resolve().is_relative_to(Path(path).resolve()):
                raise UsageError(
                    f"--out {self._options.out} lies in the source {path}, which is never changed. "
                    "Put it beside it."
                )
        elif path.lower().endswith(AUDIO_SUFFIXES):
            if not os.path.isfile(path):
                raise DataError(f"the recording {path} does not exist")
            yield Recording(Clip("", path), Path(path).stem)
            return
        else:
            self._refuse_sidecar(path)
        watch = Watch()
        try:
            yield from _in_corpus(path, self._data, watch)
        except DataError:
            if not os.path.isfile(path) or path.lower().endswith(SHARDS) or not _tracks(path):
                raise
            yield Recording(Clip("", path), Path(path).stem)  # Its suffix is unusual, but it has sound.
        looked_at = map(os.fsdecode, watch.table()["path"].to_pylist())
        self._used.update(each for each in looked_at if not each.lower().endswith(AUDIO_SUFFIXES))

    def _refuse_sidecar(self, path: str) -> None:
        folder = os.path.dirname(path)
        for name in sorted(names_in(folder)):
            is_audio = name.lower().endswith(AUDIO_SUFFIXES)
            if is_audio and any(each.path == path for each in self._sidecars(folder).of(name)):
                raise UsageError(
                    f"{path} is the text of {name}. Give the recording alone: its text is found."
                )

    def _add_track_and_text(self, recording: Recording) -> None:
        """Choose the track and the text in one language. A list's text wins over a file beside the audio."""
        clip, options = recording.clip, self._options
        has_text = recording.is_listed and clip.text or not recording.is_file
        sidecars = [] if has_text else self._sidecars(os.path.dirname(clip.path)).of(clip.path)
        fetch_on_demand(each.path for each in sidecars)
        stated = language_code(recording.language) or recording.language.lower()
        tagged = self._add_track(recording, stated, sidecars)
        written = {each.language for each in sidecars}
        ordered = in_order(
            clip.path, sidecars, stated or (tagged if tagged in written else ""), options.trust_text
        )
        chosen, cues = "", None
        for each in ordered:
            if (cues := read_cues(each.path, options.encoding, options.tags)) is not None:
                if options.trust_text and not stated and tagged and each.language not in ("", tagged):
                    raise UsageError(
                        f"The sound of {clip.path} is tagged as {tagged}, so {each.path} may be a "
                        "translation. Give --language to say which is spoken."
                    )
                chosen = each.path
                break
        for each in sidecars:
            if each.path != chosen:
                why = f"{os.path.basename(chosen)} is read instead" if chosen else "it is no transcript"
                self.passed_over[each.path] = why if each in ordered else "it is in another language"
        self._texts.add(chosen)
        recording.cues = cues_of(clip.text, options.tags) if cues is None else cues
        if (chosen or clip.text) and not recording.cues:
            origin = chosen or f"the text of {clip.name}"
            recording.fault = BadClip(
                "no_transcript", f"{origin} has no words; remove it to have them transcribed"
            )

    def _add_track(self, recording: Recording, language: str, sidecars: Sequence[Sidecar]) -> str:
        """Choose the recording's track, and return the language that it is tagged with."""
        clip = recording.clip
        is_container = (
            clip.group < 0 and clip.channel is None and not clip.path.lower().endswith(SNDFILE_SUFFIXES)
        )
        if not is_container or not (found := self._tracks(clip.path)):
            return ""
        track = _choose_track(clip.path, found, self._options.track, language, sidecars)
        recording.track = None if track == found[0] else track.number
        if len(found) > 1:
            self._has_tracks = True
            if recording.is_file:
                log.info(
                    "%s has the tracks %s; reading %s.", clip.path, _describe(sorted(found)), track.number
                )
        return language_code(track.language)


def _in_corpus(path: str, data: DataConfig, watch: Watch) -> Iterator[Recording]:
    title = Path(path).name if os.path.isdir(path) else Path(path).stem
    for train in (True, False):
        for source in CorpusSource(path, data, watch, train).expanded():
            try:
                table = read_source(source).combine_chunks()
            except DataError:
                if train:
                    raise
                continue  # It has no split for CV.
            held_out = not train if watch.splits_chosen else None
            rows = table.select(["reason", "detail", "line"]).to_pylist()
            for clip, row in zip(clips_of(table, np.arange(len(table))), rows, strict=True):
                is_usable = row["reason"] in _TEXT_FAULTS and clip.path
                fault = None if is_usable else BadClip(row["reason"] or "missing_audio", row["detail"] or "")
                yield Recording(clip, title, held_out, fault, row["line"] > 0)
        if not watch.splits_chosen or not os.path.isdir(path):
            return


def _sidecars_in(folder: str) -> Sidecars:
    return Sidecars(folder, sorted(names_in(folder)))


def _tracks(path: str) -> list[Track]:
    """Return a file's tracks. One that cannot be read has none, and is reported when it is decoded."""
    try:
        return tracks(path)
    except BadClip:
        return []


def hash_files(recordings: Iterable[Recording], cache: Path) -> dict[str, str]:
    """Return a hash of each readable file's content. A file whose signature is in the `cache` is not read."""
    known: dict[str, str] = {}
    with suppress(OSError, ValueError):
        known = json.loads(cache.read_bytes())
    paths = sorted(path for path in {each.clip.path for each in recordings} if os.path.isfile(path))
    hashes, count = {}, len(known)
    with progress("Hashing", len(paths), "file") as advance:
        for path in paths:
            with suppress(OSError):
                if (signature := str(file_signature(path))) not in known:
                    known[signature] = _file_hash(path)
                hashes[path] = known[signature]
            advance(1)
    if len(known) > count:
        write_atomically({cache: json.dumps(known)})
    return hashes


def _file_hash(path: str) -> str:
    hasher = xxhash.xxh3_128()
    with open_shard(path) as file:
        while block := file.read(2**20):
            hasher.update(block)
    return hasher.hexdigest()


def identify(recordings: Sequence[Recording], hashes: Mapping[str, str]) -> None:
    """Give each recording its file's hash, and a name that no other has."""
    for each in recordings:
        each.file_hash = hashes.get(each.clip.path, "")
        each.name = re.sub(r"[^\w-]+", "_", each.clip.utt or Path(each.clip.path).stem)[-60:].lstrip("-")
    counts, copies = Counter(each.name.lower() for each in recordings), Counter[tuple[str, str]]()
    for each in recordings:
        if counts[name := each.name.lower()] > 1 or not name:
            copies[name, each.key] += 1
            each.name += f"_{digest(each.key, copies[name, each.key])[:6]}"


def _choose_track(
    path: str, found: Sequence[Track], number: int | None, language: str, sidecars: Sequence[Sidecar]
) -> Track:
    """Return the track with the `number`, else one in the `language`, else in that of a text, else the first.

    `found` are in a player's order of preference. A file with only one leaves no choice.
    """
    if len(found) == 1:
        return found[0]
    if number is not None:
        fitting = [track for track in found if track.number == number]
    elif language:
        fitting = [track for track in found if language_code(track.language) == language]
        fitting += [track for track in found if not language_code(track.language)]
    else:
        written = {each.language for each in sidecars} - {""}
        fitting = [track for track in found if language_code(track.language) in written] or [found[0]]
    if not fitting:
        wanted = f"track {number}" if number else f"track in the language {language}"
        raise UsageError(f"{path} has no {wanted}. Give --track one of: {_describe(sorted(found))}.")
    return fitting[0]


def _describe(found: Sequence[Track]) -> str:
    return ", ".join(f"{track.number} ({language_code(track.language) or 'no language'})" for track in found)


def _unused_files(source: str, used: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield the files below a folder that are not `used`, and the texts that are named like a recording."""
    if os.path.isdir(source):
        paths = Tree(source).paths("")
    elif source.lower().endswith(AUDIO_SUFFIXES):
        paths = _texts_named_like(source)
    else:
        return
    for path in paths:
        if path in used or os.path.basename(path) == shard_index.NAME:
            continue
        if path.lower().endswith(AUDIO_SUFFIXES):
            yield path, "the corpus's list for training or CV does not have it"
        elif path.lower().endswith(SCRIPTS + TIMED):
            yield (
                path,
                "no recording takes its text from it; that of talk.mp4 is named talk.srt or talk.en.srt",
            )
        else:
            yield path, "its suffix is of no recording or text; if it has sound, give it as a SOURCE itself"


def _texts_named_like(recording: str) -> list[str]:
    """Return files such as talk_en.srt beside talk.mp4, unless they are those of another recording."""
    folder, name = os.path.split(recording)
    names = {each: folded(each) for each in sorted(os.listdir(folder))}
    stem = os.path.splitext(folded(name))[0]
    alike = {each: plain for each, plain in names.items() if plain.startswith(stem)}
    stems = {os.path.splitext(plain)[0] for plain in alike.values() if plain.endswith(AUDIO_SUFFIXES)}
    others = tuple(f"{each}." for each in stems - {stem})
    return [
        os.path.join(folder, each)
        for each, plain in alike.items()
        if plain.endswith(SCRIPTS + TIMED) and not plain.startswith(others)
    ]
