"""Requests that are spoken together get what CosyVoice's own inference gives each alone."""

import logging
import random
import sys
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
import torchaudio

import lockstep
from benchmarks import cosyvoice_on_cpu, small_cosyvoice
from lockstep.models.lm.sampling import Sample
from lockstep.tools.core.recipe import LoraSection
from lockstep.tools.core.settings import SynthesisSection
from lockstep.tools.core.speech import Recording, Request
from lockstep.tools.families.cosyvoice.batched import synthesis
from lockstep.tools.families.cosyvoice.imports import lean_imports
from lockstep.tools.training.lora import add_lora
from tests.cosyvoice import workshop
from tests.cosyvoice.test_speaking import STANDARD, able_to_speak, as_under_4_51
from tests.launch import launch, preload

preload("transformers.models.qwen2.modeling_qwen2")

ONE_BY_ONE = "takes one request at a time"


def speaker(shop, folder, sampling="ras_sampling", flow="[64]"):
    """A copy that speaks with CosyVoice's own sampler, and has a speaker and two prompts."""
    shop = able_to_speak(shop, folder, own_sampling=True)
    torch.save({"own": {"embedding": torch.ones(1, 192)}}, shop.pretrained / "spk2info.pt")
    for text in ("abc", "dcbad"):
        wav = workshop.wav_of(text, random.Random(0))
        soundfile.write(folder / f"{text}.wav", wav[: len(wav) // 640 * 640], 16000)
    if shop.version == 3:  # Its 200 stop tokens would end most rows at once, and its silent ones be rare.
        weights = shop.start("llm")
        weights["speech_embedding.weight"][:, 0] = 6
        weights["llm_decoder.weight"][-200:, 0] = -1
        weights["llm_decoder.weight"][[1, 2, 28, 29, 55], 0] = 0.6
        torch.save(weights, shop.pretrained / "llm.pt")
    if not shop.is_real:
        text, sampler = shop.yaml.read_text(), f"!name:cosyvoice.inference.{sampling} {{}}"
        for old, new in {
            "networks.Qwen2LM [64]": f"inference.Qwen2LM [64, {folder}/text, {sampler}]",
            "networks.CausalMaskedDiffWithXvec [64]": f"inference.CausalMaskedDiffWithDiT {flow}",
            "networks.Vocoder": "inference.HiFTGenerator",
        }.items():
            text = text.replace(old, new)
        shop.yaml.write_text(text)
    return shop


def with_weights(shop):
    if not shop.is_real:
        small_cosyvoice.write_text_model(shop.root / "text", hidden_size=16)
        workshop.write_weights(shop)


def requests_of(shop, count):
    """Each with the call that CosyVoice's examples make for it."""
    lead, pairs = STANDARD * (shop.version == 3), []
    for seed in range(count):
        text, prompt = "abcd"[: 1 + seed % 4], str(shop.root / f"{('abc', 'dcbad')[seed % 2]}.wav")
        voice, call = [
            ({"speaker": "own"}, ("sft", lead + text, "own")),
            ({"prompt": prompt, "prompt_text": "ab"}, ("zero_shot", text, lead + "ab", prompt)),
            ({"prompt": prompt}, ("cross_lingual", lead + text, prompt)),
        ][seed % 3]
        pairs.append(({"text": text, "seed": seed, "speed": 1.25 if seed % 5 == 4 else 1.0, **voice}, call))
    return pairs


def by_auto_model(shop, pairs):
    from cosyvoice.cli.cosyvoice import AutoModel

    torchaudio.load, model, heard = (
        cosyvoice_on_cpu.read_with_soundfile,
        AutoModel(model_dir=str(shop.pretrained)),
        [],
    )
    for request, (method, *arguments) in pairs:
        torch.manual_seed(request["seed"])
        options = {"speed": request["speed"], "text_frontend": False}
        try:
            with as_under_4_51(model.model.llm):
                (said,) = getattr(model, f"inference_{method}")(*arguments, **options)
            heard.append(said["tts_speech"][0].numpy())
        except RuntimeError:  # The llm has ended at once.
            heard.append(np.zeros(0))
    return heard


def assert_same(ours, theirs):
    """Less than 0.2 s counts as no speech. The phase of the vocoder's source magnifies rounding."""
    long = [pair for pair in zip(ours, theirs, strict=True) if len(pair[1]) >= 4800]
    assert len({len(each) for each, _ in long}) > 2
    assert sum(each.any() for each in ours) == len(long)
    for own, other in long:
        np.testing.assert_allclose(own, other, atol=1e-3 * np.abs(other).max())


def as_on_a_gpu():
    """All rows then share one group, however much padding that takes."""
    return patch.dict(synthesis._CPU_LIMITS, synthesis._GPU_LIMITS)


def without_own_inference():
    return patch.multiple(synthesis, write_alone=None, sound_alone=None)


def begin(shop):
    with_weights(shop)
    logging.basicConfig(force=True)
    logging.getLogger("lockstep").setLevel(logging.INFO)
    torch.backends.cudnn.allow_tf32 = False  # Its rounding is coarser than `assert_same` allows.


def together_and_alone(shop, batched=True, device="cpu"):
    begin(shop)
    pairs, voice = requests_of(shop, 12), lockstep.Voice.load(pretrained=shop.pretrained, device=device)
    requests, heard = [request for request, _ in pairs], {}
    heard["together"] = voice.speak_many(requests)
    with as_on_a_gpu(), without_own_inference() if batched else nullcontext():
        heard["padded"] = voice.speak_many(requests)
    heard["alone"] = [voice.speak(**request) for request in requests]
    theirs = by_auto_model(shop, pairs)
    for speeches in heard.values():
        assert_same([speech.samples for speech in speeches], theirs)
    return {speech.ended for speech in heard["padded"]}


@pytest.mark.parametrize("kind", ["stand-in", 2, 3])
def test_a_batch_says_what_auto_model_says_for_each_seed(shop_of, tmp_path, kind):
    done = speaker(shop_of(kind), tmp_path / "shop").launch(together_and_alone, 1)
    assert done.results[0] == {True, False} and ONE_BY_ONE not in done.log


@pytest.mark.gpu
@pytest.mark.parametrize("version", [2, 3])
def test_a_batch_on_a_gpu_says_what_auto_model_says_there(shop_of, tmp_path, version):
    shop = speaker(shop_of(version), tmp_path / "shop")
    assert ONE_BY_ONE not in shop.launch(together_and_alone, 1, True, "cuda").log


def test_another_sampler_or_flow_is_left_to_the_checkout(stand_in, tmp_path):
    shop = speaker(stand_in, tmp_path / "shop", sampling="plain_sampling", flow="[64, 4]")
    log = shop.launch(together_and_alone, 1, False).log
    assert log.count(f"Qwen2LM {ONE_BY_ONE}") == log.count(f"CausalMaskedDiffWithDiT {ONE_BY_ONE}") == 1


def part_in_training(shop, part, device="cpu"):
    """A part with adapters speaks, decodes and resynthesizes as it does through the checkout's own code."""
    begin(shop)
    family = workshop.family_of(["--model", part, "--pretrained", shop.pretrained, "--train_data=none"])
    family.device = torch.device(device)
    family.load(model := family.build(), shop.start(part), shop.pretrained, start=True)
    if part != "hifigan":
        add_lora(model, LoraSection(rank=2))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.1)
    model.eval().to(device)
    prompt = Recording.of_file(shop.root / "abc.wav")
    requests = [
        Request("abc"[: 1 + n % 3], SynthesisSection(seed=n), prompt, prompt_text="ab") for n in range(8)
    ]
    pieces = [family.prepare(request)[0] for request in requests]
    recordings = [prompt.samples(24000)[: 960 * count] for count in (6, 8, 11)]

    def everything():
        heard = [[each.samples for each in family.speak_many(model, pieces)]]
        if part != "hifigan":
            heard.append([each.numpy() for each in family.resynthesize_many(recordings)])
        if part == "llm":
            samples = [
                Sample(torch.arange(count)[:, None] // 9, True, torch.zeros(0)) for count in (3, 6, 9, 40)
            ]
            heard.append([each.samples for each in family.decode_many(pieces[:4], samples)])
        return heard

    with as_on_a_gpu(), without_own_inference():
        ours = everything()
    with patch.object(synthesis.Synthesis, "_takes_batches", lambda *_: False):
        for own, other in zip(ours, everything(), strict=True):
            assert_same(own, other)
    if part != "hifigan":  # A corpus may have a clip that is too short for the flow.
        assert family.resynthesize_many([recordings[0][:3840]])[0].any()


@pytest.mark.parametrize(
    "kind, part",
    [("stand-in", "llm"), *((version, part) for version in (2, 3) for part in ("llm", "flow", "hifigan"))],
)
def test_a_part_in_training_speaks_in_batches(shop_of, tmp_path, kind, part):
    assert ONE_BY_ONE not in speaker(shop_of(kind), tmp_path / "shop").launch(part_in_training, 1, part).log


@pytest.mark.gpu
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("part", ["llm", "flow", "hifigan"])
def test_a_part_in_training_speaks_in_batches_on_a_gpu(shop_of, tmp_path, version, part):
    shop = speaker(shop_of(version), tmp_path / "shop")
    assert ONE_BY_ONE not in shop.launch(part_in_training, 1, part, "cuda:0").log


def onnx_runs(shop):
    """The ONNX files that are open, and their runs, after each of some voices has spoken."""
    opened, runs, found = [], [], []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, *arguments, **options):
            opened.append(self)
            super().__init__(*arguments, **options)

        def run(self, *arguments):
            runs.append(self)
            return super().run(*arguments)

    onnxruntime.InferenceSession = Session
    torch.save({"own": {"embedding": torch.ones(1, 192)}}, shop.pretrained / "spk2info.pt")
    for name, text in (("one", "abc"), ("copy", "abc"), ("other", "cba")):
        soundfile.write(shop.root / f"{name}.wav", workshop.wav_of(text, random.Random(0)), 16000)
    one, copy, other = ({"prompt": shop.root / f"{name}.wav"} for name in ("one", "copy", "other"))
    for voices in ([{"speaker": "own"}], [one, one | {"prompt_text": "a"}, copy], [one], [other]):
        voice = lockstep.Voice.load(pretrained=shop.pretrained, device="cpu")
        voice.speak_many([{"text": "a", **each} for each in voices])
        found.append((len(opened), len(runs)))
    return found


def test_onnx_files_run_once_for_each_distinct_prompt_and_never_for_a_name(stand_in, tmp_path):
    found = able_to_speak(stand_in, tmp_path / "shop").launch(onnx_runs, 1).results[0]
    assert found == [(0, 0), (2, 2), (2, 2), (4, 4)]


def imports_late(folder):
    sys.path.insert(0, str(folder))
    with lean_imports():
        import inflect
    before = "inflect" in sys.modules
    return before, inflect.engine(), inflect.OTHER, sys.modules["inflect"].OTHER


def test_an_import_that_was_put_off_happens_when_it_is_used(tmp_path):
    (tmp_path / "inflect.py").write_text("OTHER = 2\ndef engine(): return 1\n")
    assert launch(imports_late, 1, tmp_path).results[0] == (False, 1, 2, 2)
