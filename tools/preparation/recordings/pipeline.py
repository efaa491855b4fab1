"""This module runs the steps of `lockstep prepare` in their order."""

import functools
import itertools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lockstep.executor.distributed.ranks import Ranks
from lockstep.executor.files import writing
from lockstep.frontend.cache import digest
from lockstep.frontend.errors import BadClip
from lockstep.frontend.progress import progress
from lockstep.frontend.speaker.weights import DEFAULT_WEIGHTS
from lockstep.frontend.text.languages import base_of

from ...core.errors import UsageError
from .clips import REVISION, language_of, rows_of
from .filters import apply_filters
from .folder import PAGE, WORK, Folder, check_ownership
from .options import PrepareOptions
from .report import passed_over_lines, summary
from .rows import Row
from .sources import Recording, Sources, hash_files, identify
from .work import Models, Settings, Work, join

_LANGUAGE_CLIPS = 3  # short clips that tell their speaker's language


def run(options: PrepareOptions) -> None:
    out, sources = options.out, Sources(options)
    recordings, weights = sources.recordings, options.speaker_weights or DEFAULT_WEIGHTS
    settings = Settings(options.asr_model, options.aligner, weights, options.trust_text, options.max_seconds)
    ranks = Ranks(options.device, "gloo")  # Little but files passes between the ranks.
    job = _Job(recordings, out, Models(settings, ranks.device, options.cache_dir))
    with ranks.watchdog.watching(None), ExitStack() as stack:
        folder, hashes = None, {}  # Only rank 0 has a folder.
        if ranks.rank == 0:
            check_ownership(out)
            stack.enter_context(_locked(out))
            folder, hashes = Folder(out), hash_files(recordings, out / WORK / "hashes.json")
        identify(recordings, ranks.broadcast_object(hashes))
        audio = {(each.clip.path, each.audio_hash) for each in recordings}
        for line in folder.add_corrections(options.corrections, audio) if folder is not None else ():
            print(line)
        inputs = digest(
            REVISION, job.models.key, options.speaker, list(map(_described, recordings)), sources.passed_over
        )
        if folder is not None and folder.is_done(inputs):
            print(f"{out} is prepared already, and nothing has changed. See {out / PAGE}.")
            _print_notices(folder, out)
            folder = None
        elif folder is not None:
            _ = job.models.encoder  # Fail now, not after an hour of transcribing.
            folder.begin()
        if not ranks.broadcast_object(folder is not None):
            return
        _work_through(job, recordings, ranks)
        if folder is not None:
            rows = [row for recording in recordings for row in job.labelled_rows(recording, options.speaker)]
            apply_filters(rows)
            faults = {row["source"]: row["detail"] for row in rows if row.get("is_fault") and row["source"]}
            folder.finish(rows, audio, inputs, options.max_seconds, faults | sources.passed_over)
            _conclude(rows, folder, out)
        ranks.barrier()


def _described(recording: Recording) -> tuple[object, ...]:
    """Return all of a recording that bears on its rows."""
    clip = recording.clip
    labels = (
        clip.speaker,
        clip.emotion,
        clip.instruct,
        recording.language,
        recording.title,
        recording.held_out,
    )
    return recording.key, recording.name, clip.path, clip.text, recording.cues, str(recording.fault), labels


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    lock = FileLock(out / ".lock", timeout=0)
    with writing(out):
        out.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise UsageError(
                f"Another `prepare` is writing {out}. Wait for it, or give another --out."
            ) from None
    try:
        yield
    finally:
        lock.release()


def _work_through(job: "_Job", recordings: Sequence[Recording], ranks: Ranks) -> None:
    """Fill the cache. Each rank takes some files, and then all share the recordings that are long and large.

    Many long ones are not shared, since each rank would have to decode them all.
    """
    paths = {recording.clip.path for recording in recordings}
    sizes = {path: os.path.getsize(path) if os.path.isfile(path) else 0 for path in paths}
    large = sum(sizes.values()) / (2 * ranks.world_size) if ranks.world_size > 1 else math.inf
    share, left = _shares(recordings, sizes, ranks.world_size)[ranks.rank], []
    with progress("Preparing", len(share), "file") as advance:
        for number in share:
            recording = recordings[number]
            if sizes[recording.clip.path] > large and job.survey(recording):
                left.append(number)
            else:
                job.rows(recording)
            advance(1)
    for number in itertools.chain(*ranks.all_gather(left)):
        job.rows(recordings[number], ranks)
        join(ranks)


def _shares(recordings: Sequence[Recording], sizes: Mapping[str, int], count: int) -> list[list[int]]:
    """Shard the recordings' numbers by rank, the largest file first. A shard's rows stay together."""
    files = defaultdict(list)
    for number, recording in enumerate(recordings):
        files[recording.clip.path].append(number)
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for path in sorted(files, key=lambda path: -sizes[path]):
        rank = loads.index(min(loads))
        shares[rank] += files[path]
        loads[rank] += sizes[path]
    return shares


class _Job:
    def __init__(self, recordings: Sequence[Recording], out: Path, models: Models) -> None:
        self.models, self._out = models, out
        self._by_speaker: dict[tuple[str, str], list[Recording]] = defaultdict(list)
        for recording in recordings:
            self._by_speaker[recording.title, recording.clip.speaker].append(recording)
        self._shared_language = functools.cache(self._language_among)

    def _work(self, recording: Recording, ranks: Ranks | None = None) -> Work:
        return Work(recording, self._out / WORK, self.models, ranks)

    def survey(self, recording: Recording) -> bool:
        """Find a recording's phrases and language, and return whether it has sections for several ranks."""
        work = self._work(recording)
        with suppress(BadClip):
            if not recording.fault and work.has_sections:
                self._language(work)
                return True
        return False

    def rows(self, recording: Recording, ranks: Ranks | None = None) -> list[Row]:
        work = self._work(recording, ranks)
        return rows_of(work, lambda: self._language(work), self._out)

    def _language(self, work: Work) -> str:
        recording = work.recording
        if recording.language or self.models.settings.trust_text and recording.cues:
            return base_of(recording.language)
        if work.seconds > self.models.settings.max_seconds:
            return language_of(work)
        return self._shared_language(recording.title, recording.clip.speaker) or language_of(work)

    def _language_among(self, title: str, speaker: str) -> str:
        """Return the language of a speaker's longest clips, since one short clip says little of it."""
        votes: Counter[str] = Counter()
        longest = sorted(self._by_speaker[title, speaker], key=lambda each: -each.size)
        for work in map(self._work, longest[:_LANGUAGE_CLIPS]):
            with suppress(BadClip):
                votes.update([language_of(work)] if work.phrases and not work.recording.fault else [])
        return max(votes, key=votes.__getitem__, default="")

    def labelled_rows(self, recording: Recording, speaker: str | None) -> list[Row]:
        """Return the `rows` with the names that the user and the source give, and the source's times."""
        clip, rows = recording.clip, self.rows(recording)
        spoken = [row for row in rows if row["audio"] and row["reason"] != "no_speech"]
        # A folder's name is the speaker of a short clip. In a long recording others may speak too.
        is_clip = len(spoken) == 1
        for number, row in enumerate(rows):
            start, end = row["source_start"], row["source_end"]
            mark = f"_{round(start * 1000):08d}" if row["audio"] else f"_text{number}"
            found = row.get("language", "")
            row |= {
                "utt": recording.name + mark * (len(rows) > 1 and not (is_clip and row is spoken[0])),
                "speaker": clip.speaker if is_clip and not speaker else "",
                "label": speaker or row.get("label") or clip.speaker or recording.title,
                # English is what a row without a language is read as, in the accent that its recipe sets.
                "language": recording.language or found * (found != "en"),
                "labels": {key: value for key in ("emotion", "instruct") if (value := getattr(clip, key))},
                "held_out": recording.held_out,
                "in_own_cv": recording.held_out,
                "recording": recording.name,
                "audio_hash": recording.audio_hash,
                "offset": clip.start,
                "source": clip.path,
                "source_start": None if start is None else round(start + clip.start, 3),
                "source_end": None if end is None else round(end + clip.start, 3),
            }
        return rows


def _print_notices(folder: Folder, out: Path) -> None:
    for line in (*passed_over_lines(folder.passed_over, out / PAGE), *folder.notices):
        print(line)


def _conclude(rows: Sequence[Row], folder: Folder, out: Path) -> None:
    print(*summary(rows), f"Hear and review every clip in {out / PAGE}.", sep="\n")
    _print_notices(folder, out)
    reasons = Counter(row["reason"] for row in rows)
    if reasons["not_in_text"] + reasons["text_differs"] + reasons["unsure"] > reasons[""]:
        print(
            "Most of the speech could not be paired with text. Is that the right text, and the right "
            "--language? A larger --asr_model hears better, and --trust_text takes subtitles and short clips "
            "as they are."
        )
    if folder.is_empty:
        raise UsageError(f"No clip was kept. The reasons are above, and in {out / 'rejected.jsonl'}.")
