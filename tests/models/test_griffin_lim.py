import math

import pytest
import torch
import torch.nn.functional as F
from torchaudio.functional import melscale_fbanks

from lockstep.models import GriffinLim, ModelError

N_FFT, HOP = 256, 64
FILTERS = melscale_fbanks(N_FFT // 2 + 1, 0, 3800, 32, 8000, "slaney", "slaney").T


def log_mel(wav, center):
    padding = N_FFT // 2 if center else (N_FFT - HOP) // 2
    window = torch.hann_window(N_FFT)
    spectrum = torch.stft(
        F.pad(wav, (padding, padding)), N_FFT, HOP, None, window, False, return_complex=True
    )
    return (FILTERS @ spectrum.abs()).clamp(min=1e-5).log().T


@pytest.mark.parametrize("center", [True, False])
def test_the_waveform_has_the_mel_it_was_made_from(center):
    time = torch.arange(4000) / 8000
    phase = 2 * math.pi * (150 * time + 80 * time**2)
    wav = sum((harmonic * phase).sin() / harmonic for harmonic in range(1, 15)) * (25 * time).sin() / 4
    mel = log_mel(wav, center)

    def error(**settings):
        rebuilt = log_mel(GriffinLim(FILTERS, N_FFT, HOP, center, **settings)(mel), center)
        return (rebuilt.exp() - mel.exp()).norm() / mel.exp().norm()

    assert error() < 0.12 < 0.3 < error(iterations=0)


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize(("frames", "level"), [(1, -3.0), (2, -200.0), (3, 200.0)])
def test_short_silent_and_loud_clips(center, frames, level):
    vocoder, mel = GriffinLim(FILTERS, N_FFT, HOP, center, iterations=4), torch.full((frames, 32), level)
    wav = vocoder(mel)
    assert wav.isfinite().all() and len(log_mel(wav, center)) == frames
    assert torch.equal(vocoder(mel), wav)


def test_bad_mels_are_named():
    vocoder = GriffinLim(FILTERS, N_FFT, HOP, True)
    with pytest.raises(ModelError, match="frames, 32"):
        vocoder(torch.zeros(32, 5))
    with pytest.raises(ModelError, match="not numbers"):
        vocoder(torch.full((5, 32), torch.nan))
