"""tools/average.py."""

import json

import pytest
import torch

from lockstep.executor.checkpoint.weights_files import read_info, write_weights
from lockstep.tools import average, synthesize
from lockstep.tools.core.errors import UsageError
from tests.tools import runs
from tests.tools.test_score import scored

STEPS = {"epoch_0_step_9": 9, "epoch_0_whole": 10, "epoch_0_step_10": 10, "epoch_1_step_100": 100}
STEPS |= {"epoch_1_step_20": 20, "best": 5}
LOSSES = {5: 0.1, 9: 0.3, 10: 0.2, 20: float("nan")}


@pytest.fixture
def folder(tmp_path):
    """Each weight is the file's step, or its negative for EMA."""
    for name, step in STEPS.items():
        for suffix, value in (("", step), ("_ema", -step)):
            weights = {"w": torch.full((2,), float(value)), "half": torch.tensor(60000.0).half()}
            weights |= {"count": torch.tensor(2**53 + step), "mask": torch.tensor([step == 100])}
            losses = {"loss": LOSSES[step]} if step in LOSSES else {}
            info = {"run_id": "a", "step": step, "ema": bool(suffix), "loss_dict": losses}
            write_weights(tmp_path / f"{name}{suffix}.pt", weights, info)
    return tmp_path


def averaged(folder, *more, name="average.pt"):
    average.main(["--src_path", str(folder), "--dst_model", str(folder / name), *map(str, more)])
    return torch.load(folder / name)


@pytest.mark.parametrize(
    ("more", "steps"),
    [([], [10, 20, 100]), (["--val_best"], [5, 9, 10]), (["--ema"], [-10, -20, -100])],
)
def test_which_are_taken(folder, more, steps):
    for _ in range(2):  # The first average is no candidate for the second.
        assert averaged(folder, "--num=3", *more)["w"].tolist() == pytest.approx([sum(steps) / 3] * 2)
    assert [each["step"] for each in read_info(folder / "average.pt")["averaged"]] == list(map(abs, steps))


def test_integers_come_from_the_last_and_types_are_kept(folder):
    weights = averaged(folder, "--num=4")
    assert (weights["count"].item(), weights["mask"].tolist(), weights["half"].item()) == (
        2**53 + 100,
        [True],
        6e4,
    )
    assert [value.dtype for value in weights.values()] == [torch.float32, torch.half, torch.long, torch.bool]


def test_a_ranking_from_scoring_decides(folder):
    names = ["epoch_0_step_3", "epoch_1_step_100", "epoch_0_step_9", "epoch_0_whole"]
    rows = [
        {"format_version": 1, "checkpoint": f"moved/{name}.pt", "step": STEPS.get(name, 3), "rank": rank}
        for rank, name in enumerate(names, 1)
    ]
    (folder / "s.json").write_text(json.dumps(rows))
    assert averaged(folder, "--num=2", "--scores", folder / "s.json")["w"][0] == 54.5


def test_mistakes(folder):
    with pytest.raises(UsageError, match="holds 4 checkpoints"):
        averaged(folder, "--num=5")
    with pytest.raises(UsageError, match="holds 3 scored"):
        averaged(folder, "--num=4", "--val_best")
    with pytest.raises(UsageError, match="training writes"):
        averaged(folder, "--num=2", name="best.pt")
    (folder / "recipe.yaml").write_text("model: {}")
    with pytest.raises(UsageError, match="recipe.yaml exists"):
        averaged(folder, "--num=2", name="recipe.pt")
    torch.save({"w": torch.zeros(1)}, folder / "epoch_1_step_20.pt")
    with pytest.raises(UsageError, match="differ in count"):
        averaged(folder, "--num=2")
    assert not (folder / "average.pt").exists()


def test_the_other_tools_accept_the_average(speech_run, tmp_path):
    folder = speech_run.copy(tmp_path / "run")
    weights, path = averaged(folder, "--num=2", "--val_best"), folder / "average.pt"
    first, second = (torch.load(folder / each["checkpoint"]) for each in read_info(path)["averaged"])
    torch.testing.assert_close(weights, {name: (first[name] + second[name]) / 2 for name in first})
    assert str(path) in [row["checkpoint"] for row in scored(tmp_path, folder, speech_run.cv)]
    words = [
        "--checkpoint",
        path,
        "--text",
        "good",
        "--prompt",
        speech_run.prompt,
        "--out",
        tmp_path / "a.wav",
    ]
    synthesize.main(list(map(str, words)))
    runs.fit(speech_run.words, tmp_path / "next", "--init_from", path, "train_conf.max_steps=1")
    assert (tmp_path / "a.wav").exists() and read_info(tmp_path / "next" / "best.pt")["step"] == 1
