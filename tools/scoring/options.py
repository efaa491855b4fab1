"""What can be asked of a scoring. Importing this does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """Everything that decides a checkpoint's score."""

    cv_data: Sequence[str]
    held_out: bool = False
    config: str | None = None
    overrides: Sequence[str] = ()
    measures: Sequence[str] = ()
    max_utts: int = 100
    asr_model: str = ""
    asr_language: str | None = None
    #: How many of the worst utterances the page plays.
    samples: int = 0
    by_name: bool = False
