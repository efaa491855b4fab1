"""Recipes as people write them, and the messages for those that are wrong."""

import random

import pytest
import torch
import yaml

from lockstep.conf import RecipeError
from lockstep.conf.loader import FOLDER, parse_overrides, read_recipe
from lockstep.models import FlowMatchingTTS
from lockstep.tools.core.recipe import load_recipe

PLAIN = "# café\nextends: digits\ntrain_conf:\n  max_epoch: 10\n  optim_conf:\n    lr: 1e-5\n"


def load(tmp_path, content, *overrides):
    path = tmp_path / "mine.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_recipe(path, overrides)


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.yaml")))
def test_bundled_recipes_are_valid_and_survive_being_stored(name):
    recipe = load_recipe(name, ["model.name=flow_tts"] if name in ("finetune", "grpo") else [])
    assert (
        type(recipe).model_validate(yaml.safe_load(yaml.safe_dump(recipe.model_dump(mode="json")))) == recipe
    )


@pytest.mark.parametrize(("name", "least", "most"), [("flow_base", 20e6, 99e6), ("flow_large", 270e6, 330e6)])
def test_the_large_recipes(name, least, most):
    recipe = load_recipe(name)
    with torch.device("meta"):
        model = FlowMatchingTTS(recipe.model, vocab_size=80, n_mels=recipe.mel.n_mels, embedding_dim=192)
    assert least < sum(parameter.numel() for parameter in model.parameters()) < most
    assert (recipe.mel.preset, recipe.train_conf.step_size(1)) == ("vocos", 8)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.encode("utf-16-be"),
        PLAIN.encode("cp1252"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("  ", "\t"),
        PLAIN.replace("  ", "\t", 1) + "format_version: '1'",
        PLAIN.replace("  ", "\xa0\xa0"),
        PLAIN.replace(": ", ":\t").replace("\n", " \t\n\n"),
        PLAIN.replace("10", "010").replace("1e-5", "'0.00001'"),
        PLAIN.replace("10", "1e1") + "data:\n#  max_frames: 1\n",
        "---\n" + PLAIN.rstrip(),
    ],
)
def test_spellings_of_one_recipe(tmp_path, content):
    assert load(tmp_path, content) == load_recipe(
        "digits", ["train_conf.max_epoch=10", "train_conf.optim_conf.lr=0.00001"]
    )


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            "train_conf:\n  max_epochs: 3",
            "mine.yaml:3: unknown key train_conf.max_epochs. Did you mean train_conf.max_epoch?",
        ),
        ("train_conf:\n  lr: 3", "Did you mean train_conf.optim_conf.lr?"),
        ("model:\n  decoder: {widht: 3}", "Did you mean model.decoder.width?"),
        (
            "train_conf:\n  scheduler: warmup_lr",
            "mine.yaml:3: train_conf.scheduler cannot be 'warmup_lr'. Did you mean warmuplr?",
        ),
        ("model: {name: flowtts}", "model.name cannot be 'flowtts'. Did you mean flow_tts?"),
        ("mel: {preset: vocoss}", "Did you mean vocos?"),
        ("train_conf: {accum_grad: 0}", "train_conf.accum_grad is 0, but it should be greater than 0"),
        ("train_conf:\n  optim_conf:\n    lr: 0,001", "mine.yaml:4: train_conf.optim_conf.lr is '0,001'"),
        ("train_conf: {keep_best: true}", "takes a number"),
        ("train_conf: {max_epoch: null}", "no end"),
        ("model:\n  decoder: {heads: 7}", "mine.yaml:3: model.decoder: width"),
        ("data: 5", "it is a section"),
        ("data: {}\ndata: {}", "mine.yaml:3: data is set at"),
        ("data: [1", "mine.yaml:2"),
        ("data: !!python/object/apply:os.getcwd []", "no tags"),
        ("format_version: 2", "reads format_version 1"),
    ],
)
def test_mistakes_are_named(tmp_path, lines, message):
    with pytest.raises(RecipeError) as failure:
        load(tmp_path, f"extends: digits\n{lines}")
    assert message in str(failure.value) and "\n" not in str(failure.value)


def test_files_that_are_no_recipe(tmp_path):
    for content, message in (
        ("", "holds no"),
        ("extends: mine.yaml", "leads back"),
        ("extends: digit", "one of: demo"),
    ):
        with pytest.raises(RecipeError, match=message):
            load(tmp_path, content)
    with pytest.raises(RecipeError, match="command line: unknown key train_conf.max_step\\."):
        load_recipe("digits", ["train_conf.max_step=1"])


def test_what_a_layer_replaces(tmp_path):
    assert load_recipe("digits", ["train_conf.accum_grad=2"]).train_conf.step_size(3) == 6
    recipe = load(tmp_path, "extends: digits\ntrain_conf: {accum_grad: 2}", "train_conf.batches_per_step=5")
    assert recipe.train_conf.step_size(3) == 5
    assert load_recipe("digits", ["model.name=gpt"]).model.context == 64


def test_an_override_of_a_section_keeps_earlier_ones_of_its_keys():
    assert parse_overrides(["a.b=1", "a.c=1", "a={c: 2}"]).values == {"a": {"b": 1, "c": 2}}
    assert parse_overrides(["a={b: 1}", "a={c: 2}"]).values == {"a": {"c": 2}}


def test_overrides_read_like_the_same_file(tmp_path):
    draw = random.Random(0)
    values = ["3", "1e-5", "-2.5", "null", "true", "[1, 2]", "a b", "007", "1:30", "x=y"]
    for _ in range(50):
        chosen = {(draw.choice("ab"), draw.choice("cde")): draw.choice(values) for _ in range(4)}
        sections = {
            section: [f"  {k}: {v}" for (s, k), v in chosen.items() if s == section] for section, _ in chosen
        }
        (tmp_path / "r.yaml").write_text(
            "\n".join(f"{s}:\n" + "\n".join(lines) for s, lines in sections.items())
        )
        overrides = [f"{section}.{key}={value}" for (section, key), value in chosen.items()]
        assert parse_overrides(overrides).values == read_recipe(tmp_path / "r.yaml").values


@pytest.mark.parametrize(
    ("folder", "encoding", "named"),
    [
        ("cache", "ascii", None),
        ("语音缓存", "utf-8", None),
        ("语音缓存", "utf-16", None),
        ("语音缓存", "gbk", "gb18030"),
        ("音声のデータ", "shift_jis", "cp932"),
        ("données", "cp1252", "cp1252"),
    ],
)
def test_only_an_encoding_other_than_unicode_is_named(tmp_path, caplog, folder, encoding, named):
    (tmp_path / "a.yaml").write_bytes(f"extends: demo\ndata:\n  cache_dir: /data/{folder}\n".encode(encoding))
    assert load_recipe(tmp_path / "a.yaml").data.cache_dir == f"/data/{folder}"
    assert [f"reading it as {named}" in message for message in caplog.messages] == [True] * bool(named)


def test_running_text_is_never_spelt_out():
    assert not load_recipe("gpt_char").text.normalize and load_recipe("digits").text.normalize
    with pytest.raises(RecipeError, match="text.normalize is for speech"):
        load_recipe("gpt_char", ["text.normalize=true"])
