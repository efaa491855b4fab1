"""`vocoder` is a corrected Griffin-Lim, or Vocos. It is measured on what it makes of a recording's mel."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from torch import Tensor

from lockstep.executor.checkpoint.weights_files import load_weights
from lockstep.models.config import VocoderConfig
from lockstep.models.vocoders.correction import CorrectedGriffinLim
from lockstep.models.vocoders.gan import VocosGAN
from lockstep.tools.core import vocoders
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.family import Family
from lockstep.tools.core.networks import on_meta
from lockstep.tools.core.recipe import ModelSettings
from lockstep.tools.core.speech import Request

log = logging.getLogger("lockstep.tools")


class VocoderSettings(VocoderConfig, ModelSettings):
    """These are the keys of the recipe's `model` section."""


class Vocoder(Family[CorrectedGriffinLim | VocosGAN]):
    Settings = VocoderSettings
    settings: VocoderSettings
    dataset = "crops"
    batch_keys = ()
    reads_text = False

    def build(self) -> CorrectedGriffinLim | VocosGAN:
        if self.settings.kind == "griffin_lim":
            return CorrectedGriffinLim(self.settings, vocoders.griffin_lim(self.recipe.mel))
        return on_meta(VocosGAN, self)

    def load_pretrained(self, model: CorrectedGriffinLim | VocosGAN) -> bool:
        if (name := self.settings.pretrained) is not None and isinstance(model, VocosGAN):
            load_weights(model.generator, model.published_weights(self.identity()["mel"]), Path(name))
            log.info("The generator starts from %s.", name)
        return name is not None

    def prepare(self, request: Request) -> Sequence[Request]:
        if request.recording is None:
            raise UsageError("A vocoder does not turn text into a mel. Give it as --vocoder.")
        return [request]

    def speak_many(self, model: CorrectedGriffinLim | VocosGAN, requests: Sequence[Request]) -> list[Tensor]:
        recordings = [each.recording.samples(self.sample_rate) for each in requests if each.recording]
        vocode = model.vocode if isinstance(model, CorrectedGriffinLim) else model.generator.many
        return vocode([self.spectrogram(each).to(model.generator.out.weight.device) for each in recordings])

    def resynthesize_many(self, recordings: Sequence[Tensor]) -> list[Tensor]:
        """Send recordings through `synthesis.vocoder`, which is the one to beat."""
        mels = [self.spectrogram(samples).to(self.device) for samples in recordings]
        return cast(vocoders.Vocoder, self.vocoder).many(mels)
