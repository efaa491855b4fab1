import numpy as np
import pytest
import soundfile
import torch
import torchaudio
from pydantic import ValidationError

from lockstep.frontend.audio import read_audio, write_audio
from lockstep.frontend.errors import DataError
from lockstep.frontend.mel import PRESETS, MelConfig, MelSpectrogram


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)


@pytest.mark.parametrize(
    ("suffix", "subtype", "rate"),
    [
        ("wav", "PCM_U8", 8000),
        ("wav", "PCM_24", 48000),
        ("wav", "FLOAT", 22051),
        ("flac", "PCM_16", 44100),
        ("ogg", "VORBIS", 32000),
        ("mp3", "MPEG_LAYER_III", 44100),
    ],
)
def test_any_container_rate_and_depth_gives_the_same_mono_tone(tmp_path, suffix, subtype, rate):
    path = tmp_path / f"a tone é.{suffix}"
    soundfile.write(path, np.stack([1.5 * tone(rate), 0.5 * tone(rate)], 1), rate, subtype)
    wav = read_audio(path, 16000)
    assert wav.shape == (16000,) and wav.dtype == torch.float32
    assert np.abs(wav.numpy() - tone(16000))[500:-500].max() < 0.04


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3"])
def test_a_cut_off_file_is_refused(tmp_path, suffix):
    path = tmp_path / f"cut.{suffix}"
    soundfile.write(path, np.random.default_rng(0).normal(0, 0.1, 48000), 16000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(DataError, match="cut off"):
        read_audio(path, 16000)


def test_a_wav_written_to_a_pipe_is_read(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(8000), 8000)
    content = (tmp_path / "a.wav").read_bytes()
    (tmp_path / "a.wav").write_bytes(content[:40] + b"\xff" * 4 + content[44:])
    assert len(read_audio(tmp_path / "a.wav", 8000)) == 8000


def test_writing_clips_instead_of_wrapping(tmp_path):
    write_audio(tmp_path / "new" / "a.wav", torch.tensor([2.0, -2.0, 0.25]), 8000)
    assert read_audio(tmp_path / "new" / "a.wav", 8000).tolist() == pytest.approx([1, -1, 0.25], abs=1e-4)


@pytest.mark.parametrize("preset", PRESETS)
def test_mel_matches_torchaudio(preset):
    config = MelConfig(preset=preset)
    wav = torch.randn(9001, generator=torch.Generator().manual_seed(0))
    slaney = preset != "vocos"
    reference = torchaudio.transforms.MelSpectrogram(
        config.sample_rate,
        config.n_fft,
        hop_length=config.hop_length,
        f_max=config.f_max,
        n_mels=config.n_mels,
        power=1,
        center=not slaney,
        norm="slaney" if slaney else None,
        mel_scale="slaney" if slaney else "htk",
    )
    pad = (config.n_fft - config.hop_length) // 2 if slaney else 0
    wanted = reference(torch.from_numpy(np.pad(wav.numpy(), pad, "reflect"))).log().T
    torch.testing.assert_close(MelSpectrogram(config)(wav), wanted, atol=1e-4, rtol=0)
    assert len(wanted) == config.frames(9001)
    assert MelSpectrogram(config)(wav[:3]).isfinite().all()


def test_a_preset_takes_overrides_and_round_trips():
    config = MelConfig(preset="hifigan", n_mels=64)
    assert (config.sample_rate, config.n_mels, config.center) == (22050, 64, False)
    assert MelConfig(**config.model_dump()) == config
    with pytest.raises(ValidationError, match="half the rate"):
        MelConfig(preset="vocos", sample_rate=16000)
