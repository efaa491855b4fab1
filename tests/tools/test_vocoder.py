"""The recipes vocoder and vocos: their crops, their training, and their checkpoints as a vocoder."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lockstep
from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.frontend.corpus.config import DataConfig
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.mel import MelConfig, MelSpectrogram
from lockstep.models import ModelError
from lockstep.models.config import VocoderConfig
from lockstep.models.vocoders.correction import CorrectedGriffinLim
from lockstep.models.vocoders.gan import VocosGAN
from lockstep.models.vocoders.vocos import Vocos
from lockstep.tools import export
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.recipe import load_recipe
from lockstep.tools.core.vocoders import griffin_lim
from tests.checks import every
from tests.executor.toy import assert_identical, metrics
from tests.frontend.corpora import crop_loader
from tests.launch import launch
from tests.models.test_vocos import save_vocos
from tests.tools import runs
from tests.tools.test_listening import events_in
from tests.tools.test_score import scored

MELS = [MelConfig(preset="8k"), MelConfig(preset="8k", n_fft=401, hop_length=150, center=True)]


def crops_of(corpus, frames, epoch=0, world_size=1, **options):
    crops = {}
    for rank in range(world_size):
        loader = crop_loader(corpus, frames, rank=rank, world_size=world_size, **options)
        loader.set_epoch(epoch)
        for batch in loader:
            crops |= dict(zip(batch["utts"], zip(batch["wav"], batch["mel"], strict=True), strict=True))
    return crops


@pytest.mark.parametrize("mel", MELS)
@pytest.mark.parametrize("frames", [8, 100])
def test_a_crop_has_the_frames_that_the_whole_clip_has_there(vocoder_run, mel, frames):
    corpus, hop = Corpus.load(vocoder_run.cv, DataConfig(max_frames=200), mel), mel.hop_length
    crops = crops_of(corpus, frames, train=True)
    for row in range(len(corpus)):
        wav, crop = crops[corpus.utterance(row).utt]
        whole = corpus.audio(row, 8000)
        whole = F.pad(whole, (0, max(0, (frames + 1) * hop - len(whole))))
        (first,) = (whole.unfold(0, frames * hop, hop) == wav).all(1).nonzero()[:, 0].tolist()
        torch.testing.assert_close(
            crop, MelSpectrogram(mel)(whole)[first : first + frames], atol=1e-3, rtol=0
        )


def test_crops_move_with_the_seed_and_the_epoch_alone(vocoder_run):
    def drawn(max_frames=16, train=True, **options):
        corpus = Corpus.load(vocoder_run.cv, DataConfig(max_frames=max_frames), MELS[0])
        return {utt: wav.tolist() for utt, (wav, _) in crops_of(corpus, 8, train=train, **options).items()}

    assert drawn() == drawn(max_frames=8, world_size=3)
    assert drawn(epoch=1) != drawn() != drawn(seed=1)
    assert drawn(train=False) == drawn(train=False, epoch=1, seed=1)


@pytest.mark.parametrize("mel", MELS)
def test_the_head_inverts_the_analysis_of_any_framing(mel, monkeypatch):
    wav, model = torch.randn(3000), Vocos(mel.n_mels, 4, 4, 1, mel.n_fft, mel.hop_length, mel.center)
    frames = F.pad(wav, (mel.padding, mel.padding)).unfold(0, mel.n_fft, mel.hop_length)
    spectrum = torch.fft.rfft(frames * torch.hann_window(mel.n_fft))[None]

    def predicted(mels, mask):
        """What a network makes of the gap after a clip must not be heard."""
        return [
            F.pad(x, (0, 0, 0, mels.shape[1] - len(frames)), value=9) for x in (spectrum.real, spectrum.imag)
        ]

    monkeypatch.setattr(model, "spectrum", predicted)
    made = model(torch.zeros(len(frames), mel.n_mels))
    assert len(wav) - mel.hop_length <= len(made) <= len(wav) + 1
    torch.testing.assert_close(made[: len(wav)], wav[: len(made)], atol=1e-4, rtol=0)


@pytest.mark.parametrize("mel", [*MELS, MelConfig(preset="8k", n_fft=400, hop_length=75)])
def test_each_turn_has_a_finite_gradient_for_its_own_part_even_in_silence(mel):
    config = VocoderConfig(width=4, hidden=4, layers=1, period_channels=1, spectrum_channels=1)
    model = VocosGAN(
        config, **mel.model_dump(include={"sample_rate", "n_mels", "n_fft", "hop_length", "center"})
    )
    wav = torch.zeros(2, 9 * mel.hop_length)
    batch = {"wav": wav[:, : 8 * mel.hop_length], "mel": MelSpectrogram(mel)(wav)[:, :8]}
    for turn in ("discriminator", "generator"):
        assert every(parameter.grad is None for parameter in model.generator.parameters())
        model({**batch, "turn": turn}, "cpu")["loss"].backward()
        for parameter in getattr(model, turn).parameters():
            assert parameter.grad.isfinite().all()
            assert parameter.grad.stride() == parameter.stride()  # Or DDP warns.
    with pytest.raises(ModelError, match="train_conf.phases"):
        model(batch, "cpu")


def test_it_learns_resumes_exactly_and_does_the_same_on_two_ranks(vocoder_run, tmp_path):
    expected = runs.weights(vocoder_run.folder)
    assert every(name.startswith("generator.") for name in expected)
    early, late = (read_info(next(vocoder_run.folder.glob(f"*step_{n}.pt")))["loss_dict"] for n in (3, 6))
    assert late["loss"] < early["loss"]
    words = [*vocoder_run.words, "listening.utterances=0", "train_conf.scheduler_conf.total_steps=6"]
    runs.fit(words, tmp_path / "resumed", "train_conf.max_steps=2")
    runs.fit(words, tmp_path / "resumed")
    assert_identical(runs.weights(tmp_path / "resumed"), expected)
    launch(runs.fit, 2, words, tmp_path / "two")
    torch.testing.assert_close(runs.weights(tmp_path / "two"), expected, atol=1e-4, rtol=0)


def test_it_resumes_exactly_on_several_threads_too(vocoder_run, tmp_path, two_threads):
    words = [*vocoder_run.words, "train_conf.scheduler_conf.total_steps=6"]
    runs.fit(words, tmp_path / "whole")
    runs.fit(words, tmp_path / "resumed", "train_conf.max_steps=2")
    runs.fit(words, tmp_path / "resumed")
    assert_identical(runs.weights(tmp_path / "resumed"), runs.weights(tmp_path / "whole"))


def test_it_can_be_heard_and_measured(vocoder_run, tmp_path):
    assert {tag.partition("/")[2] for tag in events_in(vocoder_run.folder).Tags()["audio"]} == {
        "recording",
        "synthesised",
    }
    best = vocoder_run.folder / "best.pt"
    (row,) = scored(tmp_path, best, vocoder_run.cv, "--measures", "mcd")
    assert row["loss_dict"] == pytest.approx(read_info(best)["loss_dict"], abs=1e-5)
    assert row["measures"]["mcd"] > row["ceiling"]["mcd"] > 0


def test_its_checkpoint_serves_as_a_vocoder(vocoder_run, speech_run, tmp_path):
    speech = lockstep.Voice.load(speech_run.folder, vocoder=vocoder_run.folder).speak("good", speaker="alto")
    generator = Vocos(40, 16, 16, 1, 512, 128, False)
    weights = torch.load(vocoder_run.folder / "best.pt")
    generator.load_state_dict({name.removeprefix("generator."): value for name, value in weights.items()})
    np.testing.assert_allclose(speech.samples, generator(torch.from_numpy(speech.mel)), atol=1e-5)

    more = ["--measures", "mcd", "--vocoder", vocoder_run.folder]
    (spoken,) = scored(tmp_path, speech_run.folder / "best.pt", vocoder_run.cv, *more)
    (own,) = scored(tmp_path, vocoder_run.folder / "best.pt", vocoder_run.cv, *more[:2])
    assert spoken["ceiling"] == own["measures"]
    with pytest.raises(UsageError, match="not a vocoder"):
        lockstep.Voice.load(speech_run.folder, vocoder=speech_run.folder)


def test_it_starts_from_published_weights(vocoder_run, speech_run, tmp_path):
    folder, theirs = save_vocos(tmp_path / "vocos")
    words = [*vocoder_run.words, f"model.pretrained={folder}", "mel.preset=vocos", "listening.utterances=0"]
    words += ["train_conf.max_steps=1", "train_conf.optim_conf.lr=1e-6"]
    with pytest.raises(ModelError, match="add model.width=24 model.hidden=40 model.layers=3"):
        runs.fit(words, tmp_path / "refused")
    runs.fit(words, tmp_path / "run", "model.width=24", "model.hidden=40", "model.layers=3")
    moved = (runs.weights(tmp_path / "run")["generator.out.weight"] - theirs.head.out.weight).abs().max()
    assert 0 < moved < 1e-5
    with pytest.raises(ModelError, match="sample_rate 24000, not 8000"):
        lockstep.Voice.load(speech_run.folder, vocoder=tmp_path / "run")


def correcting(vocoder_run, *more):
    data = vocoder_run.words[vocoder_run.words.index("--train_data") :][:4]
    sizes = ["model={width: 16, hidden: 16, layers: 1}", "mel.preset=8k", "dataset.crop_frames=16"]
    settings = ["max_steps=20", "save_per_step=10", "scheduler_conf.warmup_steps=1"]
    quiet = ["--device=cpu", "--num_workers=0", "listening={utterances: 0, requests: 2, rounds: 1}"]
    return ["--config=vocoder", *data, *sizes, *quiet, *(f"train_conf.{each}" for each in settings), *more]


def test_the_correction_starts_as_griffin_lim_learns_and_is_exported(vocoder_run, speech_run, tmp_path):
    runs.fit(correcting(vocoder_run, "train_conf.monitor=loss"), tmp_path / "run")
    losses = dict(metrics(tmp_path / "run", "CV/loss"))
    assert losses[20] < losses[10] < losses[0]
    export.main(
        ["--checkpoint", str(speech_run.folder), f"--vocoder={tmp_path / 'run'}", f"--out={tmp_path / 'out'}"]
    )
    plain, trained, shipped = (
        lockstep.Voice.load(folder, vocoder=vocoder).speak("good", speaker="alto").samples
        for folder, vocoder in (
            (speech_run.folder, None),
            (speech_run.folder, tmp_path / "run"),
            (tmp_path / "out", None),
        )
    )
    assert np.array_equal(trained, shipped) and not np.allclose(trained, plain, atol=1e-4)


def test_a_voice_keeps_griffin_lim_where_training_has_made_it_worse(vocoder_run, speech_run, tmp_path):
    runs.fit(correcting(vocoder_run, "train_conf.optim_conf.lr=3"), tmp_path)
    assert "mos" in read_info(tmp_path / "best.pt")["loss_dict"]
    plain, chosen = (
        lockstep.Voice.load(speech_run.folder, vocoder=vocoder).speak("good", speaker="alto").samples
        for vocoder in (None, tmp_path)
    )
    np.testing.assert_array_equal(chosen, plain)


@pytest.mark.parametrize("mel", MELS)
def test_the_correction_is_held_against_the_spectrum_of_its_own_frames(mel):
    wav, spectrogram = torch.randn(2, 30 * mel.hop_length), MelSpectrogram(mel)
    model = CorrectedGriffinLim(
        VocoderConfig(kind="griffin_lim", width=4, hidden=4, layers=1), griffin_lim(mel)
    )
    frames = spectrogram.mirrored(wav).unfold(1, mel.n_fft, mel.hop_length)[:, 10:20]
    true, mels = torch.fft.rfft(frames * spectrogram.window).abs(), spectrogram(wav)[:, 10:20]
    guessed = model.plain.magnitude(mels.flatten(0, 1)).view_as(true)
    model.generator.forward = lambda _: true / guessed.clamp(min=1e-9)
    batch = {"mel": mels, "wav": wav[:, 10 * mel.hop_length : 20 * mel.hop_length]}
    unreachable = ((true + 1e-5) ** 0.3 * (guessed == 0)).mean()  # No mel filter covers the outermost bins.
    assert model(batch, "cpu")["loss"] < 1.2 * unreachable + 1e-4


def test_what_was_written_for_the_gan_under_its_earlier_name_still_means_it(tmp_path):
    (tmp_path / "own.yaml").write_text("extends: vocoder\nmodel: {pretrained: vocos}\n")
    gan = load_recipe("vocos").train_conf
    assert (
        load_recipe(tmp_path / "own.yaml").train_conf
        == gan
        == load_recipe("vocoder", ["model.periods=[2]"]).train_conf
    )
    assert load_recipe("vocoder", ["model.width=8"]).model.kind == "griffin_lim"
