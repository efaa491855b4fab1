"""A broken run, taken up again, is the unbroken run."""

import os
import signal

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.optim import lr_scheduler

from lockstep.executor import Executor, ExecutorConfig, ExecutorError, Hook
from lockstep.executor.checkpoint.weights_files import read_info
from tests.executor import toy
from tests.launch import launch


class Counter(Hook):
    steps = 0

    def on_step_end(self, executor):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def crash(executor):
    executor._checkpoints.writer.wait()
    if executor.writer is not None:
        executor.writer.flush()
    os.kill(os.getpid(), signal.SIGKILL)


def run(folder, loader, options, stop_at=None, stop=toy.terminate):
    counter = Counter()
    hooks = [counter, toy.At(stop_at, stop, on_rank=None if stop is crash else toy.world_size() - 1)]
    executor = toy.build(folder, **{"model": {"norm": True}, "hooks": hooks, "ema_decay": 0.9, **options})
    loader = toy.Dealt(23) if loader == "seeking" else toy.data_loader(loader)
    executor.fit(loader, toy.cv_batches())
    return {**toy.snapshot(executor), "hook": torch.tensor(counter.steps)}, getattr(loader, "made", None)


def events(folder, tag):
    files = sorted((folder / "tensorboard").iterdir(), key=lambda path: path.stat().st_mtime_ns)
    loaded = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    return sorted(event.step for event in loaded for value in event.summary.value if value.tag == tag)


@pytest.mark.parametrize(
    ("world", "loader", "options"),
    [
        (1, "seeking", {"precision": "fp16"}),
        (3, "seeking", {"accum_grad": 2}),
        (2, 0, {"fused": False}),
        (2, 1, {"accum_grad": 2}),
        (2, "seeking", {"fsdp": True, "batches_per_step": 3}),
    ],
)
def test_bit_for_bit_after_a_signal_and_a_kill(tmp_path, world, loader, options):
    options = {"save_per_step": 3, **options}
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    expected = launch(run, world, whole, loader, options).results[0][0]
    assert launch(run, world, broken, loader, options, 2).results[0][0]["counters"][0] == 2
    assert toy.status(broken)["state"] == "stopped"
    launch(run, world, broken, loader, options, 11, crash, check=False)
    for found, _ in launch(run, world, broken, loader, options).results:
        toy.assert_identical(found, expected)
    for name in ("best.pt", "epoch_2_whole_ema.pt"):
        toy.assert_identical(torch.load(broken / name), torch.load(whole / name))
    for tag in ("TRAIN/loss", "CV/loss"):
        assert toy.metrics(broken, tag) == toy.metrics(whole, tag)
        assert events(broken, tag) == [step for step, _ in toy.metrics(whole, tag)]


def test_skipped_batches_are_not_made(tmp_path):
    run(tmp_path, "seeking", {"max_epoch": 1}, 20)
    assert run(tmp_path, "seeking", {"max_epoch": 1})[1] == [(0, 20), (0, 21), (0, 22)]


@pytest.mark.parametrize("fsdp", [(False, False, False), (True, False, True), (True, True, False)])
def test_another_world_size_goes_on_from_the_same_place(tmp_path, fsdp):
    options = {"batches_per_step": 4, "model": {}}
    expected, _ = run(None, "seeking", options)
    made = []
    for world, stop_at, sharded in zip((3, 2, 4), (2, 4, None), fsdp, strict=True):
        outcome = launch(run, world, tmp_path, "seeking", {**options, "fsdp": sharded}, stop_at)
        made.append(sorted(batch for _, batches in outcome.results for batch in batches))
        assert "A step took" not in outcome.log
    assert [batches[0] for batches in made] == [(0, 0), (0, 8), (0, 16)]
    torch.testing.assert_close(outcome.results[0][0], expected, rtol=1e-4, atol=1e-5)


def test_accum_grad_keeps_its_step_on_fewer_ranks(tmp_path):
    options = {"accum_grad": 2, "model": {}}
    launch(run, 2, tmp_path, "seeking", options, 2)
    resumed, expected = (
        run(tmp_path, "seeking", options)[0],
        run(None, "seeking", options | {"accum_grad": 4})[0],
    )
    torch.testing.assert_close(resumed, expected, rtol=1e-4, atol=1e-5)


def test_a_new_plan_goes_on_from_the_same_share(tmp_path, caplog):
    toy.train(tmp_path, batches=10, max_steps=4)
    loader = toy.Dealt(20, plan="smaller batches")
    toy.build(tmp_path, max_epoch=1).fit(loader)
    assert loader.made[0] == (0, 8) and "cut differently" in caplog.text


@pytest.mark.parametrize("options", [{"save_per_step": 4, "max_steps": 4}, {"cv_per_step": 4}, {}])
def test_a_signal_during_cv_does_not_wait_for_it(tmp_path, options):
    seen = []

    def interrupted():
        for batch in toy.cv_batches():
            seen.append(batch)
            toy.terminate()
            yield batch

    counter = Counter()
    toy.build(tmp_path / "broken", hooks=[counter], **options).fit(toy.Dealt(11), interrupted())
    assert len(seen) == 1 and toy.status(tmp_path / "broken")["state"] == "stopped"
    resumed = toy.train(tmp_path / "broken", hooks=[counter], **options)
    toy.assert_identical(resumed, toy.train(tmp_path / "whole", **options))
    assert toy.metrics(tmp_path / "broken", "CV/loss") == toy.metrics(tmp_path / "whole", "CV/loss")
    assert counter.steps == resumed["counters"][0]


def test_a_finished_run_stays_as_it_is_until_its_limit_is_raised(tmp_path):
    for limit in ({"max_steps": 5}, {"max_epoch": 1}):
        first = toy.train(tmp_path, **limit)
        written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.pt")}
        toy.assert_identical(toy.train(tmp_path, **limit), first)
        assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.pt")} == written
    toy.assert_identical(toy.train(tmp_path), toy.train())


def test_a_new_learning_rate_is_applied(tmp_path, caplog):
    toy.train(tmp_path, max_epoch=1)
    toy.train(tmp_path, max_epoch=2, lr=0.5, grad_clip=2.0)
    assert dict(toy.metrics(tmp_path, "TRAIN/lr"))[12] == pytest.approx(0.5 * (3 / 12) ** 0.5)
    assert "optimizer lr: 0.01 -> 0.5" in caplog.text and "grad_clip: 1.0 -> 2.0" in caplog.text


def test_new_settings_reach_any_torch_scheduler(tmp_path):
    def fit(lr, horizon, steps):
        model = toy.Net()
        optimizer = torch.optim.SGD(model.parameters(), lr)
        config = ExecutorConfig(model_dir=tmp_path, max_steps=steps, device="cpu")
        Executor(
            model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, horizon), config
        ).fit(toy.Dealt(9))
        return optimizer.param_groups[0]["lr"]

    assert fit(0.08, 2, 2) == pytest.approx(0)
    assert fit(0.16, 12, 4) == pytest.approx(0.12)
    assert fit(0.16, 12, 6) == pytest.approx(0.08)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"width": 9}}, r"blocks.0.weight is \(8, 4\) there and \(9, 4\) here"),
        ({"model": {"norm": True}}, "missing there: norm.weight"),
        ({"identity": {"corpus": {"utterances": 6}}}, "corpus.utterances: 5 -> 6"),
        ({"seed": 1}, "seed: 0 -> 1"),
        ({"optim": "adam"}, "was AdamW and is now Adam"),
        ({"keep_states": 0}, "has a state"),
    ],
)
def test_another_run_is_refused_and_nothing_is_touched(tmp_path, change, message):
    toy.train(tmp_path, max_epoch=1, identity={"corpus": {"utterances": 5}})
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(ExecutorError, match=message):
        toy.train(tmp_path, **change)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("given", ["", "state", "state/000001_step_7", "epoch_0_step_7.pt"])
def test_checkpoint_continues_from_a_state(tmp_path, given):
    toy.train(tmp_path / "a", max_steps=7)
    toy.assert_identical(toy.train(tmp_path / "b", checkpoint=tmp_path / "a" / given), toy.train())


def test_checkpoint_continues_from_weights_alone(tmp_path, caplog):
    toy.train(tmp_path / "a", save_per_step=3)
    loader, executor = toy.Dealt(11), toy.build(checkpoint=tmp_path / "a/epoch_1_step_15.pt")
    executor.fit(loader)
    assert loader.made[0] == (1, 4) and executor.step == 33 and "moments start anew" in caplog.text


def test_checkpoint_takes_cosyvoice_files_and_init_from_only_their_weights(tmp_path):
    weights = toy.Net().state_dict()
    torch.save({**weights, "step": 47, "epoch": 1}, tmp_path / "cosy.pt")
    (tmp_path / "cosy.yaml").write_text("llm: !!python/object/apply:os.getcwd []\n")
    for flag, expected in (("checkpoint", (47, 2, 0.01 / 4)), ("init_from", (0, 0, 0.01 / 3))):
        executor = toy.build(**{flag: tmp_path / "cosy.pt"})
        executor.resume()
        toy.assert_identical(executor.model.state_dict(), weights)
        assert (executor.step, executor.epoch, executor.optimizer.param_groups[0]["lr"]) == pytest.approx(
            expected
        )


@pytest.mark.parametrize("flag", ["checkpoint", "init_from"])
def test_an_earlier_file_of_the_run_is_no_start_for_its_folder(tmp_path, flag):
    toy.train(tmp_path, max_epoch=2)
    with pytest.raises(ExecutorError, match=f"began from scratch .* leave --{flag} out"):
        toy.train(tmp_path, **{flag: tmp_path / "epoch_0_whole.pt"})
    toy.assert_identical(toy.train(tmp_path, checkpoint=tmp_path / "epoch_1_whole.pt"), toy.train())


@pytest.mark.parametrize("flag", ["checkpoint", "init_from"])
def test_bad_weights_files(tmp_path, flag):
    torch.save({**toy.Net().state_dict(), "extra": torch.ones(1)}, tmp_path / "extra.pt")
    torch.save(toy.Net(), tmp_path / "object.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "extra.pt").read_bytes()[:500])
    messages = {
        "none": "no checkpoint",
        "extra": "unknown here: extra",
        "object": "never loaded",
        "cut": "cut off",
    }
    for name, message in messages.items():
        with pytest.raises(ExecutorError, match=message):
            toy.train(**{flag: tmp_path / f"{name}.pt"})


def test_a_renamed_hook_does_not_lose_its_state_in_silence(tmp_path, caplog):
    class Renamed(Counter):
        pass

    toy.train(tmp_path, hooks=[Counter()], max_steps=3)
    with pytest.raises(ExecutorError, match='give it state_key = "Counter"'):
        toy.train(tmp_path, hooks=[Renamed()])
    Renamed.state_key = "Counter"
    toy.train(tmp_path, hooks=[hook := Renamed()], max_steps=5)
    assert hook.steps == 5
    Renamed.state_key = None
    toy.train(tmp_path, hooks=[hook := Renamed()], max_steps=6, allow_changed=["hooks"])
    assert hook.steps == 1 and "Dropping the stored state of the hook Counter" in caplog.text


SCHEDULERS = {
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, factor=0.5, patience=0, threshold=0.9),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=12),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, step_size_up=2, mode="triangular2"),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3, 2),
    "milestones": lambda o: lr_scheduler.MultiStepLR(o, [2, 8]),
    "multiplied": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: np.float64(0.9)),
    "swa": lambda o: torch.optim.swa_utils.SWALR(o, 0.01, anneal_epochs=9),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [7]
    ),
    "two": lambda o: [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.9)],
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_torchs_schedulers_resume(tmp_path, name):
    def rates(folder, limit=None):
        model = toy.Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        config = ExecutorConfig(
            model_dir=folder, max_epoch=4, max_steps=limit, log_interval=1, loggers=["jsonl"], device="cpu"
        )
        Executor(model, optimizer, SCHEDULERS[name](optimizer), config).fit(toy.Dealt(3), toy.cv_batches())
        return [rate for _, rate in toy.metrics(folder, "TRAIN/lr")]

    rates(tmp_path / "broken", 6)
    expected = rates(tmp_path / "whole")
    assert rates(tmp_path / "broken") == expected and len(set(expected)) > 2
    assert name != "plateau" or expected == [0.1] * 6 + [0.05] * 3 + [0.025] * 3


def test_changed_cv_data_can_be_allowed_and_then_starts_the_comparison_anew(tmp_path):
    def train(version, spoilt, **options):
        executor = toy.build(tmp_path, identity={"cv_data": version}, early_stop_patience=1, **options)
        executor.fit(toy.Dealt(11), [batch | {"y": batch["y"] + spoilt} for batch in toy.cv_batches()])
        return executor

    train(1, 0, max_epoch=1)
    with pytest.raises(ExecutorError, match=r"cv_data: 1 -> 2.*allow_changed=\[cv_data\]"):
        train(2, 5)
    assert train(2, 5, max_epoch=2, allow_changed=["cv_data"]).stop_reason is None
    assert read_info(tmp_path / "best.pt")["step"] == 22
