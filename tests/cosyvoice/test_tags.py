"""`model.new_tokens` in CosyVoice 2 and 3, against the checkout's own tokenizer and `AutoModel`."""

import json
from types import SimpleNamespace

import pytest
import torch

import lockstep
from benchmarks import small_cosyvoice
from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.tools import check_data, export, score, train
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.opening import open_model
from lockstep.tools.core.options import ModelOptions
from lockstep.tools.core.tags import known_tags
from lockstep.tools.families.cosyvoice.config import Yaml
from lockstep.tools.families.cosyvoice.folder import Folder
from lockstep.tools.families.cosyvoice.tags import with_tags
from lockstep.tools.families.cosyvoice.verification import _load
from tests.cosyvoice import workshop
from tests.cosyvoice.test_speaking import able_to_speak, run
from tests.tools import runs

pytestmark = pytest.mark.slow

TABLE, HEAD = "llm.model.model.embed_tokens.weight", "llm.model.lm_head.weight"


def get_tokenizer(path):
    """As CosyVoice does, it appends special tokens to those of the folder."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(path)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|endofprompt|>", "[breath]"]})
    return SimpleNamespace(tokenizer=tokenizer)


def test_tags_follow_the_special_tokens_and_need_spare_rows(tmp_path):
    pytest.importorskip("hyperpyyaml")
    small_cosyvoice.write_text_model(tmp_path, hidden_size=8, vocab_size=261)
    text = (
        f"qwen_pretrain_path: ''\nget_tokenizer: !name:{__name__}.get_tokenizer [!ref <qwen_pretrain_path>]\n"
    )
    yaml, known = Yaml(tmp_path / "x.yaml", text, tmp_path), get_tokenizer(tmp_path).tokenizer.get_vocab()
    tagged = get_tokenizer(with_tags(yaml, ["[laugh]", "[breath]", "<sigh>"]).text_model).tokenizer
    assert tagged.get_vocab() == known | {"[laugh]": 259, "<sigh>": 260}
    assert tagged.encode("[laugh][breath]<sigh>") == [259, known["[breath]"], 260]
    with pytest.raises(UsageError, match="has 2 spare rows, and 3 tags"):
        with_tags(yaml, ["[a]", "[b]", "[c]"])


def two_fine_tunes(shop, folder):
    """The second starts from the first one's checkpoint. Returns the tokens of the source and the export."""
    source, start = ["--pretrained", shop.pretrained], []
    for name, tag in (("first", "[laugh]"), ("second", "<sigh>")):
        words = [*source, "--model=llm", f'model.new_tokens=["{tag}", "[breath]"]']
        assert f"{tag} 6: model.new_tokens adds it" in run(check_data, *words, folder / name)
        words += [
            "--train_data",
            folder / name,
            "--model_dir",
            folder / f"{name} run",
            "--device=cpu",
            *start,
        ]
        settings = "lora.rank=2 max_steps=2 monitor=loss optim_conf.lr=0.01 keep_last=9 loggers=[jsonl]"
        words += ["--num_workers=0", "listening.utterances=0", *(f"train_conf.{s}" for s in settings.split())]
        run(train, *words, "--cv_data", folder / "cv", "train_conf.save_per_step=1")
        start = ["--init_from", folder / f"{name} run/best.pt"]
    chosen = [*source, "--checkpoint", folder / "second run/best.pt"]
    run(export, *chosen, "--out", folder / "out")
    run(score, *chosen, "--cv_data", folder / "cv", "--out", folder / "scores.json", "--device=cpu")
    asked = {"text": "[laugh]ab<sigh>", "speaker": "s0"}
    exported = lockstep.Voice.load(pretrained=folder / "out", device="cpu").speak(**asked)
    direct = lockstep.Voice.load(chosen[-1], pretrained=shop.pretrained, device="cpu").speak(**asked)
    assert len(exported.samples) and (exported.samples == direct.samples).all()
    for listed in ([], ['model.new_tokens=["[laugh]", "<sigh>"]']):
        words = ["--pretrained", folder / "out", "--model=llm", *listed]
        assert "[laugh] 6: the model knows it" in run(check_data, *words, folder / "first")
    family = open_model(ModelOptions(pretrained=str(folder / "out")), torch.device("cpu")).family
    assert {"[laugh]", "<sigh>", "[breath]"} <= {*known_tags(family, family.data.state)}
    loaded = (
        _load(each, each, torch.device("cpu"))
        for each in map(Folder.whole, (shop.pretrained, folder / "out"))
    )
    old, new = (each.frontend.tokenizer for each in loaded)
    return old.tokenizer.get_vocab(), new.tokenizer.get_vocab(), new.encode("[laugh]<sigh>")


@pytest.mark.parametrize("version", [2, 3])
def test_tags_train_under_lora_and_unchanged_cosyvoice_reads_them(shop_of, tmp_path, version):
    shop = able_to_speak(shop_of(version), tmp_path / "shop")
    for seed, (name, tags) in enumerate(
        {"first": "[laugh]", "second": "<sigh>", "cv": "[laugh]<sigh>"}.items()
    ):
        rows = workshop.made_up_rows(6, seed + 2, version)
        workshop.write_kaldi(
            tmp_path / name, [row | {"text": f"{tags}[breath]{row['text']}"} for row in rows]
        )
    old, new, ids = shop.launch(two_fine_tunes, 1, tmp_path).results[0]
    assert new == old | {"[laugh]": len(old), "<sigh>": len(old) + 1} and ids == [len(old), len(old) + 1]

    early, late = (runs.weights(tmp_path / "second run", step) for step in (1, 2))
    assert (late[TABLE] - early[TABLE])[ids[1]].abs().max() > 1e-3 and torch.equal(late[TABLE], late[HEAD])
    assert torch.equal(late[TABLE][ids[0]], torch.load(tmp_path / "first run/best.pt")[TABLE][ids[0]])
    (row,) = (each for each in json.loads((tmp_path / "scores.json").read_text()) if not each["baseline"])
    best = read_info(tmp_path / "second run/best.pt")
    assert row["loss_dict"]["loss"] == pytest.approx(best["loss_dict"]["loss"], abs=1e-5)
