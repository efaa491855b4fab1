"""lockstep.Voice."""

import io
import json
import os
import shutil

import numpy as np
import pytest
import soundfile
import torch
import yaml

import lockstep
from lockstep.conf import RecipeError
from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.frontend.errors import DataError
from lockstep.frontend.speaker.encoder import SpeakerEncoder
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.trained import resolved
from lockstep.tools.families.mel.family import MelFamily
from tests.checks import every
from tests.tools import runs
from tests.tools.test_synthesize import speak


@pytest.fixture(scope="module")
def voice(speech_run):
    return lockstep.Voice.load(speech_run.folder / "best.pt", device="cpu")


def test_it_says_what_the_command_says(voice, speech_run, tmp_path):
    speech = voice.speak("good morning", prompt=speech_run.prompt, speed=0.8, seed=2)
    speech.save(tmp_path / "own.wav")
    expected = speak(speech_run, tmp_path / "a.wav", "--speed=0.8", "--seed=2")
    assert np.array_equal(soundfile.read(tmp_path / "own.wav")[0], expected)
    assert (speech.sample_rate, speech.samples.dtype) == (8000, np.float32)
    np.testing.assert_allclose(speech.samples, expected, atol=1e-4)


def test_a_stream_is_made_sentence_by_sentence_and_adds_up_to_the_whole(voice, monkeypatch):
    text, calls, original = "Hello world. Thank you! One two", [], MelFamily.speak_many
    whole = voice.speak(text, speaker="alto")
    monkeypatch.setattr(MelFamily, "speak_many", lambda *a: calls.extend(a[2]) or original(*a))
    stream = voice.stream(text, speaker="alto")
    first = next(stream)
    assert (first.text, len(calls)) == ("Hello world.", 1)
    assert np.array_equal(np.concatenate([each.samples for each in (first, *stream)]), whole.samples)
    np.testing.assert_allclose(voice.mel(text, speaker="alto"), whole.mel, atol=1e-4)
    assert whole.mel.shape[1] == 40


def test_many_requests_get_what_each_gets_alone(voice, speech_run):
    requests = [
        {"text": "Hello world. Thank you! One two", "speaker": "alto", "seed": 3},
        {"text": "good", "prompt": speech_run.prompt, "speed": 0.8},
        {"text": "good morning", "speaker": "bass", "steps": 3},
    ]
    together = voice.speak_many({"utt": number, **each} for number, each in enumerate(requests))
    for request, speech in zip(requests, together, strict=True):
        alone = voice.speak(**request)
        assert (speech.text, len(speech.samples)) == (request["text"], len(alone.samples))
        np.testing.assert_allclose(speech.mel, alone.mel, atol=1e-3)
    assert voice.speak_many([]) == []


@pytest.mark.parametrize(
    ("bad", "message"),
    [("good", "a request is a dict"), ({"text": "good", "speaker": "x"}, "no speaker 'x'")],
)
def test_a_fault_among_many_requests_is_named_by_its_place(voice, bad, message):
    with pytest.raises(UsageError, match=rf"requests\[1\]: .*{message}"):
        voice.speak_many([{"text": "good", "speaker": "alto"}, bad])


def test_speech_is_saved_to_open_files(voice, tmp_path):
    speech, memory = voice.speak("good", speaker="alto"), io.BytesIO()
    speech.save(tmp_path / "a.wav")
    speech.save(memory)
    assert memory.getvalue() == (tmp_path / "a.wav").read_bytes()
    reader, writer = os.pipe()
    with open(reader, "rb") as source:
        with open(writer, "wb") as pipe:
            speech.save(pipe, format="flac")
        piped = source.read()
    with open(tmp_path / "b.flac", "wb") as file:
        speech.save(file)
    assert piped[:4] == b"fLaC" and piped == (tmp_path / "b.flac").read_bytes()
    np.testing.assert_allclose(soundfile.read(io.BytesIO(piped))[0], speech.samples, atol=1e-4)
    with open(tmp_path / "c.m4a", "wb") as file, pytest.raises(DataError, match="c.m4a.*as .wav or .flac"):
        speech.save(file)


def test_a_named_speaker_needs_no_speaker_encoder(speech_run, monkeypatch):
    monkeypatch.setattr(SpeakerEncoder, "load", None)
    voice = lockstep.Voice.load(speech_run.folder, device="cpu")
    assert voice.speakers == ["alto", "bass", "robot", "soprano", "tenor"]
    assert len({voice.mel("good", speaker=name).tobytes() for name in voice.speakers}) == 5


@pytest.mark.parametrize(
    ("text", "options", "error", "message"),
    [
        ("good", {"speaker": None}, UsageError, "several voices"),
        ("good", {"speaker": "nobody at all"}, UsageError, "It knows alto, bass"),
        ("good", {"sped": 2}, RecipeError, "Did you mean speed"),
        ("good", {"speed": float("nan")}, RecipeError, "speed"),
        ("\n", {}, UsageError, "empty"),
    ],
)
def test_a_stream_fails_before_it_is_iterated(voice, text, options, error, message):
    with pytest.raises(error, match=message):
        voice.stream(text, **{"speaker": "alto", **options})


def test_a_single_voice_needs_no_name_and_is_read_in_its_language(speech_run, tmp_path):
    pytest.importorskip("phonemizer")
    clips = sorted((runs.CORPUS / "audio").glob("alto_hello-world_*.flac"))
    rows = [
        {"audio": str(clip), "text": text, "language": "de"}
        for clip, text in zip(clips, ["Zwei, drei.", "Vier Wege."], strict=False)
    ]
    (tmp_path / "de.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = [
        "--config=sentences",
        "--device=cpu",
        f"--train_data={tmp_path / 'de.jsonl'}",
        *(f"model.{part}={{width: 16, layers: 2, local_layers: 1}}" for part in ("encoder", "decoder")),
    ]
    runs.fit(words, tmp_path / "run", "speaker_encoder.weights=untrained", "train_conf.max_steps=1")
    voice = lockstep.Voice.load(tmp_path / "run", device="cpu", overrides=["synthesis.steps=1"])
    assert np.array_equal(voice.mel("2"), voice.mel("zwei", language="de"))
    assert not np.array_equal(voice.mel("2"), voice.mel("2", language="en"))


def test_a_runs_folder_stands_for_its_best_weights(speech_run, tmp_path):
    folder = speech_run.copy(tmp_path / "run")
    for name, loss in (("best", 2.0), ("best_ema", 1.0)):
        info = read_info(folder / f"{name}.pt") | {"loss_dict": {"loss": loss}}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(info))
    assert resolved(folder) == folder / "best_ema.pt"
    for path in folder.glob("best*"):
        path.unlink()
    last = torch.load(resolved(folder))
    assert every(torch.equal(value, last[name]) for name, value in runs.weights(folder).items())
    shutil.rmtree(folder)
    folder.mkdir()
    with pytest.raises(UsageError, match="holds no checkpoint"):
        lockstep.Voice.load(folder)
