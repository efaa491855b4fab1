"""A path that was given as a corpus, and what the formats look at to recognise it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from ...errors import DataError
from ..config import DataConfig
from ..stamps import Watch
from .lines import read_lines


@dataclass(frozen=True)
class Source:
    path: str  # absolute
    config: DataConfig
    watch: Watch

    def at(self, path: str) -> "Source":
        return replace(self, path=path)

    @cached_property
    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    @property
    def folder(self) -> str:
        """What relative paths in the source start from."""
        return self.path if self.is_folder else os.path.dirname(self.path)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @cached_property
    def entries(self) -> list[str]:
        """The sorted paths in a folder, without the hidden ones."""
        self.watch.stamp(self.path)
        try:
            names = sorted(name for name in os.listdir(self.path) if not name.startswith("."))
        except OSError as error:
            raise DataError(f"cannot list {self.path}: {error.strerror}") from error
        return [os.path.join(self.path, name) for name in names]

    @cached_property
    def head(self) -> list[str]:
        """The first lines of a text file that are no comments; none for a folder."""
        if self.is_folder:
            return []
        lines = (line.strip() for _, line in self.lines())
        return list(islice((line for line in lines if not line.startswith(("#", "// "))), 5))

    def lines(self) -> Iterator[tuple[int, str]]:
        return read_lines(self.path, self.config.encoding)
