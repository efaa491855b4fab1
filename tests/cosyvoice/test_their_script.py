"""CosyVoice's real train.py, with its own executor and with Lockstep's."""

import os
import random
import re
import runpy
import sys
import zlib

import pytest
import torch
import yaml
from torch.utils.tensorboard import SummaryWriter

from benchmarks.cosyvoice_on_cpu import run_script
from tests.cosyvoice.workshop import made_up_rows, write_shards


def seed_by_content(*key):
    random.seed(repr(key))
    torch.manual_seed(zlib.crc32(repr(key).encode()))


def seeded_rows(rows, mode):
    """A stage, so that both executors get the same crops."""
    for row in rows:
        seed_by_content(row["utt"])
        yield row


def right_forward_dpo(model, batch, device):
    """The mean log-probability of the targets, with one layout for both sequences of a pair."""
    seen, state, results = [], random.getstate(), []
    with model.criterion_ce.register_forward_pre_hook(lambda _, inputs: seen.append(inputs)):
        for prefix in ("", "reject_"):
            random.setstate(state)
            tokens = {key: batch[prefix + key] for key in ("speech_token", "speech_token_len")}
            results.append(type(model).forward(model, batch | tokens, device))
    for key, (logits, targets) in zip(("chosen_logps", "rejected_logps"), seen, strict=True):
        rows = zip(logits.log_softmax(2), targets.long(), strict=True)
        results[0][key] = torch.stack(
            [row[want >= 0].gather(1, want[want >= 0, None]).mean() for row, want in rows]
        )
    return results[0]


def script(shop, executor, config, part, data, folder, *more):
    """Returns the utterances that this rank has trained on."""
    trained = []

    def same_noise(module, inputs):
        if type(module).__module__.startswith("cosyvoice.") and inputs and isinstance(inputs[0], dict):
            batch = inputs[0]
            seed_by_content(batch["utts"], batch.get("turn"))
            if module.training and hasattr(module, "discriminator") == (part == "hifigan"):
                trained.extend(batch["utts"] if batch.get("turn") != "discriminator" else [])

    torch.nn.modules.module.register_module_forward_pre_hook(same_noise)
    flags = [
        "--model",
        part,
        "--config",
        config,
        "--train_data",
        data,
        "--cv_data",
        shop.root / "cv/data.list",
    ]
    flags += ["--qwen_pretrain_path", shop.pretrained / "CosyVoice-BlankEN", "--model_dir", folder]
    flags += ["--tensorboard_dir", folder / "events", "--num_workers=1", "--prefetch=2", *more]
    if shop.version == 2 and part == "hifigan":  # Its loader passes an argument that this stage lacks.
        from cosyvoice.dataset import processor

        stage = processor.compute_fbank

        def compute_fbank(data, token_mel_ratio, **options):
            return stage(data, **options)

        processor.compute_fbank = compute_fbank
    if "--dpo" in more and executor == "theirs":  # It would log each row's log-probability as one scalar.
        SummaryWriter.add_scalar = lambda *_: None
        from cosyvoice.llm.llm import Qwen2LM

        Qwen2LM.forward_dpo = right_forward_dpo
    run_script(executor, shop.paths[0], list(map(str, flags)))
    return trained


def config_for(shop, path, **values):
    """Two rows a batch, in the order of the shard."""
    text = shop.yaml.read_text().replace("batch_type: 'dynamic'", "batch_type: static\n    batch_size: 2")
    text = text.replace("!ref <shuffle>,", "").replace("!ref <sort>,", "")
    text = text.replace("!ref <tokenize>,", "!ref <seeded_rows>, !ref <tokenize>,")
    text = f"seeded_rows: !name:{__name__}.seeded_rows\n    mode: train\n{text}"
    for key, value in {"max_epoch": 2, **values}.items():
        text = re.sub(rf"^( +{key}): .*$", rf"\1: {value}", text, flags=re.MULTILINE)
    path.write_text(text)
    return path


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max(float((first[k] - second[k]).abs().max()) for k in first if torch.is_tensor(first[k]))


@pytest.mark.parametrize("case", ["llm", "flow", "hifigan", "dpo"])
def test_it_ends_where_their_executor_does(shop_of, tmp_path, case):
    shop, rows = shop_of(2), made_up_rows(16, 2)
    data, part = write_shards(tmp_path / "data", rows[:8], rows[8:]), case.replace("dpo", "llm")
    config = config_for(shop, tmp_path / "train.yaml", **({"grad_clip": 1e9} if part == "hifigan" else {}))
    more = ["--dpo", "--ref_model", shop.pretrained / "llm.pt"] if case == "dpo" else []
    for executor in ("theirs", "ours"):
        shop.launch(script, 2, executor, config, part, data, tmp_path / executor, *more)
    theirs, ours = (torch.load(tmp_path / each / "epoch_1_whole.pt") for each in ("theirs", "ours"))
    apart, moved = (
        largest_difference(theirs, ours),
        largest_difference(torch.load(tmp_path / "ours/init.pt"), ours),
    )
    print(f"{case}: {apart:.2g} apart, moved by {moved:.2g}")
    assert apart <= 1e-5 < moved / 3
    assert (
        (ours["epoch"], ours["step"])
        == (theirs["epoch"], theirs["step"])
        == (1, 8 if part == "hifigan" else 4)
    )
    scores = [
        yaml.load((tmp_path / each / "epoch_1_whole.yaml").read_text(), yaml.BaseLoader)["loss_dict"]["loss"]
        for each in ("theirs", "ours")
    ]
    assert float(scores[0]) == pytest.approx(float(scores[1]), rel=1e-4)


@pytest.mark.parametrize("part", ["llm", "flow", "hifigan"])
def test_uneven_shards_lose_nothing(shop_of, tmp_path, part):
    shop, rows = shop_of(2), made_up_rows(13, 3)
    data = write_shards(tmp_path / "data", rows[:11], rows[11:])
    config = config_for(shop, tmp_path / "train.yaml", max_epoch=1)
    first, second = shop.launch(script, 2, "ours", config, part, data, tmp_path / "run").results
    assert sorted(first + second) == [row["utt"] for row in rows]


def their_average(shop, folder, count):
    target = folder / "averaged.pt"
    sys.argv = ["", "--dst_model", str(target), "--src_path", str(folder), "--num", str(count), "--val_best"]
    runpy.run_path(os.fspath(shop.paths[0] / "cosyvoice/bin/average_model.py"), run_name="__main__")
    return torch.load(target)


def test_its_checkpoint_flag_and_its_average_work_on_our_files(shop_of, tmp_path):
    shop, run = shop_of(2), tmp_path / "run"
    data = write_shards(tmp_path / "data", made_up_rows(8, 4))
    config = config_for(shop, tmp_path / "train.yaml", max_epoch=1, save_per_step=1)
    shop.launch(script, 1, "ours", config, "llm", data, run)
    config = config_for(shop, tmp_path / "train.yaml", max_epoch=2, save_per_step=1)
    shop.launch(script, 1, "ours", config, "llm", data, run, "--checkpoint", run / "epoch_0_whole.pt")
    files = [torch.load(run / f"epoch_{epoch}_whole.pt") for epoch in range(2)]
    assert [(each.pop("epoch"), each.pop("step")) for each in files] == [(0, 2), (1, 4)]
    mean = {key: (files[0][key] + files[1][key]) / 2 for key in files[0]}
    assert largest_difference(their_average(shop, run, 2), mean) == 0
