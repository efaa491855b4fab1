"""This module declares what `prepare` can be asked. It imports nothing heavy, so that `--help` is quick."""

from dataclasses import dataclass
from pathlib import Path

from ...core.errors import UsageError
from ...core.metrics import ASR_MODEL

ALIGNER = "facebook/wav2vec2-base-960h"
MAX_SECONDS = 20.0


@dataclass(frozen=True)
class PrepareOptions:
    """These are the flags and the keys of `lockstep prepare`."""

    sources: tuple[str, ...]
    out: Path
    language: str | None = None
    speaker: str | None = None
    asr_model: str = ASR_MODEL
    aligner: str = ALIGNER
    max_seconds: float = MAX_SECONDS
    trust_text: bool = False
    track: int | None = None
    #: These are files that the page has saved.
    corrections: tuple[Path, ...] = ()
    device: str = "auto"
    #: This is `speaker_encoder.weights`. None stands for the published CAM++.
    speaker_weights: str | None = None
    #: This is `model.new_tokens`. They stay in the texts, where other brackets would go as notes.
    tags: tuple[str, ...] = ()
    #: These are the keys of `data` with the same names.
    encoding: str | None = None
    format: str | None = None
    columns: tuple[str, ...] | None = None
    cache_dir: str | None = None

    def __post_init__(self) -> None:
        if not 2 <= self.max_seconds <= 28:
            raise UsageError("--max_seconds must be from 2 to 28, since Whisper takes 30 s at a time.")
        if self.track is not None and self.track < 1:
            raise UsageError("--track counts a file's audio tracks from 1.")
