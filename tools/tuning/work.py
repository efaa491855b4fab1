"""A fine-tune's work folder, and its record of what each result was made from."""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from lockstep.executor import files
from lockstep.executor.checkpoint.weights_files import check_version
from lockstep.executor.differences import differences
from lockstep.frontend.cache import digest

from ..core.errors import UsageError
from ..core.outputs import WORK, WORK_RECORD, has_work

log = logging.getLogger("lockstep.tools")

FORMAT_VERSION = 1


class Work:
    def __init__(self, out: Path, inputs: Iterable[str | Path]) -> None:
        """Refuses a folder that is not ours, or that overlaps the `inputs`. It writes nothing."""
        self.out, self.folder, target = out, out / WORK, out.resolve()
        for given in inputs:
            path = Path(given if Path(given).exists() else str(given).rpartition(":")[0] or given).resolve()
            if path.is_relative_to(target) or target.is_relative_to(path):
                raise UsageError(
                    f"--out {out} overlaps {given}, which is never changed. Give a folder of its own."
                )
        if out.exists() and not has_work(out) and (not out.is_dir() or any(out.iterdir())):
            raise UsageError(
                f"{out} exists, and `lockstep finetune` has not made it. Give a new or an empty --out."
            )
        self._record: dict[str, Any] = {"format_version": FORMAT_VERSION, "runs": {}, "done": {}}

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """No second job gets in."""
        path = self.folder / WORK_RECORD
        self._made = list(takewhile(lambda each: not each.exists(), (self.folder, *self.folder.parents)))
        files.claim(self.folder)
        try:
            if path.exists():
                self._read(path)
            else:
                self._save()
            yield
        finally:
            files.release(self.folder)

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """A first launch that is refused within this block leaves nothing behind."""
        try:
            yield
        except Exception:
            if self._made:
                shutil.rmtree(self.folder, ignore_errors=True)
            for folder in self._made[1:]:
                with suppress(OSError):
                    folder.rmdir()
            raise

    def run_folder(self, part: str, basis: dict[str, Any], ends: dict[str, int | None]) -> Path:
        """The folder of the run that has this `basis`, and has not been told to go beyond these `ends`.

        Any other run stays as it is, so that undoing a change comes back to it.
        """
        basis, runs = json.loads(json.dumps(basis, default=str)), self._record["runs"].setdefault(part, {})
        fitting = [name for name, run in runs.items() if run["basis"] == basis and _reach(ends, run["ends"])]
        name = next((name for name in fitting if runs[name]["ends"] == ends), fitting[-1] if fitting else "")
        if not name:
            name = f"{part}-{len(runs) + 1}" if runs else part
            for last, run in list(runs.items())[-1:]:
                changes = differences(run["basis"] | run["ends"], basis | ends, all_keys=True)
                log.warning(
                    "%s stays as it is, and a new one is begun, because this has changed:\n  %s",
                    *(self.folder / last, "\n  ".join(changes)),
                )
        runs[name] = {"basis": basis, "ends": ends}
        self._save()
        return self.folder / name

    def result(self, step: str, *inputs: Any) -> Any:
        """What `note` was given for these inputs, or None."""
        key, result = self._record["done"].get(step, (None, None))
        return result if key == digest(*inputs) else None

    def note(self, step: str, result: Any, *inputs: Any) -> None:
        """None is for a step that is about to replace its files."""
        self._record["done"][step] = digest(*inputs), result
        self._save()

    def _read(self, path: Path) -> None:
        try:
            record = json.loads(path.read_bytes())
            check_version(record["format_version"], FORMAT_VERSION, path)
            self._record |= {key: dict(record[key]) for key in ("runs", "done")}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"Cannot read {path} ({error!r}). Restore it, or give another --out.") from None

    def _save(self) -> None:
        files.write_atomically({self.folder / WORK_RECORD: json.dumps(self._record, indent=1) + "\n"})


def _reach(ends: dict[str, int | None], earlier: dict[str, int | None]) -> bool:
    """Whether the `ends` are those that were set before, and none comes sooner."""
    return all(
        bool(end) == bool(earlier[key]) and (end or 0) >= (earlier[key] or 0) for key, end in ends.items()
    )
