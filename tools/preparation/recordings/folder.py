"""This module keeps the folder of `prepare`. It loses no edit, and deletes only what it has listed."""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from lockstep.executor.files import checksum, sync_folder, write_atomically, writing
from lockstep.migrations import prepared_corpus

from ...core.errors import UsageError
from .corrections import Audio, Correction, added_rows, apply, conflicts, merged, new_paths, place_of, updated
from .edits import CORRECTIONS, MANIFEST, Line, as_json_lines, find_edits, new_corrections, stored_corrections
from .report import page
from .rows import LISTS, ListName, Row, fields_of, list_of

WORK, PAGE, ORPHANS, EARLIER = ".work", "report.html", "orphans.jsonl", ".earlier"
FORMAT_VERSION = 2
_JOURNALS = "written"


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    #: This is a digest of all that the lists were made of. It is empty while they are not finished.
    inputs: str = ""
    #: These are the checksums of the lists and the corrections, as they were written.
    checksums: dict[str, int] = {}
    notices: list[str] = []
    passed_over: dict[str, str] = {}
    #: This counts the kept clips whose text the recogniser wrote, and that nobody has reviewed.
    unreviewed: int = 0
    recordings: list[Audio] = []
    #: The user's edits are what differs from these lines.
    lists: dict[ListName, list[Line]] = {name: [] for name in LISTS}
    #: While the lists are replaced, these are the lines of each whose staged file still exists.
    replaced: dict[ListName, list[Line]] = {}
    #: These rows' recordings no longer exist, so their clips may be the only copy.
    orphans: list[Line] = []
    #: These are the clips that may be deleted, each with its checksum.
    clips: dict[str, int] = {}
    #: These rows of format 1 may hold edits, and their recordings have not been seen since.
    unresolved: list[prepared_corpus.OldRow] = []


def note_clip(out: Path, audio: str) -> None:
    """Record a clip that has just been written, so that a later run may delete it even after a kill."""
    journal = out / WORK / _JOURNALS / f"{os.environ.get('RANK', 0)}.txt"
    with writing(journal):
        journal.parent.mkdir(parents=True, exist_ok=True)
        with journal.open("a", encoding="utf-8") as file:
            file.write(f"\n{checksum(out / audio)} {audio}")


def check_ownership(out: Path) -> None:
    is_foreign = out.exists() and (not out.is_dir() or any(each.name[0] != "." for each in out.iterdir()))
    if is_foreign and not (out / MANIFEST).is_file():
        raise UsageError(
            f"{out} exists, and `prepare` did not make it. Give a new or an empty folder as --out."
        )


class Folder:
    """This class reads and replaces the lists of a folder. Its user must hold the folder's lock."""

    def __init__(self, out: Path) -> None:
        self._out, self._manifest = out, Manifest()
        self._old_checksums: dict[str, list[int]] | None = None  # of a folder in format 1
        self._old_clips: list[str] = []
        if (out / MANIFEST).is_file():
            self._load()
        if self._manifest.replaced:  # A kill came while the lists were replaced.
            waiting = {
                name: own for name, own in self._manifest.replaced.items() if self._staged(name).exists()
            }
            self._save(lists=self._manifest.lists | waiting, replaced={})

    def _load(self) -> None:
        path = self._out / MANIFEST
        try:
            stored = json.loads(path.read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise UsageError(
                    f"{path} was written by a later Lockstep. Upgrade it, or give another --out."
                )
            if stored["format_version"] == 1:
                if "clips" not in stored:  # They are noted before new ones lie among them.
                    stored["clips"] = prepared_corpus.clips_in(
                        self._out, was_finished=bool(stored.get("inputs"))
                    )
                    write_atomically({path: json.dumps(stored)})
                self._old_checksums, self._old_clips = dict(stored["files"]), stored["clips"]
            else:
                self._manifest = Manifest.model_validate(stored)
        except (ValueError, TypeError, KeyError) as error:
            raise UsageError(f"{path} is damaged ({error!s:.200}). Give a new folder as --out.") from None

    @property
    def notices(self) -> list[str]:
        """Return what the user should know of the corrections, as of the last finished run."""
        return [*self._manifest.notices, *self.review_advice]

    @property
    def review_advice(self) -> list[str]:
        """Return a line that points to the page, if it has transcripts that nobody has reviewed."""
        if not self._manifest.unreviewed:
            return []
        return [
            f"The recogniser wrote the texts of {self._manifest.unreviewed:,} clips that nobody has "
            f"reviewed, and some may be wrong. Open {self._out / PAGE} in a browser, correct the first "
            "ones, and save. Then run the same command with --corrections and the saved file."
        ]

    @property
    def passed_over(self) -> dict[str, str]:
        return self._manifest.passed_over

    @property
    def is_empty(self) -> bool:
        return not self._manifest.lists["train"] and not self._manifest.lists["cv"]

    def add_corrections(self, named: Sequence[Path], recordings: Collection[Audio]) -> list[str]:
        """Store what is new in the files that the page has saved, and return a line on each such file."""
        found, earlier = new_corrections(self._out, named), set(self._manifest.recordings)
        paths_and_hashes = {part for audio in (*earlier, *recordings) for part in audio}
        audio = {path: {each.place.audio for each in own if each.place} for path, own in found.items()}
        for path, own in audio.items():
            if own and not any(paths_and_hashes.intersection(each) for each in own):
                raise UsageError(
                    f"{path} belongs to another corpus: it corrects {min(own)[0]}, which is not among these "
                    "recordings. Run without that file; nothing was changed."
                )
        if new := [each for own in found.values() for each in own]:
            unknown = set().union(*audio.values()) - earlier  # They may have moved since the page was made.
            self.begin()
            new = updated(new, new_paths(unknown, unknown, recordings))
            self._store(merged(stored_corrections(self._out), new))
        return [
            f"New corrections in {path}: {len(own):,}. Later runs keep them without that file."
            if own
            else f"{path} holds no new correction."
            for path, own in found.items()
            if own or path in named
        ]

    def is_done(self, inputs: str) -> bool:
        """Return whether these inputs have been prepared, and nothing in the folder has changed since."""
        lines = (line for own in self._manifest.lists.values() for line in own if line.place)
        return (
            self._manifest.inputs == inputs
            and not self.is_empty
            and self._manifest.checksums == self._checksums()
            and (self._out / PAGE).exists()
            and all((self._out / str(line.fields.get("audio"))).exists() for line in lines)
        )

    def begin(self) -> None:
        """Mark the folder as ours. A list that cannot be read is refused now, and not after the long work."""
        stored_corrections(self._out)
        if self._old_checksums is None:
            find_edits(self._out, self._manifest.lists)
            self._save(inputs="")
        else:
            prepared_corpus.lines_of(self._out)

    def finish(
        self,
        rows: Sequence[Row],
        recordings: Collection[Audio],
        inputs: str,
        max_seconds: float,
        passed_over: dict[str, str],
    ) -> None:
        """Apply the user's corrections to the `rows`, and replace the lists with those."""
        manifest, clips = self._manifest, self._journalled() | self._manifest.clips
        if self._old_checksums is None:
            edits, before = find_edits(self._out, manifest.lists)
            unresolved = manifest.unresolved
        else:
            edits, before = [], prepared_corpus.lines_of(self._out)
            unresolved = prepared_corpus.old_rows(self._out, before, self._old_checksums, self._old_clips)
            # Format 1 has no checksums of clips. One that equals a new clip has not been retouched.
            new, old = set(clips.values()), prepared_corpus.checksums_of(self._out, before)
            clips |= {audio: crc for audio, crc in old.items() if crc in new}
            self._back_up(any(each.may_be_edited for each in unresolved))
        old_edits, unresolved, notices = prepared_corpus.resolve(unresolved, rows)
        stored = stored_corrections(self._out)
        corrections = [*stored, *old_edits, *edits]
        known = [each.place.audio for each in corrections if each.place]
        corrections = updated(corrections, new_paths(manifest.recordings, known, recordings))
        refusals = apply(corrections, rows, max_seconds)
        orphans = list(self._orphans(before, recordings))
        lists: dict[ListName, list[Line]] = {name: [] for name in LISTS}
        for row in rows:
            lists[list_of(row)].append(Line(fields_of(row), place_of(row) if row["audio"] else None))
        for each in added_rows(corrections):
            lists["cv" if each.goes_to == "cv" else "train"].append(Line(each.changes, None))
        notices += self._notices(corrections, refusals, len(orphans), len(unresolved))

        # The edits are safe before any list is touched.
        if corrections != stored:
            self._store(corrections)
        write_atomically({self._out / PAGE: page(rows, corrections, notices, passed_over)})
        self._write_orphans(orphans)
        self._old_checksums = None
        self._manifest = Manifest(
            notices=notices,
            passed_over=passed_over,
            unreviewed=sum(
                row["is_transcribed"] for row in rows if not (row["reason"] or row.get("is_reviewed"))
            ),
            recordings=sorted(recordings),
            lists=lists,
            orphans=orphans,
            clips=clips,
            unresolved=unresolved,
        )
        self._replace_lists(before)
        self._delete_unused_clips()
        self._save(inputs=inputs, checksums=self._checksums())
        shutil.rmtree(self._out / WORK / _JOURNALS, ignore_errors=True)

    def _notices(
        self, corrections: Sequence[Correction], refusals: dict[int, str], orphans: int, unresolved: int
    ) -> list[str]:
        numbers = defaultdict(list)
        for at, why in refusals.items():
            if place := corrections[at].place:
                numbers[place.source, why].append(str(at + 1))
        notices = [
            f"A correction of {source} is kept but not applied, since {why}: "
            f"{CORRECTIONS}, line {', '.join(own)}."
            for (source, why), own in numbers.items()
        ]
        notices += [
            f"A clip got two texts, one on the page and one in a list, and "
            f"{corrections[second].changes['text']!r} goes over {corrections[first].changes['text']!r}. "
            f"Correct it once more, or delete the wrong one: {CORRECTIONS}, line {second + 1} or {first + 1}."
            for first, second in conflicts(corrections)
        ]
        if orphans:
            notices.append(
                f"The recordings of {orphans} clips no longer exist. The clips are kept, and {ORPHANS} lists "
                "them. Delete that file to have them deleted."
            )
        if unresolved:
            notices.append(
                f"{unresolved} rows that you may have edited or deleted under an earlier release fit none of "
                f"these clips. They are kept until they do, and the earlier lists are in {EARLIER}/."
            )
        return notices

    def _store(self, corrections: Sequence[Correction]) -> None:
        write_atomically({self._out / CORRECTIONS: as_json_lines(map(_as_json, corrections))})

    def _orphans(self, before: dict[ListName, list[Line]], recordings: Collection[Audio]) -> Iterator[Line]:
        earlier = self._manifest.orphans if (self._out / ORPHANS).exists() else []
        hashes = {audio_hash for _, audio_hash in recordings}
        names = {os.path.basename(source) for source, _ in recordings}
        for line in {line.place: line for line in [*earlier, *before["cv"], *before["train"]]}.values():
            if (place := line.place) and not os.path.exists(place.source):
                # Format 1 has no hashes, so the name has to tell that a recording was only moved.
                is_moved = (
                    place.audio_hash in hashes if place.audio_hash else Path(place.source).name in names
                )
                if not is_moved:
                    yield line

    def _write_orphans(self, orphans: list[Line]) -> None:
        if orphans:
            write_atomically({self._out / ORPHANS: as_json_lines(line.fields for line in orphans)})
        elif self._manifest.orphans:
            (self._out / ORPHANS).unlink(missing_ok=True)

    def _back_up(self, is_edited: bool) -> None:
        """Keep the edited lists of format 1, since not every edit in those can be told from the rest."""
        for path in (self._list(name) for name in LISTS if is_edited and self._list(name).exists()):
            write_atomically(
                {self._out / EARLIER / path.name: path.read_bytes().decode(errors="surrogateescape")}
            )

    def _replace_lists(self, before: dict[ListName, list[Line]]) -> None:
        """Replace the lists so that after a kill the manifest still knows what each of them should hold."""
        texts = {
            name: as_json_lines(line.fields for line in own) for name, own in self._manifest.lists.items()
        }
        # A list that stays as it is keeps its time, and so its cached index.
        changed = [
            name
            for name in LISTS
            if not self._list(name).exists() or self._list(name).read_bytes() != texts[name].encode()
        ]
        write_atomically({self._staged(name): texts[name] for name in changed})
        self._save(replaced={name: before[name] for name in changed})
        with writing(self._out):
            for name in LISTS:
                if name in changed:
                    os.replace(self._staged(name), self._list(name))
                self._staged(name).unlink(missing_ok=True)
        sync_folder(self._out)
        self._manifest.replaced = {}

    def _delete_unused_clips(self) -> None:
        """Delete the recorded clips that no row has, unless the user has changed them."""
        manifest = self._manifest
        lines = [*manifest.orphans, *(line for own in manifest.lists.values() for line in own)]
        fields = [*(line.fields for line in lines), *(each.fields for each in manifest.unresolved)]
        used = {os.path.abspath(self._out / str(each.get("audio"))) for each in fields}
        for audio, written in list(manifest.clips.items()):
            path = self._out / audio
            if os.path.abspath(path) in used or not path.resolve().is_relative_to(
                (self._out / "clips").resolve()
            ):
                continue
            if not path.exists() or checksum(path) == written:
                path.unlink(missing_ok=True)
                del manifest.clips[audio]
                with suppress(OSError):
                    path.parent.rmdir()

    def _journalled(self) -> dict[str, int]:
        journals = (self._out / WORK / _JOURNALS).glob("*.txt")
        lines = (
            line.split(" ") for path in journals for line in path.read_text("utf-8", "replace").split("\n")
        )
        return {line[1]: int(line[0]) for line in lines if len(line) == 2 and line[0].isdigit()}

    def _checksums(self) -> dict[str, int]:
        paths = [*map(self._list, LISTS), self._out / CORRECTIONS, self._out / ORPHANS]
        return {path.name: checksum(path) for path in paths if path.exists()}

    def _list(self, name: ListName) -> Path:
        return self._out / f"{name}.jsonl"

    def _staged(self, name: ListName) -> Path:
        return self._out / f".{name}.new"

    def _save(self, **changes: object) -> None:
        self._manifest = self._manifest.model_copy(update=changes)
        write_atomically({self._out / MANIFEST: json.dumps(self._manifest.model_dump()) + "\n"})


def _as_json(correction: Correction) -> dict[str, object]:
    place = correction.place._asdict() if correction.place else None
    return {"place": place} | correction.model_dump(exclude={"place"}, exclude_defaults=True)
