"""What can be asked of `finetune`. Importing this does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..core.options import ModelOptions

DEFAULT_MEASURES = ("wer", "similarity", "runaway")


@dataclass(frozen=True, kw_only=True)
class FinetuneOptions:
    #: Its `pretrained` is the model to start from.
    model: ModelOptions
    data: Sequence[str]
    #: A folder or an address.
    out: str
    work_dir: Path | None = None
    cv_data: Sequence[str] = ()
    mix_data: Sequence[str] = ()
    speaker: str | None = None
    language: str | None = None
    prepare: Literal["auto", "always", "never"] = "auto"
    track: int | None = None
    #: Files that the page of `prepare` has saved.
    corrections: Sequence[Path] = ()
    #: The first one chooses the weights.
    measures: Sequence[str] = DEFAULT_MEASURES
    asr_model: str | None = None
    speaker_model: str | None = None
    keep_speakers: bool = False
    #: What the sample says.
    text: str | None = None
    device: str = "auto"
    dist_backend: Literal["nccl", "gloo"] | None = None
