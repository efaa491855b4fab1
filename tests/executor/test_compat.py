"""A script written for a CosyVoice-style executor, with only its import changed."""

import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lockstep.executor.compat import Executor
from tests.executor import toy
from tests.launch import launch


class Encoder:
    def fbank(self, waves):
        return waves[:, :4]

    def __call__(self, features):
        return 2 * features


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.out = torch.nn.Linear(4, 1)
        self.register_buffer("gain", torch.ones(1))

    def forward(self, batch, device):
        return {"loss": (self.gain * self.out(batch["embedding"]).squeeze(1) - batch["mel"]).square().mean()}


class Writer(list):
    def add_scalar(self, tag, value, step):
        self.append((tag, step))


def batches(rank):
    made = [toy.make_batch(100 * rank + number) for number in range((3, 8)[rank])]
    return [{"wav_16k": batch["x"], "mel": batch["y"]} for batch in made]


def script(folder):
    model, group, rounds = Model(), None, []
    if toy.world_size() > 1:
        dist.init_process_group("gloo")
        group = dist.new_group(backend="gloo", timeout=timedelta(seconds=1))
        model = torch.nn.parallel.DistributedDataParallel(model)
        model.register_comm_hook(None, lambda _, bucket: rounds.append(1) or allreduce_hook(None, bucket))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    info = {"model_dir": str(folder), "accum_grad": 2, "grad_clip": 5, "save_per_step": 103, "batch_size": 4}
    info["group_timeout"] = timedelta(seconds=1)
    executor, writer, data = Executor(), Writer(), batches(toy.rank())
    executor.device, executor.step = "cpu", 100
    executor.cv(model, None, writer, info, Encoder(), model_name="init")
    for executor.epoch in (5, 6):
        executor.train_one_epoch(model, optimizer, scheduler, data, data[:2], writer, info, Encoder(), group)
    executor.cv(model, data[:2], writer, info, Encoder(), "last", on_batch_end=False)
    return executor.step, executor.epoch, info["loss_dict"]["loss"], list(writer), len(rounds)


@pytest.mark.parametrize("world", [1, 2])
def test_an_existing_script_trains_exactly(tmp_path, world):
    def loss_on(model, chosen):
        x, y = (torch.cat([batch[key] for batch in chosen]) for key in ("wav_16k", "mel"))
        return model({"embedding": 2 * x, "mel": y}, "cpu")["loss"]

    model, steps = Model(), 2 * world
    start = copy.deepcopy(model.state_dict())
    for step in range(2 * steps):
        model.zero_grad()
        loss_on(
            model, [b for rank in range(world) for b in batches(rank)[2 * (step % steps) :][:2]]
        ).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        torch.optim.SGD(model.parameters(), 0.05 * 0.9**step).step()
    score = loss_on(model, [batch for rank in range(world) for batch in batches(rank)[:2]]).item()

    results = launch(script, world, tmp_path).results
    for step, epoch, loss, _, rounds in results:
        assert (step, epoch, loss) == (100 + 2 * steps, 6, pytest.approx(score, abs=1e-5))
        assert rounds == (2 * steps if world > 1 else 0)
    assert {("TRAIN/loss", 100 + steps), ("CV/loss", 103)} <= set(results[0][3])
    toy.assert_identical(torch.load(tmp_path / "init.pt"), start)
    for name in ("epoch_6_whole", "last"):
        torch.testing.assert_close(torch.load(tmp_path / f"{name}.pt"), model.state_dict())
    assert len(list(tmp_path.glob("epoch_*_step_103.pt"))) == 1


def test_a_restarted_script_keeps_its_best_weights(tmp_path):
    for step, bias in ((5, 0.0), (9, 50.0)):
        executor, model = Executor(), Model()
        executor.device, executor.step = "cpu", step
        model.out.bias.data.fill_(bias)
        executor.cv(model, batches(0), None, {"model_dir": tmp_path}, Encoder())
    assert (
        torch.load(tmp_path / "best.pt")["out.bias"] == 0
        and torch.load(tmp_path / "model.pt")["out.bias"] == 50
    )
