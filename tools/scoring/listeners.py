"""The models that some measures need beside the family's own: a recogniser and a judge of naturalness."""

import io
import logging
from collections.abc import Collection
from contextlib import redirect_stdout

import torch
from torch import Tensor, nn

from ..core.errors import UsageError
from .recognition import Recognizer

log = logging.getLogger("lockstep.tools")


class Naturalness:
    """DistillMOS."""

    def __init__(self) -> None:
        try:
            from distillmos import ConvTransformerSQAModel
        except ImportError as error:
            raise UsageError(f"mos needs DistillMOS: pip install distillmos ({error})") from None
        with redirect_stdout(io.StringIO()):  # It prints where its weights lie.
            self.model: nn.Module = ConvTransformerSQAModel().eval()

    @torch.no_grad()
    def __call__(self, wav_16k: Tensor) -> float:
        """(N,) samples to an opinion score from 1 to 5."""
        return float(self.model(wav_16k[None].to(next(self.model.parameters()).device)))


class Listeners:
    """Those that `measures` need, on the CPU at first."""

    def __init__(self, measures: Collection[str], asr_model: str, asr_language: str | None) -> None:
        self.recognizer: Recognizer | None = None
        if {"wer", "cer"} & {*measures}:
            log.info("Loading %s.", asr_model)
            self.recognizer = Recognizer(asr_model, asr_language)
        self.naturalness = Naturalness() if "mos" in measures else None

    def to(self, device: torch.device) -> "Listeners":
        for listener in (self.recognizer, self.naturalness):
            if listener is not None:
                listener.model.to(device)
        return self
