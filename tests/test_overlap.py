"""The reduction of our own models starts early in the backward. test_programs.py does so for a user's."""

import torch.distributed as dist

from lockstep.executor import Executor, ExecutorConfig
from lockstep.executor.distributed import ddp
from tests.launch import launch
from tests.test_device_path import KINDS, batch_for, build, phases_for

BUCKETS = 9  # as flow_base has


def shares_at_the_first_bucket(kind):
    """For each phase of each step: the share of its gradients that was ready, by size and by count."""
    model, events, all_reduce = build(kind), [], dist.all_reduce

    def noting(tensor, *args, **kwargs):
        if tensor.is_floating_point():  # The ranks also add up counts.
            events[-1].append(0)
        return all_reduce(tensor, *args, **kwargs)

    phases = [model.generator, model.discriminator] if kind == "vocoder" else [model]
    ddp.BUCKET_MB["cpu"] = min(sum(p.nbytes for p in each.parameters()) for each in phases) / BUCKETS / 2**20
    model.register_forward_pre_hook(lambda *_: events.append([]))
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: events[-1].append(p.numel()))
    executor = Executor(model, phases_for(model), None, ExecutorConfig(device="cpu", max_epoch=1))
    dist.all_reduce = noting
    executor.fit([batch_for(kind, seed) for seed in range(3)])
    dist.all_reduce = all_reduce
    later = events[len(executor.phases) :]  # The first step of a launch only watches the order.
    return [(sum(each[: each.index(0)]) / sum(each), each.index(0) / sum(map(bool, each))) for each in later]


def all_kinds():
    return {kind: shares_at_the_first_bucket(kind) for kind in KINDS}


def test_the_first_bucket_leaves_before_a_quarter_of_the_gradients_are_ready():
    for kind, updates in launch(all_kinds, 2).results[0].items():
        print(kind, updates)
        by_size, by_count = zip(*updates, strict=True)
        assert len(updates) >= 2 and max(by_size) < 0.25, kind
        # Half of the discriminator's tensors are so small that together they fill one bucket.
        assert max(by_count[1::2] if kind == "vocoder" else by_count) < 0.25, kind
