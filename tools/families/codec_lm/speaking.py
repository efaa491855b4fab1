"""The families that speak through a codec share these members."""

import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from lockstep.frontend.audio import resample
from lockstep.tools.core.data import State
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.family import Family
from lockstep.tools.core.family.model import M
from lockstep.tools.core.recipe import Recipe
from lockstep.tools.core.speech import Request, Speech, levelled
from lockstep.tools.core.tags import tags_of

from .codec import Codec
from .settings import CodecSection

#: A model that has not ended is stopped after so many seconds, and so many more for each byte of its text.
_LIMIT_SECONDS, _LIMIT_PER_BYTE = 2.0, 0.25
_CODEC_FOLDER = "codec"


class CodecFamily(Family[M]):
    request_keys: Collection[str] = ("seed", "max_characters", "temperature")

    def __init__(self, recipe: Recipe, device: torch.device, state: State) -> None:
        super().__init__(recipe, device, state)
        #: The tags to add to the tokenizer, in the order of their ids, and those that the weights lack.
        self.tags, self.untrained_tags = tags_of(recipe, state)

    @cached_property
    def codec(self) -> Codec:
        section = self.recipe.section("codec")
        assert isinstance(section, CodecSection)
        return Codec(section, self.device)

    @cached_property
    def vocoder(self) -> Callable[[Tensor], Tensor]:
        if self.recipe.synthesis.vocoder != "griffin_lim":
            raise UsageError("This model speaks through its codec, and takes no vocoder. Leave that out.")
        return self.codec.decode

    @property
    def sample_rate(self) -> int:
        return self.codec.sample_rate

    def resynthesize_many(self, recordings: Sequence[Tensor]) -> list[Tensor]:
        return self.codec.decode_many(list(map(self.codes_of, recordings)), [0] * len(recordings))

    def export(self, model: M, folder: Path) -> Mapping[str, object] | None:
        super().export(model, folder)
        return self._export_codec(folder)

    def _export_codec(self, folder: Path) -> dict[str, object]:
        for path in self.codec.files:
            (folder / _CODEC_FOLDER).mkdir(exist_ok=True)
            shutil.copyfile(path, folder / _CODEC_FOLDER / path.name)
        return {"codec.weights": Path(_CODEC_FOLDER) if self.codec.files else None}

    def codes_of(self, samples: Tensor) -> Tensor:
        with self.codec.working():
            return self.codec.encode(samples)

    def most_frames(self, text: str) -> int:
        return max(1, round((_LIMIT_SECONDS + _LIMIT_PER_BYTE * len(text.encode())) * self.codec.frame_rate))

    def speeches_of(
        self, requests: Sequence[Request], codes: Sequence[Tensor], ended: Sequence[bool]
    ) -> list[Speech]:
        """Return the sound of each request's codes (frames, slots)."""
        mel, rate, speeches = self.recipe.mel, self.sample_rate, []
        sounds = self.codec.decode_many(codes, [request.settings.seed for request in requests])
        for request, samples, has_ended in zip(requests, map(levelled, sounds), ended, strict=True):
            shown = resample(samples, rate, mel.sample_rate)
            shown = self.spectrogram(torch.nn.functional.pad(shown, (0, max(0, mel.n_fft - len(shown)))))
            speeches.append(Speech(samples.numpy(), rate, shown.numpy(), request.text, has_ended))
        return speeches
