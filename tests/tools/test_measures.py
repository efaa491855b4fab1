"""Measures on synthesised speech."""

import functools
import json
import math
import os

import numpy as np
import pytest
import torch

from lockstep.frontend.audio import read_audio
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.speaker.encoder import SpeakerEncoder
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.speech import Speech
from lockstep.tools.families.mel.family import MelFamily
from lockstep.tools.inference.samples import sample_of
from lockstep.tools.scoring.asr.base import Utterance
from lockstep.tools.scoring.distances import mel_cepstral_distortion, warped_mean
from lockstep.tools.scoring.recognizer import Recognizer
from lockstep.tools.scoring.scores import lower_is_better
from tests.checks import every
from tests.launch import launch
from tests.tools import runs
from tests.tools.test_score import scored

pytestmark = pytest.mark.slow


def test_warping_finds_the_path_that_recursion_finds():
    draw = np.random.default_rng(0)
    for _ in range(50):
        costs = draw.random(draw.integers(1, 9, 2))

        @functools.cache
        def least(i, j, costs=tuple(map(tuple, costs))):  # noqa: B008
            if min(i, j) < 0:
                return 0 if i == j else math.inf
            cost = costs[i][j]
            return min(least(i - 1, j) + cost, least(i, j - 1) + cost, least(i - 1, j - 1) + 2 * cost)

        assert warped_mean(costs) == pytest.approx(
            least(len(costs) - 1, costs.shape[1] - 1) / sum(costs.shape)
        )


def test_distortion_is_in_decibels_and_blind_to_level_and_tempo():
    mel = torch.randn(30, 40, generator=torch.Generator().manual_seed(0))
    assert mel_cepstral_distortion(mel.repeat_interleave(2, 0) + 3, mel) < 1e-5
    ripple = 0.05 * torch.cos(3 * math.pi * (torch.arange(40) + 0.5) / 40)
    decibels = (20 * ripple.exp().log10()).square().mean().sqrt()
    assert mel_cepstral_distortion(mel + ripple, mel) == pytest.approx(float(decibels), rel=1e-3)


def test_the_sample_takes_speakers_in_turn_with_another_text_as_prompt(speech_run):
    corpus = Corpus.load(speech_run.cv)
    speakers = corpus.labels()["speaker"]
    everything = sample_of(corpus, 99)
    assert sorted(row for row, _ in everything) == list(range(len(corpus)))
    assert sample_of(corpus, 3) == everything[:3]
    assert sorted(corpus.utterance(row).speaker for row, _ in everything[: len(speakers)]) == speakers
    for own, prompt in (map(corpus.utterance, pair) for pair in everything):
        assert own.speaker == prompt.speaker and own.text != prompt.text


def test_measures_do_not_depend_on_the_ranks(speech_run, tmp_path):
    """There are more utterances than one group holds, so some ranks measure and perhaps one idles."""
    cv = runs.kaldi_subset(tmp_path / "cv", 12)
    words = [speech_run.folder / "best.pt", cv, "--measures", "mcd,similarity,runaway", "--max_utts", 17]
    launch(scored, 1, tmp_path, *words, "train_conf.threads=2")
    (alone,) = json.loads((tmp_path / "scores.json").read_text())
    for ranks in (2, 3):
        (shared,) = scored(tmp_path, *words, "train_conf.threads=1", ranks=ranks)
        assert (alone["measures"], alone["ceiling"]) == (shared["measures"], shared["ceiling"])
        assert sum("mcd" in each for each in shared["per_utterance"]) == 17
    assert alone["measures"]["mcd"] > 2 * alone["ceiling"]["mcd"]


def test_similarity_is_the_cosine_to_the_prompt(speech_run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        MelFamily, "vocode", lambda _, mels: [read_audio(speech_run.prompt, 8000)] * len(mels)
    )
    (row,) = scored(
        tmp_path, speech_run.folder / "best.pt", speech_run.cv, "--rank_by=similarity", "--max_utts=2"
    )
    encoder = SpeakerEncoder.load("untrained")
    assert len(row["worst"]) == 2
    for each in row["worst"]:
        paths = speech_run.prompt, speech_run.prompt.with_stem(each["prompt"])
        spoken, prompt = (encoder.embed(read_audio(path, 16000))[0] for path in paths)
        assert each["similarity"] == pytest.approx(float(spoken @ prompt), abs=1e-4)


def test_speech_that_runs_away_is_counted(speech_run, tmp_path, monkeypatch):
    """Each way to fail, beside speech that is as long as the recording and twice as fast."""
    ways = iter([(0, True), (1, False), (0.2, True), (9, True), (1, True), (0.5, True)])

    def speak(request):
        (share, ended), real = next(ways), request.recording.samples(8000).numpy()
        return Speech(np.resize(real, int(share * len(real))), 8000, np.zeros((1, 1)), request.text, ended)

    monkeypatch.setattr(MelFamily, "speak_many", lambda family, model, requests: [*map(speak, requests)])
    more = ["--measures=runaway,mcd,similarity", "--max_utts=6"]
    (row,) = scored(tmp_path, speech_run.folder / "best.pt", speech_run.cv, *more)
    assert (row["measures"]["runaway"], row["ceiling"]["runaway"]) == (4 / 6, 0)
    assert None not in row["measures"].values()


def test_mos_is_that_of_distillmos_and_higher_is_better(speech_run, tmp_path, monkeypatch, capsys):
    distillmos = pytest.importorskip("distillmos")
    monkeypatch.setattr(
        MelFamily, "vocode", lambda _, mels: [read_audio(speech_run.prompt, 8000) / 2] * len(mels)
    )
    (row,) = scored(tmp_path, speech_run.folder / "best.pt", speech_run.cv, "--rank_by=mos", "--max_utts=1")
    assert capsys.readouterr().out.startswith("#") and lower_is_better("mos", 4) < lower_is_better("mos", 3)
    with torch.no_grad():
        expected = distillmos.ConvTransformerSQAModel().eval()(read_audio(speech_run.prompt, 16000)[None])
    assert row["measures"]["mos"] == pytest.approx(float(expected), abs=1e-3)


@pytest.fixture(scope="module")
def whisper():
    pytest.importorskip("transformers")
    if not os.environ.get("LOCKSTEP_TEST_WHISPER"):
        pytest.skip("set LOCKSTEP_TEST_WHISPER to openai/whisper-tiny, or to a folder that holds it")
    return os.environ["LOCKSTEP_TEST_WHISPER"]


def test_error_rates_ignore_spelling_conventions(whisper, tmp_path):
    recognizer = Recognizer(whisper, None)
    assert recognizer.error_rates("seven", " 7.") == {"wer": (0, 1), "cer": (0, 1)}
    assert recognizer.error_rates("The red cat sat", "the red hat, sat!") == {
        "wer": (1 / 4, 4),
        "cer": (1 / 12, 12),
    }
    assert recognizer.error_rates("你好，世界", "你好世间") == {"wer": (1 / 4, 4), "cer": (1 / 4, 4)}
    assert recognizer.error_rates("我用Python写", "我用 python 学")["wer"] == (1 / 4, 4)
    assert recognizer.error_rates("がっこうへ", "かっこうへ")["wer"] == (1 / 5, 5)
    assert recognizer.error_rates("학교에 간다", "학교에 산다")["wer"] == (1 / 2, 2)
    assert recognizer.error_rates("red cat", "red cat " + "on and " * 99)["wer"] == (1, 2)
    assert recognizer.error_rates(
        "He didn’t pay twenty dollars at the café", "he did not pay $20 at the cafe"
    )["wer"] == (0, 8)
    assert recognizer.error_rates("मैं किताब पढ़ता हूँ।", "मैं कातिब पढ़ता हूँ")["wer"] == (1 / 4, 4)
    assert recognizer.error_rates("um zwei Uhr", "zwei Uhr", "de-AT")["wer"] == (1 / 3, 3)
    with pytest.raises(UsageError, match="no language 'Elvish'"):
        Recognizer(whisper, "Elvish")
    with pytest.raises(UsageError, match="Cannot load the speech recogniser"):
        Recognizer(str(tmp_path), None)


def test_whisper_has_room_for_a_script_that_takes_many_tokens(whisper, monkeypatch):
    recognizer, limits = Recognizer(whisper, "bn"), []

    def write(states, languages, own_limits):
        limits.extend(own_limits)
        return [[]] * len(states)

    monkeypatch.setattr(recognizer.asr, "write", write)
    for repeats in (1, 9):
        text = "আমি প্রতিদিন সকালে বাংলা বই পড়ি " * repeats
        needed = len(recognizer.asr.tokenizer(text).input_ids)
        limits.clear()
        recognizer.transcribe([Utterance(torch.zeros(40000 * repeats), text)])
        assert sum(limits) > needed > 12 * 2.5 * repeats and max(limits) <= 444


def test_whisper_understands_real_speech_and_not_an_untrained_model(whisper, speech_run, test_data, tmp_path):
    (cv := tmp_path / "cv").mkdir()
    words = {1: "one", 7: "seven"}
    (cv / "wav.scp").write_text("".join(f"{n} {test_data}/digits/audio/lucas_{n}_00.flac\n" for n in words))
    (cv / "text").write_text("".join(f"{n} {word}\n" for n, word in words.items()))
    more = ["--measures", "wer", "cer", "--asr_model", whisper, "--asr_language", "en"]
    (row,) = scored(tmp_path, speech_run.folder / "epoch_0_whole.pt", cv, *more)
    assert row["ceiling"] == {"wer": 0, "cer": 0} and row["measures"]["wer"] >= 1
    assert every("heard" in each for each in row["per_utterance"])
