"""`codec_lm` through the commands: training, the cache of codes, LoRA, DPO, speaking and the export."""

import json
import os
import shutil
from collections import Counter
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import lockstep
from lockstep.conf import RecipeError
from lockstep.executor import ExecutorError
from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.frontend.errors import DataError
from lockstep.tools import check_data, export, generate
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.networks import CPU
from lockstep.tools.core.recipe import load_recipe
from lockstep.tools.core.trained import Trained
from tests.checks import every
from tests.codec_lm import parts
from tests.cosyvoice.workshop import made_up_rows, write_shards
from tests.launch import launch, preload
from tests.tools import runs
from tests.tools.test_score import scored
from tests.tools.test_tuning import clips, tune

pytestmark = pytest.mark.slow

preload("transformers.models.llama.modeling_llama", "peft")

NAMED = [f"codec.name={parts.TOY}"]
PROMPT = {"prompt": runs.CORPUS / "audio" / "alto_good_4.flac", "prompt_text": "good"}
TABLE, HEAD = "lm.model.embed_tokens.weight", "lm.lm_head.weight"
VARIED = ["codec.variants=2", "model.code_noise=0.1", "model.config.attention_dropout=0.1"]
LORA = ["train_conf.lora.rank=2"]
KILL = ["hooks=[tests.tools.runs:Kill]"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A pretrained model, two corpora, and an unbroken run on them, with and without LoRA."""
    root = parts.corpora(tmp_path_factory.mktemp("codec_lm"))
    words = [*parts.arguments(root, parts.save_lm(root / "lm")), *VARIED]
    runs.fit(words, root / "full")
    runs.fit(words, root / "lora", *LORA)
    return SimpleNamespace(root=root, words=words, run=root / "full")


@pytest.fixture(scope="module")
def small(base):
    """The recipe codec_lm_small, shrunken, through a random Mimi."""
    root = base.root
    words = ["--config", "codec_lm_small", "--device=cpu", "--train_data", root / "train"]
    words += ["--cv_data", root / "cv", f"codec.weights={parts.save_mimi(root / 'mimi')}", "codec.variants=1"]
    words += [f"model.config={json.dumps(parts.SIZES | {'head_dim': 8})}", "data.max_frames=400"]
    words += ["train_conf={max_steps: 12, save_per_step: 12, cv_at_start: true, monitor: loss}"]
    words += ["train_conf.scheduler_conf.warmup_steps=1", "listening.utterances=1"]
    runs.fit([*map(str, words), "speaker_encoder.weights=untrained"], root / "small")
    return root / "small"


@parts.NEW_TRANSFORMERS
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_requests_with_other_seeds_and_temperatures_share_a_batch(base, device):
    voice = lockstep.Voice.load(base.run, overrides=NAMED, device=device)
    settings = [("good", 0, 1.0), ("one no yes", 1, 0.5), ("good", 2, 1.0), ("no", 3, 1.0)]
    requests = [{"text": text, "seed": seed, "temperature": heat, **PROMPT} for text, seed, heat in settings]
    for request, speech in zip(requests, voice.speak_many(requests), strict=True):
        np.testing.assert_array_equal(speech.samples, voice.speak(**request).samples)


def test_an_old_transformers_is_named_as_the_fault(base, monkeypatch):
    installed = metadata.version
    monkeypatch.setattr(
        metadata, "version", lambda name: "4.51.3" if name == "transformers" else installed(name)
    )
    with pytest.raises(UsageError, match="pip install 'transformers>="):
        lockstep.Voice.load(base.run, overrides=NAMED)


def curve(run, name):
    points = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [point[name] for point in points if name in point]


def exported(run, out, *more):
    export.main(["--checkpoint", str(run), "--out", str(out), *more])
    return out


def settings_in(words):
    return [word for word in words if "=" in word and word[0] != "-"]


def batches(words, train=True, epoch=0):
    recipe = load_recipe("codec_lm", settings_in(words))
    data = recipe.family(recipe, CPU, {}).data
    corpus = data.read([words[words.index("--train_data") + 1]], train=True)
    data.learn(corpus)
    (loader := data.loader(corpus, train=train)).set_epoch(epoch)
    return data, corpus, list(loader)


def test_a_sequence_is_the_speaker_the_text_the_codes_and_the_end_mark(base):
    data, corpus, made = batches(base.words, train=False)
    rows, batch = {utt: row for row, utt in enumerate(corpus.table["utt"].to_pylist())}, made[-1]
    row, ids = rows[batch["utts"][0]], batch["input_ids"][0]
    codes, (_, text, speaker) = parts.Toy(2).encode(corpus.audio(row, 8000)), corpus.utterance(row)
    spoken = [f"<|code_{slot}_{code}|>" for frame in codes.tolist() for slot, code in enumerate(frame)]
    expected = ["<s>", "<|speaker|>", *speaker, "<|text|>", *text, "<|speech|>", *spoken, "<|end_of_speech|>"]
    assert data.family.layout.tokenizer.convert_ids_to_tokens(ids[: len(expected)]) == expected
    assert batch["counts"][0] == len(spoken) + 1
    assert batch["places"][: len(spoken) + 1].tolist() == [*range(len(expected))][-len(spoken) - 1 :]


def test_prompts_are_other_clips_of_the_speaker_and_keep_the_budget(base):
    words = [*base.words, "codec.variants=1", "model.code_noise=0"]
    data, corpus, alone = batches(words, train=False)
    end, owners = data.family.layout.tokens.end, {}

    def clips_in(batch):
        for utt, targets in zip(batch["utts"], batch["targets"].split(batch["counts"].tolist()), strict=True):
            ends = (targets == end).nonzero()[:-1, 0] + 1
            yield utt, [tuple(each.tolist()) for each in targets.tensor_split(ends)]

    for batch in alone:
        owners |= {codes: utt for utt, (codes,) in clips_in(batch)}
    frames = dict(zip(corpus.table["utt"].to_pylist(), corpus.column("frames"), strict=True))
    epochs = [{}, {}]
    for epoch, seen in enumerate(epochs):
        for batch in batches(words, epoch=epoch)[2]:
            lines = {utt: [owners[each] for each in turns] for utt, turns in clips_in(batch)}
            assert len(lines) * max(sum(map(frames.get, utts)) for utts in lines.values()) <= 400
            seen |= lines
        assert seen.keys() == frames.keys() and every(utts[-1] == utt for utt, utts in seen.items())
        joined = [utts for utts in seen.values() if len(utts) == 2]
        assert 0.25 < len(joined) / len(seen) < 0.75
        assert every(first != last and first.split("_")[0] == last.split("_")[0] for first, last in joined)
    assert epochs[0] != epochs[1]


def test_variants_and_noise_change_what_training_reads_and_no_more(base):
    def first_targets(*more, epoch=0):
        made = batches([*base.words, "model.prompt_share=0", *more], epoch=epoch)[2]
        rows = (
            zip(each["utts"], each["targets"].split(each["counts"].tolist()), strict=True) for each in made
        )
        return {utt: targets.tolist() for each in rows for utt, targets in each}, made

    (plain, made), varied = first_targets("codec.variants=1"), first_targets()[0]
    assert 0.2 < np.mean([plain[utt] != varied[utt] for utt in plain]) < 0.8
    assert every(abs(len(varied[utt]) - len(plain[utt])) <= 0.05 * len(plain[utt]) + 4 for utt in plain)
    assert plain == first_targets("codec.variants=1", "model.code_noise=0")[0]
    read = torch.cat([batch["input_ids"].flatten()[batch["places"]] for batch in made])
    targets = torch.cat([batch["targets"] for batch in made])
    assert 0.04 < (read != targets).float().mean() < 0.14
    assert torch.equal((read - 100) // 8, (targets - 100) // 8)  # Each stays in its codebook.


@pytest.fixture(scope="module")
def killed(base):
    """The runs of `base`, killed after step 3. Copy one before resuming it."""
    for name, more in (("full", []), ("lora", LORA)):
        words = [*base.words, *KILL, *more]
        assert launch(runs.killed_fit, 1, words, base.root / "killed" / name, 3, check=False).codes == [-9]
    return base.root / "killed"


def fit_all(cases, environment):
    os.environ.update(environment)
    for folder, words in cases.items():
        runs.fit(words, folder)


def test_two_ranks_share_the_codes_and_learn_the_same_also_after_a_kill(base, killed, tmp_path):
    words, log = [*base.words, f"data.cache_dir={tmp_path / 'cache'}"], tmp_path / "log"
    sharded = [*words, "train_conf.parallel=fsdp", "model.activation_checkpointing=true"]
    cases = {
        "ddp": words,
        "fsdp": sharded,
        "fsdp_lora": [*sharded, *LORA, "listening.utterances=1"],
        "resumed": sharded + KILL,
    }
    shutil.copytree(killed / "full", tmp_path / "resumed")
    launch(fit_all, 2, {tmp_path / name: each for name, each in cases.items()}, {"TOY_LOG": str(log)})
    encoded = Counter(log.read_text().splitlines())
    counts = [len((base.root / name / "text").read_text().splitlines()) for name in ("train", "cv")]
    assert len(encoded) == 2 * counts[0] + counts[1] and encoded.total() == len(encoded) + 1  # A prompt.
    for name in cases:
        expected = runs.weights(base.root / ("lora" if "lora" in name else "full"))
        torch.testing.assert_close(runs.weights(tmp_path / name), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_resume_is_exact_even_if_the_cache_is_damaged(base, killed, name, tmp_path):
    cache = tmp_path / "cache"
    shutil.copytree(os.path.join(os.environ["LOCKSTEP_CACHE"], "precomputed"), cache / "precomputed")
    for path in (records := list(cache.glob("precomputed/*/*.records"))):
        path.write_bytes(path.read_bytes()[::-1])
    run = shutil.copytree(killed / name, tmp_path / "run")
    runs.fit(base.words, run, *KILL, *LORA * (name == "lora"), f"data.cache_dir={cache}")
    assert records and curve(run, "CV/loss") == curve(base.root / name, "CV/loss")
    torch.testing.assert_close(runs.weights(run), runs.weights(base.root / name), atol=0, rtol=0)


def test_weighted_corpora_and_a_clip_that_breaks(base, tmp_path, caplog):
    folder = tmp_path / "more" / "ann"
    folder.mkdir(parents=True)
    for number, word in enumerate(("no", "yes", "one")):
        shutil.copy(runs.CORPUS / "audio" / f"robot_{word}_1.flac", folder / f"{number}.flac")
        (folder / f"{number}.txt").write_text(word)
    recipe = load_recipe(
        "codec_lm", [*settings_in(base.words), "data.weights=[1, 3]", "model.prompt_share=1"]
    )
    data = recipe.family(recipe, CPU, {}).data
    data.learn(corpus := data.read([base.root / "cv", folder.parent], train=True))
    (folder / "2.flac").write_bytes(b"broken")
    seen = Counter(utt for batch in data.loader(corpus, train=True) if batch for utt in batch["utts"])
    assert Counter(seen.values()) == {3: 2, 1: len(corpus) - 3} and "Dropped" in caplog.text


@pytest.mark.parametrize("tied", [True, False])
def test_under_lora_new_tokens_train_and_a_later_fine_tune_leaves_the_tables(base, tied, tmp_path):
    lm = parts.save_lm(tmp_path / "lm", tied)
    runs.fit(parts.arguments(base.root, lm), tmp_path / "run", *LORA, "train_conf.max_steps=2")
    family = Trained.open(tmp_path / "run", CPU, overrides=NAMED).family
    family.load_pretrained(model := family.build())
    start, end, published = (
        model.state_dict(),
        runs.weights(tmp_path / "run"),
        load_file(lm / "model.safetensors"),
    )
    assert torch.equal(start[TABLE][:96], published["model.embed_tokens.weight"][:96].float())
    assert len(end[TABLE]) == 96 + 4 + 16 == len(start[TABLE][96:].unique(dim=0)) + 96
    assert torch.equal(end[TABLE], end[HEAD]) == tied
    for key in (TABLE, HEAD):
        assert (end[key] - start[key])[96:].abs().amax(1).median() > 1e-4
    assert torch.equal(end["lm.model.norm.weight"], start["lm.model.norm.weight"])

    words = ["--config", "finetune", "--device=cpu", "--train_data", str(base.root / "cv"), *NAMED, *LORA]
    source = tmp_path / "run" / "epoch_0_step_2.pt"
    runs.fit(words, tmp_path / "later", "--init_from", source, "train_conf.max_steps=21")
    changed = {key for key, value in runs.weights(tmp_path / "later").items() if not value.equal(end[key])}
    assert every(key.endswith("_proj.weight") for key in changed)


@pytest.mark.parametrize("name", ["full", "lora"])
def test_plain_transformers_loads_the_export_with_the_same_loss(base, name, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    out = exported(base.root / name, tmp_path / "out", *NAMED)
    lm, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    corpus, sums, counts = (
        Trained.open(out, CPU, overrides=NAMED).family.data.read([base.root / "cv"], train=False),
        0,
        0,
    )
    for row in range(len(corpus)):
        (_, text, speaker), codes = corpus.utterance(row), parts.Toy(2).encode(corpus.audio(row, 8000))
        spoken = "".join(f"<|code_0_{a}|><|code_1_{b}|>" for a, b in codes.tolist()) + "<|end_of_speech|>"
        ids = tokenizer(
            f"<|speaker|>{speaker}<|text|>{text}<|speech|>{spoken}", return_tensors="pt"
        ).input_ids
        labels, count = ids.clone(), codes.numel() + 1
        labels[0, :-count] = -100
        sums, counts = sums + lm(ids, labels=labels).loss.item() * count, counts + count
    assert sums / counts == pytest.approx(
        read_info(base.root / name / "best.pt")["loss_dict"]["loss"], abs=1e-5
    )
    assert lm.generation_config.eos_token_id == ids[0, -1]


def test_an_export_speaks_as_its_checkpoint_does_without_what_it_was_made_from(base, small, tmp_path):
    lm = shutil.copytree(base.root / "lm", tmp_path / "lm")
    mimi = shutil.copytree(base.root / "mimi", tmp_path / "mimi")
    for run, overrides, source in (
        (base.run, [*NAMED, f"model.pretrained={lm}"], lm),
        (small, [f"codec.weights={mimi}"], mimi),
    ):
        voice, out = (
            lockstep.Voice.load(run, overrides=overrides),
            exported(run, tmp_path / "out", *overrides),
        )
        asked = [{"speaker": "alto"}, {"speaker": "alto", "seed": 1}, {"speaker": "bass"}, PROMPT]
        expected = [voice.speak("no", temperature=1, **each).samples for each in asked]
        assert len({each.tobytes() for each in expected}) > 2
        shutil.rmtree(source)
        assert str(tmp_path.parent) not in (text := (out / "voice.json").read_text()) and __file__ not in text
        again = lockstep.Voice.load(out.rename(tmp_path / run.name), overrides=overrides[:-1])
        for each, samples in zip(asked, expected, strict=True):
            assert np.array_equal(again.speak("no", temperature=1, **each).samples, samples)


def test_an_export_is_a_pretrained_model_for_its_own_codec_alone(base, tmp_path):
    words = parts.arguments(base.root, exported(base.run, tmp_path / "out", *NAMED))
    runs.fit(words, tmp_path / "on", "train_conf.max_steps=2")
    best = read_info(base.run / "best.pt")["loss_dict"]["loss"]
    assert curve(tmp_path / "on", "CV/loss")[0] == pytest.approx(best, abs=1e-6)
    with pytest.raises(UsageError, match="has learnt other codes .*codec.args"):
        runs.fit(words, tmp_path / "other", "codec.args.gain=3")


def test_a_new_model_learns_and_is_heard_and_measured(base, small, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    losses = curve(small, "CV/loss")
    assert losses[-1] < losses[0] - 0.1
    heard = EventAccumulator(str(small / "tensorboard")).Reload().Tags()["audio"]
    assert {tag.rpartition("/")[2] for tag in heard} == {"synthesised", "recording"}
    measures = ["--measures", "runaway", "similarity", "mcd", "--max_utts", "2"]
    (row,) = scored(tmp_path, small / "best.pt", base.root / "cv", *measures)
    assert row["loss_dict"]["loss"] == pytest.approx(losses[-1], abs=1e-5)
    assert row["measures"].keys() == {"runaway", "similarity", "mcd"}
    assert np.isfinite(list(row["measures"].values())).all()


def test_finetune_adds_a_voice_to_an_export(small, tmp_path):
    source = exported(small, tmp_path / "source", "--drop_speakers", "bass", "robot", "soprano", "tenor")
    tune(source, clips(tmp_path / "ann"), tmp_path / "out", "--keep_speakers", "listening.requests=2")
    shutil.rmtree(source)
    voice = lockstep.Voice.load(tmp_path / "out")
    assert voice.speakers == ["alto", "ann"] and voice.speak("no", speaker="ann").seconds > 0
    before, after = runs.weights(small), load_file(tmp_path / "out" / "model.safetensors")
    assert 0 < (before[TABLE] - after["model.embed_tokens.weight"]).abs().max() < 0.01


def test_what_gives_the_tokens_their_meaning_cannot_change(base, small, tmp_path):
    with pytest.raises(UsageError, match="other features .*codec.weights"):
        lockstep.Voice.load(small, overrides=[f"codec.weights={parts.save_mimi(tmp_path / 'mimi', seed=1)}"])
    lm = shutil.copytree(base.root / "lm", tmp_path / "lm")
    words = parts.arguments(base.root, lm)
    runs.fit(words, tmp_path / "run", "train_conf.max_steps=2")
    with pytest.raises(ExecutorError, match="codec.codebooks: 2 -> 4"):
        runs.fit(words, tmp_path / "run", "codec.codebooks=4")
    parts.save_tokenizer(lm, start="<start>")
    with pytest.raises(ExecutorError, match="tokenizer: "):
        runs.fit(words, tmp_path / "run")


def test_a_codec_that_a_checkpoint_names_is_never_run(base, tmp_path):
    with pytest.raises(UsageError, match="your own codec .* is never run"):
        lockstep.Voice.load(base.run)
    words = ["--config", "finetune", "--train_data", str(base.root / "cv"), "--init_from", str(base.run)]
    with pytest.raises(RecipeError, match="codec.name is missing"):
        runs.fit(words, tmp_path / "new")
    words = [word for word in base.words if not word.startswith("codec=")]
    with pytest.raises(RecipeError, match="is never run"):
        runs.fit(words, shutil.copytree(base.run, tmp_path / "run"))


@pytest.mark.parametrize(
    ("text", "asked", "message"),
    [
        ("no", {}, "several voices"),
        ("no", {"speaker": "alt"}, "Did you mean alto"),
        ("no", {"prompt": PROMPT["prompt"]}, "as prompt_text"),
        ("no", {"speaker": "alto", "speed": 2}, "no setting speed"),
        ("no", {**PROMPT, "prompt_text": "good " * 500}, "Give a shorter prompt"),
    ],
)
def test_requests_that_are_refused(base, text, asked, message):
    with pytest.raises(UsageError, match=message):
        lockstep.Voice.load(base.run, overrides=NAMED).speak(text, **asked)


def test_a_model_without_prompts_refuses_one_and_a_text_cannot_spell_a_mark(base, tmp_path):
    runs.fit(base.words, tmp_path, "model.prompt_share=0", "text.normalize=false", "train_conf.max_steps=2")
    voice = lockstep.Voice.load(tmp_path, overrides=NAMED)
    with pytest.raises(UsageError, match="trained without prompts.*name a speaker: alto"):
        voice.speak("no", **PROMPT)
    with pytest.raises(UsageError, match="spells one of the layout's own tokens"):
        voice.speak("no<|code_0_1|>", speaker="alto")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.config.hiden_size=8", "Did you mean hidden_size"),
        ("model.config.max_position_embeddings=20", "set data.max_seconds=0.4"),
        ("model.pretrained=null", "either `pretrained`"),
        ("codec.name=mini", "none of mimi, snac"),
        ("codec={name: mimi, weights: /no/such/folder}", "There is no /no/such/folder/config.json"),
        ("model.layout=orpheus", "takes a text as it is written"),
        ("--dpo", "have no reject_speech_token"),
    ],
)
def test_check_data_fails_where_training_would(base, setting, message):
    words = [str(base.root / "cv"), "--config", "codec_lm", *settings_in(base.words)]
    with pytest.raises((RecipeError, UsageError, DataError), match=message):
        check_data.main([*words, setting.replace("--dpo", "train_conf.dpo={}")])


def test_dpo_on_generated_codes(base, small, tmp_path, capsys):
    rows = made_up_rows(6, 0)
    for seed, row in enumerate(rows):
        asked = [f"--text={row['text']}", "--speaker=alto", f"--seed={seed}", "--max_tokens=14"]
        generate.main(["--checkpoint", str(small), *asked])
        row["reject_speech_token"] = [int(code) for code in capsys.readouterr().out.split()]
        assert len(row["reject_speech_token"]) in (4, 8, 12)
        row["speech_token"] = [seed, 1, 2, 3] if seed % 2 else None
    words = ["--config", "finetune", "--device=cpu", "--init_from", str(small), "--dpo", "--train_data"]
    words += [str(write_shards(tmp_path / "pairs", rows)), "train_conf.dpo={sft_weight: 0, beta: 1}"]
    settings = "max_steps=4 log_interval=1 scheduler=constantlr batches_per_step=3"
    words += [f"train_conf.{setting}" for setting in settings.split()]
    runs.fit(words, tmp_path / "one", "data.max_frames=100")
    margins = curve(tmp_path / "one", "TRAIN/margin")
    assert margins[0] == 0 and margins[-1] > 0.01
    launch(runs.fit, 2, words, tmp_path / "two", "data.max_frames=100", "train_conf.parallel=fsdp")
    assert curve(tmp_path / "two", "TRAIN/margin") == pytest.approx(margins, abs=1e-4)


def test_speech_lm_speaks_through_the_codec_that_made_its_tokens(tmp_path):
    words = ["--config", "speech_lm", "--device=cpu", "--num_workers=0", "train_conf.max_steps=1"]
    words += ["--train_data", str(runs.token_shards(tmp_path / "data", [8])), "train_conf.precision=fp32"]
    words += ["model={width: 16, layers: 1, heads: 2, speech_vocab_size: 8}"]
    runs.fit(words, tmp_path / "run", "speaker_encoder={stored: false, weights: untrained}")
    with pytest.raises(UsageError, match="does not turn text into speech"):
        lockstep.Voice.load(tmp_path / "run")
    voice = lockstep.Voice.load(tmp_path / "run", overrides=[*NAMED, "codec.codebooks=4"])
    lengths = {len(voice.speak("ab", prompt=PROMPT["prompt"], seed=seed).samples) for seed in range(4)}
    assert len(lengths) > 1 and every(length and length % 400 == 0 for length in lengths)
    assert [each.text for each in voice.stream("**ab. cd**", prompt=PROMPT["prompt"])] == ["ab.", "cd"]
