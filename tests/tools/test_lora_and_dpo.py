"""LoRA and DPO on Lockstep's own models. tests/cosyvoice has them on CosyVoice's."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

from lockstep.executor import ExecutorError
from lockstep.executor.checkpoint.state_files import StoredState, list_states
from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.frontend import DataError
from lockstep.tools.errors import UsageError
from lockstep.tools.training.lora import add_lora
from lockstep.tools.training.recipe import LoraSection
from tests.cosyvoice.workshop import made_up_rows, write_shards
from tests.tools import runs
from tests.tools.test_score import scored


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(
            nn.Conv1d(4, 4, 3, padding=1),
            weight_norm(nn.Conv1d(4, 4, 3, stride=2)),
            nn.Conv1d(4, 4, 3, padding=2, dilation=2),
            spectral_norm(nn.Conv1d(4, 4, 1)),
            nn.Linear(5, 5),
        )

    def forward(self, x):
        return self.blocks(x)


def test_the_merged_weights_compute_what_the_adapters_do():
    torch.manual_seed(0)
    model, plain, x = Layers(), Layers().eval(), torch.randn(2, 4, 11)
    before = model.eval()(x)
    add_lora(model, LoraSection(rank=2, alpha=3, targets=["blocks"]))
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert {name.split(".")[1] for name in trained} == {"0", "1", "4"}
    for parameter in trained.values():
        nn.init.normal_(parameter)
    plain.load_state_dict(model.plain_weights(model.state_dict()))
    assert (model(x) - before).abs().max() > 1
    torch.testing.assert_close(plain(x), model(x), rtol=1e-4, atol=1e-4)


def test_lora_stores_its_adapters_alone_and_needs_the_very_same_base(speech_run, tmp_path):
    base, run = speech_run.copy(tmp_path / "base") / "best.pt", tmp_path / "run"
    words = [*speech_run.words, "train_conf.lora.rank=2", "--init_from", str(base)]
    runs.fit(words, tmp_path / "straight", "train_conf.max_steps=3")
    runs.fit(words, run, "train_conf.max_steps=1")

    old = torch.load(base)
    for path in base.parent.glob("best.*"):
        shutil.copy(path, tmp_path)
    shutil.copy(base.with_name("epoch_0_whole.pt"), base)
    with pytest.raises(ExecutorError, match="as LoRA's base, and .* holds other weights now"):
        runs.fit(words, run, "train_conf.max_steps=3")
    with pytest.raises(ExecutorError, match="Give another --model_dir"):
        runs.fit(words, base.parent)
    runs.fit(words, run, "train_conf.max_steps=3", "--init_from", tmp_path / "best.pt")

    new = runs.weights(run)
    torch.testing.assert_close(new, runs.weights(tmp_path / "straight"), rtol=0, atol=0)
    changed = {key for key in old if not torch.equal(old[key], new[key])}
    stored = {key for key in StoredState(list_states(run)[-1]).read("model") if "." in key}
    assert new.keys() == old.keys() and changed
    assert stored == {
        key.replace(".weight", f".lora_{side}.default.weight") for key in changed for side in "AB"
    }
    (row,) = scored(tmp_path, run / "best.pt", speech_run.cv)
    assert row["loss_dict"] == pytest.approx(read_info(run / "best.pt")["loss_dict"], abs=1e-5)


def test_dpo_raises_the_margin_and_keeps_its_reference(tmp_path):
    rows = made_up_rows(12, 0)
    data = str(write_shards(tmp_path / "data", rows))
    words = [
        "--config",
        "speech_lm",
        "--device=cpu",
        "--num_workers=0",
        "--train_data",
        data,
        "--cv_data",
        data,
    ]
    words += [
        "model={width: 16, layers: 1, heads: 2, speech_vocab_size: 16, dropout: 0.1}",
        "data.max_frames=400",
    ]
    settings = "precision=fp32 scheduler=constantlr optim_conf.lr=0.01 log_interval=1 batches_per_step=9"
    words += [f"train_conf.{setting}" for setting in settings.split()]
    with pytest.raises(ExecutorError, match="needs a trained model as its reference"):
        runs.fit(words, tmp_path / "none", "--dpo")
    runs.fit(words, tmp_path / "base", "train_conf.max_steps=1")
    words += ["--dpo", "train_conf.dpo.sft_weight=0", "train_conf.dpo.beta=1"]
    runs.fit(words, tmp_path / "dpo", "--init_from", tmp_path / "base/best.pt", "train_conf.max_steps=6")

    def curve(run, name):
        points = map(json.loads, (tmp_path / run / "metrics.jsonl").read_text().splitlines())
        return {point["step"]: point[name] for point in points if name in point}

    margins = curve("dpo", "TRAIN/margin")
    assert margins[1] == 0 and margins[6] > 0.1
    assert curve("dpo", "TRAIN/loss")[1] == pytest.approx(-float(F.logsigmoid(torch.zeros(()))))
    assert runs.weights(tmp_path / "dpo").keys() == runs.weights(tmp_path / "base").keys()

    # A run that goes on from a weights file alone still compares with the first reference.
    last = shutil.copy(tmp_path / "dpo/epoch_4_whole.pt", tmp_path)
    shutil.copy(tmp_path / "dpo/epoch_4_whole.yaml", tmp_path)
    runs.fit(words, tmp_path / "on", "--checkpoint", last, "train_conf.max_steps=6")
    assert curve("on", "TRAIN/margin") == {6: pytest.approx(margins[6], rel=1e-4)}
    with pytest.raises(ExecutorError, match="as DPO's reference, and .* holds other weights now"):
        runs.fit(words, tmp_path / "dpo", "--ref_model", last)


def test_dpo_is_refused_without_rejected_tokens(tmp_path):
    words = runs.arguments("speech_lm", tmp_path)
    runs.fit(words, tmp_path / "base", "train_conf.max_steps=1")
    with pytest.raises(DataError, match="have no reject_speech_token"):
        runs.fit(words, tmp_path / "dpo", "--dpo", "--init_from", tmp_path / "base/best.pt")


def test_dpo_is_refused_for_other_models(speech_run, tmp_path):
    with pytest.raises(UsageError, match="DPO is for speech_lm"):
        runs.fit(speech_run.words, tmp_path, "--dpo")
