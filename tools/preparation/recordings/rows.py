"""This module defines the rows that pass through `prepare`, and how a list shows one."""

import re
from typing import Any, Literal

#: A row holds a clip's fields, with what was measured of it and what the user has changed.
Row = dict[str, Any]
ListName = Literal["cv", "rejected", "train"]
LISTS: tuple[ListName, ...] = ("cv", "rejected", "train")  # With the last one, the folder is a corpus.

_KEYS = ("utt", "audio", "text", "speaker", "source", "source_start", "source_end")
REJECTION_KEYS = ("reason", "detail")


def list_of(row: Row) -> ListName:
    return "rejected" if row["reason"] else "cv" if row["held_out"] else "train"


def speaker_name(label: str) -> str:
    """Return the name of a voice that is called after a flag, a subtitle's label or a file."""
    return re.sub(r"\s+", "_", label.strip()) or "speaker"


def fields_of(row: Row) -> dict[str, Any]:
    """Return what a list shows of a row."""
    fields = {key: row[key] for key in _KEYS}
    if row["language"]:
        fields["language"] = row["language"]
    if row["reason"]:
        fields |= {key: row[key] for key in REJECTION_KEYS}
    changes = row.get("changes", {})
    fields |= row["labels"] | changes
    return {key: value for key, value in fields.items() if value is not None or key not in changes}
