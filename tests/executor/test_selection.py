"""The choice of the best checkpoint, by a noisy metric that comes from an evaluator."""

import logging

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lockstep.executor import Executor, ExecutorConfig
from lockstep.executor.checkpoint.selection import Result, margin_of_error, ranked, ranked_files
from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.executor.hooks import Evaluator
from lockstep.tools.core.runs import best_in, newest_run
from tests.executor import toy

#: By step: the CV loss, and the metric. Two metrics differ significantly from a distance of about 0.13.
SCRIPT = {0: (0.5, 0.9), 2: (0.6, 0.30), 4: (0.8, 0.25), 6: (0.55, 0.34), 8: (0.4, 0.43), 10: (0.3, 0.6)}


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def forward(self, batch, device):
        self.steps += self.training
        return {"loss": 0 * self.weight + SCRIPT.get(int(self.steps), [0.01])[0]}


class ScriptedEvaluator(Evaluator):
    interval, config = 2, "a"

    def __init__(self, signal_at=None):
        self.signal_at, self.steps = signal_at, []

    def samples(self, executor, interrupted):
        self.steps.append(step := executor.step)
        if step == self.signal_at:
            toy.terminate()
        noise = torch.eye(12)[step] - 1 / 12
        return (SCRIPT.get(step, (0, 0.0))[1] + noise.double() / 2).tolist()


def fit(folder, evaluator, plateau=False, **options):
    model = Scripted()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=0) if plateau else None
    settings = {"max_steps": 10, "save_per_step": 1, "cv_at_start": True, "monitor": "wer", "device": "cpu"}
    config = ExecutorConfig(model_dir=folder, **settings | options)
    executor = Executor(model, optimizer, scheduler, config, hooks=[evaluator])
    executor.fit(toy.Dealt(99), toy.cv_batches(1))
    return executor


def test_the_margin_of_error_is_that_of_a_paired_t_test():
    stats, draw = pytest.importorskip("scipy.stats"), torch.Generator().manual_seed(0)
    for count in (2, 3, 4, 5, 8, 32, 500):
        own, other = torch.rand(2, count, generator=draw).tolist()
        low, high = stats.ttest_rel(own, other).confidence_interval()
        assert margin_of_error(own, other) == pytest.approx((high - low) / 2, rel=3e-3)


def test_exact_metrics_and_missing_ones_are_simply_sorted():
    assert ranked({"none": Result(), "b": Result(2.0), "a": Result(1.0)}) == ["a", "b", "none"]
    assert not Result(1.0).beats(Result(1.0)) and not Result().beats(Result())


def test_an_erratic_result_does_not_win_over_one_that_is_better_in_both():
    start, steady = Result(0.1, 1.0, [0.1] * 8), Result(0.2, 0.7, [0.19, 0.21] * 4)
    erratic = Result(0.25, 0.8, [1.0, 0, 0, 0] * 2)
    assert steady.is_worse(start) and not erratic.is_worse(start)
    assert steady.beats(erratic, [start]) and not erratic.beats(steady, [start])
    results = {"start": start, "erratic": erratic, "steady": steady}
    assert ranked(results) == ["steady", "erratic", "start"]
    assert ranked(results, strict=True) == ["start", "steady", "erratic"]


def test_the_loss_decides_within_the_noise_and_cannot_creep_out_of_it(tmp_path, caplog):
    """4 has the best metric, and 6 the lowest loss near it. 8 is near 6, but not near 4."""
    with caplog.at_level(logging.INFO, "lockstep"):
        fit(tmp_path, evaluator := ScriptedEvaluator(), keep_best=2)
    assert evaluator.steps == list(SCRIPT) == [step for step, _ in toy.metrics(tmp_path, "CV/wer")]
    assert read_info(best_in(tmp_path))["step"] == read_info(tmp_path / "best.pt")["step"] == 6
    infos = newest_run(tmp_path)
    assert list(dict.fromkeys(infos[path]["step"] for path in ranked_files(infos))) == [6, 2, 10]
    assert {info["step"] for info in infos.values()} == {2, 6, 10}
    assert "wer of steps 2, 4, 6 shows no significant difference, so the loss has decided" in caplog.text


def test_a_signal_in_a_round_leaves_no_trace_and_the_resumed_run_chooses_alike(tmp_path):
    options = {"plateau": True, "early_stop_patience": 2, "max_steps": 99}
    straight = fit(tmp_path / "a", ScriptedEvaluator(), **options)
    assert (straight.step, straight.optimizer.param_groups[0]["lr"]) == (10, 0.5**3)  # Steps 4, 8 and 10.
    assert fit(tmp_path / "b", ScriptedEvaluator(signal_at=8), **options).stop_reason == "a signal"
    assert toy.metrics(tmp_path / "b", "CV/loss")[-1][0] == 7
    resumed = fit(tmp_path / "b", evaluator := ScriptedEvaluator(), **options)
    assert evaluator.steps == [8, 10] and resumed.optimizer.param_groups[0]["lr"] == 0.5**3
    assert read_info(tmp_path / "b/best.pt")["step"] == 6


class FewErrors(ScriptedEvaluator):
    """By step, so many of eight samples have an error. Up to three do not differ significantly from none."""

    def __init__(self, errors, flawless):
        super().__init__()
        self.errors, self.flawless = errors, flawless

    def samples(self, executor, interrupted):
        self.steps.append(executor.step)
        return [float(number < self.errors.get(executor.step, 0)) for number in range(8)]


@pytest.mark.parametrize(
    ("errors", "options", "evaluated", "best"),
    [
        ({0: 3}, {}, [0, 8, 10], 10),
        ({0: 4}, {"max_steps": 6}, [0, 2, 6], 6),  # Step 2 wins in spite of its loss.
        ({0: 3, 8: 8}, {"max_steps": 8}, [0, 8], 0),
        ({0: 3}, {"early_stop_patience": 2}, [0], 0),
        ({0: 3}, {"max_steps": 6, "ema_decay": 0.5}, [0, 0], 0),
    ],
)
def test_leaving_out_the_rounds_that_cannot_win_changes_nothing_else(
    tmp_path, errors, options, evaluated, best
):
    whole = fit(tmp_path / "whole", FewErrors(errors, None), plateau=True, **options)
    short = fit(tmp_path / "short", evaluator := FewErrors(errors, 0.0), plateau=True, **options)
    assert evaluator.steps == evaluated
    assert (short.step, short.optimizer.param_groups[0]["lr"]) == (
        whole.step,
        whole.optimizer.param_groups[0]["lr"],
    )
    assert [read_info(best_in(tmp_path / name))["step"] for name in ("whole", "short")] == [best, best]


def test_a_resumed_run_leaves_out_the_same_rounds_and_keeps_none_of_their_files(tmp_path):
    fit(tmp_path, FewErrors({}, 0.0), max_steps=1, keep_best=1)  # The odd steps have the lowest loss.
    fit(tmp_path, evaluator := FewErrors({}, 0.0), max_steps=6, keep_best=1)
    assert evaluator.steps == [] and {info["step"] for info in newest_run(tmp_path).values()} == {1, 6}


def test_a_last_step_that_cannot_win_is_left_out_after_its_cv(tmp_path, monkeypatch):
    monkeypatch.setitem(SCRIPT, 1, (0.7, 0))
    fit(tmp_path, evaluator := FewErrors({}, 0.0), max_steps=1)
    assert evaluator.steps == [0] and read_info(best_in(tmp_path))["step"] == 0


def test_the_last_step_is_evaluated_and_another_config_starts_anew(tmp_path, caplog):
    fit(tmp_path, evaluator := ScriptedEvaluator(), max_steps=3)
    assert evaluator.steps == [0, 2, 3] and [step for step, _ in toy.metrics(tmp_path, "CV/loss")] == [
        0,
        1,
        2,
        3,
    ]
    for name in ("best.pt", "epoch_0_step_3.pt"):
        assert read_info(tmp_path / name)["loss_dict"] == pytest.approx({"loss": 0.01, "wer": 0}, abs=1e-6)
    evaluator.config = "b"
    fit(tmp_path, evaluator, max_steps=4)
    assert "the choice of the best weights starts anew" in caplog.text
    assert len(list(tmp_path.glob("earlier/*/best.pt"))) == 1
    assert read_info(tmp_path / "best.pt")["step"] == read_info(best_in(tmp_path))["step"] == 4
