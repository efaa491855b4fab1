"""Things that ordinary training programs do, and that must not go wrong silently."""

import random

import pytest
import torch

from lockstep.executor import ExecutorError, Hook
from tests.executor import toy
from tests.launch import launch


class Seen(Hook):
    def __init__(self):
        self.batches = []

    def on_batch_end(self, executor, batch, losses):
        self.batches.append(batch)


def seen_by_a_rank():
    class Shuffled:
        def __iter__(self):
            order = random.sample(range(12), 12)
            for key in order[toy.rank() :: toy.world_size()]:
                yield toy.make_batch(key) | {"key": key}

    shuffled, drawn = Seen(), Seen()
    toy.build(max_epoch=1, hooks=[shuffled]).fit(Shuffled())
    toy.build(max_steps=2, hooks=[drawn]).fit(torch.utils.data.DataLoader(toy.Examples(), 2, num_workers=1))
    return [batch["key"] for batch in shuffled.batches], drawn.batches[0]["x"]


def test_ranks_shuffle_alike_but_their_workers_draw_apart():
    (first, first_noise), (second, second_noise) = launch(seen_by_a_rank, 2).results
    assert sorted(first + second) == list(range(12)) and not torch.equal(first_noise, second_noise)


class Odd(toy.Net):
    """It has a cache that grows by rank, and a constant loss for empty batches."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, batch, device):
        self.cache = torch.zeros(len(batch["x"]) * (1 + toy.rank()))
        return {"loss": torch.zeros(()), "weight": 0} if "empty" in batch else super().forward(batch, device)


def odd_run():
    torch.manual_seed(0)
    executor = toy.build(model=Odd(), batches_per_step=2, max_epoch=1)
    batches = [toy.make_batch(n, **({"empty": True} if n in (1, 4, 5) else {})) for n in range(8)]
    executor.fit(batches[toy.rank() :: toy.world_size()])
    return toy.snapshot(executor)


def test_constant_losses_and_growing_caches():
    torch.testing.assert_close(launch(odd_run, 2).results[0], odd_run(), rtol=1e-4, atol=1e-5)


def test_a_compiled_model_is_saved_with_plain_keys(tmp_path):
    toy.train(tmp_path, model=torch.compile(toy.Net(), backend="eager"), max_steps=1)
    assert torch.load(tmp_path / "best.pt").keys() == toy.Net().state_dict().keys()


@pytest.mark.parametrize("end", [{"max_steps": 14}, {"hooks": [toy.At(14, lambda ex: ex.request_stop())]}])
def test_a_loop_over_epochs_learns_of_the_end(end):
    executor = toy.build(**end)
    while not executor.finished:
        executor.train_one_epoch(toy.Dealt(11))
    assert executor.step == 14
    with pytest.raises(ExecutorError, match="was ended"):
        executor.train_one_epoch(toy.Dealt(11))


def test_thawing_what_ddp_does_not_know_is_refused():
    executor = toy.build(hooks=[toy.At(2, lambda executor: executor.model.requires_grad_(True))])
    executor.model.out.requires_grad_(False)
    with pytest.raises(ExecutorError, match="out.weight was frozen"):
        executor.fit(toy.Dealt(5))


def test_an_infinite_loss_with_a_finite_gradient_is_named(caplog):
    executor = toy.build(max_epoch=1)
    executor.model.register_forward_hook(lambda _, inputs, result: {"loss": result["loss"] + torch.inf})
    executor.fit(toy.Dealt(1))
    assert "Not finite: the loss on rank 0, batch 0 (utt0_0" in caplog.text


def freezing_run():
    hooks = [
        toy.At(step, lambda ex, on=on: ex.model.out.requires_grad_(on))
        for step, on in ((1, False), (3, True))
    ]
    return toy.train(hooks=hooks, batches_per_step=2, max_epoch=1)


def test_a_hook_may_freeze_and_thaw():
    found = launch(freezing_run, 2).results[0]
    torch.testing.assert_close(found, freezing_run(), rtol=1e-4, atol=1e-5)
    assert (found["out.weight:step"], found["blocks.0.weight:step"]) == (4, 6)
