"""A stored prompt is one typical real clip of a trained speaker, with its text.

The data state lists the prompts. Their audio lies in the folder `speakers` of a run or an export.
"""

import io
import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import soundfile
import torch
from xxhash import xxh3_128_hexdigest

from lockstep.executor.files import PARTIAL, writing
from lockstep.frontend.audio import write_audio
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.speaker.voices import UNNAMED
from lockstep.frontend.text.markup import MODEL_TAG

from .errors import SetupError
from .rows import Rows
from .speech import PROMPT_SECONDS, Recording

log = logging.getLogger("lockstep.tools")

#: So many of the speakers with the most speech get a prompt.
MOST_PROMPTS = 200
FOLDER = "speakers"
_GOOD_SECONDS = 3.0, 10.0


class Entry(TypedDict):
    """An Entry describes one prompt in the data state. Its `file` is empty until the audio is written."""

    #: The id of the utterance, which an export leaves empty.
    utt: str
    text: str
    instruct: str | None
    file: str


class StoredPrompts:
    """StoredPrompts keeps the prompts of a data state, and moves their audio along with it."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state
        #: The rows that were chosen and are not written yet, and the audio files' content, by speaker.
        self._chosen: dict[str, tuple[Corpus, int]] = {}
        self._content: dict[str, bytes] = {}
        self._recordings: dict[str, Recording] = {}

    @property
    def entries(self) -> Mapping[str, Entry]:
        return self._state.get("prompts", {})

    def choose(self, rows: Rows) -> None:
        """Give each speaker the clean clip whose speaking rate is nearest to their usual one.

        A clip whose transcript is wrong seldom has that rate. Speakers of earlier runs keep their prompts.
        """
        corpus, groups = rows.corpus, rows.by_speaker()
        seconds, flawed = corpus.column("seconds"), corpus.column("flaws") > 0
        rates = np.log(corpus.column("text_length").clip(min=1) / seconds)
        names = sorted(groups, key=lambda name: -seconds[groups[name]].sum())
        if len(names) > MOST_PROMPTS:
            log.info("Of %d speakers, the %d with the most speech get a prompt.", len(names), MOST_PROMPTS)
        for name in names[:MOST_PROMPTS]:
            own = groups[name]
            self.add(name, corpus, own, -np.abs(rates[own] - np.median(rates[own])) - flawed[own])

    def add(self, speaker: str, corpus: Corpus, rows: np.ndarray, typicality: np.ndarray) -> None:
        """Choose among a speaker's `rows` (n,) the most typical one that has a good length.

        A second too many or too few costs 0.05 of `typicality` (n,). The clip has the usual instruction.
        A tag costs 1, since a model would go on laughing or whispering after such a prompt.
        """
        seconds, instructs = corpus.column("seconds")[rows], corpus.table["instruct"].take(rows).to_pylist()
        instruct = Counter(instructs).most_common(1)[0][0]
        usable = (np.array(instructs, object) == instruct) & (seconds < PROMPT_SECONDS)
        if not usable.any():
            return
        scores = typicality - 0.05 * np.abs(seconds - seconds.clip(*_GOOD_SECONDS))
        scores -= [bool(MODEL_TAG.search(text)) for text in corpus.table["text"].take(rows).to_pylist()]
        row, name = int(rows[usable][scores[usable].argmax()]), speaker or UNNAMED
        self._chosen[name] = corpus, row
        utt, text, _ = corpus.utterance(row)
        self._set(name, {"utt": utt, "text": text, "instruct": instruct, "file": ""})

    def keep_only(self, speakers: Collection[str]) -> None:
        if "prompts" in self._state:
            self._state["prompts"] = {name: each for name, each in self.entries.items() if name in speakers}

    def find_in(self, folder: Path) -> None:
        """Look for the audio in the run or export `folder` first, since that may have been moved."""
        for name, entry in self.entries.items():
            if (file := audio_file(entry, folder)) is not None:
                self._set(name, {**entry, "file": str(file)})

    def write_into(self, folder: Path) -> None:
        """Put the audio of all prompts into a run's folder. One that is gone gives a warning."""
        for name in self.entries:
            try:
                self._write(name, folder)
            except SetupError as error:
                log.warning("%s", error)

    def export_into(self, folder: Path) -> None:
        """Put the audio of all prompts into an export, and name it there by relative paths."""
        for name in self.entries:
            file = f"{FOLDER}/{self._write(name, folder).name}"
            self._set(name, {**self.entries[name], "utt": "", "file": file})

    def for_other_ranks(self, with_audio: bool) -> tuple[Mapping[str, Entry], dict[str, bytes]]:
        """Return the arguments of `adopt`. Other ranks may not see the disk that has the audio."""
        names = [name for name, entry in self.entries.items() if with_audio and audio_file(entry)]
        return self.entries, {name: self._read(name) for name in names}

    def adopt(self, entries: Mapping[str, Entry], content: dict[str, bytes]) -> None:
        self._chosen, self._content, self._recordings = {}, content, {}
        for name, entry in entries.items():
            self._set(name, entry)

    def recording(self, speaker: str) -> Recording:
        if speaker in self._chosen:
            return Recording.of_row(*self._chosen[speaker])
        if speaker not in self._recordings:
            try:
                samples, rate = soundfile.read(io.BytesIO(self._read(speaker)), dtype="float32")
            except soundfile.SoundFileError:
                raise self._lost(speaker, "damaged") from None
            audio, text = (torch.from_numpy(samples), rate), self.entries[speaker]["text"]
            self._recordings[speaker] = Recording(f"the stored prompt of {speaker}", audio, text=text)
        return self._recordings[speaker]

    def _set(self, name: str, entry: Entry) -> None:
        self._state["prompts"] = {**self.entries, name: entry}

    def _write(self, name: str, folder: Path) -> Path:
        """Write one prompt's audio under a name that depends on its samples alone."""
        entry, folder = self.entries[name], folder.absolute() / FOLDER
        if name in self._chosen:
            recording = Recording.of_row(*self._chosen.pop(name))
            rate = recording.sample_rate
            samples = recording.samples(rate)
            path = folder / f"{xxh3_128_hexdigest(samples.numpy().tobytes(), rate)[:24]}.flac"
            write_audio(path, samples, rate)
        elif (path := folder / Path(entry["file"]).name) != audio_file(entry):
            content, scratch = self._read(name), path.with_name(f".{path.name}{PARTIAL}")
            with writing(path):
                folder.mkdir(parents=True, exist_ok=True)
                scratch.write_bytes(content)
                scratch.replace(path)
        self._set(name, {**entry, "file": str(path)})
        return path

    def _read(self, name: str) -> bytes:
        if name in self._content:
            return self._content[name]
        if (file := audio_file(self.entries[name])) is None:
            raise self._lost(name, "gone")
        return file.read_bytes()

    def _lost(self, name: str, how: str) -> SetupError:
        return SetupError(
            f"The stored prompt of {name}, {self.entries[name]['file']}, is {how}. Copy the folder "
            f"`{FOLDER}` along with the weights, or export with --drop_speakers."
        )


def audio_file(entry: Entry, folder: Path | None = None) -> Path | None:
    """Return a prompt's audio in the run or export `folder`, or else where it was written, or None.

    A checkpoint may come from a stranger, so it can name no file but one that Lockstep would have written.
    """
    written = Path(entry["file"])
    if written.parent.name != FOLDER or not re.fullmatch(r"[0-9a-f]{24}\.flac", written.name):
        return None
    places = [written] if folder is None else [folder.absolute() / FOLDER / written.name, written]
    return next((each for each in places if each.is_absolute() and each.is_file()), None)
