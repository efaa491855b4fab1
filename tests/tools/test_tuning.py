"""`lockstep finetune` from Lockstep's own models."""

import contextlib
import io
import json
import logging.handlers
import os
import random
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
import yaml

import lockstep
from lockstep.conf import RecipeError
from lockstep.executor import Hook
from lockstep.executor.checkpoint.state_files import list_states
from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.frontend.audio import read_audio
from lockstep.frontend.corpus.config import DataConfig
from lockstep.frontend.speaker.encoder import SpeakerEncoder
from lockstep.frontend.text.normalization import TextNormalizer
from lockstep.storage import files_below
from lockstep.tools import export, finetune, score, synthesize
from lockstep.tools.core.errors import UsageError
from lockstep.tools.finetuning.corpora import corpora, options_for_prepare, why_prepare
from lockstep.tools.finetuning.drift import Change, Comparison
from lockstep.tools.finetuning.source import SourceModel
from lockstep.tools.finetuning.stages import settings_of
from lockstep.tools.finetuning.work import Work
from lockstep.tools.scoring import pretrained
from lockstep.tools.scoring.distances import mel_cepstral_distortion
from lockstep.tools.scoring.recognizer import Recognizer
from tests.checks import every
from tests.launch import ROOT, launch
from tests.tools import runs
from tests.tools.test_listening import events_in
from tests.tools.test_metric_cache import tiny_recognizer

pytestmark = pytest.mark.slow

QUICK = ["--device=cpu", "--measures=mcd,similarity", "loader.num_workers=0"]
QUICK += ["train_conf.max_steps=4", "train_conf.loggers=[jsonl]", "data.max_frames=100", "listening.rounds=1"]


def clips(folder, count=6):
    """Bare clips with their texts, which name no speaker."""
    folder.mkdir(parents=True)
    for path in sorted((runs.CORPUS / "audio").glob("tenor_*_1.flac"))[:count]:
        name = path.stem.split("_")[1]
        shutil.copy(path, folder / f"{name}.flac")
        (folder / f"{name}.txt").write_text(name.replace("-", " "))
    return folder


def tune(source, data, out, *more):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        finetune.main(list(map(str, ["--pretrained", source, "--data", data, "--out", out, *QUICK, *more])))
    return printed.getvalue()


def commands(printed):
    return [shlex.split(line)[1:] for line in printed.splitlines() if line.startswith("lockstep ")]


def times(folder):
    files = (
        path for path in folder.rglob("*") if path.is_file() and path.suffix not in ("", ".json", ".log")
    )
    return {path: path.stat().st_mtime_ns for path in files}


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files_below(folder)}


def work_of(out):
    return out.with_name(f"{out.name}.work")


def copy_of(tuned, out):
    shutil.copytree(tuned.work, work_of(out))
    return shutil.copytree(tuned.out, out)


@pytest.fixture(scope="module")
def tuned(speech_run, tmp_path_factory):
    root = tmp_path_factory.mktemp("tuned")
    source, data, out = root / "source", clips(root / "Ann's voice"), root / "new voice"
    drop = ["--drop_speakers", "bass", "robot", "soprano", "tenor"]
    export.main(["--checkpoint", str(speech_run.folder), "--out", str(source), *drop])
    shown = logging.handlers.BufferingHandler(1000)
    logging.getLogger().addHandler(shown)
    try:
        printed = tune(source, data, out)
    finally:
        logging.getLogger().removeHandler(shown)
    messages = [record.getMessage() for record in shown.buffer]
    return SimpleNamespace(
        source=source, data=data, out=out, work=work_of(out), printed=printed, messages=messages
    )


def test_an_export_becomes_a_folder_that_speaks_in_the_new_voice_and_the_old(tuned, tmp_path):
    voice, run = lockstep.Voice.load(pretrained=tuned.out, device="cpu"), tuned.work / "run"
    assert sorted(os.listdir(tuned.out)) == ["README.md", "model.safetensors", "voice.json"]
    assert voice.speakers == ["alto", "Ann's voice"] and "Kept the voice alto: likeness" in tuned.printed
    info = read_info(run / "best.pt")
    assert (info["step"], info["monitor"], info["recipe"]["listening"]["by_name"]) == (4, "mcd", True)
    assert info["recipe"]["train_conf"]["optim_conf"]["lr"] == 2.7e-3  # Two thirds of the exported run's.
    lists = [(tuned.work / f"lists/{name}.jsonl").read_text().splitlines() for name in ("train", "cv")]
    assert list(map(len, lists)) == [4, 2] and len({*lists[0], *lists[1]}) == 6

    after, before = json.loads((tuned.work / "scores.json").read_text())
    assert re.search(rf"mcd +{before['measures']['mcd']:.3f} +{after['measures']['mcd']:.3f}", tuned.printed)
    assert after["measures"]["mcd"] == pytest.approx(info["loss_dict"]["mcd"])
    speak = commands(tuned.printed)[-1]
    synthesize.main([*speak[1:-1], str(tmp_path / "hello.wav")])
    sample, hello = (soundfile.read(p)[0] for p in (tuned.work / "sample.wav", tmp_path / "hello.wav"))
    assert sample.std() > 0 and np.array_equal(sample, hello)


def test_by_name_is_the_speech_of_the_export(tuned):
    """The measure is computed again from what the folder says, and a prompt gives another."""
    voice = lockstep.Voice.load(tuned.out, device="cpu")
    mel = voice._writer.family.spectrogram
    row = json.loads((tuned.work / "scores.json").read_text())[0]["per_utterance"][-1]
    real = mel(read_audio(tuned.data / f"{row['utt']}.flac", voice.sample_rate))

    def distances(**who):
        said = (voice.speak(row["text"], seed=seed, **who).samples for seed in (0, 1000))
        return [
            pytest.approx(mel_cepstral_distortion(mel(torch.from_numpy(s)), real), abs=1e-5) for s in said
        ]

    assert row["mcd"] in distances(speaker="Ann's voice")
    assert row["mcd"] not in distances(prompt=tuned.data / f"{row['prompt']}.flac")


def test_a_second_launch_does_nothing_and_a_lost_file_is_made_again(tuned):
    before = times(tuned.out.parent)
    again = tune(tuned.source, tuned.data, tuned.out)
    assert times(tuned.out.parent) == before and again.count("(done before)") == 5
    assert again.partition("is ready")[2] == tuned.printed.partition("is ready")[2]
    (tuned.out / "model.safetensors").unlink()
    assert tune(tuned.source, tuned.data, tuned.out).count("(done before)") == 4
    assert (tuned.out / "model.safetensors").is_file()


def test_a_finished_stage_leaves_its_best_and_last_weights_and_no_state(tuned):
    conf = read_info(tuned.work / "run/best.pt")["recipe"]["train_conf"]
    assert conf["save_by_time"] and (conf["keep_last"], conf["keep_best"]) == (1, None)
    assert len(list(tuned.work.rglob("run/**/*.pt"))) == 2 and not list_states(tuned.work / "run")


class Pause(Hook):
    def on_step_end(self, executor):
        if executor.step == 2 and executor.rank == 0:
            (executor.config.model_dir / "STOP").touch()
            executor._requests._polled = float("-inf")


def test_two_ranks_that_one_follows_end_with_the_same_weights(tuned, tmp_path):
    words = tuned.source, tuned.data, tmp_path / "two", "--keep_speakers", f"hooks=[{__name__}:Pause]"
    first, other = launch(tune, 2, *words, "--ddp.dist_backend=gloo").results
    assert "has stopped" in first and not other and os.listdir(tmp_path) == ["two.work"]
    second = tune(*words)
    assert "Resum" in (tmp_path / "two.work/run/train.log").read_text()
    assert "without being measured, so listen to them: alto" in second
    torch.testing.assert_close(runs.weights(tmp_path / "two.work/run"), runs.weights(tuned.work / "run"))


def test_a_person_sees_a_few_lines_and_the_log_has_the_rest(tuned):
    lines = [*tuned.printed.splitlines(), *tuned.messages]
    assert len(lines) < 25 and not re.search("[0-9a-f]{16}", "\n".join(lines))
    assert "resynthesised" in tuned.printed and "Training on 1 x cpu" not in "\n".join(lines)
    assert "encoder is untrained" in "\n".join(tuned.messages)
    assert "Training on 1 x cpu" in (tuned.work / "finetune.log").read_text()


def test_the_summary_says_when_the_untrained_weights_have_won(tuned, tmp_path):
    harmful = "train_conf.optim_conf.lr=3", "train_conf.cv_at_start=true", "train_conf.monitor=loss"
    more = "--keep_speakers", "--work_dir", tmp_path / "elsewhere"
    printed = tune(tuned.source, tuned.data, tmp_path / "out", *more, *harmful)
    assert "No step of the training `run` has beaten" in printed and "No step" not in tuned.printed
    assert sorted(os.listdir(tmp_path)) == ["elsewhere", "out"]
    assert (tmp_path / "elsewhere/finetune.log").is_file()


def calls_of(patch, owner, name):
    """The arguments of each call from now on."""
    calls, own = [], getattr(owner, name)
    patch.setattr(owner, name, lambda *given, **more: calls.append(given) or own(*given, **more))
    return calls


@pytest.fixture(scope="module")
def heard_twice(tuned, tmp_path_factory):
    """Two fine-tunes by `seed_wer`, with other seeds. They speak slowly, or the model's clips are mute."""
    root, launches = tmp_path_factory.mktemp("heard_twice"), []
    words = ["--asr_model", tiny_recognizer(root / "asr"), "--measures=seed_wer"]
    words += ["train_conf.monitor=seed_wer", "listening.max_asr_cer=1"]  # The recogniser is untrained.
    words += ["listening.asr_language=en", "synthesis.speed=0.2", "train_conf.loggers=[tensorboard]"]
    for seed in (0, 1):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LOCKSTEP_CACHE", str(root / "cache"))
            loads = calls_of(patch, pretrained, "_load_whole"), calls_of(patch, SpeakerEncoder, "__init__")
            heard, spoken = calls_of(patch, Recognizer, "transcribe"), calls_of(patch, Comparison, "speak")
            tune(tuned.source, tuned.data, root / "out", *words, f"train_conf.seed={seed}")
        after, before = json.loads((root / "out.work/scores.json").read_text())
        counts = {"loads": list(map(len, loads)), "heard": [len(said) for _, said in heard]}
        sides = [folder.name for _, _, folder, _ in spoken]
        launches.append(SimpleNamespace(**counts, sides=sides, after=after, before=before))
    return *launches, root / "out.work"


def test_each_model_is_loaded_once_and_hears_nothing_twice(heard_twice):
    first, second, _ = heard_twice
    assert first.loads == second.loads == [1, 1]
    # The one round, which is also "after", the old voice before and after, the ceiling, and "before".
    assert (first.heard, first.sides) == ([2, 6, 6, 2, 2], ["before", "after"])
    assert (second.heard, second.sides) == ([2, 6], ["after"])
    assert every(first.before[key] == second.before[key] for key in ("per_utterance", "ceiling"))


def test_tensorboard_plays_the_speech_that_was_measured(heard_twice):
    first, _, work = heard_twice
    events, row = events_in(work / "run"), first.after["per_utterance"][0]
    tags, utts = ("CV_speech/{}", "result/{}/after", "result/{}/before"), first.after["per_utterance"]
    assert {*events.Tags()["audio"]} == {tag.format(each["utt"]) for tag in tags for each in utts}
    (chosen,), (after,), (before,) = (events.Audio(tag.format(row["utt"])) for tag in tags)
    assert chosen.step == after.step == before.step == 4
    assert chosen.encoded_audio_string == after.encoded_audio_string != before.encoded_audio_string
    (text,) = events.Tensors(f"CV_speech/{row['utt']}/text_summary")
    assert re.search(f"{row['text']}\\s+heard: {row['heard']}$", text.tensor_proto.string_val[0].decode())


def test_changed_audio_or_settings_start_another_run_and_keep_the_first(tuned, tmp_path, caplog):
    data, out = shutil.copytree(tuned.data, tmp_path / tuned.data.name), copy_of(tuned, tmp_path / "out")
    samples, rate = soundfile.read(data / "good.flac")
    soundfile.write(data / "good.flac", samples / 2, rate)
    kept, work = contents(work_of(out) / "run"), work_of(out)
    more = [
        "--mix_data",
        runs.kaldi_subset(tmp_path / "old", 60),
        "data.weights=[2, 0.5]",
        "train_conf.seed=3",
    ]
    assert "has stopped" in tune(tuned.source, data, out, *more, "train_conf.max_hours=1e-9")
    assert "train: 8 utterances" in (work / "run-2/train.log").read_text()
    assert (
        re.search(r"data\.\w+\.audio: its content", caplog.text) and "train_conf.seed: 0 -> 3" in caplog.text
    )
    assert contents(work / "run") == kept and list_states(work / "run-2")
    assert contents(out) == contents(tuned.out)


#: By what they change: the arguments of each alternative. The first is that of `tuned`.
CHANGES = {
    "speaker": [[], ["--speaker=bo"]],
    "language": [[], ["--language=en"]],
    "synthesis": [[], ["synthesis.steps=3"], ["synthesis.speed=1.5"]],
    "end": [[], ["train_conf.max_steps=6"], ["train_conf.max_steps=3"]],
    "choice": [[], ["train_conf.monitor=loss"]],
    "old voices": [[], ["--keep_speakers"]],
    "text": [[], ["--text=good"]],
    "launch": [
        [],
        ["train_conf.log_interval=1"],
        ["train_conf.keep_last=1", "model.activation_checkpointing=true"],
    ],
}


@pytest.mark.parametrize("seed", range(2))
def test_after_any_changes_the_folder_is_that_of_a_single_call(tuned, tmp_path, seed):
    draw, chosen = random.Random(seed), dict.fromkeys(CHANGES, 0)
    data, out = shutil.copytree(tuned.data, tmp_path / tuned.data.name), copy_of(tuned, tmp_path / "out")

    def edit_a_text():
        draw.choice(sorted(data.glob("*.txt"))).write_text(draw.choice(["good", "hello", "no"]))

    def lose(folder, pattern):
        return lambda: draw.choice(sorted(folder.glob(pattern))).unlink()

    accidents = [edit_a_text, lose(out, "*.safetensors"), lose(work_of(out), "run*/best.pt")]
    accidents += [lose(work_of(out), "sample.wav"), lambda: shutil.rmtree(work_of(out)), lambda: None]
    for number, keys in enumerate(np.array_split(draw.sample(sorted(CHANGES), len(CHANGES)), 3)):
        for key in keys:
            chosen[key] = draw.randrange(1, len(CHANGES[key]))
        chosen[draw.choice(sorted(CHANGES))] = 0
        accidents.pop(draw.randrange(len(accidents)))()
        words = [word for key in CHANGES for word in CHANGES[key][chosen[key]]]
        tune(tuned.source, data, out, *words)
        tune(tuned.source, data, single := tmp_path / f"single{number}", *words)
        assert contents(out) == contents(single), words
        assert (work_of(out) / "sample.wav").read_bytes() == (work_of(single) / "sample.wav").read_bytes()


def test_another_speaker_alone_reaches_the_export(tuned, tmp_path):
    out = copy_of(tuned, tmp_path / "out")
    tune(tuned.source, tuned.data, out, "--speaker=bo", "--keep_speakers")
    assert lockstep.Voice.load(out, device="cpu").speakers == ["alto", "bo"]
    assert not any(
        b"Ann" in content or bytes(tmp_path.parent) in content for content in contents(out).values()
    )


def test_settings_without_a_bearing_on_the_weights_train_nothing_again(tuned, tmp_path):
    more = (
        "train_conf.log_interval=1",
        "train_conf.keep_last=1",
        "train_conf.keep_states=1",
        "loader.prefetch=3",
    )
    assert tune(tuned.source, tuned.data, copy_of(tuned, tmp_path / "out"), *more).count("(done before)") == 5


@pytest.mark.parametrize(("monitor", "bears"), [("wer", False), ("me/similarity", True)])
def test_a_speaker_model_starts_another_run_only_where_it_chooses_the_weights(monitor, bears):
    recipe = {"train_conf": {"monitor": monitor}, "synthesis": {}}
    one, other = (settings_of(recipe | {"listening": {"speaker_model": name}}) for name in (None, "wavlm"))
    assert (one != other) == bears


def test_the_users_readme_stays_and_the_card_goes_beside_it(tuned, tmp_path):
    card = (tuned.out / "README.md").read_text()
    assert card.startswith("---\npipeline_tag: text-to-speech") and "`alto`, `Ann's voice`" in card
    (out := copy_of(tuned, tmp_path / "out")).joinpath("README.md").write_text("Mine")
    tune(tuned.source, tuned.data, out)
    assert (out / "README.md").read_text() == "Mine" and (out / "MODEL_CARD.md").read_text() == card


def test_an_edit_of_the_generated_lists_is_not_lost(tuned, tmp_path):
    listed = work_of(copy_of(tuned, tmp_path / "out")) / "lists/train.jsonl"
    listed.write_text(edited := listed.read_text().replace('"good', '"bad'))
    with pytest.raises(UsageError, match="train.jsonl has been edited.*Make your change in"):
        tune(tuned.source, tuned.data, tmp_path / "out")
    assert listed.read_text() == edited


def table(folder):
    """Clips in a table whose columns cannot be told apart by their values."""
    paths = sorted(clips(folder).glob("*.flac"))
    (folder / "list.csv").write_text("".join(f"{path.name}|{path.stem}|no no no\n" for path in paths))
    return folder / "list.csv"


def test_a_recipes_way_to_read_the_data_is_not_applied_to_the_generated_lists(tuned, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("extends: finetune\ndata: {format: table, columns: [audio, text, ignore]}")
    data = table(tmp_path / "ann")
    assert "is ready" in tune(tuned.source, data, tmp_path / "out", "--keep_speakers", "--config", recipe)


def test_the_source_is_measured_on_the_data_as_the_finetune_reads_it(speech_run, tuned, tmp_path):
    source, info = (
        shutil.copy(speech_run.folder / "best.pt", tmp_path),
        read_info(speech_run.folder / "best.pt"),
    )
    info["recipe"]["data"] |= {"format": "kaldi", "exclude": str(tmp_path / "gone.txt")}
    (tmp_path / "best.yaml").write_text(yaml.safe_dump(info))
    assert "is ready" in tune(source, tuned.data, tmp_path / "out", "--keep_speakers")


def test_mixed_data_that_training_would_read_otherwise_is_refused(tuned, tmp_path):
    data, mixed = table(tmp_path / "ann"), tmp_path / "ann/mixed.csv"
    rows = (f"{path.name}|{path.stem}|{path.stem} no\n" for path in sorted(data.parent.glob("*.flac")))
    mixed.write_text("".join(rows))
    with pytest.raises(UsageError, match="data.columns cannot hold for --mix_data"):
        tune(tuned.source, data, tmp_path / "out", "--mix_data", mixed, "data.columns=[audio,text,ignore]")


def test_score_takes_the_folder_as_a_checkpoint(tuned, tmp_path):
    asked = ["--cv_data", tuned.work / "lists/cv.jsonl", "--rank_by=mcd", "--by_name", "--device=cpu"]
    score.main(list(map(str, ["--checkpoint", tuned.out, "--out", tmp_path / "scores.json", *asked])))
    found, expected = (json.loads((each / "scores.json").read_text())[0] for each in (tmp_path, tuned.work))
    assert found["measures"]["mcd"] == pytest.approx(expected["measures"]["mcd"])


def test_voices_that_have_drifted_are_dropped(regression_run, campplus_weights, tuned, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    others = read_info(regression_run.folder / "best.pt")["labels"]["speaker"][1:]
    export.main(
        ["--checkpoint", str(regression_run.folder), "--out", str(source), "--drop_speakers", *others]
    )
    rough = "train_conf.optim_conf.lr=0.03", "train_conf.scheduler_conf.warmup_steps=0"
    printed = tune(source, tuned.data, out, *rough, f"speaker_encoder.weights={campplus_weights}")
    assert "Dropped the voice alto, which has drifted: likeness" in printed
    assert lockstep.Voice.load(out, device="cpu").speakers == ["Ann's voice"]
    assert not any(b"alto" in content for content in contents(out).values())

    clip = {"audio": str(runs.CORPUS / "audio/alto_good_4.flac"), "text": "good", "speaker": "alto"}
    (mix := tmp_path / "mix.jsonl").write_text(json.dumps(clip))
    printed = tune(
        source, tuned.data, out, *rough, f"speaker_encoder.weights={campplus_weights}", "--mix_data", mix
    )
    before, after = map(float, re.search(r"Kept the voice alto: \D+(\S+) -> (\S+\d)", printed).groups())
    assert before - after > 0.1 and "alto" in lockstep.Voice.load(out, device="cpu").speakers


def test_undoing_a_change_comes_back_to_its_run(tmp_path):
    with (work := Work(tmp_path / "work")).claimed():
        found = [
            work.run_folder("llm", {"lr": lr, "steps": steps}).name
            for lr, steps in ((1, 5), (1, 9), (2, 5), (1, 5))
        ]
    assert found == ["llm", "llm-2", "llm-3", "llm"]


@pytest.mark.parametrize(
    ("measure", "after", "drifted"),
    [
        ("similarity", [0.6, 0.62, 0.58, 0.6], True),
        ("similarity", [0.75, 0.75, 0.75, 0.75], False),  # It is certain, but small.
        ("similarity", [0.8, 0.8, 0.8, 0.1], False),  # It may be chance.
        ("wer", [0.6, 0.62, 0.58, 0.6], False),
        ("wer", [1, 1, 1, 0.98], True),
    ],
)
def test_drift_is_a_loss_that_is_both_large_and_certain(measure, after, drifted):
    assert Change(measure, [0.8] * 4, after).is_drift == drifted


def test_a_model_of_labels_keeps_its_ids_when_a_speaker_is_dropped(regression_run, tmp_path):
    export.main(["--checkpoint", str(regression_run.folder), "--out", str(tmp_path), "--drop_speakers=alto"])
    whole, less = (lockstep.Voice.load(path, device="cpu") for path in (regression_run.folder, tmp_path))
    assert less.speakers == whole.speakers[1:]
    assert np.array_equal(less.mel("good", speaker="bass"), whole.mel("good", speaker="bass"))
    with pytest.raises(UsageError, match="no speaker 'alto'"):
        less.speak("good", speaker="alto")


def test_a_family_of_the_users_needs_no_code_for_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/tools/stretch", tmp_path, dirs_exist_ok=True)
    base = ["--config=stretch.yaml", "--train_data", str(clips(tmp_path / "old")), "--device=cpu"]
    runs.fit(base, "base", "train_conf.max_steps=1", "train_conf.loggers=[jsonl]", "--num_workers=0")
    printed = tune("base", "old", "out", "--config=stretch.yaml", "--speaker=-ann", "--keep_speakers")
    assert lockstep.Voice.load("out", config="stretch.yaml", device="cpu").speakers == ["default", "-ann"]
    assert not any(bytes(tmp_path) in content for content in contents(tmp_path / "out").values())
    synthesize.main(commands(printed)[-1][1:])
    assert soundfile.read("hello.wav")[0].std() > 0


def test_what_is_refused_leaves_nothing_and_loses_nothing(tuned, vocoder_run, tmp_path):
    out = tmp_path / "deep/out"
    for error, match, more in (
        (RecipeError, "Did you mean train_conf.max_steps", ["train_conf.max_step=3"]),
        (UsageError, "(?s)Whisper.*--measures similarity", ["--measures=wer", "--asr_model", tuned.data]),
        (UsageError, "does not exist", ["--cv_data", tmp_path / "nothing"]),
        (UsageError, "does not turn text into speech", ["--pretrained", vocoder_run.folder]),
        (UsageError, "(?s)No family knows.*cosyvoice", ["--pretrained", tuned.data]),
        (UsageError, "does not exist. Did you mean .*source", ["--pretrained", f"{tuned.source}s"]),
        (UsageError, "overlaps", ["--work_dir", out / "work"]),
        (UsageError, "has not made it. Give another --work_dir", ["--work_dir", vocoder_run.folder]),
        (UsageError, "one for each --mix_data", ["data.weights=[1, 2]"]),
        (UsageError, "overlaps", ["--out", tuned.data / "out"]),
        (UsageError, "has not made it", ["--pretrained", tuned.out, "--out", tuned.source]),
    ):
        with pytest.raises(error, match=match):
            tune(tuned.source, tuned.data, out, *more)
        assert not os.listdir(tmp_path)
    copy_of(tuned, out)
    (out / "model.safetensors").write_text("mine")
    with pytest.raises(UsageError, match="would be overwritten"):
        tune(tuned.source, tuned.data, out, "train_conf.seed=1")
    assert (out / "model.safetensors").read_text() == "mine" and not (work_of(out) / "run-2").exists()


def planned(data, work, *more):
    """`prepare` if that comes first, or else the corpora."""
    options = finetune.parse(list(map(str, ["--pretrained=p", "--out=o", "--data", data, *more])))
    if why_prepare(options, DataConfig()):
        return "prepare"
    return corpora(options, DataConfig(), TextNormalizer(), None, Work(work))


def test_only_what_is_no_corpus_of_short_clips_is_prepared(tmp_path):
    data, train, cv = clips(tmp_path / "ann"), runs.CORPUS / "train", runs.CORPUS / "cv"
    assert planned(data / "good.flac", tmp_path) == planned(data, tmp_path, "--prepare=always") == "prepare"
    assert planned(runs.token_shards(tmp_path / "shards", [9]), tmp_path) == "prepare"
    given, split = planned(train, tmp_path, "--cv_data", cv), planned(runs.CORPUS, tmp_path)
    assert (given.train, given.cv, split.train) == ([str(train)], [str(cv)], [str(runs.CORPUS)])
    assert split.identity == given.identity
    with pytest.raises(UsageError, match="names one voice, and the corpus has 5"):
        planned(train, tmp_path, "--speaker=ann")
    with pytest.raises(UsageError, match="no clip of the voice ann"):
        planned(data, tmp_path, "--cv_data", cv)
    with pytest.raises(UsageError, match="at least 4 clips"):
        planned(clips(tmp_path / "few", 3), tmp_path)

    soundfile.write(data / "long.wav", np.sin(np.arange(8000 * 70) / 9) / 2, 8000)
    assert planned(data, tmp_path) == "prepare"
    (data / "long.txt").write_text("A script.")
    assert planned(data, tmp_path) == "prepare"
    assert planned(data, tmp_path, "--prepare=never").speakers == ["ann"]


@pytest.mark.parametrize(("count", "own_cv"), [(4, ["ann"]), (6, ["ann"]), (6, ["bo"]), (6, ["ann", "bo"])])
def test_a_cv_split_that_is_too_small_is_kept_and_filled_up(tmp_path, count, own_cv):
    files, data = sorted(clips(tmp_path / "clips", count).glob("*.flac")), tmp_path / "data"
    speakers = own_cv + ["ann"] * (count - len(own_cv))
    rows = [{"audio": str(f), "text": f.stem, "speaker": s} for f, s in zip(files, speakers, strict=True)]
    data.mkdir()
    for name, own in (("cv", rows[: len(own_cv)]), ("train", rows[len(own_cv) :])):
        (data / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    found = planned(data, tmp_path / "work")
    train, cv = ([*map(json.loads, Path(path).read_text().splitlines())] for path in found.train + found.cv)
    assert sorted(row["audio"] for row in train + cv) == [row["audio"] for row in rows]
    assert {row["audio"] for row in cv} >= {row["audio"] for row in rows[: len(own_cv)]}
    assert [row["speaker"] for row in cv].count("ann") == 2


def test_a_recording_goes_to_prepare_with_the_settings_that_bear_on_it(tuned, tmp_path):
    words = ["--pretrained", tuned.source, "--data", tuned.data / "good.flac", "--out", tmp_path, *QUICK]
    more = ["--speaker=bo", "--language=de", "--track=2", "data.max_seconds=8", "data.encoding=gbk"]
    options = finetune.parse([*map(str, words), *more])
    found = options_for_prepare(options, SourceModel(options), ["[sob]"], tmp_path)
    assert found.tags == ("[sob]",)
    assert (found.speaker, found.language, found.max_seconds, found.device) == ("bo", "de", 8, "cpu")
    assert (found.track, found.encoding, found.speaker_weights) == (2, "gbk", "untrained")


def test_segments_are_listed_with_their_times_and_the_language(tmp_path):
    soundfile.write(tmp_path / "talk.wav", np.sin(np.arange(8000 * 12) ** 1.1 / 9) / 2, 8000)
    rows = [{"audio": "talk.wav", "text": f"line {n}", "start": 2 * n, "end": 2 * n + 1.5} for n in range(6)]
    (tmp_path / "bo.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    found = planned(tmp_path / "bo.jsonl", tmp_path / "work", "--language=de")
    listed = [
        json.loads(line) for path in found.train + found.cv for line in Path(path).read_text().splitlines()
    ]
    assert sorted((row["text"], row["start"], row["end"]) for row in listed) == [
        tuple(r.values())[1:] for r in rows
    ]
    assert {(row["speaker"], row["language"]) for row in listed} == {("bo", "de")}
