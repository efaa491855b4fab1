"""A tiny Qwen3-TTS goes through Lockstep, with the real package as the oracle."""

import json
import shutil
import signal
import weakref
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.optim.optimizer import register_optimizer_step_post_hook

import lockstep
from lockstep.conf import RecipeError
from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.garbage import no_garbage_collection
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.networks import CPU
from lockstep.tools.core.speech import Recording, Request
from lockstep.tools.families.qwen3_tts.folder import CODE_TABLE, TEXT_TABLE
from lockstep.tools.families.qwen3_tts.layout import Layout
from lockstep.tools.families.qwen3_tts.network import OFFSETS, _spread
from tests.checks import every
from tests.codec_lm.parts import save_mimi
from tests.launch import launch
from tests.qwen3_tts import parts
from tests.tools import runs
from tests.tools.test_tuning import clips, contents, tune

pytestmark = pytest.mark.slow


def prepared(family, text, seed=0, **more):
    settings = family.recipe.synthesis.model_copy(update={"seed": seed})
    return family.prepare(family.with_voice(Request(text, settings, **more)))[0]


def assert_same_sound(speech, expected):
    """Lockstep turns loud speech down, and stops a model that runs on a frame later than the package."""
    ours = speech.samples[: len(expected)]
    assert len(expected) >= 2 * 1920 and len(speech.samples) - len(expected) in (0, 1920 * (not speech.ended))
    np.testing.assert_allclose(ours / np.abs(ours).max(), expected / np.abs(expected).max(), atol=1e-3)


@pytest.fixture(scope="module")
def voice(run):
    return parts.exported(run, run.with_name("voice"))


# The objective


@pytest.mark.parametrize("shifted", [False, True])
def test_clips_learnt_by_heart_come_back_through_the_packages_generate(root, tmp_path, monkeypatch, shifted):
    """Both speakers say the same texts. The fault of the official script, one more shift, must fail this."""
    plain = Layout.batch

    def shifted_again(layout, lines):
        targets = torch.cat([line.codes.roll(-1, 0) for line in lines])
        return plain(layout, lines) | {"targets": targets}

    if shifted:
        monkeypatch.setattr(Layout, "batch", shifted_again)
    words = ["model.streaming_share=0.5", "model.prompt_share=0", "train_conf.max_steps=200"]
    parts.fit(root, tmp_path / "run", *words, "train_conf.save_per_epoch=0")
    tts, found, distinct = parts.package(parts.exported(tmp_path / "run", tmp_path / "voice")), [], set()
    for number, (speaker, _, text, language, instruct) in enumerate(parts.CLIPS[:4]):
        codes = tts.model.speech_tokenizer.encode(*parts.heard(root / f"clips/{number}.wav")).audio_codes[0]
        distinct.add(str(codes[:5].tolist()))
        assert len(codes) > len(text) and len(codes.unique(dim=0)) > 3
        for streaming in (False, True):
            said = parts.generate(tts, text, speaker, "English" if language else "Auto", instruct, streaming)
            found.append(torch.equal(said, codes))
    assert len(distinct) == 4 and found == [not shifted] * 8


def lines_of(family):
    draw, layout = torch.Generator().manual_seed(0), family.layout
    return [
        layout.line(
            layout.text_ids(text), torch.randint(16, (frames, 4), generator=draw), voice, streaming=streaming
        )._replace(ended=True)
        for text, frames, voice, streaming in [
            ("hello", 9, family.voices.vector_of("alto"), False),
            ("Good. And more.", 3, None, False),
            ("Good.", 14, family.voices.vector_of("Bass"), True),
        ]
    ]


@pytest.mark.parametrize("training", [False, True])
def test_a_rows_loss_depends_on_neither_its_padding_nor_its_neighbours(run, training):
    family, model = parts.opened(run)
    lines, seeds = lines_of(family), torch.tensor([5, 6, 7])
    together = model.train(training)(family.layout.batch(lines) | {"seeds": seeds}, CPU)
    alone = [model(family.layout.batch([lines[n]]) | {"seeds": seeds[n : n + 1]}, CPU) for n in range(3)]
    assert together["per_example_weight"].tolist() == [10, 4, 15]
    torch.testing.assert_close(
        together["per_example"], torch.stack([each["loss"] for each in alone]).detach()
    )
    torch.testing.assert_close(together["loss"] * 29, sum(each["loss"] * each["weight"] for each in alone))


def test_the_loss_is_that_of_the_packages_own_forwards(run, voice):
    (family, model), talker = parts.opened(run), parts.package(voice).model.talker
    line = lines_of(family)[0]
    batch = family.layout.batch([line]) | {"utts": ["one"]}
    result = talker(inputs_embeds=model.embed(batch, CPU)[0], output_hidden_states=True)
    first = F.cross_entropy(result.logits[0, -10:], F.pad(line.codes[:, 0], (0, 1), value=model.end))
    logits = talker.forward_sub_talker_finetune(line.codes, result.hidden_states[0][-1][0, -10:-1])[0]
    rest = F.cross_entropy(logits.flatten(0, 1), line.codes[:, 1:].flatten())
    torch.testing.assert_close(model(batch, CPU)["loss"], first + 0.3 * rest)


def test_a_step_reads_no_value_from_the_device(run, monkeypatch):
    """Tensors on the meta device have no values, and do not mix with those of the host."""
    (family, model), meta = parts.opened(run), torch.device("meta")
    monkeypatch.setattr(torch, "autocast", lambda **_: nullcontext())  # It does not know that device.
    batch = family.layout.batch(lines_of(family)) | {"seeds": torch.arange(3)}
    model.to(meta).train()(batch, meta)["loss"].backward()
    assert every(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.gpu
def test_a_gpu_trains_in_bf16_and_draws_the_cpus_codes(root, run, tmp_path):
    parts.fit(root, tmp_path, *parts.SHORT, "--device=cuda", "train_conf.precision=bf16")
    assert every(value.isfinite().all() for value in runs.weights(tmp_path).values())
    family, model = parts.opened(run)
    requests = [prepared(family, "hello", speaker="alto")]
    expected = family.sample(model, requests, 1.0)[0].codes
    assert torch.equal(family.sample(model.cuda(), requests, 1.0)[0].codes, expected)


def test_a_batchs_cache_is_freed_without_the_garbage_collector(run):
    family, model = parts.opened(run)
    caches = []
    model.talker.model.register_forward_hook(
        lambda *call: caches.append(weakref.ref(call[2].past_key_values))
    )
    with no_garbage_collection():
        family.sample(model, [prepared(family, "hello", speaker="alto")], 1.0)
        assert caches and every(cache() is None for cache in caches)


def test_a_share_of_the_frames_takes_each_equally_often():
    frames, counts = torch.tensor([7, 1, 5]), torch.tensor([3, 1, 5])
    drawn = torch.stack([_spread(frames, counts, torch.full((3,), (n + 0.5) / 35)) for n in range(35)])
    assert every(len(row.unique()) == 9 for row in drawn)
    assert drawn.flatten().bincount().tolist() == [15] * 7 + [35] * 6


def test_only_the_text_rows_of_the_corpus_have_optimizer_state(root, tmp_path):
    shapes = set()

    def note(optimizer, *_):
        shapes.update(tuple(each["exp_avg"].shape) for each in optimizer.state.values())

    with register_optimizer_step_post_hook(note):
        parts.fit(root, tmp_path / "run", "train_conf.max_steps=2")
    tts, used = parts.package(root / "base"), set()
    for _, _, text, _, instruct in parts.CLIPS:
        used |= {
            *tts.processor(text=text + (instruct and tts._build_instruct_text(instruct)))["input_ids"][0]
        }
    assert (len(used), 24) in shapes and (2000, 24) not in shapes
    after = load_file(parts.exported(tmp_path / "run", tmp_path / "voice") / "model.safetensors")[TEXT_TABLE]
    changed = (after != load_file(root / "base/model.safetensors")[TEXT_TABLE]).any(1)
    assert {*changed.nonzero()[:, 0].tolist()} == used


def test_it_is_the_same_run_on_two_ranks_sharded_and_after_a_kill(root, run, tmp_path):
    launch(fit_both_ways, 2, root, tmp_path)
    assert launch(fit_until_killed, 1, root, tmp_path / "killed", check=False).codes == [-signal.SIGKILL]
    parts.fit(root, tmp_path / "killed", *parts.SHORT)
    assert "_step_2: step 2," in (tmp_path / "killed/train.log").read_text()
    torch.testing.assert_close(runs.weights(tmp_path / "killed"), runs.weights(run), rtol=0, atol=0)
    for name in ("ddp", "fsdp"):
        torch.testing.assert_close(runs.weights(tmp_path / name), runs.weights(run), rtol=0, atol=2e-4)


def fit_both_ways(root, folder):
    parts.fit(root, folder / "ddp", *parts.SHORT)
    more = "train_conf.parallel=fsdp", "model.activation_checkpointing=true", "loader.frames_per_pass=100"
    parts.fit(root, folder / "fsdp", *parts.SHORT, *more)


def fit_until_killed(root, folder):
    parts.fit(root, folder, *parts.SHORT, kill_at=3)


# Speech and exports


@pytest.mark.parametrize(
    ("speaker", "language", "instruct"), [("alto", "English", None), ("BASS", "Chinese", "Be sad.")]
)
def test_the_package_says_by_name_what_the_run_and_its_export_say(run, voice, speaker, language, instruct):
    tts, text = parts.package(voice), "goodBy, 你好!"
    assert tts.get_supported_speakers() == ["alto", "bass"]
    for source in (run, voice):
        ours = lockstep.Voice.load(source, device="cpu")
        speech = ours.speak(text, speaker=speaker, language=language, instruct=instruct, temperature=0)
        limit = len(speech.samples) // 1920 + speech.ended
        theirs = tts.generate_custom_voice(
            text, speaker, language, instruct, max_new_tokens=limit, **parts.GREEDY
        )
        assert_same_sound(speech, theirs[0][0])


@pytest.mark.parametrize("said", [None, "a", "A text of far more tokens than the prompt has frames."])
def test_an_export_may_stay_able_to_clone(root, run, tmp_path, said):
    folder, prompt = parts.exported(run, tmp_path / "base", "model.tts_model_type=base"), root / "clips/0.wav"
    speech = lockstep.Voice.load(folder, device="cpu").speak(
        "good", prompt=prompt, prompt_text=said, language="en", temperature=0
    )
    limit = len(speech.samples) // 1920 + speech.ended
    theirs = parts.package(folder).generate_voice_clone(
        "good", "English", parts.heard(prompt), said, not said, max_new_tokens=limit, **parts.GREEDY
    )
    assert_same_sound(speech, theirs[0][0])


def test_a_request_goes_by_its_own_seed_and_is_scored_as_it_was_drawn(root, run):
    family, model = parts.opened(run)
    prompt = Recording.of_file(root / "clips/1.wav")
    first = prepared(family, "hello", speaker="alto")
    requests = [first, replace(first, settings=first.settings.model_copy(update={"seed": 4}))]
    requests += [prepared(family, "Yes, that is a good and long one.", 1, prompt=prompt, prompt_text="Good.")]
    requests += [prepared(family, "a", seed, speaker="Bass", instruct="Be glad.") for seed in range(4)]
    samples = family.sample(model, requests, 1.3)
    assert {each.ended for each in samples} == {False, True} and len(
        {len(each.codes) for each in samples}
    ) > 3
    for request, drawn, scores in zip(
        requests, samples, family.log_probabilities(model, requests, samples, 1.3), strict=True
    ):
        assert torch.equal(family.sample(model, [request], 1.3)[0].codes, drawn.codes)
        torch.testing.assert_close(scores, drawn.log_probabilities, atol=1e-4, rtol=0)


def short(speech, request):
    return -speech.seconds


def test_grpo_under_lora_trains_the_adapters_alone(root, run, tmp_path):
    words = ["--grpo", f"train_conf.grpo.rewards={{'{__name__}:short': 1}}", "train_conf.grpo.samples=3"]
    words += ["train_conf.lora.rank=2", "train_conf.max_steps=2", "train_conf.batches_per_step=1"]
    parts.fit(root, tmp_path / "grpo", *words, "train_conf.monitor=loss", source="run")
    before, after = runs.weights(run), runs.weights(tmp_path / "grpo")
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    assert every("_proj." in key or ".lm_head." in key for key in changed)
    assert {key.split(".")[1] for key in changed} == {"model", "code_predictor"}


def test_finetune_adds_a_voice_and_new_text_rows_to_an_export(voice, tmp_path):
    source = shutil.copytree(voice, tmp_path / "source")
    words = [
        "--measures=mcd",
        "--keep_speakers",
        "speaker_encoder.weights=untrained",
        "train_conf.lora.rank=2",
    ]
    tune(source, clips(tmp_path / "Cleo", 4), tmp_path / "out", *words, "train_conf.memory_gib=8")
    shutil.rmtree(source)
    assert parts.package(tmp_path / "out").get_supported_speakers() == ["alto", "bass", "cleo"]
    assert len(lockstep.Voice.load(tmp_path / "out", device="cpu").speak("No.", speaker="Cleo").samples)
    assert every(str(tmp_path).encode() not in content for content in contents(tmp_path / "out").values())
    info = read_info(tmp_path / "out.work/run/best.pt")
    rows = info["family_state"]["text_rows"]
    old = json.loads((voice / "voice.json").read_text())["family_state"]["text_rows"]
    assert rows[: len(old)] == old and runs.weights(tmp_path / "out.work/run")[OFFSETS][len(old) :].any()
    assert info["monitor"] == "mcd"


def published_as(kind, voice, folder):
    """A folder as Qwen publishes the types without a speaker encoder. Its alto speaks a dialect."""
    shutil.copytree(voice, folder, ignore=shutil.ignore_patterns("voice.json", "speaker_encoder"))
    config = json.loads((folder / "config.json").read_text()) | {"tts_model_type": kind}
    config["talker_config"]["spk_is_dialect"]["alto"] = "sichuan_dialect"
    config["talker_config"] |= {"spk_id": {}, "spk_is_dialect": {}} if kind == "voice_design" else {}
    (folder / "config.json").write_text(json.dumps(config))
    weights = {key: value.bfloat16() for key, value in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(("kind", "speaker"), [("custom_voice", "Alto"), ("voice_design", None)])
def test_the_other_published_types_speak_and_train(root, voice, tmp_path, kind, speaker):
    folder = published_as(kind, voice, tmp_path / kind)
    family, model = parts.opened(folder)
    ours = family.sample(model, [prepared(family, "good", speaker=speaker, instruct="Be sad.")], 0)[0].codes
    theirs = parts.generate(
        parts.package(folder), "good", speaker, instruct="Be sad.", repetition_penalty=1.0
    )
    assert len(theirs) > 1 and torch.equal(ours[:24], theirs)
    with pytest.raises(UsageError, match="takes no prompt"):
        prepared(family, "good", prompt=Recording.of_file(root / "clips/0.wav"))
    with pytest.raises(UsageError, match="no speaker encoder, so it cannot clone"):
        parts.fit(
            root, tmp_path / "refused", "train_conf.max_steps=1", "model.tts_model_type=base", source=folder
        )

    parts.fit(root, tmp_path / "run", "train_conf.max_steps=1", source=folder)
    out = parts.exported(tmp_path / "run", tmp_path / "out", "--drop_speakers", "Bass")
    tts, table = parts.package(out), load_file(out / "model.safetensors")[CODE_TABLE]
    assert tts.get_supported_speakers() == ["alto"] and len(parts.generate(tts, "good", "alto"))
    for name, row in family.config["talker_config"]["spk_id"].items():
        assert table[row].any() == (name == "alto")


def test_a_new_model_with_mimi_speaks_through_the_packages_generate(root, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "code_predictor_config": {"hidden_size": 16}}
    words = ["--config=qwen3_tts_small", f"codec.weights={save_mimi(tmp_path / 'mimi')}", "codec.variants=1"]
    words += [f"model.config={json.dumps(sizes)}", "train_conf.max_steps=2", "train_conf.max_epoch=9"]
    parts.fit(root, tmp_path / "run", *words, source=None)
    tts, text = parts.package(parts.exported(tmp_path / "run", tmp_path / "voice")), "An assistantLike ü."
    theirs = parts.generate(tts, text, "bass", repetition_penalty=1.0)
    for source in ("run", "voice"):
        family, model = parts.opened(tmp_path / source)
        ours = family.sample(model, [prepared(family, text, speaker="Bass")], 0)[0].codes
        assert len(theirs) > 1 and torch.equal(ours[:24], theirs)


def test_mistakes_are_named(root, run, voice, tmp_path):
    with pytest.raises(UsageError, match="trained on another text table"):
        parts.opened(run, f"model.pretrained={voice}")
    with pytest.raises(RecipeError, match="Give a model of Qwen3-TTS as --pretrained"):
        parts.fit(root, tmp_path / "a", "--config=qwen3_tts", "train_conf.max_steps=1", source=None)
    with pytest.raises(RecipeError, match="Did you mean hidden_size"):
        parts.opened(root / "base", "model.config.hiden_size=3")
    with pytest.raises(UsageError, match="needs a recording"):
        prepared(parts.opened(root / "base")[0], "good")

    soundfile.write(tmp_path / "long.wav", np.sin(np.arange(31 * 8000)) / 2, 8000)
    with pytest.raises(UsageError, match="long.wav is too long"):
        prepared(
            parts.opened(run)[0], "good", prompt=Recording.of_file(tmp_path / "long.wav"), prompt_text="a"
        )

    rows = shutil.copytree(root / "clips", tmp_path / "clips") / "all.jsonl"
    rows.write_text(rows.read_text().replace("Bass", "ALTO"))
    with pytest.raises(UsageError, match="(?i)takes the speakers alto and alto for one"):
        parts.fit(tmp_path, tmp_path / "b", "train_conf.max_steps=1", source=root / "base")
