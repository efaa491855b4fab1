"""The CUDA path. It is held against the CPU path, which the other tests hold against the definition."""

import pytest
import torch

from lockstep.executor import ExecutorError, Hook
from tests.executor import toy
from tests.launch import launch

pytestmark = pytest.mark.gpu

EXACT = {"model": {"noisy": False}, "tf32": False, "batches_per_step": 3}


def train(folder, options):
    return toy.train(folder, **{**EXACT, "device": "cuda", **options})


def assert_close_to_cpu(found, **options):
    torch.testing.assert_close(found, toy.train(**EXACT, **options), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("fsdp", [False, True])
def test_nccl_ranks_join_save_and_resume(tmp_path, fsdp):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    launch(train, 2, tmp_path, {"fsdp": fsdp, "max_steps": 5})
    assert_close_to_cpu(launch(train, 2, tmp_path, {"fsdp": fsdp}).results[0])


def test_two_gloo_ranks_share_one_gpu(tmp_path):
    assert_close_to_cpu(launch(train, 2, tmp_path, {"device": "cuda:0", "dist_backend": "gloo"}).results[0])


def test_one_gpu_resumes_on_a_cpu(tmp_path):
    train(tmp_path, {"max_steps": 5})
    assert_close_to_cpu(train(tmp_path, {"device": "cpu"}))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_no_step_between_log_points_waits_for_the_device(precision):
    class Forbid(Hook):
        def on_step_end(self, executor):
            torch.cuda.set_sync_debug_mode("error" if 2 <= executor.step < 8 else "default")

    class Quiet(toy.Net):
        def forward(self, batch, device):
            return super().forward({key: batch[key].to(device, non_blocking=True) for key in "xy"}, device)

    batches = [{key: toy.make_batch(n)[key].pin_memory() for key in "xy"} for n in range(20)]
    options = {"precision": precision, "ema_decay": 0.9, "accum_grad": 2, "log_interval": 100, "max_epoch": 1}
    executor = toy.build(model=Quiet(norm=True), device="cuda", hooks=[Forbid()], **options)
    try:
        executor.fit(batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert executor.step == 10


def test_a_nonfinite_streak_is_noticed_before_the_save(tmp_path):
    batches = [toy.make_batch(n) | {"y": torch.tensor(torch.nan)} for n in range(4)]
    with pytest.raises(ExecutorError, match="utt2_0.*3 in a row"):
        toy.build(tmp_path, device="cuda", log_interval=100, max_nonfinite=3, save_per_step=4).fit(batches)
    assert not list(tmp_path.glob("*.pt"))
