"""What `make gpu-check` tries on one GPU. Each also runs on a CPU, so that CI tests the checks."""

import signal
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from lockstep.executor.distributed.ddp import DDPStrategy
from tests.executor import toy
from tests.launch import launch
from tests.tools import runs

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

EXACT = {"model": {"noisy": False}, "tf32": False, "batches_per_step": 3}


def through_a_group_of_one(device):
    """A single process would use no group, so DDP is put in by hand."""
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    with (
        patch("lockstep.executor.core.strategy_for", lambda m, r, **_: DDPStrategy(m.to(r.device), r, m)),
        patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
    ):
        whole = toy.train(device=device, **EXACT)
    reduced_on = {call.args[0].device.type for call in all_reduce.call_args_list}
    return whole, toy.train(device=device, fsdp=True, **EXACT), reduced_on


def test_nccl_at_world_size_1(device):
    whole, sharded, reduced_on = launch(through_a_group_of_one, 1, device).results[0]
    assert reduced_on == {device}
    torch.testing.assert_close([whole, sharded], [toy.train(**EXACT)] * 2, rtol=1e-3, atol=1e-4)


def test_a_kill_and_resume(device, tmp_path):
    words = [*runs.arguments("digits", tmp_path), f"--device={device}", "hooks=[tests.tools.runs:Kill]"]
    settings = "max_steps=5 save_per_step=2 cv_per_step=0 cv_per_epoch=0 tf32=false ema_decay=0.9"
    words += ["listening.utterances=0", *(f"train_conf.{each}" for each in settings.split())]
    launch(runs.fit, 1, words, tmp_path / "whole")
    assert launch(runs.killed_fit, 1, words, tmp_path / "broken", 3, check=False).codes == [-signal.SIGKILL]
    assert "_step_2: step 2" in launch(runs.fit, 1, words, tmp_path / "broken").log
    tolerance = {"rtol": 1e-3, "atol": 1e-4} if device == "cuda" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(
        runs.weights(tmp_path / "broken"), runs.weights(tmp_path / "whole"), **tolerance
    )


def test_a_gan_step(device, tmp_path):
    """Its losses are those of two CPU ranks."""
    words = ["--config=vocos", f"--train_data={runs.kaldi_subset(tmp_path / 'train', 30)}", "mel.preset=8k"]
    words += ["model={width: 16, hidden: 16, layers: 1, periods: [2], spectrum_channels: 2}"]
    words += ["dataset.crop_frames=8", "data.max_frames=32"]
    words += [f"train_conf.{each}" for each in ("max_steps=2", "log_interval=1", "tf32=false")]
    launch(runs.fit, 1, [*words, f"--device={device}"], tmp_path / "one")
    launch(runs.fit, 2, [*words, "--device=cpu"], tmp_path / "two")
    for tag in ("TRAIN/discriminator/loss", "TRAIN/generator/loss", "TRAIN/generator/grad_norm"):
        found, expected = (dict(toy.metrics(tmp_path / name, tag)) for name in ("one", "two"))
        assert len(found) == 2 and found == pytest.approx(expected, rel=1e-2), tag
