"""Speech is right in spite of the faults of CosyVoice's own inference."""

import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch

import lockstep
from benchmarks import small_cosyvoice
from lockstep.frontend.speaker import onnx_network
from lockstep.tools import export
from lockstep.tools.core.options import ModelOptions
from lockstep.tools.families.cosyvoice import verification
from lockstep.tools.families.cosyvoice.config import Yaml
from lockstep.tools.families.cosyvoice.engine import Engine
from lockstep.tools.families.cosyvoice.folder import Folder
from tests.checks import every
from tests.cosyvoice import workshop
from tests.cosyvoice.test_speaking import copy_of
from tests.cosyvoice.test_texts import roomy


def write_prompt(path):
    soundfile.write(path, workshop.wav_of("abcdabcd", random.Random(0)), workshop.RATE)
    return path


def exported(shop, out, *more):
    words = ["--pretrained", shop.pretrained, "--checkpoint", shop.pretrained / "flow.pt", "--out", out]
    return workshop.refusal(export.main, [*words, *more])


def on_transformers(shop, folder):
    """The steps of `Voice` against a whole pass, and exports. The text model's file is bf16, as published."""
    import transformers

    text_model = shop.pretrained / "CosyVoice-BlankEN"
    if shop.is_real:
        transformers.Qwen2ForCausalLM.from_pretrained(text_model).bfloat16().save_pretrained(text_model)
    else:
        small_cosyvoice.write_text_model(text_model, torch.bfloat16, hidden_size=16)
        own = f"qwen.Qwen2LM [64, {text_model}]"
        shop.yaml.write_text(shop.yaml.read_text().replace("networks.Qwen2LM [64]", own))
        workshop.write_weights(shop)
    voice = lockstep.Voice.load(pretrained=shop.pretrained, device="cpu")
    steps, forward = [], transformers.Qwen2ForCausalLM.forward

    def noted(self, **inputs):
        result = forward(self, **inputs)
        steps.append((self, inputs["inputs_embeds"], result.hidden_states[-1]))
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.Qwen2ForCausalLM, "forward", noted)
        assert len(voice.speak("abcd.").samples)
    models, inputs, states = zip(*steps, strict=True)
    with torch.inference_mode():
        whole = models[0].model(inputs_embeds=torch.cat(inputs, 1)).last_hidden_state
    assert len(steps) > 20 and whole.dtype == torch.float32
    torch.testing.assert_close(torch.cat(states, 1), whole, atol=1e-4, rtol=0)

    assert exported(shop, folder / "bf16") == "no error"
    transformers.Qwen2ForCausalLM.from_pretrained(text_model).float().save_pretrained(text_model)
    assert exported(shop, folder / "fp32") == "no error"

    def forgetful(self, **inputs):
        return forward(self, **inputs | {"past_key_values": None, "attention_mask": None})

    transformers.Qwen2ForCausalLM.forward = forgetful
    return tuple(map(int, transformers.__version__.split(".")[:2])), exported(shop, folder / "broken")


@pytest.mark.parametrize("kind", ["stand-in", 2, 3])
def test_cached_steps_are_those_of_the_whole_pass_and_the_export_checks_that(shop_of, tmp_path, kind):
    done = roomy(shop_of(kind), tmp_path / "shop").launch(on_transformers, 1, tmp_path)
    version, refusal = done.results[0]
    warnings = [line for line in done.log.splitlines() if "unchanged CosyVoice" in line]
    advised = ["Install transformers==4.51.3" in line for line in warnings]
    assert advised == ([True, True] if version > (4, 51) else [])
    assert not warnings or "speaks gibberish" in warnings[1]
    assert "No export was written" in refusal and not (tmp_path / "broken").exists()


def prompt_frames(shop, folder):
    """The mel frames of a prompt in speech, and of one that the export has stored."""
    from cosyvoice.cli.model import CosyVoiceModel

    frames, tts = [], CosyVoiceModel.tts
    clips = workshop.write_kaldi(folder / "clips", workshop.made_up_rows(1, 4))
    assert exported(shop, folder / "out", "--train_data", clips) == "no error"

    def noted(self, **inputs):
        frames.append(inputs["prompt_speech_feat"].shape[1])
        return tts(self, **inputs)

    CosyVoiceModel.tts = noted
    voice = lockstep.Voice.load(pretrained=shop.pretrained, device="cpu")
    voice.speak("abcd.", prompt=clips / "u4_000.wav")
    stored = torch.load(folder / "out/spk2info.pt")["s0"]["prompt_speech_feat"]
    return soundfile.info(clips / "u4_000.wav").duration, [*frames, stored.shape[1]]


@pytest.mark.parametrize("kind", ["stand-in", 1])
def test_a_prompts_mel_is_made_at_the_rate_of_version_1(shop_of, tmp_path, kind):
    shop = roomy(shop_of(kind), tmp_path / "shop")
    if not shop.is_real:
        shop.yaml.write_text(shop.yaml.read_text().replace("24000", "22050").replace("hop: 480", "hop: 256"))
        shop.yaml.write_text(shop.yaml.read_text().replace("Vocoder [!ref <hop>]", "Vocoder [480]"))
        shop.yaml.rename(shop.pretrained / "cosyvoice.yaml")
        shutil.copyfile(*(shop.pretrained / f"speech_tokenizer_v{version}.onnx" for version in (2, 1)))
    seconds, frames = shop.launch(prompt_frames, 1, tmp_path).results[0]
    assert frames == [int(seconds * 22050 / 256)] * 2


def beside_a_gpu(shop, folder):
    """torch reports a GPU, and any use of it fails. Returns how each ONNX file was opened."""
    opened = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, *arguments, providers, **options):
            opened.append((providers[0], options.get("disabled_optimizers")))
            super().__init__(path, *arguments, providers=[onnx_network.CPU], **options)

        def get_providers(self):
            return [onnx_network.CUDA, onnx_network.CPU]

    import cosyvoice.cli.cosyvoice  # noqa: F401

    onnxruntime.InferenceSession, onnxruntime.preload_dlls = Session, lambda: None
    onnxruntime.get_available_providers = lambda: [onnx_network.CUDA, onnx_network.CPU]
    source, copy = Folder.at(shop.pretrained), Folder.at(copy_of(shop, folder / "copy"))
    engine = Engine(source, Yaml.of(ModelOptions(), source, source.path))
    torch.cuda.is_available = lambda: True
    voice = lockstep.Voice.load(pretrained=shop.pretrained, device="cpu")
    assert len(voice.speak("abcd.", prompt=write_prompt(folder / "me.wav")).samples)
    verification.finish(copy, source, {}, None, ())
    on_cpu = opened.copy()
    with engine.preparing(torch.device("cuda", 1)) as frontend:
        engine.prompt(frontend, (torch.rand(16000), 16000), "")
        return on_cpu, opened[-2:]


@pytest.mark.parametrize("kind", ["stand-in", 1, 3])
def test_models_and_onnx_files_take_only_the_chosen_device_and_fuse_no_padding(shop_of, tmp_path, kind):
    on_cpu, on_gpu = roomy(shop_of(kind), tmp_path / "shop").launch(beside_a_gpu, 1, tmp_path).results[0]
    assert on_cpu == [(onnx_network.CPU, ["Pad_Fusion"])] * 4
    assert [(provider, options["device_id"], off) for (provider, options), off in on_gpu] == [
        (onnx_network.CUDA, 1, ["Pad_Fusion"])
    ] * 2


def in_threads(shop, prompt):
    def load():
        return lockstep.Voice.load(pretrained=shop.pretrained, device="cpu")

    def speak(voice, seed):
        options = {"seed": seed, **({"prompt": prompt} if seed % 2 else {"speaker": "own"})}
        voice = voice or load()
        pieces = voice.stream("ab. cd.", **options) if seed % 3 else [voice.speak("ab. cd.", **options)]
        return np.concatenate([piece.samples for piece in pieces])

    alone, shared = load(), load()
    expected = [speak(alone, seed) for seed in range(8)]
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        heard = list(pool.map(speak, [shared, shared, alone, None] * 2, range(8)))
    return [np.array_equal(*pair) for pair in zip(heard, expected, strict=True)]


@pytest.mark.parametrize("kind", ["stand-in", 3])
def test_threads_that_load_and_share_voices_get_what_each_gets_alone(shop_of, tmp_path, kind):
    shop = roomy(shop_of(kind), tmp_path / "shop")
    assert every(shop.launch(in_threads, 1, write_prompt(tmp_path / "me.wav")).results[0])


def mute_sentence(shop, folder):
    weights = shop.start("llm")
    weights["out.bias"][-1] = 1e3
    torch.save(weights, folder / "mute.pt")
    lockstep.Voice.load(folder / "mute.pt", pretrained=shop.pretrained, device="cpu").speak("One. Two.")


def test_a_voice_names_a_sentence_that_the_llm_leaves_out(stand_in, tmp_path):
    log = roomy(stand_in, tmp_path / "shop").launch(mute_sentence, 1, tmp_path).log
    assert "left out 'One.'" in log and "left out 'Two.'" in log
