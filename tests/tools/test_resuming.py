"""What a later launch takes from its run: the recipe, the step's size and the start."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from lockstep.conf import RecipeError, loader
from lockstep.executor import ExecutorConfig, ExecutorError
from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.tools import train
from tests.executor import toy
from tests.launch import launch
from tests.tools import runs
from tests.tools.test_train_options import net_recipe


def newest(run):
    return max(map(read_info, run.glob("epoch*.pt")), key=lambda info: info["step"])


def test_a_run_keeps_its_recipe_when_the_bundled_one_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "FOLDER", shutil.copytree(loader.FOLDER, tmp_path / "conf"))
    words = [
        *runs.arguments("gpt_char", tmp_path),
        "train_conf.max_steps=6",
        "train_conf.scheduler=constantlr",
    ]
    runs.fit(words, tmp_path / "whole")
    runs.fit(words, tmp_path / "run", "train_conf.max_steps=2")
    bundled = loader.FOLDER / "gpt_char.yaml"
    bundled.write_text(bundled.read_text().replace("lr: 3e-3", "lr: 9e-3").replace("heads: 4", "heads: 2"))
    runs.fit(words, tmp_path / "run")
    toy.assert_identical(runs.weights(tmp_path / "run"), runs.weights(tmp_path / "whole"))
    runs.fit(words, tmp_path / "new")
    assert newest(tmp_path / "new")["recipe"]["model"]["heads"] == 2


def test_only_what_the_user_changes_goes_on_top(tmp_path, capsys):
    run = tmp_path / "run"

    def settings(step, *overrides, **own):
        runs.fit(net_recipe(tmp_path, **own), run, f"train_conf.max_steps={step}", *overrides)
        conf = newest(run)["recipe"]["train_conf"]
        return conf["optim_conf"]["lr"], conf["grad_clip"], conf["max_hours"]

    first = ["train_conf.optim_conf.lr=0.2", "train_conf.max_hours=5"]
    assert settings(1, *first, optim_conf={"lr": 0.1}, grad_clip=1) == (0.2, 1, 5)
    assert settings(2, optim_conf={"lr": 0.1}, grad_clip=1) == (0.2, 1, None)
    assert settings(3, optim_conf={"lr": 0.1}) == (0.2, None, None)
    assert settings(4, optim_conf={"lr": 0.3}) == (0.3, None, None)
    assert settings(5, "train_conf.grad_clip=2", optim_conf={"lr": 0.3}) == (0.3, 2, None)
    train.main([*net_recipe(tmp_path, optim_conf={"lr": 0.3}), f"--model_dir={run}", "--print_config"])
    conf = yaml.safe_load(capsys.readouterr().out)["train_conf"]
    assert (conf["grad_clip"], conf["max_steps"]) == (2, None)


def test_code_that_only_the_state_names_is_not_run(tmp_path):
    words = net_recipe(tmp_path, max_steps=1)
    runs.fit(words, tmp_path / "run", "train_conf.optim=torch.optim.SGD")
    with pytest.raises(RecipeError, match="trained with torch.optim.SGD.*never run"):
        runs.fit(words, tmp_path / "run")


@pytest.mark.parametrize("step", [{"accum_grad": 2}, {}])
def test_the_first_launch_fixes_the_step(tmp_path, step):
    words = net_recipe(tmp_path, scheduler="cosine", save_per_step=1, keep_states=9, **step)
    words += ["dataset.batch_size=2", "train_conf.max_epoch=2"]
    launch(runs.fit, 2, words, tmp_path / "whole")
    whole, size = tmp_path / "whole", 2 * step.get("accum_grad", 1)
    runs.fit(words, tmp_path / "run", "--checkpoint", sorted(whole.glob("state/*"))[0])
    torch.testing.assert_close(runs.weights(tmp_path / "run"), runs.weights(whole), rtol=1e-4, atol=1e-6)
    for epochs, more, batches in ((3, [], size), (4, ["train_conf.accum_grad=5"], 5)):
        runs.fit(words, tmp_path / "run", f"train_conf.max_epoch={epochs}", *more)
        assert (
            newest(tmp_path / "run")["step"] == 2 * 20 // size + (20 // size) + (epochs - 3) * 20 // batches
        )


def test_another_start_is_refused_and_the_same_one_resumes(tmp_path):
    words, run = net_recipe(tmp_path, max_epoch=2), tmp_path / "run"
    runs.fit(words, tmp_path / "base")
    first, second = (tmp_path / f"base/epoch_{n}_whole.pt" for n in (0, 1))
    runs.fit(words, run, "--init_from", first, "train_conf.max_steps=1")
    for folder, flag, began in (
        (run, "--init_from", first),
        (run, "--checkpoint", first),
        ("base", "--init_from", "scratch"),
    ):
        with pytest.raises(ExecutorError, match=f"began from {began} .*new --model_dir.*leave {flag} out"):
            runs.fit(words, tmp_path / folder, flag, second)
    for step, source in enumerate(
        [["--init_from", first], ["--init_from", shutil.copy(first, tmp_path)], []], 2
    ):
        runs.fit(words, run, *source, f"train_conf.max_steps={step}")
        assert newest(run)["step"] == step


def test_a_fine_tune_that_only_gets_worse_has_its_start_as_the_best(tmp_path, caplog):
    words = net_recipe(tmp_path, max_epoch=2)
    runs.fit(words, tmp_path / "base")
    source = tmp_path / "base/best.pt"
    with caplog.at_level(logging.INFO, "lockstep"):
        for steps in (1, 4):
            runs.fit(
                words,
                tmp_path / "worse",
                "--init_from",
                source,
                "train_conf.optim_conf.lr=5",
                f"train_conf.max_steps={steps}",
            )
        runs.fit(words, tmp_path / "better", "--init_from", source.parent)
    toy.assert_identical(torch.load(tmp_path / "worse/best.pt"), torch.load(source))
    start = read_info(source)["loss_dict"]["loss"]
    assert toy.metrics(tmp_path / "worse", "CV/loss")[0] == (0, pytest.approx(start))
    assert caplog.text.count("No step has beaten the starting weights") == 2
    gain = start - read_info(tmp_path / "better/best.pt")["loss_dict"]["loss"]
    assert f"{gain:.3g} better than the starting weights" in caplog.text


def test_a_new_run_in_a_used_folder_sets_the_earlier_files_aside(tmp_path):
    words, run = [*net_recipe(tmp_path, max_epoch=2), "train_conf.keep_states=0"], tmp_path / "run"
    runs.fit(words, run)
    best = (run / "best.pt").read_bytes()
    runs.fit(
        [word for word in words if "cv_data" not in word], run, "train_conf.max_epoch=1", "train_conf.seed=1"
    )
    assert [path.name for path in run.glob("*.pt")] == ["epoch_0_whole.pt"] and not toy.metrics(
        run, "CV/loss"
    )
    assert [path.read_bytes() for path in run.glob("earlier/*/best.pt")] == [best]


def test_no_file_of_a_run_holds_a_password(tmp_path, capsys):
    hook = {"name": f"{__name__}:Report", "args": {"url": "https://ann:hunter2@host/x", "api_key": "hunter2"}}
    words = [
        *net_recipe(tmp_path, loggers=["jsonl", {"name": "tensorboard", "args": hook["args"]}]),
        f"hooks={json.dumps([hook])}",
    ]
    for steps in (1, 2):
        runs.fit(words, tmp_path / "run", f"train_conf.max_steps={steps}")
    train.main([*words, "--print_config"])
    assert "hunter2" not in capsys.readouterr().out
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert len(files) > 8 and not [path for path in files if b"hunter2" in path.read_bytes()]


class Report(toy.Hook):
    def __init__(self, url, api_key):
        assert (url, api_key) == ("https://ann:hunter2@host/x", "hunter2")


def test_a_url_that_has_become_a_path_is_no_model_dir():
    with pytest.raises(ValueError, match="URL"):
        ExecutorConfig(model_dir=Path("s3://bucket/run"))


def test_the_cv_utterances_are_not_trained_on(tmp_path):
    words = runs.arguments("digits", tmp_path)
    words[words.index("--cv_data") + 1] = str(runs.kaldi_subset(tmp_path / "shared", 60))
    for steps in (1, 2):
        runs.fit(words, tmp_path / "run", f"train_conf.max_steps={steps}", "listening.utterances=0")
    assert (tmp_path / "run/skipped_train.tsv").read_text().count("\tin_cv\t") == 4
