"""A monitored figure that comes from a judge, and is noisy."""

import logging

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lockstep.executor import Executor, ExecutorConfig
from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.executor.contest import Standing, noise_of, ordered
from lockstep.executor.hooks import Judge
from lockstep.tools.core.runs import best_in, cv_order, newest_run
from tests.executor import toy

#: By step: the CV loss, and the figure. Two figures are told apart from a distance of about 0.13.
SCRIPT = {0: (0.5, 0.9), 2: (0.6, 0.30), 4: (0.8, 0.25), 6: (0.55, 0.34), 8: (0.4, 0.43), 10: (0.3, 0.6)}


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def forward(self, batch, device):
        self.steps += self.training
        return {"loss": 0 * self.weight + SCRIPT.get(int(self.steps), [0.01])[0]}


class ScriptedJudge(Judge):
    interval, terms = 2, "a"

    def __init__(self, signal_at=None):
        self.signal_at, self.steps = signal_at, []

    def samples(self, executor, interrupted):
        self.steps.append(step := executor.step)
        if step == self.signal_at:
            toy.terminate()
        noise = torch.eye(12)[step] - 1 / 12
        return (SCRIPT.get(step, (0, 0.0))[1] + noise.double() / 2).tolist()


def fit(folder, judge, plateau=False, **options):
    model = Scripted()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=0) if plateau else None
    settings = {"max_steps": 10, "save_per_step": 1, "cv_at_start": True, "monitor": "wer", "device": "cpu"}
    config = ExecutorConfig(model_dir=folder, **settings | options)
    executor = Executor(model, optimizer, scheduler, config, hooks=[judge])
    executor.fit(toy.Dealt(99), toy.cv_batches(1))
    return executor


def test_the_noise_is_that_of_a_paired_t_test():
    stats, draw = pytest.importorskip("scipy.stats"), torch.Generator().manual_seed(0)
    for count in (2, 3, 4, 5, 8, 32, 500):
        own, other = torch.rand(2, count, generator=draw).tolist()
        low, high = stats.ttest_rel(own, other).confidence_interval()
        assert noise_of(own, other) == pytest.approx((high - low) / 2, rel=3e-3)


def test_exact_figures_and_missing_ones_are_simply_sorted():
    assert ordered({"none": Standing(), "b": Standing(2.0), "a": Standing(1.0)}) == ["a", "b", "none"]
    assert not Standing(1.0).beats(Standing(1.0), Standing()) and not Standing().beats(Standing(), Standing())


def test_the_loss_decides_within_the_noise_and_cannot_creep_out_of_it(tmp_path, caplog):
    """4 has the best figure, and 6 the lowest loss near it. 8 is near 6, but not near 4."""
    with caplog.at_level(logging.INFO, "lockstep"):
        fit(tmp_path, judge := ScriptedJudge(), keep_best=2)
    assert judge.steps == list(SCRIPT) == [step for step, _ in toy.metrics(tmp_path, "CV/wer")]
    assert read_info(best_in(tmp_path))["step"] == read_info(tmp_path / "best.pt")["step"] == 6
    infos = newest_run(tmp_path)
    assert list(dict.fromkeys(infos[path]["step"] for path in cv_order(infos))) == [6, 2, 10]
    assert {info["step"] for info in infos.values()} == {2, 6, 10}
    assert "wer of steps 2, 4, 6 is not told apart, so the loss has decided" in caplog.text


def test_a_signal_in_a_round_leaves_no_trace_and_the_resumed_run_chooses_alike(tmp_path):
    options = {"plateau": True, "early_stop_patience": 2, "max_steps": 99}
    straight = fit(tmp_path / "a", ScriptedJudge(), **options)
    assert (straight.step, straight.optimizer.param_groups[0]["lr"]) == (10, 0.5**3)  # Steps 4, 8 and 10.
    assert fit(tmp_path / "b", ScriptedJudge(signal_at=8), **options).stop_reason == "a signal"
    assert toy.metrics(tmp_path / "b", "CV/loss")[-1][0] == 7
    resumed = fit(tmp_path / "b", judge := ScriptedJudge(), **options)
    assert judge.steps == [8, 10] and resumed.optimizer.param_groups[0]["lr"] == 0.5**3
    assert read_info(tmp_path / "b/best.pt")["step"] == 6


def test_the_last_step_is_judged_and_other_terms_start_anew(tmp_path):
    fit(tmp_path, judge := ScriptedJudge(), max_steps=3)
    assert judge.steps == [0, 2, 3] and [step for step, _ in toy.metrics(tmp_path, "CV/loss")] == [0, 1, 2, 3]
    for name in ("best.pt", "epoch_0_step_3.pt"):
        assert read_info(tmp_path / name)["loss_dict"] == pytest.approx({"loss": 0.01, "wer": 0}, abs=1e-6)
    judge.terms = "b"
    fit(tmp_path, judge, max_steps=4)
    assert read_info(tmp_path / "best.pt")["step"] == read_info(best_in(tmp_path))["step"] == 4
