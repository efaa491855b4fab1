"""These classes hold the options of `score` and `average`. Importing them does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.metrics import ASR_MODEL
from ..core.options import ModelOptions


@dataclass(frozen=True)
class WatchOptions:
    poll_seconds: float
    #: How long to wait for a run that has stopped to be started again.
    grace_seconds: float
    tensorboard_dir: Path | None


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    model: ModelOptions
    cv_data: Sequence[str]
    held_out: bool = False
    measures: Sequence[str] = ()
    rank_by: str = "loss"
    max_utts: int = 100
    by_name: bool = False
    asr_model: str = ASR_MODEL
    asr_language: str | None = None
    speaker_model: str | None = None
    out: Path | None = None
    html: Path | None = None
    #: How many of the worst utterances the page plays.
    samples: int = 0
    watch: WatchOptions | None = None
    device: str = "auto"


@dataclass(frozen=True, kw_only=True)
class RequestScoreOptions(ScoreOptions):
    """These score a list of requests in place of `cv_data`. Empty `measures` and `rank_by` go by the list."""

    requests: Path
    #: Folders that hold UTT.wav for each request.
    wavs: Sequence[Path] = ()


@dataclass(frozen=True)
class AverageOptions:
    src_path: Path
    dst_model: Path
    num: int
    val_best: bool
    scores: Path | None
    ema: bool
