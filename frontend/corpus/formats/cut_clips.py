"""Clips that are cut already, in a list that still gives their times in the recording that they came from."""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .paths import seconds_of
from .rows import with_values

logger = logging.getLogger("lockstep.frontend")

_SAMPLE = 50
_TOLERANCE = 0.15  # seconds; an encoder adds some padding


def without_source_times(table: pa.Table, name: str) -> pa.Table:
    """Take a file whole if it has one row only, and is as long as that row's times are apart."""
    if not pc.any(pc.greater(table["start"], 0)).as_py():
        return table
    start, end = table["start"].to_numpy(), table["end"].to_numpy()
    first = pc.index_in(table["path"], table["path"]).to_numpy()
    # A row may stand twice, so a file is shared only if its rows differ in their times.
    shared = np.isin(first, first[(start != start[first]) | (end != end[first])])
    rows = np.flatnonzero(~shared & (start > 0.05) & (end > 0) & (table["stamp"].to_numpy() != 0))

    def is_cut(row: int) -> bool:
        span = end[row] - start[row]
        return abs(seconds_of(table["path"][row].as_py(), span + 1) - span) < min(_TOLERANCE, start[row] / 2)

    sample = [is_cut(row) for row in np.random.default_rng(0).permutation(rows)[:_SAMPLE].tolist()]
    if sum(sample) <= max(len(sample) / 3, 1):  # One alone may be a mistake of another kind.
        return table
    if not all(sample):
        rows = rows[[is_cut(row) for row in rows.tolist()]]
    logger.warning(
        "%s: %d files, such as %s, are cut already: each is as long as its start and end are apart. "
        "Reading them whole.",
        name,
        len(rows),
        table["path"][int(rows[0])],
    )
    return with_values(table, rows, start=np.zeros(len(rows)), end=np.full(len(rows), -1.0))
