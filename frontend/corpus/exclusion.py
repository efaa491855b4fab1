"""The file of ids that `data.exclude` names."""

import os
import re

import pyarrow as pa

from ..audio import AUDIO_SUFFIXES
from ..errors import DataError
from .config import DataConfig
from .formats.lines import read_lines
from .formats.rows import strings
from .stamps import Watch


def read_excluded(data: DataConfig, watch: Watch) -> pa.Array:
    """Each line is an id, perhaps with a note after a tab, a | or a #. A file's name stands for its id."""
    if not data.exclude:
        return strings([])
    if not watch.stamp(data.exclude):
        raise DataError(
            f"data.exclude names {data.exclude}, which does not exist. Correct it, or set it to null."
        )
    ids = set()
    for _, line in read_lines(data.exclude, data.encoding):
        # A spreadsheet quotes or pads a cell, and our report puts an apostrophe before some.
        cell = re.split(r"[\t|]| #", line.strip())[0].strip().rstrip(",;").strip('"')
        ids |= {line, cell, re.sub(r"^'(?=[=+@-])", "", cell)}
        if cell.lower().endswith(AUDIO_SUFFIXES) and not re.search(r"[/\\]", cell):
            ids.add(os.path.splitext(cell)[0])
    return strings(sorted(filter(str.strip, ids)))
