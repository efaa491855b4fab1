"""What can be asked of `check_data` and `pack_shards`. Importing this does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.options import ModelOptions


@dataclass(frozen=True, kw_only=True)
class CheckOptions:
    model: ModelOptions
    data: Sequence[str]
    cv_data: Sequence[str]
    #: The checkpoint whose vocabulary the texts are held against.
    checkpoint: Path | None
    rows: Path | None
    report: Path | None
    quick: bool
    json: bool
    language: str | None = None
    asr_model: str | None = None


@dataclass(frozen=True, kw_only=True)
class PackOptions:
    data: Sequence[str]
    out_dir: Path
    config: str | None
    overrides: Sequence[str]
    utts_per_shard: int
    embeddings: bool
    device: str
