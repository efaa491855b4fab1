"""GRPO through `lockstep train`, on a tiny model with the toy codec."""

import json
import os
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lockstep
from lockstep.conf import RecipeError
from lockstep.executor import ExecutorError
from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.frontend.errors import DataError
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.networks import CPU
from lockstep.tools.core.trained import Trained
from lockstep.tools.training.grpo.data import GrpoData
from lockstep.tools.training.grpo.objective import rate_by_size
from lockstep.tools.training.grpo.texts import Text, has_no_audio, read_texts
from tests.checks import every
from tests.codec_lm import parts
from tests.codec_lm.test_family import LORA, NAMED, curve
from tests.launch import launch, preload
from tests.tools import runs

pytestmark = pytest.mark.slow

preload("transformers.models.llama.modeling_llama", "peft")

TEXTS = ["yes", "no", "one", "good", "on", "none", "so", "go", "do", "eye"]
KL, KL_TARGET, TEMPERATURE, RATE = 0.3, 0.03, 0.8, 0.05
HOOKS = f"hooks=[tests.tools.runs:Kill, '{__name__}:Record']"


def loud(speech, request):
    return 10 * float(np.abs(speech.samples).mean())


def same(speech, request):
    return 0.1


def broken(speech, request):
    return float("nan")


def slow(speech, request):
    time.sleep(2.5 * (request.text == "yes"))
    return speech.seconds


def rewards(*names, **measures):
    return f"train_conf.grpo.rewards={json.dumps({f'{__name__}:{name}': 1 for name in names} | measures)}"


class Record(lockstep.Hook):
    def on_batch_end(self, executor, batch, losses):
        for number, (request, samples, _) in enumerate(batch["rollouts"]):
            name = f"rollout-{executor.step + 1}-{request.text}-{number}.pickle"
            torch.save((request.prepared, samples), executor.config.model_dir / name)


def rollouts(run, step):
    return [torch.load(path, weights_only=False) for path in sorted(run.glob(f"rollout-{step}-*"))]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A trained model with dropout, and unbroken runs from it in one process."""
    root = parts.corpora(tmp_path_factory.mktemp("grpo"))
    source = [*parts.arguments(root, parts.save_lm(root / "lm")), "model.config.attention_dropout=0.3"]
    runs.fit(source, root / "source", "train_conf.max_steps=2")
    (root / "texts.txt").write_text("\n".join(TEXTS))
    common = ["--grpo", "--init_from", root / "source/epoch_0_step_2.pt", "--train_data", root / "texts.txt"]
    common = [*map(str, common), "--prompts", str(root / "cv"), "--device=cpu", *NAMED]
    settings = (
        "batches_per_step=3 max_steps=4 save_per_step=1 log_interval=1 optim=torch.optim.SGD grad_clip=0"
    )
    settings += f" optim_conf.lr={RATE} grpo.samples=3 grpo.kl={KL} grpo.temperature={TEMPERATURE}"
    settings += " grpo.kl_target=null"
    words = [*common, *(f"train_conf.{each}" for each in settings.split()), rewards("loud"), HOOKS]
    runs.fit(words, root / "full")
    runs.fit(words, root / "lora", *LORA)
    return SimpleNamespace(root=root, common=common, words=words)


def log_probabilities(lm, layout, turns, sample):
    """By the model's own forward, on one sequence, with the invalid tokens masked by hand."""
    prefix, tokens = layout.line(turns).ids, layout.tokens
    drawn = tokens.of(sample.codes) + [tokens.end] * sample.ended
    logits, scores = lm(torch.tensor([prefix + drawn])).logits[0, len(prefix) - 1 :], []
    for place, token in enumerate(drawn):
        first = tokens.first + place % 2 * 8
        valid = [*range(first, first + 8), *[tokens.end] * (place > 0 and place % 2 == 0)]
        scores.append((logits[place, valid] / TEMPERATURE).log_softmax(0)[valid.index(token)])
    return torch.stack(scores)


def test_the_gradient_is_that_of_a_plain_computation_on_the_probabilities_that_were_sampled_from(
    base, tmp_path
):
    """In step 2, where the model has left its reference: in some groups beyond the target."""
    run = tmp_path
    runs.fit(base.words, run, "train_conf.max_steps=2", f"train_conf.grpo.kl_target={KL_TARGET}")
    start, now = (
        Trained.open(path, CPU, overrides=NAMED)
        for path in (base.root / "source/epoch_0_step_2.pt", run / "epoch_0_step_1.pt")
    )
    reference, model, layout = start.model().lm, now.model(), now.family.layout
    groups, losses, all_rewards, costs = rollouts(run, 2), [], [], []
    for turns, samples in groups:
        values = [10 * float(parts.Toy(2).decode(sample.codes).abs().mean()) for sample in samples]
        all_rewards, divergences = all_rewards + values, []
        for sample, value in zip(samples, values, strict=True):
            own = log_probabilities(model.lm, layout, turns, sample)
            torch.testing.assert_close(own, sample.log_probabilities.float(), atol=1e-4, rtol=0)
            ratio = (log_probabilities(reference, layout, turns, sample).detach() - own).exp()
            losses.append(-(value - np.mean(values)) * own.sum())
            divergences.append(ratio - 1 - ratio.log())
        costs.append(KL * max(1, torch.cat(divergences).mean().item() / KL_TARGET) ** 2)
        losses.append(costs[-1] * torch.cat(divergences).sum())
    (torch.stack(losses).sum() / len(all_rewards)).backward()
    assert min(costs) == KL < max(costs)
    assert [len(samples) for _, samples in groups] == [3, 3, 3] and every(
        len(turns) == 2 for turns, _ in groups
    )
    after = runs.weights(run, 2)
    for name, parameter in model.named_parameters():
        stepped = (parameter - after[name]) / RATE
        torch.testing.assert_close(stepped, parameter.grad, atol=1e-4, rtol=1e-3)
    assert max(parameter.grad.abs().max() for parameter in model.parameters()) > 0.05
    assert curve(run, "TRAIN/reward")[1] == pytest.approx(np.mean(all_rewards))
    for each in (run, base.root / "lora"):
        assert curve(each, "TRAIN/kl")[0] == pytest.approx(0, abs=1e-9) and curve(each, "TRAIN/kl")[1] > 1e-6


@pytest.fixture(scope="module")
def killed(base):
    for name, more in (("full", []), ("lora", LORA)):
        words, folder = [*base.words, *more], base.root / "killed" / name
        assert launch(runs.killed_fit, 1, words, folder, 3, check=False).codes == [-9]
    return base.root / "killed"


def fit_all(cases):
    for folder, words in cases.items():
        runs.fit(words, folder)


def test_two_ranks_end_with_the_same_weights_also_after_a_kill_and_none_times_out(base, killed, tmp_path):
    sharded = [*base.words, "train_conf.parallel=fsdp", "model.activation_checkpointing=true"]
    cases = {"ddp": base.words, "fsdp": sharded, "fsdp_lora": [*sharded, *LORA], "resumed": base.words}
    cases["fsdp"] = [*sharded, "--cv_data", base.root / "cv.txt", "train_conf.cv_per_step=4"]
    cases["slow"] = [*base.words, rewards("slow"), "--timeout=3", "train_conf.probe_memory=true"]
    (base.root / "cv.txt").write_text("nose\ndoes\nsee")
    shutil.copytree(killed / "full", tmp_path / "resumed")
    launch(fit_all, 2, {tmp_path / name: list(map(str, each)) for name, each in cases.items()})
    for name in cases.keys() - {"slow"}:
        expected = runs.weights(base.root / ("lora" if "lora" in name else "full"))
        torch.testing.assert_close(runs.weights(tmp_path / name), expected, atol=2e-5, rtol=0)
    assert len(curve(tmp_path / "slow", "TRAIN/slow")) == 4
    assert curve(tmp_path / "fsdp", "CV/loss") == pytest.approx(
        [-x for x in curve(tmp_path / "fsdp", "CV/loud")]
    )


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_resume_is_exact_and_keeps_the_settings_that_it_leaves_out(base, killed, name, tmp_path):
    run = shutil.copytree(killed / name, tmp_path / "run")
    words = [word for word in base.words if "grpo.kl" not in word and "grpo.samples" not in word]
    with pytest.raises(RecipeError, match="Code that a checkpoint names is never run"):
        runs.fit([word for word in words if "rewards" not in word], run)
    runs.fit(words, run)
    assert curve(run, "TRAIN/reward") == curve(base.root / name, "TRAIN/reward")
    torch.testing.assert_close(runs.weights(run), runs.weights(base.root / name), atol=0, rtol=0)


def test_the_reward_rises_and_the_run_speaks_and_has_samples_to_hear(base, tmp_path):
    more = ["train_conf={max_steps: 12, log_interval: 3, batches_per_step: 2, optim_conf: {lr: 0.02}}"]
    more += [rewards("loud", similarity=0.1, runaway=0.1), "speaker_encoder.weights=untrained"]
    more += ["train_conf.grpo={samples: 4, texts_per_batch: 2}"]
    runs.fit(base.common, base.root / "held", *more)
    runs.fit(base.common, tmp_path, *more, "train_conf.grpo.kl_target=null")
    assert curve(base.root / "held", "TRAIN/kl")[-1] < curve(tmp_path, "TRAIN/kl")[-1] / 2
    levels = curve(tmp_path, "TRAIN/loud")
    assert levels[-1] > levels[0] + 0.2
    figures = [curve(tmp_path, f"TRAIN/{name}") for name in ("reward", "similarity", "runaway")]
    assert figures[0] == pytest.approx(levels + 0.1 * (np.array(figures[1]) - figures[2]))
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert {"grpo/best", "grpo/worst"} <= {*events.Tags()["audio"]}
    trained = Trained.open(tmp_path, CPU, overrides=NAMED)
    assert trained.info["step"] == 12 and trained.model().state_dict().keys() == runs.weights(tmp_path).keys()
    assert trained.family.speakers == Trained.open(base.root / "source", CPU, overrides=NAMED).family.speakers


def test_texts_are_held_out_by_default_and_a_run_that_gets_worse_stops_and_ships_its_best(base, tmp_path):
    texts = [f"{one} {other}" for one in TEXTS[:5] for other in TEXTS[:6]]
    (tmp_path / "texts.txt").write_text("\n".join(texts * 2))
    words = [str(tmp_path / "texts.txt") if word.endswith("texts.txt") else word for word in base.words]
    backwards = "train_conf={max_steps: 40, optim_conf: {lr: 0.3, args: {maximize: true}}, grpo: {kl: 0}}"
    runs.fit(words, tmp_path / "run", backwards)
    trained = Trained.open(tmp_path / "run", CPU, overrides=NAMED)
    sizes = [trained.info["identity"][key]["sentences"] for key in ("train_data", "cv_data")]
    assert sizes == [54, 3]
    heard, conf = curve(tmp_path / "run", "CV/reward"), trained.family.recipe.train_conf
    assert trained.info["step"] == np.argmax(heard) == len(heard) - 1 - conf.early_stop_patience
    assert heard[-1] < heard[0] - 0.2


def test_a_run_that_began_without_held_out_texts_resumes_without(base, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(f"{one} {other}" for one in TEXTS for other in TEXTS))
    words = [str(tmp_path / "texts.txt") if word.endswith("texts.txt") else word for word in base.words]
    runs.fit(words, tmp_path / "run", "train_conf={max_steps: 1, grpo: {holdout: 0}}")
    runs.fit(words, tmp_path / "run", "train_conf.max_steps=2")
    assert len(curve(tmp_path / "run", "TRAIN/reward")) == 2 and not curve(tmp_path / "run", "CV/reward")


def test_equal_rewards_teach_nothing_and_are_counted(base, tmp_path):
    runs.fit(base.common, tmp_path, rewards("same"), "train_conf={max_steps: 1, grpo: {samples: 3}}")
    assert curve(tmp_path, "TRAIN/equal_groups") == [1]
    torch.testing.assert_close(runs.weights(tmp_path), runs.weights(base.root / "source"), atol=0, rtol=0)


def test_a_corpus_gives_texts_and_prompts_and_a_bad_text_is_left_out(base, tmp_path, caplog):
    (tmp_path / "more.jsonl").write_text(json.dumps({"text": "yes <|speech|>"}))
    words = [word for word in base.words if word != "--prompts" and not word.endswith("texts.txt")]
    data = ["--train_data", tmp_path / "more.jsonl", "data.weights=[0.5, 2]", "text.normalize=false"]
    runs.fit(
        words, tmp_path / "run", *data[:-1], "train_conf={max_steps: null, max_epoch: 1, grpo: {samples: 2}}"
    )
    assert read_info(next((tmp_path / "run").glob("epoch*.pt")))["identity"]["train_data"]["sentences"] > 1
    assert "Leaving out" in caplog.text and "more.jsonl:1" in caplog.text


def test_refusals(base, tmp_path):
    def refused(kind, message, *more, without=()):
        with pytest.raises(kind, match=message):
            runs.fit([word for word in base.words if word not in without], tmp_path / "run", *more)

    prompts, start = ("--prompts", str(base.root / "cv")), base.words[1:3]
    refused(UsageError, "The reward broken is nan for a sample of '.*finite", rewards("broken"))
    refused(UsageError, "Give a speech corpus as --prompts", without=prompts)
    refused(RecipeError, "'mcd' is none of wer", rewards(mcd=1))
    refused(RecipeError, "no reward has a weight", rewards(mos=0))
    refused(RecipeError, "cannot go with dpo", "--dpo")
    fresh = [
        word for word in parts.arguments(base.root, base.root / "lm") if word.startswith(("model", "codec="))
    ]
    refused(ExecutorError, "needs a model that speaks already", "--config=codec_lm", *fresh, without=start)
    refused(UsageError, "GRPO is for a model that samples", "--config=demo", without=[*start, *NAMED])
    with pytest.raises(UsageError, match="--prompts lends its voices to GRPO"):
        runs.fit(parts.arguments(base.root, base.root / "lm"), tmp_path / "other", *prompts)
    with pytest.raises(ExecutorError, match="grpo: False -> True"):
        run = shutil.copytree(base.root / "source", tmp_path / "source")
        runs.fit(parts.arguments(base.root, base.root / "lm"), run, "--grpo", *prompts, rewards("loud"))


def test_the_defaults_go_over_a_recipe_for_ordinary_training_and_beneath_the_users_choices(base, tmp_path):
    def conf(*more, file=None):
        if file:
            (tmp_path / "own.yaml").write_text(f"extends: codec_lm\ntrain_conf: {file}")
        config = ["--config", str(tmp_path / "own.yaml")] * bool(file)
        words = [*base.common, *config, *more, "--model_dir", str(tmp_path / "run")]
        return runs.recipe_of(words).train_conf

    usual = conf()
    assert usual.optim_conf.lr < 3e-4 / 5 and (usual.max_epoch, usual.scheduler) == (1, "constantlr")
    assert {"wer", "similarity", "mos"} <= usual.grpo.rewards.keys()
    ordinary = conf(file="{optim_conf: {lr: 0.01}, max_steps: 99}")
    assert (ordinary.optim_conf.lr, ordinary.max_steps) == (usual.optim_conf.lr, None)
    meant = conf(file="{optim_conf: {lr: 0.01}, max_steps: 99, grpo: {kl: 0}}")
    assert (meant.optim_conf.lr, meant.max_steps, meant.max_epoch, meant.grpo.kl) == (0.01, 99, None, 0)
    assert usual.grpo.lr_by_size and ordinary.grpo.lr_by_size and not meant.grpo.lr_by_size
    assert conf("train_conf.monitor=similarity").monitor_mode == "max"
    assert conf("train_conf.accum_grad=2").step_size(3) == 6


def test_the_rate_goes_by_the_size_of_what_trains_and_is_set_once(base, tmp_path):
    recipe = runs.recipe_of([*base.common, "--model_dir", tmp_path])

    def model(width):
        return torch.nn.ModuleDict(
            {"blocks": torch.nn.ModuleList([torch.nn.Linear(width, width, device="meta")])}
        )

    conf = recipe.train_conf
    rates = [rate_by_size(conf, model(width))["optim_conf"].lr for width in (10, 2000, 100_000)]
    assert rates == [3e-4, 1e-4, 1e-6]
    assert not rate_by_size(conf.model_copy(update=rate_by_size(conf, model(2000))), model(10))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_texts_read_alike_however_they_are_saved(encoding, tmp_path):
    texts = ["1984 was a year.", "Café, please."]
    contents = {"a.txt": "\r\n\r\n".join(texts), "a.jsonl": "\n".join(json.dumps({"Text": t}) for t in texts)}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content.encode(encoding))
        assert [row.text for row in read_texts(os.fspath(tmp_path / name), None, None)] == texts
    for line in ("a.wav|Hello.", "LJ001-0001 Hello.", '{"audio": "a.wav", "text": "Hello."}'):
        path = tmp_path / ("list.jsonl" if "{" in line else "list.txt")
        path.write_bytes(line.encode(encoding))
        assert not has_no_audio(str(path), None)
    (tmp_path / "b.jsonl").write_text('{"text": "a", "speaker": " ann "}\n{"text": ')
    assert next(read_texts(str(tmp_path / "b.jsonl"), None, None)).speaker == "ann"
    with pytest.raises(DataError, match="b.jsonl:2: a row must be a JSON object"):
        list(read_texts(str(tmp_path / "b.jsonl"), None, None))


def test_a_text_and_its_prompt_are_read_in_the_languages_that_training_gave_them(base, tmp_path):
    rows = [
        {
            "audio": str(runs.CORPUS / f"audio/alto_one_{n}.flac"),
            "text": "1",
            "speaker": "a",
            "language": "fr",
        }
        for n in range(2)
    ]
    (tmp_path / "fr.jsonl").write_text("\n".join(map(json.dumps, rows)))
    family = Trained.open(base.root / "source", CPU, overrides=[*NAMED, "text.normalize=true"]).family
    family.data.state["languages"] = {"": "de"}
    family.data.state["backbone"]["prompts"] = True
    (group,) = GrpoData(family, [str(tmp_path / "fr.jsonl")], []).groups(Text("1", "2"), 0)
    assert [turn.text for turn in group.request.prepared] == ["un", "zwei"]
