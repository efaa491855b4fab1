"""These members of a family turn requests into speech."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import Tensor

from lockstep.frontend.mel import MelSpectrogram

from ..errors import UsageError
from ..speech import Request, Speech, seeded
from ..vocoders import load_vocoder
from ..voices import prompt_encoder, speaker_of
from .data import Preprocessing
from .model import M


class Speaking(Preprocessing[M]):
    #: What a request may set besides its text and its voice. Anything else is refused, not ignored.
    request_keys: Collection[str] = ("seed", "max_characters")
    #: False for a model such as a vocoder, which speaks only by copying a request's recording.
    reads_text = True

    def with_voice(self, request: Request) -> Request:
        """Return the request as `prepare` gets it: with a known speaker, and with their stored prompt."""
        if request.prompt is None and (self.stores_prompts or (self.collates and self.speakers)):
            request = replace(request, speaker=speaker_of(request, self.speakers))
        if not self.stores_prompts:
            return request
        if request.prompt is None and request.prompt_text:
            raise UsageError("prompt_text is what a prompt says. Give that prompt, or leave it out.")
        prompt = request.prompt or self.data.prompts.recording(str(request.speaker))
        return replace(request, prompt=prompt, prompt_text=request.prompt_text or prompt.text)

    def prepare(self, request: Request) -> Sequence[Request]:
        """Refuse a request that cannot be spoken, and cut it into the pieces that `speak` gets."""
        return request.sentences()

    def speak(self, model: M, request: Request) -> Tensor | Speech:
        """Return (N,) samples at `sample_rate`. The model is in eval mode, and torch is seeded."""
        raise NotImplementedError

    def speak_many(self, model: M, requests: Sequence[Request]) -> Sequence[Tensor | Speech]:
        """Return what `speak` would for each request. Override this instead of it to speak in batches.

        Each result must go by its request's seed alone. Its neighbours may change only the rounding.
        """
        results = []
        for request in requests:
            with seeded(request, self.device):
                results.append(self.speak(model, request))
        return results

    @property
    def speech_batch(self) -> int:
        """The most requests that `speak_many` gets at once."""
        return 1 if type(self).speak_many is Speaking.speak_many else 32

    @property
    def speaks(self) -> bool:
        return type(self).speak is not Speaking.speak or type(self).speak_many is not Speaking.speak_many

    @property
    def sample_rate(self) -> int:
        return self.recipe.mel.sample_rate

    @property
    def speakers(self) -> list[str]:
        """The names that a request may give as its `speaker`."""
        return list(self.data.prompts.entries if self.stores_prompts else self.data.state.get("voices", ()))

    def drop_speakers(self, names: Collection[str]) -> None:
        """Take names out of `speakers`, for an export."""
        if voices := self.data.state.get("voices"):
            self.data.state["voices"] = {name: voices[name] for name in voices if name not in names}
        self.data.prompts.keep_only(self.data.prompts.entries.keys() - {*names})

    def check_speaking(self) -> None:
        """Fail now if something that speaking needs is missing, and not after hours of training."""
        _ = self.vocoder
        if "vocabulary" in self.data.state:
            self.data.vocabulary.normalized("a")  # Its phonemiser may be missing.
        if "speaker_encoder" in self.data.state:
            prompt_encoder(self.data)

    def mel(self, model: M, request: Request) -> Tensor | None:
        """Return the (T, n_mels) log-mel of `speak`, if it can be had without the samples."""
        return None

    def pictures(self, model: M, request: Request) -> dict[str, np.ndarray]:
        """Return images for training's loggers to show beside the speech, as (H, W, 3) bytes."""
        return {}

    def resynthesize(self, samples: Tensor) -> Tensor:
        """Send a recording through the parts that are not trained. That gives the metrics' ceiling."""
        return samples

    def resynthesize_many(self, recordings: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return what `resynthesize` would for each recording. Override this instead of it for batches."""
        results = []
        for samples in recordings:
            with seeded(Request(""), self.device):  # Any noise must not go by what this rank has done before.
                results.append(self.resynthesize(samples))
        return results

    @cached_property
    def spectrogram(self) -> MelSpectrogram:
        """A function from samples (N,) to the log-mel (T, n_mels) of the recipe's `mel` section."""
        return MelSpectrogram(self.recipe.mel)

    @cached_property
    def vocoder(self) -> Callable[[Tensor], Tensor]:
        """The reverse of `spectrogram`, on `self.device`, by the recipe's `synthesis.vocoder`."""
        return load_vocoder(self.recipe.synthesis.vocoder, self.recipe.mel, self.device)
