"""A `train_conf.monitor` that is a metric on speech."""

import logging
import os
import shutil

import pytest
import torch

from lockstep.executor.checkpoint.weights_files import read_info, read_weights, write_weights
from lockstep.tools import average
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.recipe import load_recipe
from lockstep.tools.families.mel.family import MelFamily
from tests.checks import every
from tests.executor.toy import assert_identical, metrics, terminate
from tests.launch import launch
from tests.tools import runs
from tests.tools.test_listening import events_in
from tests.tools.test_score import scored

pytestmark = pytest.mark.slow

SHORT = [f"train_conf.{each}" for each in ["max_steps=4", "save_per_step=1", "batches_per_step=2"]]
SHORT += ["model.decoder.dropout=0.1", "listening.requests=3", "listening.rounds=2"]
MCD = "train_conf.monitor=mcd"


@pytest.fixture(scope="module")
def evaluated(speech_run, tmp_path_factory):
    runs.fit([*speech_run.words, *SHORT, MCD], folder := tmp_path_factory.mktemp("evaluated"))
    return folder


def test_training_is_unchanged_and_the_metric_is_that_of_score(speech_run, evaluated, tmp_path):
    runs.fit([*speech_run.words, *SHORT], tmp_path / "deaf")
    assert_identical(runs.weights(evaluated), runs.weights(tmp_path / "deaf"))
    assert [step for step, _ in metrics(evaluated, "CV_EMA/mcd")] == [2, 4]
    more = ["--checkpoint", evaluated / "best_ema.pt", "--measures=mcd", "--max_utts=3"]
    raw, ema = scored(tmp_path, evaluated / "best.pt", speech_run.cv, *more)
    for row, tag in ((raw, "CV/mcd"), (ema, "CV_EMA/mcd")):
        assert row["measures"]["mcd"] == pytest.approx(dict(metrics(evaluated, tag))[row["step"]], rel=1e-6)
    assert raw["measures"] != ema["measures"]
    events = events_in(evaluated)
    groups = sorted(tag.partition("/")[0] for tag in events.Tags()["audio"])
    assert groups == 3 * ["CV_EMA_speech"] + 3 * ["CV_speech"]
    assert every([each.step for each in events.Audio(tag)] == [2, 4] for tag in events.Tags()["audio"])

    words = ["--src_path", str(evaluated), "--dst_model", str(tmp_path / "mean.pt"), "--val_best"]
    average.main([*words, "--num=1"])
    assert_identical(torch.load(tmp_path / "mean.pt"), torch.load(evaluated / "best.pt"))
    with pytest.raises(UsageError, match="holds 2 scored"):
        average.main([*words, "--num=3"])


@pytest.mark.parametrize(
    "more", ["train_conf.parallel=ddp", "train_conf.parallel=fsdp", "train_conf.lora.rank=2"]
)
def test_the_metric_does_not_depend_on_the_ranks(speech_run, evaluated, tmp_path, more):
    start = ["--init_from", evaluated / "best.pt", "train_conf.max_steps=1", "train_conf.ema_decay=null"]
    launch(runs.fit, 2, [*speech_run.words, *SHORT, MCD], tmp_path, *start, more)
    (_, first), (_, last) = metrics(tmp_path, "CV/mcd")
    assert first == pytest.approx(read_info(evaluated / "best.pt")["loss_dict"]["mcd"], rel=1e-6) != last
    assert len(events_in(tmp_path).Tags()["audio"]) == 3


def fit_with_a_signal_in_a_round(words, folder):
    speak = MelFamily.speak_many
    if os.environ["RANK"] == "0":  # So few requests are one batch, which leaves the other rank idle.
        MelFamily.speak_many = lambda *arguments: terminate() or speak(*arguments)
    runs.fit(words, folder)


def test_a_signal_to_one_rank_ends_a_round_and_the_resume_repeats_it(speech_run, evaluated, tmp_path):
    words = [*speech_run.words, *SHORT, MCD]
    assert "Stopped by a signal at step 2" in launch(fit_with_a_signal_in_a_round, 2, words, tmp_path).log
    assert not metrics(tmp_path, "CV/mcd") and not (tmp_path / "best.pt").exists()
    runs.fit(words, tmp_path)
    assert dict(metrics(tmp_path, "CV/mcd")) == pytest.approx(dict(metrics(evaluated, "CV/mcd")), rel=1e-2)


@pytest.mark.parametrize("setting", ["listening.checkpoints=[{}/best.pt]", "synthesis.vocoder={}"])
def test_the_weights_that_a_run_speaks_with_count_by_content(speech_run, vocoder_run, tmp_path, setting):
    def resume(steps, other):
        more = [f"train_conf.max_steps={steps}", "train_conf.ema_decay=null", setting.format(other)]
        runs.fit([*speech_run.words, *SHORT, MCD], tmp_path / "run", *more)
        return read_info(*tmp_path.glob(f"run/epoch_*_step_{steps}.pt"))["judged"]["terms"]

    (work := tmp_path / "work").mkdir()
    for name in ("best.pt", "best.yaml"):
        shutil.copy(vocoder_run.folder / name, work)
    first, moved = resume(1, work), work.rename(tmp_path / "moved")
    assert resume(2, moved) == first
    weights = {key: 0.5 * value for key, value in read_weights(moved / "best.pt")[0].items()}
    write_weights(moved / "best.pt", weights, read_info(moved / "best.pt"))
    assert resume(3, moved) != first


def test_a_long_run_speaks_as_often_as_its_budget_allows(speech_run, tmp_path, caplog):
    """An epoch has 21 utterances, and a round of two requests costs 42."""
    words = [
        *speech_run.words,
        "train_conf={monitor: runaway, max_epoch: 5, cv_per_epoch: 1, save_per_step: 0, ema_decay: null}",
    ]
    with caplog.at_level(logging.INFO, "lockstep"):
        runs.fit(words, tmp_path, "listening={requests: 2, rounds: 1, utterances_per_request: 21}")
    epochs = [step for step, _ in metrics(tmp_path, "CV/loss")]
    assert [step for step, _ in metrics(tmp_path, "CV/runaway")] == [epochs[1], epochs[3], epochs[4]]
    assert "Validation by speech took" in caplog.text


def test_a_metric_brings_its_direction_also_to_a_resumed_run(speech_run, tmp_path):
    assert load_recipe("demo", ["train_conf.monitor=mos"]).train_conf.monitor_mode == "max"
    words = [*speech_run.words, *SHORT, "train_conf.ema_decay=null"]
    runs.fit(words, tmp_path, "train_conf.monitor=similarity", "train_conf.max_steps=1")
    assert read_info(tmp_path / "best.pt")["monitor_mode"] == "max"
    runs.fit(words, tmp_path, "train_conf.monitor=loss", "train_conf.max_steps=2")
    assert read_info(tmp_path / "epoch_0_step_2.pt")["monitor_mode"] == "min"


def test_a_metric_that_cannot_be_had_is_refused(speech_run, tmp_path):
    pytest.importorskip("transformers")
    words = [
        *speech_run.words,
        "train_conf.monitor=wer",
        f"listening.asr_model={tmp_path}",
        "train_conf.max_steps=1",
    ]
    with pytest.raises(UsageError, match="(?s)Give listening.asr_model.*monitor=loss"):
        runs.fit(words, tmp_path / "run")
    with pytest.raises(UsageError, match="--cv_data"):
        runs.fit([word for word in words if word not in ("--cv_data", str(speech_run.cv))], tmp_path / "run")
