"""Speech in batches: each request gets what it would get alone, whatever stands beside it."""

import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from benchmarks.counting import Counting
from lockstep import Voice
from lockstep.frontend.codecs import Mimi
from lockstep.garbage import no_garbage_collection
from lockstep.length_groups import even_groups, length_groups
from lockstep.models import GriffinLim, ModelError
from lockstep.models.lm.gpt import Sampler
from lockstep.models.tts.flow import FlowInputs
from lockstep.models.tts.regression import RegressionInputs
from lockstep.models.vocoders.correction import Correction
from lockstep.models.vocoders.vocos import Vocos
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.family import Family
from lockstep.tools.families.flow import Flow
from lockstep.tools.scoring.losses import full_precision
from tests.checks import every
from tests.codec_lm.parts import NEW_TRANSFORMERS, save_mimi
from tests.models.samples import EMBEDDING, build
from tests.models.test_griffin_lim import FILTERS, HOP, N_FFT

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TEXTS = [torch.tensor(ids) for ids in ([2, 4, 3], [3], [4, 2, 2, 3, 4, 3, 2], [2, 3], [4, 4, 4, 2])]
WORDS = ["good morning", "one", "hello good one", "no", "morning. hello. good. one."]


@pytest.fixture(autouse=True)
def without_tf32():
    """A GPU's convolutions would otherwise round more coarsely than these tests allow."""
    with full_precision():
        yield


def shaken(model, device):
    """Untrained layers start near zero, where padding would not show."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval().to(device)


@given(st.lists(st.integers(1, 50), max_size=40), st.integers(1, 100))
def test_groups_hold_each_item_once_within_their_limit(lengths, limit):
    padded, even = length_groups(lengths, limit), even_groups(lengths, limit)
    for groups in (padded, even):
        assert sorted(number for group in groups for number in group) == list(range(len(lengths)))
    assert not [x for x in padded if len(x) > 1 and len(x) * max(lengths[n] for n in x) > limit]
    sizes = [len(group) for group in even] or [0]
    assert max(sizes) <= min(limit, min(sizes) + 1) and len(even) == -(-len(lengths) // limit)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["flow", "regression"])
def test_a_mel_depends_on_its_own_text_voice_and_settings_alone(kind, device):
    model = shaken(build(kind), device)
    inputs = [
        FlowInputs(text, torch.randn(EMBEDDING), 2 + n // 4, [1.0, 0.5, 0.0][n % 3], 0.3 * n, 0.5 + n / 4, n)
        if kind == "flow"
        else RegressionInputs(text, n % 3, n % 2, 0, 0.5 + n / 4)
        for n, text in enumerate(TEXTS)
    ]
    for each, found in zip(inputs, model.synthesize_many(inputs), strict=True):
        alone = model.synthesize(**each._asdict())
        assert torch.equal(found.durations, alone.durations)
        assert_close(found.mel, alone.mel, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("kind", ["griffin_lim", "corrected", "vocos"])
def test_a_vocoder_lets_no_clip_reach_into_the_next(kind, center, device):
    vocoder = GriffinLim(FILTERS, N_FFT, HOP, center, iterations=3)
    if kind == "corrected":
        vocoder = vocoder.corrected(shaken(Correction(32, 8, 8, 3, N_FFT), device))
    elif kind == "vocos":
        vocoder = shaken(Vocos(32, 8, 8, 3, N_FFT, HOP, center), device)
    mels = [torch.randn(frames, 32, device=device) - 4 for frames in (9, 1, 30, 2, 300)]
    for mel, samples in zip(mels, vocoder.many(mels), strict=True):
        assert (samples - vocoder(mel)).norm() < 2e-3 * samples.norm()


@NEW_TRANSFORMERS
@pytest.mark.parametrize("device", DEVICES)
def test_mimi_is_blind_to_the_padding_of_a_batch(tmp_path, device):
    codec = Mimi(str(save_mimi(tmp_path / "mimi")), 2, torch.device(device))
    clips = [torch.randint(codec.codebook_size, (frames, 2), device=device) for frames in (3, 1, 7)]
    for codes, samples in zip(clips, codec.decode_many(clips), strict=True):
        assert_close(samples, codec.network.decode(codes.T[None]).audio_values[0, 0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_speech_lm_draws_the_same_tokens_in_a_batch(device):
    model, inputs = shaken(build("speech_lm"), device), [(x, torch.randn(EMBEDDING)) for x in TEXTS]
    drawn = model.generate_many(inputs, [Sampler(4 + 6 * n, 2.0, 0, n) for n in range(5)], frame=2)
    for n, (pair, tokens) in enumerate(zip(inputs, drawn, strict=True)):
        assert torch.equal(tokens, model.generate(*pair, 4 + 6 * n, temperature=2.0, seed=n, frame=2))
    assert len({len(tokens) for tokens in drawn}) > 2


@pytest.fixture
def voice(speech_run):
    return Voice.load(speech_run.folder, device="cpu", overrides=["synthesis.steps=2"])


def requests_of(run):
    return [{"text": text, "prompt": run.prompt, "seed": n} for n, text in enumerate(WORDS)]


def test_a_list_takes_a_fraction_of_the_operators_and_sounds_the_same(voice, speech_run):
    requests = requests_of(speech_run)
    voice.speak(**requests[0])  # The prompt is read once.
    with Counting() as apart:
        alone = [voice.speak(**request) for request in requests]
    with Counting() as together:
        many = voice.speak_many(requests)
    assert 4 * together.counts["operators"] < apart.counts["operators"]
    for one, other in zip(alone, many, strict=True):
        np.testing.assert_allclose(one.mel, other.mel, atol=1e-3)
        assert np.linalg.norm(one.samples - other.samples) < 0.03 * np.linalg.norm(one.samples)


def test_a_batch_that_does_not_fit_is_halved_and_a_fault_names_its_request(voice, speech_run, monkeypatch):
    requests, synthesize, sizes = requests_of(speech_run), Flow.synthesize, []
    expected = voice.speak_many(requests)

    def cramped(family, model, pieces):
        sizes.append(len(pieces))
        if len(pieces) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        if any(piece.settings.seed == 99 for piece in pieces):
            raise ModelError("this one fails")
        return synthesize(family, model, pieces)

    monkeypatch.setattr(Flow, "synthesize", cramped)
    pairs = zip(voice.speak_many(requests), expected, strict=True)
    assert every(np.allclose(one.mel, other.mel, atol=1e-3) for one, other in pairs)
    assert sizes == [8, 4, 2, 2, 4, 2, 2]
    requests[2]["seed"] = 99
    with pytest.raises(UsageError, match=r"requests\[2\]: this one fails"):
        voice.speak_many(requests)


@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, ModelError])
def test_neither_a_retry_nor_a_kept_error_holds_the_tensors_that_failed(voice, speech_run, monkeypatch, kind):
    made = []

    def failing(family, model, pieces):
        assert not [each for each in made if each() is not None]
        made.append(weakref.ref(cache := torch.zeros(len(pieces))))
        raise kind(f"{len(cache)} do not fit")

    monkeypatch.setattr(Flow, "synthesize", failing)
    with no_garbage_collection():
        with pytest.raises((kind, UsageError), match="1 do not fit") as kept:
            voice.speak_many(requests_of(speech_run))
        assert kept.value and len(made) > 3 and every(each() is None for each in made)


def test_a_text_of_which_a_family_leaves_nothing_is_refused(voice, speech_run, monkeypatch):
    """A server would wait for its last piece for ever."""
    monkeypatch.setattr(Flow, "prepare", lambda *_: [])
    with pytest.raises(UsageError, match="nothing to say in 'one'"):
        voice.stream("one", prompt=speech_run.prompt)


def test_the_noise_of_a_resynthesis_does_not_go_by_what_came_before(voice):
    class Noisy(Family):
        def resynthesize(self, samples):
            return samples + torch.randn_like(samples)

    family, recordings = Noisy(voice._writer.family.recipe, torch.device("cpu"), {}), torch.eye(2)
    assert torch.equal(family.resynthesize_many(recordings)[1], family.resynthesize_many(recordings[1:])[0])
