"""This module encodes clips and the pictures of their mels for the score page."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping

import soundfile
import torch.nn.functional as F
from torch import Tensor

from lockstep.frontend.audio import resample
from lockstep.frontend.mel import MelSpectrogram

from .metric_models import AT_ONCE_SECONDS

_MEL_INCHES = (3.2, 1.4)

#: In base64: FLACs by their NAME, and JPEGs of their mels by `NAME_mel`.
Media = dict[str, str]


def media_of(wavs: Mapping[str, tuple[Tensor, int]], spectrogram: MelSpectrogram) -> Media:
    """Encode each of the named (N,) samples, which come with their rate."""
    from matplotlib.image import imsave  # It is slow to import, and training does without.

    from ..core.pictures import mel_picture

    files: dict[str, io.BytesIO] = defaultdict(io.BytesIO)
    for name, (wav, rate) in wavs.items():
        wav = F.pad(wav, (0, max(0, round(AT_ONCE_SECONDS * rate) - len(wav))))
        soundfile.write(files[name], wav.clamp(-1, 1).numpy(), rate, format="FLAC")
        if not wav.any():  # Colours go by the peak, so silence would look loud.
            continue
        mel = spectrogram(resample(wav, rate, spectrogram.config.sample_rate))
        picture = mel_picture(mel, spectrogram.config, _MEL_INCHES)
        imsave(files[f"{name}_mel"], picture, format="jpeg", pil_kwargs={"quality": 85})
    return {name: base64.b64encode(file.getvalue()).decode() for name, file in files.items()}
