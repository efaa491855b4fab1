"""Checkpoints are whole, written in the background, and deleted only when asked."""

import json
import os
import resource
import signal
import threading

import numpy as np
import pytest
import torch

from lockstep.executor import ExecutorError, Hook, files
from tests.executor import toy
from tests.launch import launch


def states(folder):
    return sorted(path.name for path in (folder / "state").iterdir())


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: flip_a_bit(state / "part_0.pt"),
        lambda state: os.truncate(state / "part_0.pt", 100),
        lambda state: (state / "part_0.pt").unlink(),
        lambda state: (state / "part_0.json").write_text("{"),
        lambda state: (state / "part_0.json").unlink(),
    ],
)
def test_a_damaged_state_falls_back_to_the_one_before(tmp_path, damage, caplog):
    toy.train(tmp_path, max_epoch=2)
    damage(tmp_path / "state/000002_step_22")
    toy.assert_identical(toy.train(tmp_path), toy.train())
    assert "Passing over" in caplog.text and "000002_step_22" in caplog.text
    assert [step for step, _ in toy.metrics(tmp_path, "CV/loss")] == [11, 22, 33]


def test_with_every_state_damaged_the_run_does_not_start_over(tmp_path):
    toy.train(tmp_path, max_epoch=1)
    flip_a_bit(tmp_path / "state/000001_step_11/part_0.pt")
    with pytest.raises(ExecutorError, match="Every state"):
        toy.train(tmp_path)


def test_a_newer_format_is_refused(tmp_path):
    toy.train(tmp_path, max_epoch=1)
    manifest = tmp_path / "state/000001_step_11/part_0.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 2}))
    with pytest.raises(ExecutorError, match="format version 2"):
        toy.train(tmp_path)


def test_training_goes_on_while_a_save_is_written(tmp_path, monkeypatch):
    moved_on, synced, fsync = threading.Event(), [], os.fsync

    def slow_fsync(descriptor):
        synced.append((moved_on.wait(20), os.readlink(f"/proc/self/fd/{descriptor}")))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", slow_fsync)
    toy.train(tmp_path, max_steps=7, save_per_step=4, hooks=[toy.At(6, lambda _: moved_on.set())])
    assert all(in_time for in_time, _ in synced)
    assert {f"{tmp_path}/.epoch_0_step_4.pt{files.PARTIAL}", str(tmp_path)} <= {path for _, path in synced}
    saved, expected = torch.load(tmp_path / "epoch_0_step_4.pt"), toy.train(max_steps=4)
    toy.assert_identical(saved, {key: expected[key] for key in saved})


def fill_the_disk(folder):
    def limit(executor):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        executor._keeper.saver.wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    toy.train(folder, model={"width": 5000}, hooks=[toy.At(14, limit)])


def test_a_full_disk_leaves_the_older_checkpoints_whole(tmp_path):
    outcome = launch(fill_the_disk, 2, tmp_path, check=False)
    assert outcome.codes == [1, 1] and all("the disk is full" in log for log in outcome.logs)
    assert states(tmp_path) == ["000001_step_6", "000002_step_12"]
    assert not list(tmp_path.rglob(f"*{files.PARTIAL}")) and not (tmp_path / "epoch_2_whole.yaml").exists()
    assert all(torch.load(path) for path in tmp_path.glob("*.pt"))
    assert toy.status(tmp_path)["state"] == "failed"
    assert toy.train(tmp_path, model={"width": 5000}, batches_per_step=2)["counters"][0] == 18


def test_the_clock_saves_state_without_cv(tmp_path, monkeypatch):
    monkeypatch.setattr("lockstep.executor.distributed.signals.FILE_POLL_SECONDS", 0)
    toy.train(tmp_path, batches=4, max_epoch=1, state_minutes=1e-9, keep_states=3)
    assert [name.split("_")[-1] for name in states(tmp_path)] == ["3", "4", "4"]
    assert len(toy.metrics(tmp_path, "CV/loss")) == 1 and len(list(tmp_path.glob("epoch*.pt"))) == 1


def test_retention_takes_only_files_of_this_run(tmp_path):
    toy.train(tmp_path / "other", batches=1, max_epoch=9)
    (folder := tmp_path / "run").mkdir()
    for suffix in (".pt", ".yaml"):
        (tmp_path / f"other/epoch_8_whole{suffix}").rename(folder / f"epoch_8_whole{suffix}")
    (folder / "epoch_0_whole.pt").write_text("someone's")
    options = {"keep_last": 1, "keep_best": 2, "lr": 0.3, "ema_decay": 0.5}
    toy.train(folder, max_epoch=3, **options)
    toy.train(folder, max_epoch=7, **options)
    losses = [loss for _, loss in toy.metrics(folder, "CV/loss")]
    kept = {6, *np.argsort(losses)[:2]}
    expected = {f"epoch_{epoch}_whole{kind}" for epoch in kept for kind in ("", "_ema")} | {"epoch_8_whole"}
    assert {path.stem for path in folder.glob("epoch*")} == expected
    assert next(folder.glob("earlier/*/epoch_0_whole.pt")).read_text() == "someone's"


def second_job(folder):
    toy.train(folder)


def test_a_second_job_is_refused(tmp_path):
    outcomes = []
    hook = toy.At(2, lambda _: outcomes.append(launch(second_job, 2, tmp_path, check=False)))
    toy.assert_identical(toy.train(tmp_path, hooks=[hook]), toy.train())
    assert outcomes[0].codes == [1, 1]
    assert f"Another job is training in {tmp_path} (process {os.getpid()}" in outcomes[0].log
    launch(second_job, 1, tmp_path)


def test_a_state_that_would_not_open_fails_before_the_first_step(tmp_path):
    class Odd(Hook):
        def state_dict(self):
            return {"array": np.ones(2)}

    executor = toy.build(tmp_path, hooks=[Odd()])
    with pytest.raises(ExecutorError, match="hook Odd"):
        executor.fit(toy.Dealt(3))
    assert executor.step == 0


def test_weights_that_are_not_finite_replace_nothing(tmp_path):
    def spoil(executor):
        executor.model.never.weight.data.fill_(torch.nan)

    with pytest.raises(ExecutorError, match="never.weight is not finite"):
        toy.train(tmp_path, keep_last=1, keep_states=1, hooks=[toy.At(12, spoil)])
    assert states(tmp_path) == ["000001_step_11"]
    assert all(torch.load(path)["never.weight"].isfinite().all() for path in tmp_path.glob("*.pt"))
