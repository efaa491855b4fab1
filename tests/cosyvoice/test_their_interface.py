"""CosyVoice's own constructor and methods, called as its script does, against a plain loop in one process."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import yaml
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lockstep.executor import ExecutorError
from lockstep.executor.compat import Executor
from tests.cosyvoice.test_their_script import right_forward_dpo
from tests.launch import launch

KINDS = ("plain", "gan", "dpo")
BATCHES = (3, 1)  # By rank.
RATE = 0.1


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.generator, self.discriminator = nn.Linear(3, 3), nn.Linear(3, 1)

    def forward(self, batch, device):
        made = self.generator(batch["x"])
        self.dtype = made.dtype
        if batch.get("turn") == "discriminator":
            return {"loss": (self.discriminator(made) - self.discriminator(batch["x"]) + 1).square().mean()}
        loss = (self.discriminator(made) - 1).square().mean()
        return {"loss": loss, "chosen_logps": made[:, 0], "rejected_logps": made[:, 1]}


def preference(chosen, rejected, known_chosen, known_rejected):
    gains = chosen - known_chosen, rejected - known_rejected
    return -F.logsigmoid(gains[0] - gains[1]).mean(), *(gain.detach() for gain in gains)


def batches_of(rank):
    draw, sizes = torch.Generator().manual_seed(rank), [1 + 2 * n + rank for n in range(BATCHES[rank])]
    return [{"utts": list("abcdefg"[:size]), "x": torch.randn(size, 3, generator=draw)} for size in sizes]


def info_for(folder, **more):
    info = {"model_dir": str(folder), "train_engine": "torch_ddp", "dtype": "fp32", "accum_grad": 2}
    return info | {"grad_clip": 1e9, "log_interval": 100, "save_per_step": 1, **more}


def script(folder):
    dist.init_process_group("gloo")
    for kind in KINDS:
        model = DistributedDataParallel(Model(), find_unused_parameters=True)
        reference = DistributedDataParallel(Model(1)) if kind == "dpo" else None
        executor = Executor(gan=kind == "gan", ref_model=reference, dpo_loss=reference and preference)
        executor.device, executor.step, executor.epoch = "cpu", 10, 3
        rest = batches_of(dist.get_rank()), batches_of(0), None, info_for(folder / kind), None, None
        if kind == "gan":
            first, second = (torch.optim.SGD(part.parameters(), RATE) for part in model.module.children())
            executor.train_one_epoc_gan(model, first, None, second, None, *rest)
        else:
            optimizer = torch.optim.SGD(model.parameters(), RATE)
            executor.train_one_epoc(model, optimizer, None, *rest, ref_model=reference)
        assert executor.step == 12


def oracle(kind):
    """In training each batch counts alike, and in CV each utterance."""
    model, reference = Model(), Model(1)

    def loss_of(batch, turn):
        result = model(batch | {"turn": turn}, "cpu")
        if kind != "dpo":
            return result["loss"]
        scores = [
            each[f"{key}_logps"]
            for each in (result, reference(batch, "cpu"))
            for key in ("chosen", "rejected")
        ]
        return result["loss"] + preference(*scores)[0]

    for group in (batches_of(0)[:2] + batches_of(1), batches_of(0)[2:]):
        for turn in ("discriminator", "generator") if kind == "gan" else ("",):
            model.zero_grad()
            torch.stack([loss_of(batch, turn) for batch in group]).mean().backward()
            torch.optim.SGD(model.get_submodule(turn).parameters(), RATE).step()
    whole = {"x": torch.cat([batch["x"] for batch in batches_of(0)])}
    return model.state_dict(), model(whole, "cpu")["loss"].item()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    launch(script, 2, folder := tmp_path_factory.mktemp("script"))
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_uneven_ranks_give_the_plain_loops_weights_and_its_scripts_files(folder, kind):
    (weights, cv_loss), stored = oracle(kind), torch.load(folder / kind / "epoch_3_whole.pt")
    assert (stored.pop("epoch"), stored.pop("step")) == (3, 12)
    torch.testing.assert_close(stored, dict(weights))
    (listed,) = (folder / kind).glob("*.yaml")  # What its average_model.py reads.
    assert listed.name == "epoch_3_whole.yaml" and (folder / kind / "epoch_3_step_11.pt").exists()
    assert yaml.safe_load(listed.read_text())["loss_dict"]["loss"] == pytest.approx(cv_loss, rel=1e-5)


def dpo_step(shop, folder):
    """The weights after one step of the drop-in and of a plain loop, and whether cuDNN's attention was on."""
    from cosyvoice.networks import Qwen2LM

    torch.manual_seed(0)
    model, reference, draws, cudnn = Qwen2LM(64), Qwen2LM(64), [], []
    batch = {"utts": list("abcdef")}
    for key, size in (("text_token", 4), ("speech_token", 6), ("reject_speech_token", 9)):
        batch |= {key: torch.randint(64, (6, size)), f"{key}_len": torch.randint(1, size + 1, (6,))}
    for each in (model, reference):
        each.forward = each.forward_dpo  # As their script does.
        each.llm.model.layers[0][1].p = each.llm.model.layers[1][1].p = 0.0
    plain = copy.deepcopy(model)
    model.register_forward_pre_hook(lambda *_: draws.append(random.getstate()))
    model.out.register_forward_pre_hook(lambda *_: cudnn.append(torch.backends.cuda.cudnn_sdp_enabled()))
    executor = Executor(ref_model=reference, dpo_loss=preference)
    executor.device, optimizer = "cpu", torch.optim.SGD(model.parameters(), RATE)
    executor.train_one_epoc(model, optimizer, None, [batch], None, None, info_for(folder), None, None)

    results = [
        random.setstate(draws[-1]) or right_forward_dpo(each, batch, "cpu") for each in (plain, reference)
    ]
    scores = [each[key] for each in results for key in ("chosen_logps", "rejected_logps")]
    (results[0]["loss"] + preference(*scores)[0]).backward()
    torch.optim.SGD(plain.parameters(), RATE).step()
    return model.state_dict(), plain.state_dict(), cudnn


@pytest.fixture(scope="module")
def after_dpo(stand_in, tmp_path_factory):
    return stand_in.launch(dpo_step, 1, tmp_path_factory.mktemp("dpo")).results[0]


def test_dpo_scores_the_targets_in_one_layout_for_both_models(after_dpo):
    torch.testing.assert_close(*after_dpo[:2])


def test_cudnn_attention_is_off(after_dpo):
    assert set(after_dpo[2]) == {False}


def test_dtype_is_honoured_and_no_message_promises_a_resume(tmp_path):
    model, executor = Model(), Executor()
    executor.device = "cpu"

    def train(batches, **more):
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        executor.train_one_epoc(
            model, optimizer, None, batches, None, None, info_for(tmp_path, **more), None, None
        )

    train(batches_of(0), dtype="bf16")
    assert model.dtype == torch.bfloat16
    executor.cv(copy.deepcopy(model), batches_of(0), None, info := info_for(tmp_path), False)
    assert (tmp_path / "epoch_0_step_3.pt").exists() and info["loss_dict"]["loss"] > 0
    with pytest.raises(ExecutorError, match="--train_engine torch_ddp"):
        train(batches_of(0), train_engine="deepspeed")
    with pytest.raises(ExecutorError, match="max_nonfinite") as error:
        train([{"x": torch.full((1, 3), torch.nan)}] * 30, save_per_step=-1)
    assert "same command" not in str(error.value)
