"""Our Vocos and our mel preset against the `vocos` package, with seeded weights."""

import pytest
import torch
import yaml

from lockstep.frontend.mel import MelConfig, MelSpectrogram
from lockstep.models import ModelError
from lockstep.models.vocoders.vocos import PUBLISHED, Vocos

MEL = MelConfig(preset="vocos").model_dump()


def save_vocos(folder, padding="center"):
    """A small model of that package, in a folder laid out like the published one."""
    package = pytest.importorskip("vocos")
    framing = {"n_fft": 1024, "hop_length": 256, "padding": padding}
    parts = {
        "feature_extractor": (
            "vocos.feature_extractors.MelSpectrogramFeatures",
            {"sample_rate": 24000, "n_mels": 100, **framing},
        ),
        "backbone": (
            "vocos.models.VocosBackbone",
            {"input_channels": 100, "dim": 24, "intermediate_dim": 40, "num_layers": 3},
        ),
        "head": ("vocos.heads.ISTFTHead", {"dim": 24, **framing}),
    }
    folder.mkdir()
    config = {part: {"class_path": name, "init_args": args} for part, (name, args) in parts.items()}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    torch.manual_seed(0)
    model = package.Vocos.from_hparams(folder / "config.yaml").eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return folder, model


@pytest.mark.parametrize("padding", ["center", "same"])
def test_features_and_waveform_are_the_packages(tmp_path, padding):
    folder, theirs = save_vocos(tmp_path / "vocos", padding)
    config = MelConfig(preset="vocos", **({} if padding == "center" else {"center": False}))
    wav = torch.cat([0.1 * torch.randn(9001), torch.zeros(3000)])
    mel = MelSpectrogram(config)(wav)
    torch.testing.assert_close(mel, theirs.feature_extractor(wav[None])[0].T, atol=1e-3, rtol=0)
    ours = Vocos.load(str(folder), config.model_dump())
    torch.testing.assert_close(ours(mel), theirs.decode(mel.T[None])[0], atol=1e-5, rtol=1e-4)
    assert ours(mel[:1]).shape == (256,)


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    ours, mel = Vocos.load(str(save_vocos(tmp_path / "vocos")[0]), MEL), torch.randn(20, 100)
    torch.testing.assert_close(ours(mel), ours.cuda()(mel.cuda()).cpu(), atol=1e-2, rtol=0)


def test_other_mel_settings_are_refused(tmp_path):
    folder, _ = save_vocos(tmp_path / "vocos")
    with pytest.raises(ModelError, match="mel_scale htk, not slaney.*center True, not False"):
        Vocos.load(str(folder), MelConfig(preset="bigvgan").model_dump())
    for key, value in {"f_min": 20, "f_max": 8000, "floor": 1e-5, "n_mels": 80, "hop_length": 300}.items():
        with pytest.raises(ModelError, match=f"{key} .*, not {value}"):
            Vocos.load(str(folder), MEL | {key: value})


def test_bad_folders(tmp_path):
    folder, _ = save_vocos(tmp_path / "vocos")
    config = (folder / "config.yaml").read_text()
    for old, new, message in [
        ("vocos.heads.ISTFTHead", "mine.Head", "mine.Head, but only"),
        ("num_layers: 3", "num_layers: 4", "does not fit its config.yaml"),
        ("backbone:", "spine:", "not the configuration"),
    ]:
        (folder / "config.yaml").write_text(config.replace(old, new))
        with pytest.raises(ModelError, match=message):
            Vocos.load(str(folder), MEL)
    with pytest.raises(ModelError, match="has no config.yaml"):
        Vocos.load(str(tmp_path), MEL)
    with pytest.raises(ModelError, match="not griffin_lim, vocos"):
        Vocos.load("hifigan", MEL)


def test_the_hub_is_asked_for_the_published_model(tmp_path, monkeypatch):
    folder, theirs = save_vocos(tmp_path / "copy")

    def download(repo, name):
        if repo != PUBLISHED:
            raise OSError("404 Not Found")
        return str(folder / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert torch.equal(Vocos.load("vocos", MEL).out.weight, theirs.head.out.weight)
    with pytest.raises(ModelError, match="404 Not Found.*into a folder"):
        Vocos.load("someone/else", MEL)
