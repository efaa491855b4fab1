"""What the SOURCE arguments stand for: recordings, each with the text that belongs to it."""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.frontend.audio import AUDIO_SUFFIXES, MAX_SECONDS, stream
from lockstep.frontend.cache import digest
from lockstep.frontend.corpus.clips import Clip, ShardBuffer, clips_of
from lockstep.frontend.corpus.config import DataConfig
from lockstep.frontend.corpus.formats.recognition import read_source
from lockstep.frontend.corpus.formats.source import Source
from lockstep.frontend.corpus.formats.tree import folded
from lockstep.frontend.corpus.stamps import Watch, stamp
from lockstep.frontend.errors import BadClip, DataError
from lockstep.frontend.recordings.scripts import SCRIPTS, TIMED, Cue, cues_of, read_cues, scripts_beside
from lockstep.frontend.text.languages import base_of

from ...core.errors import UsageError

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

    @functools.cached_property
    def key(self) -> str:
        """It changes with the audio."""
        clip = self.clip
        return digest(clip.path, stamp(clip.path), clip.start, clip.end, clip.channel, clip.group, clip.row)

    @property
    def size(self) -> int:
        """What tells a longer clip from a shorter one without reading it."""
        is_measured = not self.clip.text and not self.fault and os.path.isfile(self.clip.path)
        return os.path.getsize(self.clip.path) if is_measured else len(self.clip.text)

    @property
    def is_file(self) -> bool:
        return self.clip.group < 0 and (self.clip.start, self.clip.end, self.clip.channel) == (0, -1, None)

    def read(self, spans: Iterable[tuple[float, float]]) -> Iterator[tuple[np.ndarray, int]]:
        """As `audio.stream`. Raises `BadClip`."""
        if self.is_file:
            yield from stream(self.clip.path, spans)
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


def find_recordings(sources: Sequence[str], args: Any, data: DataConfig) -> list[Recording]:
    """All scripts are read now, so that a bad one stops the command before the long work."""
    found: dict[str, Recording] = {}
    for source in sources:
        for recording in _in_source(source, args.out, data):
            found[recording.key if recording.clip.path else str(len(found))] = recording
    recordings = sorted(found.values(), key=lambda each: (each.clip.path, each.clip.group, each.clip.row))
    for recording in recordings:
        recording.language = recording.clip.language or args.language or ""
        if not recording.fault:
            _add_text(recording, args, data)
    _name(recordings)
    return recordings


def _in_source(path: str, out: Path, data: DataConfig) -> Iterator[Recording]:
    title = Path(path).name if os.path.isdir(path) else Path(path).stem
    if os.path.isdir(path) and out.resolve().is_relative_to(Path(path).resolve()):
        raise UsageError(f"--out {out} lies in the source {path}, which is never changed. Put it beside it.")
    if path.lower().endswith(AUDIO_SUFFIXES) and not os.path.isdir(path):
        if not os.path.isfile(path):
            raise DataError(f"the recording {path} does not exist")
        yield Recording(Clip("", path), title)
        return
    beside = [
        name
        for name in _names_by_stem(os.path.dirname(path))[_stem(path)]
        if name.lower().endswith(AUDIO_SUFFIXES)
    ]
    if beside and path.lower().endswith(SCRIPTS + TIMED):
        raise UsageError(f"{path} is the text of {beside[0]}. Give the recording alone: its text is found.")
    watch = Watch()
    for train in (True, False):
        for source in Source(path, data, watch, train).expanded():
            try:
                table = read_source(source).combine_chunks()
            except DataError:
                if train:
                    raise
                continue  # It has no split for CV.
            faults = zip(
                table["reason"].to_pylist(),
                table["detail"].to_pylist(),
                table["line"].to_pylist(),
                strict=True,
            )
            for clip, (reason, detail, line) in zip(
                clips_of(table, np.arange(len(table))), faults, strict=True
            ):
                fault = (
                    None
                    if reason in _TEXT_FAULTS and clip.path
                    else BadClip(reason or "missing_audio", detail or "")
                )
                yield Recording(clip, title, not train if watch.splits_chosen else None, fault, line > 0)
        if not watch.splits_chosen or not os.path.isdir(path):
            return


def _add_text(recording: Recording, args: Any, data: DataConfig) -> None:
    """A list's text wins over a file beside the audio."""
    clip = recording.clip
    names = _names_by_stem(os.path.dirname(clip.path))[_stem(clip.path)] if recording.is_file else []
    scripts = scripts_beside(clip.path, names, base_of(recording.language) or None, args.trust_text)
    for path in () if recording.is_listed and clip.text else scripts:
        if (cues := read_cues(path, data.encoding)) is not None:
            break
    else:
        path, cues = clip.text and f"the text of {clip.name}", cues_of(clip.text)
    recording.cues = cues
    if path and not cues:
        recording.fault = BadClip("no_transcript", f"{path} has no words; remove it to have them transcribed")


def _stem(path: str) -> str:
    return folded(os.path.basename(path)).partition(".")[0]


@functools.cache
def _names_by_stem(folder: str) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        names[_stem(name)].append(name)
    return names


def _name(recordings: Sequence[Recording]) -> None:
    for each in recordings:
        each.name = re.sub(r"[^\w-]+", "_", each.clip.utt or Path(each.clip.path).stem)[-60:].lstrip("-")
    counts = Counter(each.name.lower() for each in recordings)
    for each in recordings:
        if counts[each.name.lower()] > 1 or not each.name:
            each.name += f"_{each.key[:6]}"
