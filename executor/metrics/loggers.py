"""metrics.jsonl and TensorBoard. A resume cuts both back to where they stood when its state was saved."""

import json
import math
import os
import time
import weakref
import zlib
from pathlib import Path
from typing import Any

from ..files import move_aside, writing

FORMAT_VERSION = 1


class Curves:
    def __init__(self, model_dir: Path, tensorboard_dir: Path | None) -> None:
        self._model_dir, self._path = model_dir, model_dir / "metrics.jsonl"
        self._events = tensorboard_dir or model_dir / "tensorboard"
        # Marks this run's event files, in a folder that other runs may share.
        self._suffix = f".{zlib.crc32(os.fsencode(model_dir.resolve())):08x}"
        self._purge_step: int | None = None
        self._writer: Any = None
        #: A writer of the caller's, used in place of our own.
        self.borrowed: Any = None

    @property
    def writer(self) -> Any:
        if self.borrowed is not None:
            return self.borrowed
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            with writing(self._events):
                self._writer = SummaryWriter(
                    str(self._events),
                    purge_step=self._purge_step,
                    flush_secs=30,
                    filename_suffix=self._suffix,
                )
            weakref.finalize(self, self._writer.close)
        return self._writer

    def write(self, step: int, epoch: int, values: dict[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        row = {"format_version": FORMAT_VERSION, "step": step, "epoch": epoch, "time": time.time(), **finite}
        with writing(self._path), open(self._path, "a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        with writing(self._events):
            for name, value in values.items():
                self.writer.add_scalar(name, value, step)

    def mark(self) -> dict[str, Any]:
        """The files' present lengths."""
        self.flush()
        sizes = {path.name: path.stat().st_size for path in self._files()}
        return {"suffix": self._suffix, "sizes": sizes}

    def rewind(self, mark: dict[str, Any] | None, step: int) -> None:
        """Go back to `mark`. Without one this is a new run, and what an earlier one left is moved aside."""
        if mark is None:
            move_aside(self._files(), self._model_dir)
            return
        self._suffix, self._purge_step = mark["suffix"], step + 1  # The purge tells a running TensorBoard.
        for path in self._files():
            with writing(path):
                if path.name not in mark["sizes"]:
                    path.unlink()
                elif path.stat().st_size > mark["sizes"][path.name]:
                    os.truncate(path, mark["sizes"][path.name])

    def flush(self) -> None:
        if self._writer is not None:
            with writing(self._events):
                self._writer.flush()

    def _files(self) -> list[Path]:
        paths = [self._path, *self._events.glob(f"events.out.tfevents.*{self._suffix}")]
        return [path for path in paths if path.exists()]
