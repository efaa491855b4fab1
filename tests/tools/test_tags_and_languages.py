"""Teaching a built-in model a tag or a language: `check_data`, `finetune` and the choice of weights."""

import json
import shlex

import numpy as np
import pytest
import torch

import lockstep
from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.tools import check_data, export, pack_shards
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.networks import CPU
from lockstep.tools.core.prompts import StoredPrompts
from lockstep.tools.core.trained import Trained
from lockstep.tools.finetuning import command
from lockstep.tools.scoring.recognizer import Recognizer
from tests.tools import runs
from tests.tools.test_metric_cache import tiny_recognizer
from tests.tools.test_tuning import tune, work_of

pytestmark = pytest.mark.slow

LAUGH = 'model.new_tokens=["[laugh]"]'


def corpus(path, texts, speaker="tenor", **labels):
    """Each text gets one of a speaker's longer clips, whatever that says."""
    clips = sorted((runs.CORPUS / "audio").glob(f"{speaker}_*-*.flac"))
    pairs = zip(clips, texts, strict=False)
    rows = [{"audio": str(clip), "text": text, "speaker": speaker, **labels} for clip, text in pairs]
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def checked(capsys, *words):
    check_data.main(list(map(str, words)))
    return capsys.readouterr().out


@pytest.fixture(scope="module")
def source(speech_run, tmp_path_factory):
    out = tmp_path_factory.mktemp("languages") / "source"
    export.main(["--checkpoint", str(speech_run.folder), "--out", str(out)])
    return out


@pytest.fixture(scope="module")
def asr(tmp_path_factory):
    """It has random weights, and so understands nothing."""
    return tiny_recognizer(tmp_path_factory.mktemp("asr") / "asr")


@pytest.mark.parametrize("more", [[], ["train_conf.lora.rank=2"]])
def test_a_tag_gets_a_row_that_trains_and_the_export_knows_it(source, tmp_path, capsys, more):
    data, out = corpus(tmp_path / "a.jsonl", ["[laugh] good", "no [laugh]", "yes"] * 3), tmp_path / "out"
    tune(source, data, out, LAUGH, "--keep_speakers", *more)
    old, new = (Trained.open(each, CPU) for each in (source, out))
    assert new.family.data.vocabulary.symbols == (*old.family.data.vocabulary.symbols, "[laugh]")
    assert new.family.tokenize("no[laugh]", "") == [
        *old.family.tokenize("no", ""),
        len(old.family.data.vocabulary),
    ]
    tune(source, data, tmp_path / "still", LAUGH, "--keep_speakers", "train_conf.optim_conf.lr=1e-20", *more)
    start, end = (
        next(each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding))
        for model in (Trained.open(tmp_path / "still", CPU).model(), new.model())
    )
    assert len(end) == len(new.family.data.vocabulary) and (end - start)[-1].abs().max() > 1e-5
    assert lockstep.Voice.load(out).speak("[laugh] no", speaker="tenor").seconds > 0

    later = corpus(tmp_path / "b.jsonl", ["[laugh] <sigh> no", "<sigh> [cough] <sigh> yes", "good"])
    found = json.loads(checked(capsys, "--pretrained", out, later, 'model.new_tokens=["<sigh>"]', "--json"))
    states = {tag: (each["examples"], each["state"]) for tag, each in found["tags"].items()}
    assert states == {"[laugh]": (1, "known"), "<sigh>": (2, "new"), "[cough]": (1, "unknown")}
    assert [each["note"] for each in found["notes"]] == ["[cough]"]
    advice = shlex.split(checked(capsys, "--pretrained", out, later).split("learn, add ")[1].splitlines()[0])
    assert "plain text" not in checked(capsys, "--pretrained", out, later, *advice)


def test_later_fine_tunes_keep_a_tag_in_prepare_and_need_no_example_of_it(
    source, tmp_path, capsys, monkeypatch
):
    for name, tag in (("first", "[whisper]"), ("second", "[हँसी]")):
        data = corpus(tmp_path / f"{name}.jsonl", [f"{tag} good", "no"] * 3)
        tune(source, data, source := tmp_path / name, f'model.new_tokens=["{tag}"]', "--keep_speakers")
    listed = checked(capsys, "--pretrained", source, data, 'model.new_tokens=["[whisper]"]')
    assert "[हँसी] 3: the model knows it" in listed and "adds it" not in listed

    def show_tags(options):
        raise UsageError(" ".join(options.tags))

    monkeypatch.setattr(command, "prepare", show_tags)
    with pytest.raises(UsageError, match=r"^<sigh> \[whisper\] \[हँसी\]$"):
        tune(source, data, tmp_path / "third", "--prepare=always", 'model.new_tokens=["<sigh>"]')


@pytest.mark.parametrize(
    ("texts", "chosen"), [(["[laugh] no", "yes", "good"], "yes"), (["<sigh> no"] * 3, "<sigh> no")]
)
def test_a_stored_prompt_has_a_tag_only_if_all_clips_do(tmp_path, texts, chosen):
    prompts, clips = StoredPrompts({}), Corpus.load(corpus(tmp_path / "a.jsonl", texts))
    prompts.add("tenor", clips, np.arange(3), np.array([0.9, 0.5, 0.1]))
    assert prompts.entries["tenor"]["text"] == chosen


def test_a_tag_that_no_text_has_is_refused(source, tmp_path, capsys):
    data = corpus(tmp_path / "a.jsonl", ["[Laugh] good", "no"] * 3)
    with pytest.raises(UsageError, match=r"No text of .* has \[laugh\].*have \[Laugh\]"):
        tune(source, data, tmp_path / "out", LAUGH)
    with pytest.raises(UsageError, match=r"No text of .* has \[laugh\]"):
        checked(capsys, "--pretrained", source, data, LAUGH)


def test_check_data_tries_the_symbols_and_the_recogniser_on_a_language(source, asr, tmp_path, capsys):
    words = ["--pretrained", source, corpus(tmp_path / "a.jsonl", ["дом 2"] * 4), "--asr_model", asr]
    found = json.loads(checked(capsys, *words, "--language", "Russian", "--json"))
    own = found["by_language"]["ru"]
    assert own["unknown_share"] == pytest.approx(6 / 7) and {*found["unknown"]} == {*"домдва"}
    assert own["tokens_per_second"] == pytest.approx(4 * 7 / (3600 * found["hours"]))
    assert own["asr"]["clips"] == 4 and own["asr"]["cer"] > 0.5
    assert "training will choose by the loss" in checked(capsys, *words, "--language", "ru")
    with pytest.raises(UsageError, match="'qq' is no language"):
        checked(capsys, *words, "--language", "qq")


@pytest.mark.parametrize("understands", [False, True])
def test_weights_are_chosen_only_by_a_recogniser_that_hears_the_recordings(
    source, asr, tmp_path, monkeypatch, understands
):
    if understands:
        monkeypatch.setattr(Recognizer, "transcribe", lambda _, said: [each.text for each in said])
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    data, words = corpus(tmp_path / "a.jsonl", ["no", "yes"] * 3), ["--asr_model", asr, "--keep_speakers"]
    printed = tune(source, data, tmp_path / "out", *words, "--language=en", "train_conf.monitor=wer")
    assert read_info(work_of(tmp_path / "out") / "run/best.pt")["monitor"] == (
        "wer" if understands else "loss"
    )
    assert ("does not understand the real recordings" in printed) != understands


@pytest.mark.parametrize("packed", [False, True])
def test_language_spells_the_figures_and_the_old_one_is_measured(source, tmp_path, packed):
    """`packed` corpora are in shards, of which no lists can be made."""
    data, mix = corpus(tmp_path / "es.jsonl", ["12", "2"] * 4), tmp_path / "en.jsonl"
    corpus(mix, ["good 5", "no"] * 10, "alto", language="en")
    words = ["--language=es", "--keep_speakers"]
    if packed:
        cv = corpus(tmp_path / "cv.jsonl", ["12", "2"] * 6)
        cv.write_text("".join(cv.read_text().splitlines(True)[8:]))
        for each in (data, mix, cv):
            pack_shards.main([str(each), "--out_dir", str(each.with_suffix(""))])
        data, mix, words = (
            data.with_suffix(""),
            mix.with_suffix(""),
            [*words, "--cv_data", cv.with_suffix("")],
        )
    printed = tune(source, data, tmp_path / "out", "--mix_data", mix, *words)
    run, voice = work_of(tmp_path / "out") / "run", lockstep.Voice.load(tmp_path / "out")
    assert (voice.mel("12", speaker="tenor") == voice.mel("doce", speaker="tenor")).all()
    assert (voice.mel("5", speaker="alto") == voice.mel("five", speaker="alto")).all()
    assert "c" in read_info(run / "best.pt")["vocabulary"]["symbols"]

    after, before = json.loads((run.parent / "scores_old_languages.json").read_text())
    measured = {each["utt"] for each in after["per_utterance"]}
    assert before["baseline"] and measured and all(utt.startswith("alto") for utt in measured)
    assert f"{before['measures']['mcd']:.3f}" in printed.split("of --mix_data")[1]
    assert ("which were trained on" in printed) == packed and "English" in printed
    if not packed:
        left_out = (run / "skipped_train.tsv").read_text()
        assert all(utt in left_out for utt in measured)


def says_alike(voice, speaker, one, other):
    return np.array_equal(voice.mel(one, speaker=speaker), voice.mel(other, speaker=speaker))


def test_a_later_voice_without_a_label_does_not_inherit_the_language(source, tmp_path):
    spanish, english = (
        corpus(tmp_path / f"{name}.jsonl", ["12", "2"] * 4, name) for name in ("tenor", "bass")
    )
    tune(source, spanish, tmp_path / "es", "--language=es", "--keep_speakers")
    tune(tmp_path / "es", english, tmp_path / "out", "--keep_speakers")
    voice = lockstep.Voice.load(tmp_path / "out")
    assert says_alike(voice, "bass", "12", "twelve") and says_alike(voice, "tenor", "12", "doce")


def test_the_language_of_shards_does_not_reach_the_old_voices(source, tmp_path):
    rows = corpus(tmp_path / "all.jsonl", ["12", "2"] * 6).read_text().splitlines(True)
    for name, part in (("train", rows[:8]), ("cv", rows[8:])):
        (tmp_path / f"{name}.jsonl").write_text("".join(part))
        pack_shards.main([str(tmp_path / f"{name}.jsonl"), "--out_dir", str(tmp_path / name)])
    words = ["--cv_data", tmp_path / "cv", "--language=es", "--keep_speakers"]
    tune(source, tmp_path / "train", tmp_path / "out", *words)
    voice = lockstep.Voice.load(tmp_path / "out")
    assert says_alike(voice, "alto", "12", "twelve") and says_alike(voice, "tenor", "12", "doce")


def test_each_voice_speaks_with_the_language_id_that_it_trained_with(regression_run, tmp_path):
    data = corpus(tmp_path / "es.jsonl", ["12", "2"] * 4)
    tune(regression_run.folder, data, tmp_path / "es", "--language=Spanish", "--keep_speakers")
    tune(tmp_path / "es", data, tmp_path / "out", "--language=es", "--keep_speakers")
    family = Trained.open(tmp_path / "out", CPU).family
    assert family.data.state["labels"]["language"] == ["Spanish"]
    voice = lockstep.Voice.load(tmp_path / "out")
    for speaker, own, other in (("alto", "en", "es"), ("tenor", "es", "en")):
        usual, same, different = (
            voice.mel("no", speaker=speaker, language=each) for each in (None, own, other)
        )
        assert np.array_equal(usual, same) and not np.array_equal(usual, different)


def test_a_language_that_no_row_takes_is_pointed_out(source, tmp_path):
    data = corpus(tmp_path / "en.jsonl", ["12", "2"] * 4, language="en")
    tune(source, data, tmp_path / "out", "--language=es", "--keep_speakers")
    assert "--language es holds for no row" in (work_of(tmp_path / "out") / "finetune.log").read_text()
