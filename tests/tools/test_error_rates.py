"""Error rates count speech, not spelling, in the language that a row or its recipe names.

The cases in this file are model-written.
"""

import functools
import json
import logging
import os
import random
import sys

import pytest
import torch

from lockstep.executor.distributed.ranks import Ranks
from lockstep.frontend.errors import DataError
from lockstep.tools.core.networks import CPU
from lockstep.tools.core.speech import Request, Speech
from lockstep.tools.core.trained import Trained
from lockstep.tools.scoring.asr.base import Utterance
from lockstep.tools.scoring.asr.whisper import Whisper
from lockstep.tools.scoring.recognizer import Recognizer
from lockstep.tools.scoring.score_cache import ScoreCache
from lockstep.tools.training.grpo.rewards import Rewards
from tests.checks import every
from tests.frontend.corpora import write_jsonl
from tests.tools.test_score import scored

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def whisper():
    pytest.importorskip("transformers")
    if not os.environ.get("LOCKSTEP_TEST_WHISPER"):
        pytest.skip("set LOCKSTEP_TEST_WHISPER to openai/whisper-tiny, or to a folder that holds it")
    return os.environ["LOCKSTEP_TEST_WHISPER"]


@pytest.fixture(scope="module")
def recognizer(whisper):
    return Recognizer(whisper, None)


#: The label, the text, what the recogniser wrote, and the wrong words among so many.
CASES = """
de | Es kamen zweiunddreißig Gäste. | es kamen 32 GÄSTE | 0 of 4
German | Es kamen 32 Gäste. | Es kamen zweiunddreissig Gäste. | 0 of 4
deu | Es kamen zweiunddreißig Gäste. | Es kamen 33 Gäste. | 1 of 4
de | hundert Euro für eine Nacht | 100 € für 1 Nacht | 0 of 5
de | Sie hat eine Katze. | Sie hat ein Katze. | 1 of 4
de | Die Nummer ist vier sieben eins. | Die Nummer ist 471. | 0 of 6
de-AT | um zwei Uhr | zwei Uhr | 1 of 3
fr | Il a vingt et un ans, soit dix pour cent. | Il a 21 ans, soit 10 %. | 0 of 10
es | Llegaron doscientas personas. | Llegaron 200 personas. | 0 of 3
pt-BR | Tenho duas irmãs e vinte e um anos. | Tenho 2 irmãs e 21 anos. | 0 of 8
ru | Ещё около двухсот метров | еще около 200 метров | 0 of 4
tr | IŞIK İSTANBUL | ışık istanbul | 0 of 2
el | ΟΔΟΣ | οδος | 0 of 1
hi | मैं किताब पढ़ता हूँ। | मैं कातिब पढ़ता हूँ | 1 of 4
hi | २५ सेब | 25 सेब | 0 of 2
zh | 他们在电话里说着这个问题。 | 他們在電話裡說著這個問題 | 0 of 12
zh-TW | 這裡的風很大 | 这里的风很小 | 1 of 6
zh | 两个人花了二十五天，涨了百分之十。 | 2個人花了25天,漲了10% | 0 of 15
yue | 我哋有三十個 | 我哋有30个 | 0 of 6
ja | 三十人が来た | 30人が来た | 0 of 6
ja | 機械 | 机械 | 1 of 2
- | 这个问题 | 這個問題 | 0 of 4
- | 小 xiao3 狗 gou3 来 lai2 了 le5 | 小狗來了 | 0 of 4
- | Ele comprou um carro novo ontem. | Ele comprou carro novo ontem. | 1 of 6
- | um gato | gato | 1 of 2
- | Wir haben heute zwölf Stühle bestellt. | Wir haben heute 12 Stühle bestellt. | 0 of 6
- | seven | 7. | 0 of 1
- | He didn’t pay twenty dollars at the café | he did not pay $20 at the cafe | 0 of 8
en | Well, um, it is twelve kilometers and more | Well it is 12 km & more | 0 of 7
en | [breath] Take <strong>two</strong> boxes. <laugh> [clears throat] | Take 2 boxes (soft music) | 0 of 3
de | [laughter] Nimm<sigh>das (laughs) | Nimm das | 0 of 2
zh | 你好[laughter]世界 | 你好世界 | 0 of 4
en | Speak fast.<|endofprompt|>Good day | good day | 0 of 2
en | He came (as we know) late | He came, as we know, late | 0 of 6
en | He came (as we know) late | He came late | 3 of 6
en | if a < b and b > c | if a less than b and b greater than c | 0 of 10
en | See [the guide](https://example.org/a) | see the guide | 0 of 3
"""


@pytest.mark.parametrize("line", CASES.strip().splitlines())
def test_only_what_sounds_otherwise_is_an_error(recognizer, line):
    label, text, heard, result = line.split(" | ")
    wrong, words = map(int, result.split(" of "))
    rates = recognizer.error_rates(text, heard, label.strip("-"))
    assert rates["wer"] == (wrong / words, words) and bool(rates["cer"][0]) == bool(wrong)


def test_the_collected_readings_have_no_errors(recognizer, test_data):
    lines = [
        line for path in test_data.glob("faults/wer_*/pairs.jsonl") for line in path.open(encoding="utf-8")
    ]
    pairs = list(map(json.loads, lines))
    assert every(recognizer.error_rates(p["text"], p["heard"], p["language"])["wer"][0] == 0 for p in pairs)


def test_tags_alone_have_no_error_rate(recognizer):
    assert recognizer.error_rates("<laugh> [sigh]", "ha ha") == {}


def test_the_errors_are_the_fewest_edits_that_recursion_finds(recognizer):
    @functools.cache
    def least(a, b):
        if not a or not b:
            return len(a + b)
        return min(least(a[1:], b) + 1, least(a, b[1:]) + 1, least(a[1:], b[1:]) + (a[0] != b[0]))

    draw = random.Random(0)
    for _ in range(200):
        a, b = (tuple(draw.choices(["a", "bb", "c"], k=draw.randrange(fewest, 7))) for fewest in (1, 0))
        rate, words = recognizer.error_rates(" ".join(a), " ".join(b), "de")["wer"]
        assert (rate, words) == (min(1, least(a, b) / len(a)), len(a))


@pytest.mark.parametrize("label", ["", "en", "de", "pt", "ru", "zh", "ja", "Elvish"])
def test_any_text_has_no_errors_against_itself_and_one_weight(recognizer, label):
    draw, parts = random.Random(0), [*"0127  ..,:()<>[]%²-好個の٣é", " um ", "9" * 20, "word ", "hao3 "]
    for _ in range(40):
        text, *others = ("".join(draw.choices(parts, k=draw.randint(1, 7))) for _ in range(3))
        own = recognizer.error_rates(text, text, label)
        assert not any(rate for rate, _ in own.values()), text
        for other in others:
            rates = recognizer.error_rates(text, other, label)
            assert [each[1] for each in rates.values()] == [each[1] for each in own.values()], (text, other)


@pytest.fixture
def whisper_writes(whisper, monkeypatch):
    """Make Whisper write a text, and return the list of the languages that it is told."""

    def writes(text):
        told = []

        def write(self, states, languages, limits):
            told.extend(languages)
            return [self.tokenizer(text).input_ids] * len(states)

        monkeypatch.setattr(Whisper, "write", write)
        return told

    return writes


def test_chinese_is_transcribed_in_one_script(recognizer, whisper_writes):
    told, wav = whisper_writes("他們看著这个问题"), torch.zeros(8000)
    heard = recognizer.transcribe([Utterance(wav, "", label) for label in ("cmn", "zh-TW", "Japanese")])
    assert heard == ["他们看着这个问题", "他們看著這個問題", "他們看著这个问题"]
    assert told == ["zh", "zh", "ja"]


def test_a_language_may_be_named_in_any_usual_way(whisper, whisper_writes):
    told, wav = whisper_writes("x"), torch.zeros(8000)
    Recognizer(whisper, "German").transcribe([Utterance(wav, "", "fr")])
    Recognizer(whisper, None).transcribe([Utterance(wav, "", label) for label in ("jv", "fil", "nob")])
    assert told == ["de", "jw", "tl", "no"]


def cv_of(folder, speech_run, texts):
    clips = sorted(speech_run.prompt.parent.glob("alto_good-morning_*.flac"))
    rows = [
        {"audio": str(clip), "text": text, "speaker": "a"} for clip, text in zip(clips, texts, strict=False)
    ]
    return write_jsonl(folder, rows)


@pytest.mark.parametrize(
    ("texts", "settings", "language"),
    [
        (["um gato"], ["text.language=pt-BR"], "pt"),
        (["um gato", "não tenho tempo hoje"], [], "pt"),  # The longer text shows the language of both.
    ],
)
def test_score_hears_in_the_language_of_the_recipe_or_of_the_corpus(
    whisper, whisper_writes, speech_run, tmp_path, texts, settings, language
):
    told, cv = whisper_writes("gato"), cv_of(tmp_path, speech_run, texts)
    (row,) = scored(
        tmp_path, speech_run.folder / "best.pt", cv, "--rank_by=wer", "--asr_model", whisper, *settings
    )
    assert set(told) == {language}
    assert [each["wer"] for each in row["per_utterance"] if each["text"] == "um gato"] == [0.5]


def family_of(speech_run, *settings):
    return Trained.open(speech_run.folder / "best.pt", CPU, overrides=settings).family


def test_grpo_rewards_hear_in_the_language_of_the_recipe(whisper, whisper_writes, speech_run):
    told = whisper_writes("12")
    rewards = Rewards(family_of(speech_run, "text.language=de", f"listening.asr_model={whisper}"), {"wer": 1})
    speech = Speech(torch.ones(8000).numpy(), 8000, None, "zwölf")
    (figures,) = rewards.measure([speech], [Request("zwölf")], [1.0])
    assert (told, figures["wer"]) == (["de"], 0)


def test_validation_by_speech_compares_only_figures_of_the_same_rules(whisper, speech_run, monkeypatch):
    from lockstep.tools.training.speech_evaluator import SpeechEvaluator

    def terms(*more):
        settings = "train_conf={monitor: wer, monitor_mode: min}", f"listening.asr_model={whisper}"
        family = family_of(speech_run, *settings, *more)
        return SpeechEvaluator(
            family, family.data.read([speech_run.cv], train=False), {}, Ranks("cpu", "gloo")
        ).config

    usual = terms()
    assert usual == terms("text.language=en") != terms("text.language=de")
    monkeypatch.setattr("lockstep.tools.scoring.error_rates.VERSION", 1)
    assert terms() != usual


def test_a_missing_package_for_chinese_figures_is_named_before_any_speech(
    whisper, speech_run, tmp_path, monkeypatch
):
    from lockstep.frontend.text import unspaced

    unspaced.library.cache_clear()
    monkeypatch.setitem(sys.modules, "wetext", None)
    cv = cv_of(tmp_path, speech_run, ["早上好"])
    with pytest.raises(DataError, match="pip install.*wetext"):
        scored(tmp_path, speech_run.folder / "best.pt", cv, "--rank_by=wer", "--asr_model", whisper)


@pytest.mark.parametrize(("measure", "kept"), [("wer", 0), ("cer", 0), ("mcd", 1)])
def test_a_watcher_sets_aside_error_rates_of_the_last_release(tmp_path, caplog, measure, kept):
    score = {"checkpoint": "a.pt", "step": 1, "epoch": 0, "ema": False, "measures": {measure: 0.69}}
    entry = {"format_version": 2, "score": score, "files": {"a.pt": "1"}, "run": None, "data": None}
    (tmp_path / "f00d.json").write_text(json.dumps(entry))
    (tmp_path / "best.pt").write_bytes(b"weights")
    cache = ScoreCache(tmp_path, tmp_path)
    with caplog.at_level(logging.WARNING):
        cache.load()
    assert len(cache.entries) == (tmp_path / "best.pt").exists() == kept
    assert [path.read_bytes() for path in tmp_path.rglob("best.pt")] == [b"weights"]
    assert ("other rules" in caplog.text) != kept
