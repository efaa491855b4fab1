"""The keys of a recipe that are there for a GPU's speed: `compile` and `fsdp_gather`."""

from functools import partial

import pytest
import torch

from lockstep.conf import RecipeError
from lockstep.executor import core, forward
from lockstep.tools.core.recipe import load_recipe
from tests.executor.toy import metrics
from tests.launch import launch
from tests.tools import runs


def graphs_of_a_run(words, folder):
    """Whether TF32 was allowed, for each graph. A compiled function is only valid under one setting."""
    graphs = []

    def backend(graph, _):
        graphs.append(torch.backends.cuda.matmul.allow_tf32)
        return graph

    torch.compile = partial(torch.compile, backend=backend)
    core.tf32 = lambda _, allowed: forward.tf32(torch.device("cuda"), allowed)
    runs.fit(words, folder)
    return graphs


def test_one_graph_serves_all_blocks_in_the_memory_probe_in_training_and_around_cv(tmp_path):
    words = [*runs.arguments("gpt_char", tmp_path), "model.dropout=0"]
    words += [
        f"train_conf.{s}" for s in ("compile=true", "probe_memory=true", "max_steps=3", "cv_per_step=1")
    ]
    assert launch(graphs_of_a_run, 1, words, tmp_path / "run").results[0] == [True]
    assert len(metrics(tmp_path / "run", "CV/loss")) == 3


def both_ways(words, folder):
    """The types in which the blocks saw their weights."""
    seen = {}
    for gather in ("fp32", "bf16"):

        def note(module, inputs, types=seen.setdefault(gather, set())):  # noqa: B008
            if isinstance(module, torch.nn.Linear) and module.out_features == 3 * module.in_features:
                types.add(module.weight.dtype)

        with torch.nn.modules.module.register_module_forward_pre_hook(note):
            runs.fit(words, folder / gather, f"train_conf.fsdp_gather={gather}")
    return seen


def test_gathering_in_bf16_changes_no_bit(tmp_path):
    settings = "parallel=fsdp precision=bf16 cv_autocast=true max_steps=3 ema_decay=0.9"
    words = [*runs.arguments("digits", tmp_path), "listening.utterances=0"]
    words += [f"train_conf.{each}" for each in settings.split()]
    seen = launch(both_ways, 2, words, tmp_path).results[0]
    assert seen == {"fp32": {torch.float32}, "bf16": {torch.bfloat16}}
    torch.testing.assert_close(
        runs.weights(tmp_path / "bf16"), runs.weights(tmp_path / "fp32"), rtol=0, atol=0
    )
    assert metrics(tmp_path / "bf16", "CV/loss") == metrics(tmp_path / "fp32", "CV/loss") != []


def test_gathering_in_bf16_needs_autocast():
    assert load_recipe("flow_large", ["train_conf.fsdp_gather=bf16"]).train_conf.cv_autocast
    for other in ("precision=fp16", "cv_autocast=false"):
        with pytest.raises(RecipeError, match="needs precision: bf16, and cv_autocast: true"):
            load_recipe("flow_large", ["train_conf.fsdp_gather=bf16", f"train_conf.{other}"])
