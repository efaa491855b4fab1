"""In a batch, each metric model gives a clip what its own library gives that clip alone."""

import json
import logging
import os
from string import ascii_lowercase

import pytest
import torch
import torch.nn.functional as F

from lockstep.executor.distributed.ranks import Ranks
from lockstep.frontend.audio import read_audio, resample
from lockstep.frontend.speaker.encoder import RATE, SpeakerEncoder
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.networks import CPU
from lockstep.tools.core.speech import Recording, Request, Speech
from lockstep.tools.core.trained import Trained
from lockstep.tools.preparation.recordings.asr import Transcriber
from lockstep.tools.scoring.asr.base import Utterance
from lockstep.tools.scoring.metric_models import Clip, MetricModels
from lockstep.tools.scoring.naturalness import WINDOW, Naturalness
from lockstep.tools.scoring.pretrained import pieces_of
from lockstep.tools.scoring.recognizer import Recognizer
from lockstep.tools.scoring.speaker_model import SpeakerModel
from lockstep.tools.training.grpo.rewards import Rewards
from lockstep.tools.training.speech_evaluator import SpeechEvaluator
from tests.checks import every
from tests.tools.test_score import scored

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
WAV2VEC2 = SMALL | {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *ascii_lowercase]


@pytest.fixture(scope="module")
def whisper():
    if not os.environ.get("LOCKSTEP_TEST_WHISPER"):
        pytest.skip("set LOCKSTEP_TEST_WHISPER to openai/whisper-tiny, or to a folder that holds it")
    return os.environ["LOCKSTEP_TEST_WHISPER"]


@pytest.fixture(scope="module")
def recognizer(whisper):
    return Recognizer(whisper, None)


def noises(*seconds, rate=RATE):
    draw = torch.Generator().manual_seed(0)
    return [torch.randn(round(each * rate), generator=draw) * 0.1 * (n + 1) for n, each in enumerate(seconds)]


def saved(folder, auto_class, kind, rate=RATE, vocabulary=None, **settings):
    """Write a small model with random weights, and return it."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(LETTERS), **settings)
    model = auto_class.from_config(config).eval()
    model.save_pretrained(folder)
    tokens = {token: number for number, token in enumerate(LETTERS)}
    (folder / "vocab.json").write_text(json.dumps(vocabulary or tokens))
    own = {"target_lang": "eng"} if vocabulary else {}
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), **own)
    extractor = transformers.Wav2Vec2FeatureExtractor(sampling_rate=rate)
    transformers.Wav2Vec2Processor(feature_extractor=extractor, tokenizer=tokenizer).save_pretrained(folder)
    return model, tokenizer, lambda wav: extractor(wav.numpy(), sampling_rate=rate, return_tensors="pt")


def test_whisper_writes_the_tokens_of_generate_for_mixed_languages_and_limits(recognizer, test_data):
    asr = recognizer.asr
    digits = [read_audio(f"{test_data}/digits/audio/lucas_{n}_00.flac", RATE) for n in (1, 7, 3, 5)]
    wavs = [digits[0], torch.cat(digits), torch.cat(digits[1:])]
    languages, limits = ["de", "en", "ja"], [9, 12, 3]
    mels = transformers.WhisperFeatureExtractor()(
        [w.numpy() for w in wavs], sampling_rate=RATE
    ).input_features
    with torch.no_grad():
        states = asr.encode(wavs)
        theirs = asr.model.get_encoder()(torch.tensor(mels[1])[None])[0]
        torch.testing.assert_close(states[1:2], theirs, atol=2e-3, rtol=1e-3)
        written, guesses = asr.write(states.clone(), languages, limits), asr.guess_languages(states)
        for row, tokens in enumerate(written):
            encoded = transformers.modeling_outputs.BaseModelOutput(states[row][None])
            options = {"language": languages[row], "task": "transcribe", "max_new_tokens": limits[row]}
            ids = asr.model.generate(encoder_outputs=encoded, force_unique_generate_call=True, **options)
            assert tokens == [each for each in ids[0, 4:].tolist() if each != asr.tokenizer.eos_token_id]
            guess = asr.model.detect_language(encoder_outputs=encoded)
            assert asr.tokenizer.decode(guess) == f"<|{guesses[row]}|>"
    assert len(written[0]) < len(written[2]) == 3 < len(written[1])


def test_the_clips_of_one_text_are_heard_in_one_language_and_batches_are_bounded(recognizer, monkeypatch):
    """Each clip's first sample stands for the language that Whisper would guess for it."""
    asr, codes, batches = recognizer.asr, ["en", "nl", "cy"], []

    def write(states, languages, limits):
        batches.append(len(states))
        return [asr.tokenizer(language).input_ids for language in languages]

    monkeypatch.setattr(asr, "encode", lambda wavs: torch.stack([wav[0] for wav in wavs]))
    monkeypatch.setattr(asr, "guess_languages", lambda states: [codes[int(each)] for each in states])
    monkeypatch.setattr(asr, "write", write)
    cases = [(0, "taxi", ""), (2, "ok", ""), (1, "taxi", ""), (1, "taxi", ""), (0, "taxi", "de"), (0, "", "")]
    cases += [(1, "", ""), *[(2, "hm", "")] * 60, *[(1, "hm", "")] * 240]
    heard = recognizer.transcribe([Utterance(torch.full((4000,), 1.0 * n), *rest) for n, *rest in cases])
    assert heard == ["nl", "cy", "nl", "nl", "de", "en", "nl", *["cy"] * 300]
    assert 16 < max(batches) <= 64


@pytest.mark.parametrize(
    ("kind", "rate", "settings", "forwards"),
    [
        ("wav2vec2", RATE, {"feat_extract_norm": "group"}, 1),
        ("wav2vec2", 8000, {"feat_extract_norm": "layer", "do_stable_layer_norm": True}, 1),
        ("wav2vec2", RATE, {"add_adapter": True, "num_adapter_layers": 1}, 3),
        *((kind, RATE, {}, 1) for kind in ("hubert", "wavlm", "unispeech", "unispeech-sat")),
        ("wav2vec2-conformer", RATE, {}, 3),
    ],
)
def test_a_ctc_model_hears_each_clip_as_it_does_alone(whisper, tmp_path, kind, rate, settings, forwards):
    model, tokenizer, inputs = saved(
        tmp_path, transformers.AutoModelForCTC, kind, rate, **WAV2VEC2, **settings
    )
    models, calls = MetricModels(["cer"], str(tmp_path), None), []
    wavs = noises(0.7, 1.3, 0.4, rate=24000)
    heard = [resample(wav, 24000, rate) for wav in wavs]
    with torch.no_grad():
        alone = [model(**inputs(wav)).logits[0] for wav in heard]
    torch.testing.assert_close(models.recognizer.asr.logits(heard), alone)
    models.recognizer.model.register_forward_hook(lambda *_: calls.append(1))
    random_state = torch.get_rng_state()
    found = models.measure([Clip(wav, 24000, "one") for wav in wavs], None)
    assert len(calls) == forwards and torch.equal(random_state, torch.get_rng_state())
    for example, logits in zip(found, alone, strict=True):
        tokens = [LETTERS[each] for each in logits.argmax(1).unique_consecutive() if each > 3]
        assert example["heard"] == " ".join("".join(tokens).replace("|", " ").split()) != ""


def test_a_ctc_model_gets_whispers_normaliser_and_refuses_what_it_cannot_write(whisper, tmp_path, caplog):
    saved(tmp_path, transformers.AutoModelForCTC, "wav2vec2", **WAV2VEC2)
    recognizer = Recognizer(str(tmp_path), None)
    assert recognizer.error_rates("He didn't see 20 colours.", "HE DID NOT SEE TWENTY COLORS")["wer"] == (
        0,
        6,
    )
    recognizer.check_language("A café, please.")
    with pytest.raises(UsageError, match="cannot write 'Доброе утро'.*--asr_model"):
        recognizer.check_language("Доброе утро")
    with pytest.raises(UsageError, match="no language 'Elvish'"):
        Recognizer(str(tmp_path), "Elvish")
    with caplog.at_level(logging.WARNING):
        recognizer.transcribe([Utterance(*noises(0.3), "a", label) for label in ("en", "de", "de-AT")])
    assert caplog.text.count("does not seem to know") == caplog.text.count("the language de,") == 1
    with pytest.raises(UsageError, match="(?s)it is a wav2vec2 model.*of a Whisper model"):
        Transcriber(str(tmp_path), CPU)


def test_mms_hears_each_language_with_its_own_adapter(tmp_path):
    from safetensors.torch import save_file

    greek = [*LETTERS[:5], *"αβγ"]
    vocabulary = {"eng": LETTERS, "ell": greek}
    vocabulary = {code: {token: n for n, token in enumerate(own)} for code, own in vocabulary.items()}
    settings = WAV2VEC2 | {"adapter_attn_dim": 4, "do_stable_layer_norm": True}
    model, *_ = saved(tmp_path, transformers.AutoModelForCTC, "wav2vec2", vocabulary=vocabulary, **settings)
    for code, tokens in vocabulary.items():
        weights = {key: each for key, each in model.state_dict().items() if "adapter_layer" in key}
        head = {
            "lm_head.weight": torch.zeros(len(tokens), 16),
            "lm_head.bias": torch.arange(1.0 * len(tokens)),
        }
        save_file(weights | head, tmp_path / f"adapter.{code}.safetensors")
    recognizer = Recognizer(str(tmp_path), None)
    said = [Utterance(*noises(0.3), "", label) for label in ("el", "en", "Greek", "")]
    assert recognizer.transcribe(said) == ["γ", "z", "γ", "z"]


def test_a_sequence_to_sequence_model_hears_as_its_generate_does(tmp_path):
    sizes = {"encoder_num_attention_heads": 2, "decoder_num_attention_heads": 2}
    sizes |= {"encoder_num_hidden_layers": 1, "decoder_num_hidden_layers": 1, "initializer_range": 1.0}
    sizes |= {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 20}
    model, tokenizer, inputs = saved(tmp_path, transformers.AutoModelForSpeechSeq2Seq, "moonshine", **sizes)
    wavs = noises(0.2, 1.0)
    heard = Recognizer(str(tmp_path), None).transcribe(list(map(Utterance, wavs)))
    alone = [
        model.generate(**inputs(wav), max_new_tokens=most)[0]
        for wav, most in zip(wavs, (12, 16), strict=True)
    ]
    assert heard == tokenizer.batch_decode(alone, skip_special_tokens=True) and heard[0] != heard[1]


def test_a_long_clip_is_cut_in_its_pauses():
    (wav,) = noises(70, rate=100)
    wav[2200:2230] = wav[4900:4930] = 0
    pieces = pieces_of(wav, 100)
    assert [len(piece) // 100 for piece in pieces] == [22, 27, 20] and torch.equal(torch.cat(pieces), wav)


def test_a_model_without_its_head_is_refused(tmp_path):
    saved(tmp_path, transformers.AutoModel, "wavlm", **WAV2VEC2)
    with pytest.raises(UsageError, match="(?s)no weights for lm_head.*--asr_model"):
        MetricModels(["wer"], str(tmp_path), None)
    with pytest.raises(UsageError, match="(?s)no weights for classifier.*--speaker_model"):
        MetricModels(["similarity"], "", None, str(tmp_path))


def save_speaker_model(folder):
    sizes = {"tdnn_dim": [16] * 5, "xvector_output_dim": 8, "use_weighted_layer_sum": True}
    return saved(
        folder, transformers.AutoModelForAudioXVector, "wavlm", initializer_range=0.3, **WAV2VEC2, **sizes
    )


def test_a_speaker_model_takes_the_place_of_campplus(tmp_path):
    model, _, inputs = save_speaker_model(tmp_path)
    voice, *wavs = noises(0.9, 0.6, 1.5)
    prompt = Recording("prompt", (voice, RATE))
    clips = [Clip(wav, RATE, "", prompt=prompt) for wav in (*wavs, voice[:2000], voice[:0])]
    found = MetricModels(["similarity"], "", None, str(tmp_path)).measure(clips, None)
    with torch.no_grad():
        own, *others = (model(**inputs(wav)).embeddings for wav in (voice, *wavs))
    expected = [float(F.cosine_similarity(own, each)) for each in others]
    assert [each["similarity"][0] for each in found[:2]] == pytest.approx(expected, abs=1e-5)
    assert max(expected) < 0.999 and every(-1 <= each["similarity"][0] <= 1 for each in found)


def test_score_validation_and_rewards_use_the_speaker_model(speech_run, tmp_path):
    save_speaker_model(tmp_path / "sv")
    best, key = speech_run.folder / "best.pt", f"listening.speaker_model={tmp_path / 'sv'}"
    flags = "--rank_by=similarity", "--max_utts=2"
    (usual,), (other,) = (
        scored(tmp_path, best, speech_run.cv, *flags, *more)
        for more in ([], ["--speaker_model", tmp_path / "sv"])
    )
    assert abs(usual["ceiling"]["similarity"] - other["ceiling"]["similarity"]) > 1e-3

    def family(*settings):
        return Trained.open(
            best, CPU, overrides=["train_conf={monitor: similarity, monitor_mode: max}", *settings]
        ).family

    def evaluator(own):
        return SpeechEvaluator(own, own.data.read([speech_run.cv], train=False), {}, Ranks("cpu", "gloo"))

    configs = [evaluator(family()).config, evaluator(family(key)).config]
    (tmp_path / "sv" / "config.json").write_text((tmp_path / "sv" / "config.json").read_text() + " ")
    assert len({*configs, evaluator(family(key)).config}) == 3
    with pytest.raises(UsageError, match="Give listening.speaker_model"):
        evaluator(family(f"listening.speaker_model={tmp_path / 'none'}"))

    voice, wav = noises(0.6, 0.7)
    prompt = Recording("prompt", (voice, RATE))
    (reward,) = Rewards(family(key), {"similarity": 1}).measure(
        [Speech(wav.numpy(), RATE, None, "a")], [Request("a", prompt=prompt)], [1.0]
    )
    vectors = SpeakerModel(str(tmp_path / "sv")).embed_clips([voice, wav])
    assert reward["reward"] == pytest.approx(float(vectors[0] @ vectors[1]), abs=1e-5)


def test_similarity_embeds_prompts_once_and_does_not_depend_on_earlier_calls(monkeypatch):
    encoder, models, wavs = (
        SpeakerEncoder.load("untrained"),
        MetricModels(["similarity"], "", None),
        noises(1, 2, 0.5),
    )
    expected = float(encoder.embed(wavs[2])[0] @ encoder.embed(wavs[0])[0])
    sizes, embed = [], encoder.embed_clips
    monkeypatch.setattr(encoder, "embed_clips", lambda clips: sizes.append(len(clips)) or embed(clips))
    prompts = [Recording(name, (wav, RATE)) for name, wav in zip("ab", wavs, strict=False)]
    clips = [Clip(wavs[2], RATE, "", prompt=prompt) for prompt in (*prompts, prompts[0], None)]
    first = models.measure(clips, lambda: encoder)
    assert first[0]["similarity"][0] == pytest.approx(expected, abs=1e-5) and first[3] == {}
    assert models.measure(clips, lambda: encoder) == first and sizes == [2, 3, 3]
    models.measure(clips[:1], lambda: encoder)
    assert models.measure(clips, lambda: encoder) == first


def test_naturalness_equals_distillmos_on_each_clip(test_data):
    distillmos = pytest.importorskip("distillmos")
    word = read_audio(f"{test_data}/digits/audio/lucas_7_00.flac", RATE)
    wavs = [word.repeat(40)[:length] for length in (3000, WINDOW + 9000, 16 * 320 * 4 - 13 * 320, 9000)]
    theirs = distillmos.ConvTransformerSQAModel().eval()
    with torch.no_grad():
        assert Naturalness()(wavs) == pytest.approx([float(theirs(wav[None])) for wav in wavs], abs=1e-5)


@pytest.mark.gpu
def test_a_gpu_measures_as_a_cpu_does(whisper, test_data):
    wavs = [read_audio(f"{test_data}/digits/audio/lucas_{n}_00.flac", RATE) for n in (1, 7)]

    def measured(device):
        prompt, encoder = Recording("", (wavs[0], RATE)), SpeakerEncoder.load("untrained").to(device)
        clips = [Clip(wav, RATE, "one", "en", prompt) for wav in wavs]
        models = MetricModels(["wer", "similarity", "mos"], whisper, None).to(torch.device(device))
        with torch.autocast(device):
            found = models.measure(clips, lambda: encoder)
        return [each[name][0] for each in found for name in ("wer", "similarity", "mos")]

    assert measured("cuda") == pytest.approx(measured("cpu"), abs=0.02)
