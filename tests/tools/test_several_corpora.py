"""`data.weights` and the curves of each --cv_data, through the commands."""

import json
import logging
import os
from collections import Counter
from statistics import fmean

import pytest
import torch

from lockstep import Family, Hook
from lockstep.conf import RecipeError
from lockstep.executor import ExecutorError
from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.executor.errors import ChangedRun
from lockstep.tools.core.corpus_names import corpus_names
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.recipe import load_recipe
from tests.cosyvoice import workshop
from tests.executor.toy import assert_identical, metrics
from tests.frontend import corpora
from tests.tools import runs
from tests.tools.test_score import scored

RATE, HERE = 0.1, "tests.tools.test_several_corpora"
RECIPE = f"""
model: {{name: "{HERE}:Guessing"}}
mel: {{preset: 8k}}
data: {{max_frames: 90}}
loader: {{num_workers: 0}}
train_conf:
  {{max_epoch: 2, batches_per_step: 3, optim: torch.optim.SGD, optim_conf: {{lr: {RATE}, weight_decay: 0}},
   scheduler: constantlr, loggers: [jsonl]}}
"""


class Guess(torch.nn.Module):
    """Of an utterance's id, which is a number. Its loss can be worked out by hand."""

    def __init__(self):
        super().__init__()
        self.value = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, batch, device):
        return {"loss": (self.value - torch.tensor([int(utt) for utt in batch["utts"]])).square().mean()}


class Guessing(Family):
    batch_keys = ()

    def build(self):
        return Guess()


class Noting(Hook):
    def on_batch_end(self, executor, batch, losses):
        if isinstance(batch, dict) and batch.get("turn") != "discriminator":
            with open(executor.config.model_dir / f"seen {executor.rank}", "a") as file:
                print(json.dumps([executor.epoch, executor.step, batch["utts"]]), file=file)


def seen(folder, by):
    """The utterances of all ranks, by epoch (0) or by step (1)."""
    found = {}
    for row in (json.loads(line) for path in folder.glob("seen *") for line in path.read_text().splitlines()):
        found.setdefault(row[by], Counter()).update(row[2])
    return dict(sorted(found.items()))


PARTS = {"old/train": range(16), "new/train": range(16, 20), "old/cv": range(20, 27), "new/cv": range(27, 30)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("several")
    rows = corpora.make_rows(root, 30)
    for name, numbers in PARTS.items():
        (root / name).mkdir(parents=True)
        (root / name / "wavs").symlink_to(root / "wavs")
        corpora.write_jsonl(root / name, [rows[number] for number in numbers])
        corpora.write_shards(root / name, [rows[number] for number in numbers], 2)
    (root / "guess.yaml").write_text(RECIPE)
    return root


def data(root, file="list.jsonl", train=("old", "new"), cv=("old", "new")):
    words = [f"--train_data={root / name / 'train' / file}" for name in train]
    return [*words, *(f"--cv_data={root / name / 'cv' / file}" for name in cv), "--device=cpu"]


def guessing(root, **which):
    return ["--config", str(root / "guess.yaml"), *data(root, **which)]


def fit_all(shop, words, root):
    """A whole run of each kind. Another is begun on several ranks and ended on one."""
    world_size = os.environ["WORLD_SIZE"]
    for name, each in words.items():
        runs.fit(each, root / f"{name} {world_size}")
    for name in ("files", "streamed"):
        runs.fit(
            words[name],
            root / f"{name} changing",
            f"train_conf.max_steps={'null' if world_size == '1' else 2}",
        )


@pytest.fixture(scope="module")
def trained(root, tmp_path_factory):
    shop = workshop.Workshop.build(tmp_path_factory.mktemp("shop"), 2)
    theirs = iter(workshop.made_up_rows(30, 2))
    for name, numbers in PARTS.items():
        rows = [next(theirs) | {"utt": f"{number:03d}"} for number in numbers]
        workshop.write_shards(root / "theirs" / name, rows)
    old = [root / "theirs/old" / use / "data.list" for use in ("train", "cv")]
    words = {
        "files": guessing(root),
        "streamed": [*guessing(root, file="data.list"), "data.shard_buffer_mb=0.03"],
        "crops": [
            "--config=vocos",
            *data(root),
            "mel.preset=8k",
            "dataset.crop_frames=8",
            "data.max_frames=32",
        ],
        "dpo": shop.words("llm", "--dpo", *data(root / "theirs", "data.list", ["new"], ["new"]), data=old),
    }
    words["crops"] += ["model={width: 8, hidden: 8, layers: 1, periods: [2], spectrum_channels: 2}"]
    words["dpo"] += ["train_conf.monitor=new/loss", "data.max_batch_size=3"]
    common = [
        "data.weights=[0.5, 2.5]",
        f"hooks=['{HERE}:Noting']",
        "listening.utterances=0",
        "--num_workers=0",
    ]
    common += [
        "train_conf={max_epoch: 2, batches_per_step: 3, accum_grad: null, cv_per_epoch: 1, loggers: [jsonl]}"
    ]
    words = {name: [*each, *common] for name, each in words.items()}
    return [shop.launch(fit_all, world_size, words, root).log for world_size in (2, 1)]


@pytest.mark.parametrize("name", ["files", "streamed", "crops", "dpo"])
def test_the_same_mix_weights_and_curves_on_any_ranks(root, trained, name):
    alone = root / f"{name} 1"
    first, second = seen(alone, 0).values()
    assert first + second == {f"{number:03d}": 1 if number < 16 else 5 for number in range(20)}
    assert first.total() == second.total() == 8 + 10
    for other in [root / f"{name} 2", *root.glob(f"{name} changing")]:
        assert seen(other, 1) == seen(alone, 1)
        torch.testing.assert_close(runs.weights(other), runs.weights(alone), rtol=1e-4, atol=1e-5)
        for tag in ("CV/loss", "CV/old/loss", "CV/new/loss"):
            assert metrics(other, tag)[-1] == pytest.approx(metrics(alone, tag)[-1], rel=1e-4)


@pytest.mark.parametrize("name", ["files", "streamed"])
def test_training_and_each_curve_agree_with_a_calculation_by_hand(root, trained, name):
    values, folder = [0.0], root / f"{name} 2"
    for utts in seen(folder, 1).values():
        values.append(values[-1] - RATE * 2 * (values[-1] - fmean(map(int, utts.elements()))))
    assert float(runs.weights(folder)["value"]) == pytest.approx(values[-1])
    assert read_info(folder / "epoch_1_whole.pt")["run_steps"] == len(values) - 1
    for tag, numbers in (("", range(20, 30)), ("old/", PARTS["old/cv"]), ("new/", PARTS["new/cv"])):
        curve = dict(metrics(folder, f"CV/{tag}loss"))
        assert len(curve) == 2
        assert curve == pytest.approx(
            {step: fmean((values[step] - n) ** 2 for n in numbers) for step in curve}
        )


def test_changed_weights_are_changed_data(root, tmp_path, caplog):
    def fit(*more, steps, **which):
        runs.fit(guessing(root, **which), tmp_path, f"train_conf.max_steps={steps}", *more)

    fit(steps=1)
    assert "data_weights" not in read_info(tmp_path / "best.pt")["identity"]["train_data"]
    fit("data.weights=[1, 1]", steps=2)
    with pytest.raises(ChangedRun, match=r"data.weights: none -> 1 and 3\..*allow_changed=\[train_data\]"):
        fit("data.weights=[1, 3]", steps=3)
    with caplog.at_level(logging.INFO, "lockstep"):
        fit("data.weights=[1, 3]", "train_conf.allow_changed=[train_data]", steps=3)
    old, new = (sum(0.3 + 0.025 * (n * 7 % 11) for n in PARTS[f"{name}/train"]) for name in ("old", "new"))
    assert f"new/train/list.jsonl is {3 * new / (old + 3 * new):.1%} of an epoch's audio" in caplog.text
    fit(steps=4)  # The run keeps them.
    fit("data.weights=[3, 1]", steps=5, train=("new", "old"))
    for weights in ("[1, 3]", "[2, 1]", "null"):
        with pytest.raises(ChangedRun, match="data.weights"):
            fit(f"data.weights={weights}", steps=6, train=("new", "old"))


@pytest.mark.parametrize("value", ["3", "[]", "[1, 0]", "[-1]", "[.nan]", "[1e9]", "[true]", "[a, b]", "1,3"])
def test_a_bad_value_gets_one_message(value):
    with pytest.raises(RecipeError, match=r"\A[^\n]*data.weights: .* above 0 .*\[0.25, 3\][^\n]*\Z"):
        load_recipe("demo", [f"data.weights={value}"])


@pytest.mark.parametrize(
    "train, more, message",
    [
        (["old", "new"], ["data.weights=[1]"], "1 number for 2 --train_data"),
        (["old", "new", "new"], ["data.weights=[1, 1, 3]"], "none of its utterances is left"),
        (["old", "new"], ["data.weights=[1e-3, 0.1]"], "would have 0.416 utterances. Raise"),
        (["old"], ["data.weights=[2]", "dataset.name=builtins:list"], "cannot be used with the dataset"),
        (["old"], ["train_conf.monitor=me/loss"], "Use one of: loss, old/loss, new/loss"),
    ],
)
def test_what_would_have_no_effect_is_refused(root, tmp_path, train, more, message):
    with pytest.raises((UsageError, ExecutorError), match=message):
        runs.fit(guessing(root, train=train), tmp_path, *more)


def test_the_monitor_may_name_one_corpus(root, tmp_path):
    """The guess climbs from 0 towards the new training ids, and so passes those of one CV set on its way."""
    words = [*guessing(root, train=["new"], cv=["new"]), f"--cv_data={root / 'old/train/list.jsonl'}"]
    words += ["train_conf={max_epoch: 5, monitor: old/loss}"]
    runs.fit(words, tmp_path)
    own, joint = (dict(metrics(tmp_path, tag)) for tag in ("CV/old/loss", "CV/loss"))
    assert read_info(tmp_path / "best.pt")["step"] == min(own, key=own.get) != min(joint, key=joint.get)


def test_text_files_are_mixed_and_get_curves(tmp_path, caplog):
    for name, text in {"a": "ab" * 200, "b": "cd" * 100, "verse": "ab" * 20, "prose": "dc" * 20}.items():
        (tmp_path / f"{name}.txt").write_text(text)
    words = ["--config=gpt_char", "--device=cpu", "model={width: 8, layers: 1, heads: 1, context: 4}"]
    words += ["--train_data", *(str(tmp_path / f"{name}.txt") for name in "ab"), "data.weights=[0.5, 3]"]
    words += ["--cv_data", str(tmp_path / "verse.txt"), str(tmp_path / "prose.txt")]
    with caplog.at_level(logging.INFO, "lockstep"):
        runs.fit(words, tmp_path / "run", "train_conf={max_steps: 2, loggers: [jsonl]}")
    assert "b.txt is 74.2% of an epoch's tokens" in caplog.text
    (alone,) = scored(tmp_path, tmp_path / "run/best.pt", tmp_path / "prose.txt")
    assert metrics(tmp_path / "run", "CV/prose/perplexity")[-1][1] == pytest.approx(
        alone["loss_dict"]["perplexity"]
    )


def test_speech_is_measured_by_corpus_in_training_and_in_score(speech_run, tmp_path, capsys):
    other = runs.kaldi_subset(tmp_path / "other", 66, 5)
    words = [
        *speech_run.words,
        "listening={requests: 5, rounds: 1}",
        "train_conf={max_steps: 1, ema_decay: null}",
    ]
    runs.fit(words, tmp_path / "one", "train_conf.monitor=loss")
    runs.fit(words, tmp_path / "both", "--cv_data", other, "train_conf.monitor=mcd")
    runs.fit(words, tmp_path / "named", "--cv_data", other, "train_conf.monitor=other/mcd")
    assert_identical(runs.weights(tmp_path / "both"), runs.weights(tmp_path / "one"))
    both, named = (read_info(tmp_path / name / "best.pt")["loss_dict"] for name in ("both", "named"))
    assert (
        both[f"{speech_run.cv.parent.name}/loss"] == read_info(tmp_path / "one/best.pt")["loss_dict"]["loss"]
    )

    best, more = tmp_path / "both/best.pt", ["--measures=mcd", "--max_utts=5"]
    (alone,) = scored(tmp_path, best, other, *more)
    assert named["other/mcd"] == pytest.approx(alone["measures"]["mcd"]) and "mcd" not in named
    more += ["--cv_data", other, "--rank_by=other/loss", "--checkpoint", speech_run.folder / "best.pt"]
    row, rival = scored(tmp_path, best, speech_run.cv, *more, "--html", tmp_path / "page.html", "--samples=1")
    assert row["loss_dict"] | row["measures"] == pytest.approx(both, rel=1e-5)
    own = [
        each["mcd"]
        for each in row["per_utterance"]
        if each["utt"] in (other / "text").read_text() and "mcd" in each
    ]
    assert both["other/mcd"] == pytest.approx(fmean(own)) != both["mcd"]
    assert (row["against_best"] or rival["against_best"])["interval"]
    assert "/loss  other/loss" in capsys.readouterr().out
    assert 'alt="other/mcd (lower is better) by step"' in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    "sources, names",
    [
        ("data/old/cv data/me/cv.jsonl", "old me"),
        ("/a/libritts/dev-clean/parquet/data.list me", "dev-clean me"),
        ("me/dev me/test", "dev test"),
        ("me/dev me/test old:dev", "me-dev me-test old"),
        ("a/dev-clean b/dev-clean", "a-dev-clean b-dev-clean"),
        ("me me/hard.csv", "me hard"),
        ("x.csv x.jsonl.gz", "x-1 x-2"),
        ("小明/cv a{0..9}.tar /", "小明 a_0_9 cv"),
    ],
)
def test_curves_get_short_names_that_differ(sources, names):
    assert corpus_names(sources.split()) == names.split()
