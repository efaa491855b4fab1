"""These members of a family sample token sequences and score given ones, for DPO, GRPO and `generate`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lockstep.models.lm.preference import TokenScoring

from ..errors import UsageError
from ..speech import Request, Speech, seeded
from .model import M, Model


class Sampling(Model[M]):
    def token_scoring(self) -> TokenScoring:
        """Return the functions by which DPO scores given token sequences."""
        raise UsageError(f"DPO is for models of speech tokens, not {self.settings.name}. Leave it out.")

    def sample(self, model: M, requests: Sequence[Request], temperature: float) -> Sequence[Any]:
        """Return the tokens for each prepared request, in any form. Each goes by its own seed alone."""
        raise NotImplementedError

    def log_probabilities(
        self, model: M, requests: Sequence[Request], samples: Sequence[Any], temperature: float
    ) -> Sequence[Tensor]:
        """Return for each sample the (T,) log-probabilities of its tokens, as `sample` would draw them."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `log_probabilities` for GRPO.")

    def decode(self, request: Request, sample: Any) -> Tensor | Speech:
        """Return the sound of a sample, as `speak` would give it."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `decode` for GRPO.")

    def decode_many(self, requests: Sequence[Request], samples: Sequence[Any]) -> Sequence[Tensor | Speech]:
        """Return what `decode` would for each sample. Override this instead of it to decode in batches."""
        results = []
        for request, sample in zip(requests, samples, strict=True):
            with seeded(request, self.device):
                results.append(self.decode(request, sample))
        return results

    @property
    def can_sample(self) -> bool:
        return type(self).sample is not Sampling.sample

    def generate(
        self, model: M, request: Request, max_tokens: int, *, temperature: float, top_k: int, seed: int
    ) -> str:
        """Return what `lockstep generate` prints."""
        raise UsageError(f"{self.settings.name} is no language model. To hear it, use `lockstep synthesize`.")
