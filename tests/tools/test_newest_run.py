"""A folder stands for its newest run, and only figures of one scale are ranked."""

import json
import os
import shutil

import pytest
import torch
import yaml

from lockstep.executor.checkpoint.weights_files import read_info, write_weights
from lockstep.tools import check_data, export
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.trained import resolved
from tests.tools.test_average import averaged
from tests.tools.test_score import scored


def edit(path, **changes):
    path.with_suffix(".yaml").write_text(yaml.safe_dump(read_info(path) | changes))


def stamp(folder, order):
    for seconds, name in enumerate(order, 1):
        for path in folder.glob(f"{name}.*"):
            os.utime(path, (1000 * seconds, 1000 * seconds))


@pytest.fixture
def mixed(speech_run, tmp_path):
    """A short run without CV beside the files of a longer one, copied so that the older look newer."""
    (folder := tmp_path / "run").mkdir()
    for name in ("epoch_0_whole", "epoch_3_whole", "best"):
        for suffix in (".pt", ".yaml"):
            shutil.copy(speech_run.folder / f"{name}{suffix}", folder)
    edit(folder / "epoch_0_whole.pt", run_id="second", loss_dict={})
    step = read_info(folder / "epoch_0_whole.pt")["step"]
    status = {"state": "finished", "step": step, "host": "elsewhere", "updated": 4000.0}
    (folder / "status.json").write_text(json.dumps(status))
    stamp(folder, ["epoch_0_whole", "epoch_3_whole", "best"])
    return folder


def test_every_command_takes_the_newest_run(mixed, speech_run, tmp_path, capsys):
    newest = mixed / "epoch_0_whole.pt"
    assert resolved(mixed) == newest
    for more in ([], ["--watch"]):
        assert [row["checkpoint"] for row in scored(tmp_path, mixed, speech_run.cv, *more)] == [str(newest)]
    export.main(["--checkpoint", str(mixed), "--out", str(tmp_path / "out")])
    assert json.loads((tmp_path / "out/voice.json").read_text())["step"] == read_info(newest)["step"]
    torch.testing.assert_close(averaged(mixed, "--num=1"), torch.load(newest))
    for checkpoint in (mixed, tmp_path / "out"):
        capsys.readouterr()
        check_data.main([str(speech_run.cv), "--config=demo", "--json", f"--checkpoint={checkpoint}"])
        assert json.loads(capsys.readouterr().out)["kept"] == 13


def test_what_else_tells_the_newest_run(mixed, speech_run):
    (mixed / "status.json").write_text(json.dumps({"state": "failed", "step": 1, "updated": 4000.0}))
    with pytest.raises(UsageError, match="several runs.*Name a weights file"):
        resolved(mixed)
    stamp(mixed, ["epoch_3_whole", "best", "epoch_0_whole", "status"])  # As they were before any copying.
    assert resolved(mixed).name == "epoch_0_whole.pt"
    stamp(mixed, ["epoch_0_whole", "epoch_3_whole", "best"])
    (mixed / "earlier/then").mkdir(parents=True)
    for path in speech_run.folder.glob("epoch_0_whole.*"):
        shutil.copy(path, mixed / "earlier/then")
    assert resolved(mixed).name == "epoch_0_whole.pt"
    shutil.copytree(speech_run.folder / "state", mixed / "state")
    assert resolved(mixed).name == "best.pt"


def test_a_watcher_forgets_the_run_before(mixed, speech_run, tmp_path):
    held = [path.rename(tmp_path / path.name) for path in mixed.glob("epoch_0_whole.*")]
    assert scored(tmp_path, mixed, speech_run.cv, "--watch")
    for path in held:
        path.rename(mixed / path.name)
    (row,) = scored(tmp_path, mixed, speech_run.cv, "--watch")
    assert (
        read_info(*mixed.glob("scores/*/best.pt"))["step"]
        == row["step"]
        == read_info(mixed / path.name)["step"]
    )


def test_a_watcher_scores_anew_when_the_data_has_changed(mixed, speech_run, tmp_path):
    cv = shutil.copytree(speech_run.cv, tmp_path / "cv")
    assert len(scored(tmp_path, mixed, cv, "--watch")[0]["per_utterance"]) == 13
    for path in cv.iterdir():
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:5]))
    assert len(scored(tmp_path, mixed, cv, "--watch")[0]["per_utterance"]) == 5


def test_the_best_go_by_the_monitor_and_the_last_cv_data(tmp_path):
    figures = {1: ("old", 0.1, 0.99), 2: ("new", 3.0, 0.8), 3: ("new", 2.0, 0.5), 4: ("new", 4.0, 0.7)}
    for step, (cv, loss, accuracy) in figures.items():
        info = {"run_id": "a", "step": step, "loss_dict": {"loss": loss, "accuracy": accuracy}}
        info["recipe"] = {"train_conf": {"monitor": "accuracy", "monitor_mode": "max"}}
        weights = {"w": torch.tensor(10.0**step)}
        write_weights(tmp_path / f"epoch_{step}_whole.pt", weights, info | {"identity": {"cv_data": cv}})
    assert averaged(tmp_path, "--num=2", "--val_best")["w"] == (100 + 10_000) / 2
    with pytest.raises(UsageError, match="holds 3 scored"):
        averaged(tmp_path, "--num=4", "--val_best")
    assert resolved(tmp_path).name == "epoch_2_whole.pt"


def test_the_starting_weights_may_be_the_best(speech_run, tmp_path):
    folder = speech_run.copy(tmp_path / "run")
    edit(folder / "best.pt", step=0, epoch=0, loss_dict={"loss": 0.01})
    assert resolved(folder) == folder / "best.pt"
    torch.testing.assert_close(averaged(folder, "--num=1", "--val_best"), torch.load(folder / "best.pt"))
    assert scored(tmp_path, folder / "best.pt", speech_run.cv)[0]["step"] == 0


def test_losses_are_put_on_one_scale_or_not_ranked(speech_run, regression_run, tmp_path):
    best = speech_run.folder / "best.pt"
    with pytest.raises(UsageError, match="kind of model, so their loss cannot be compared.*--rank_by"):
        scored(tmp_path, best, speech_run.cv, "--checkpoint", regression_run.folder / "best.pt")
    for suffix in (".pt", ".yaml"):
        shutil.copy(best.with_suffix(suffix), tmp_path)
    info, copy = read_info(best), tmp_path / "best.pt"
    info["recipe"]["model"]["prior_weight"] = 0.01
    edit(copy, recipe=info["recipe"])
    one, other = scored(tmp_path, best, speech_run.cv, "--checkpoint", copy)
    assert one["loss_dict"] == pytest.approx(other["loss_dict"])
    info["mel_statistics"]["mean"][0] += 1
    edit(copy, mel_statistics=info["mel_statistics"])
    with pytest.raises(UsageError, match="mel statistics"):
        scored(tmp_path, best, speech_run.cv, "--checkpoint", copy)
