"""The folder that `prepare` writes. It replaces only its own files, and none that the user has edited."""

import json
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lockstep.executor.files import checksum, write_atomically

from ...core.errors import UsageError
from .clips import Row
from .report import page

MANIFEST, WORK, PAGE = "prepare.json", ".work", "report.html"
LISTS = ("cv.jsonl", "rejected.jsonl", "train.jsonl")  # With the last one, the folder is a corpus.
FORMAT_VERSION = 1
_KEYS = ("utt", "audio", "text", "speaker", "source", "source_start", "source_end")


class Folder:
    def __init__(self, out: Path, sources: Sequence[str]) -> None:
        self._out = out
        self._manifest: dict[str, Any] = {"format_version": FORMAT_VERSION, "sources": [], "files": {}}
        if (out / MANIFEST).is_file():
            try:
                self._manifest |= json.loads((out / MANIFEST).read_bytes())
            except (ValueError, TypeError) as error:
                raise UsageError(
                    f"{out / MANIFEST} is damaged ({error}). Give a new folder as --out."
                ) from None
        elif out.exists() and (not out.is_dir() or any(each.name[0] != "." for each in out.iterdir())):
            raise UsageError(
                f"{out} exists, and `prepare` did not make it. Give a new or an empty folder as --out."
            )
        for source in self._manifest["sources"]:
            if not any(Path(source).is_relative_to(each) for each in sources):
                raise UsageError(
                    f"{out} holds the clips of {source}. Give that source too, or another --out."
                )
        self._sources = list(sources)

    def is_done(self, inputs: str) -> bool:
        """Whether these inputs have been prepared. The user may have edited the lists since."""
        if self._manifest.get("inputs") != inputs or not all(
            (self._out / name).exists() for name in (*LISTS, PAGE)
        ):
            return False
        return bool(self._edited()) or all(
            (self._out / row["audio"]).exists() for row in self._rows() if row["audio"]
        )

    def begin(self) -> None:
        if edited := self._edited():
            raise UsageError(
                f"{edited[0]} was edited, and would be overwritten, since the recordings, their texts or the "
                "settings have changed. Move it away, or give another --out."
            )
        self._save(inputs=None, sources=self._sources)

    def finish(self, rows: Sequence[Row], inputs: str) -> None:
        self.begin()
        lines: dict[str, list[str]] = {name: [] for name in LISTS}
        for row in rows:
            keys = [
                *_KEYS,
                *["language"] * bool(row["language"]),
                *["reason", "detail"] * bool(row["reason"]),
            ]
            line = json.dumps({key: row[key] for key in keys} | row["labels"], ensure_ascii=False) + "\n"
            lines[LISTS[1] if row["reason"] else LISTS[0] if row["held_out"] else LISTS[2]].append(line)
        contents = {PAGE: page(rows, self._out)} | {name: "".join(own) for name, own in lines.items()}
        # The clips of a recording that has gone since are kept: they may be the only copy.
        present, current = {row["source"] for row in rows if row["audio"]}, {row["audio"] for row in rows}
        stale = [
            row["audio"] for row in self._rows() if row["source"] in present and row["audio"] not in current
        ]
        sums = {name: [zlib.crc32(text.encode(errors="surrogateescape"))] for name, text in contents.items()}
        # A kill may leave either version of a file.
        self._save(files={name: [*own, *self._manifest["files"].get(name, ())] for name, own in sums.items()})
        write_atomically({self._out / name: text for name, text in contents.items()})
        self._save(files=sums, inputs=inputs)
        for path in (self._out / audio for audio in stale if audio):
            if path.resolve().is_relative_to((self._out / "clips").resolve()):
                path.unlink(missing_ok=True)
                with suppress(OSError):
                    path.parent.rmdir()

    def _save(self, **changes: Any) -> None:
        self._manifest |= changes
        write_atomically({self._out / MANIFEST: json.dumps(self._manifest, indent=2) + "\n"})

    def _edited(self) -> list[Path]:
        paths = (path for name in (*LISTS, PAGE) if (path := self._out / name).exists())
        return [path for path in paths if checksum(path) not in self._manifest["files"].get(path.name, ())]

    def _rows(self) -> list[Row]:
        paths = (path for name in LISTS if (path := self._out / name).exists())
        return [
            json.loads(line.decode(errors="surrogateescape"))
            for path in paths
            for line in path.read_bytes().splitlines()
        ]
