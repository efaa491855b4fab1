"""tools/serve.py, through the client `openai` on loopback."""

import http.client
import io
import json
import os
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from types import SimpleNamespace

import av
import numpy as np
import pytest
import soundfile
import torch

import lockstep
from lockstep.models import ModelError
from lockstep.tools import serve
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.speech import Speech
from lockstep.tools.families.mel.family import MelFamily
from lockstep.tools.serving.port import listen, require_key, reserve
from tests.checks import every
from tests.launch import free_port, launch, preload
from tests.tools import runs
from tests.tools.served import DEADLINE, check_a_crowd, client_of, heard, openai, options_of, served

preload("openai", "lockstep.tools.serving.command")

SPEECH = "/v1/audio/speech"
RATE = 8000


@pytest.fixture(scope="module")
def voice(speech_run):
    return lockstep.Voice.load(speech_run.folder, device="cpu")


@pytest.fixture(scope="module")
def client(speech_run):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MelFamily, "speech_batch", 8)
        with served("--checkpoint", speech_run.folder) as client:
            yield client


@pytest.fixture
def model(client, monkeypatch):
    """Notes the batches, and says a second of a tone for each piece. A piece's text may make it do more."""
    model = SimpleNamespace(batches=[], waits=threading.Event(), go_on=threading.Event(), seconds=1)

    def speak_many(family, _, pieces):
        model.batches.append(texts := [piece.text.lower().strip(".") for piece in pieces])
        if "wait" in texts:
            model.waits.set()
            assert model.go_on.wait(DEADLINE)
        for text, kind in (("error", ModelError), ("broken", KeyError)):
            if text in texts:
                raise kind("/home/ann/secret.pt")
        tone = (np.sin(np.arange(model.seconds * RATE) * 2 * np.pi * 400 / RATE) / 2).astype(np.float32)
        return [Speech(tone[: 0 if text == "no" else None], RATE, np.zeros((0, 40)), text) for text in texts]

    monkeypatch.setattr(MelFamily, "speak_many", speak_many)
    yield model
    model.go_on.set()


def connect(client):
    return http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=DEADLINE)


def post(client, text, **fields):
    """Sends a call, and does not wait for its answer."""
    connection = connect(client)
    connection.request("POST", SPEECH, json.dumps({"input": text, "voice": "alto"} | fields))
    return connection


def settle(client):
    """Returns once the server has dealt with what was sent before."""
    for _ in range(3):
        client.models.list()


def decoded(content, format):
    if format == "pcm":
        return np.frombuffer(content, "<i2") / 32768, 24000
    with av.open(io.BytesIO(content)) as file:
        floats = av.AudioResampler("flt")
        frames = [each for frame in file.decode(audio=0) for each in floats.resample(frame)]
        return np.concatenate([frame.to_ndarray()[0] for frame in frames]), frames[0].sample_rate


def test_callers_get_what_each_gets_alone(client, voice):
    check_a_crowd(client, voice, ["good", "hello. thank you"], "bass")
    expected = voice.speak("good", speaker="alto", speed=0.5).samples
    np.testing.assert_allclose(heard(client, "good", {"id": "alto"}, speed=0.5), expected, atol=1e-4)
    (listed,) = client.models.list()
    assert (listed.id, listed.object, listed.voices) == ("lockstep", "model", voice.speakers)


@pytest.mark.parametrize(
    ("format", "content_type"),
    [(None, "mpeg"), ("opus", "ogg"), ("aac", "aac"), ("flac", "flac"), ("wav", "wav"), ("pcm", "pcm")],
)
def test_each_format_streams_by_sentence_and_without_gaps(client, model, format, content_type):
    create = client.audio.speech.with_streaming_response.create
    fields = {"response_format": format} if format else {}
    with create(model="tts-1", voice="alto", input="One. Wait. Three.", **fields) as answer:
        assert answer.headers["content-type"] == f"audio/{content_type}"
        chunks, content, seconds = answer.iter_bytes(), b"", 0
        while seconds < 0.95:  # The model has not yet spoken the second sentence.
            content += next(chunks)
            with suppress(av.FFmpegError, ValueError):
                samples, rate = decoded(content, format)
                seconds = len(samples) / rate
        model.go_on.set()
        samples, rate = decoded(content + b"".join(chunks), format)
    # The decoder cannot take off the delay that these two codecs add at the start.
    delay = {None: 1105, "aac": 1024}.get(format, 0)
    times = (np.arange(len(samples)) - delay) / rate
    assert times[-1] == pytest.approx(3.4, abs=0.13 if delay else 1e-3)
    tones = np.sin(times * 2 * np.pi * 400) / 2 * ((times >= 0) & (times % 1.2 < 1) & (times < 3.4))
    assert np.linalg.norm(samples - tones) < 0.15 * np.linalg.norm(tones)


@pytest.mark.parametrize("format", ["mp3", "opus", "flac", "wav"])
def test_one_sentence_is_a_file_that_states_its_length(client, model, format):
    answer = client.audio.speech.create(model="any", voice="alto", input="One.", response_format=format)
    assert soundfile.info(io.BytesIO(answer.content)).duration == 1
    assert answer.response.headers["content-length"] == str(len(answer.content))


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"voice": "alloy"}, "voice", "several voices.*alto, bass.*--speaker"),
        ({"voice": "altoo"}, "voice", "Did you mean alto"),
        ({"voice": str(runs.CORPUS / "audio" / "alto_good_4.flac")}, "voice", "has no voice"),
        ({"voice": {"path": "me.wav"}}, "voice", "string"),
        ({"prompt": "me.wav"}, "prompt", "no such field"),
        ({"input": " \n"}, "input", "empty"),
        ({"input": "a" * 4097}, "input", "4096"),
        ({"input": "€"}, None, "knows no symbol"),
        ({"response_format": "ogg"}, "response_format", "mp3, opus"),
        ({"speed": 5}, "speed", "4"),
        ({"instructions": "Slowly."}, "instructions", "takes no instructions"),
        ({"stream_format": "sse"}, "stream_format", "audio"),
    ],
)
def test_a_bad_call_is_refused_in_the_apis_form(client, fields, param, message):
    with pytest.raises(openai.BadRequestError, match=message) as refused:
        client.audio.speech.create(model="tts-1", voice="alto", input="good", extra_body=fields)
    assert (refused.value.type, refused.value.param) == ("invalid_request_error", param)


@pytest.mark.parametrize(
    ("method", "path", "body", "headers", "status"),
    [
        ("POST", SPEECH, b"{", {}, 400),
        ("POST", SPEECH, b'{"input": "\\ud800", "voice": "alto"}', {}, 400),
        ("POST", SPEECH, b"{", {"Content-Length": str(10**9)}, 413),
        ("POST", SPEECH, [b" " * 2**16] * 3, {}, 413),
        ("GET", "/docs", None, {}, 404),
        ("GET", SPEECH, None, {}, 405),
        ("POST", SPEECH, b'{"input": "good", "voice": "alto"}', {"Origin": "https://page.example"}, 403),
        ("GET", "/v1/models", None, {"Host": "127.0.0.1.page.example:8000"}, 403),
        ("GET", "/v1/models", None, {"Host": "localhost:8000"}, 200),
        ("GET", "/v1/models", None, {"Host": "[::1]:8000"}, 200),
    ],
)
def test_other_requests(client, method, path, body, headers, status):
    with closing(connect(client)) as connection:
        connection.request(method, path, body, headers)
        answer = connection.getresponse()
        assert answer.status == status
        assert status == 200 or json.load(answer)["error"].keys() == {"message", "type", "param", "code"}


def test_a_key_and_a_prompt_come_from_the_server(speech_run, voice, tmp_path):
    prompt = shutil.copy(speech_run.prompt, tmp_path / "me.flac")
    with served("--checkpoint", speech_run.folder, "--prompt", prompt, "--speed=2", key="right") as client:
        for name, who in (("alloy", {"prompt": prompt}), ("bass", {"speaker": "bass"})):
            expected = voice.speak("good", speed=0.5, **who).samples
            np.testing.assert_allclose(heard(client, "good", name, speed=0.25), expected, atol=1e-4)
        for key in ("wrong", "righ", "right2"):
            stranger = client.with_options(api_key=key)
            with pytest.raises(openai.AuthenticationError, match="key is missing or wrong"):
                heard(stranger, "good")
        with closing(connect(client)) as connection:
            connection.request("GET", "/v1/models")
            assert connection.getresponse().status == 401
        prompt.unlink()
        with pytest.raises(openai.InternalServerError) as failed:
            heard(client, "good")
        assert "me.flac" not in failed.value.response.text


def test_the_stock_names_stand_for_the_servers_speaker(speech_run, voice):
    with served("--checkpoint", speech_run.folder, "--speaker=tenor") as client:
        np.testing.assert_allclose(
            heard(client, "good"), voice.speak("good", speaker="tenor").samples, atol=1e-4
        )
        with pytest.raises(openai.BadRequestError, match="no voice 'ann'"):
            heard(client, "good", "ann")
    with (
        pytest.raises(UsageError, match="no speaker 'x'"),
        served("--checkpoint", speech_run.folder, "--speaker=x"),
    ):
        pass


@pytest.mark.parametrize("text", ["Error.", "Broken.", "No.", "No. Error."])
def test_a_failure_before_the_first_sound_is_an_error_of_that_call_alone(client, model, text):
    with closing(post(client, "Wait.")):
        assert model.waits.wait(DEADLINE)
        with closing(post(client, text)) as bad, closing(post(client, "Good.")) as good:
            settle(client)
            model.go_on.set()
            answer = bad.getresponse()
            assert (answer.status, good.getresponse().status, len(model.batches[1])) == (500, 200, 2)
            error = json.load(answer)["error"]
    assert error["type"] == "server_error" and "secret" not in error["message"]


def test_a_later_failure_does_not_look_like_a_complete_answer(client, model):
    with closing(post(client, "One. Error.")) as connection, pytest.raises(http.client.IncompleteRead):
        connection.getresponse().read()
    with pytest.raises(openai.APIConnectionError):
        heard(client, "One. Broken.", "alto")
    body = json.dumps({"input": "One. Error.", "voice": "alto"})
    with socket.create_connection(("127.0.0.1", client.base_url.port), DEADLINE) as old:
        old.sendall(f"POST {SPEECH} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        assert old.recv(100).split()[1] == b"500"


def test_calls_that_arrive_moments_apart_share_a_batch(client, model, monkeypatch):
    for name in ("_QUIET_SECONDS", "_GATHER_SECONDS"):  # A busy machine may stall for longer than these.
        monkeypatch.setattr(f"lockstep.tools.serving.worker.{name}", DEADLINE)
    connections = [time.sleep(0.003) or post(client, "One.") for _ in range(8)]
    assert every(each.getresponse().status == 200 for each in connections)
    assert model.batches == [["one"] * 8]


def test_calls_take_turns_and_a_first_sentence_comes_soon(client, model):
    long = post(client, "Wait." + " Long." * 12)
    assert model.waits.wait(DEADLINE)
    shorts = [post(client, "One.") for _ in range(9)]
    settle(client)
    model.go_on.set()
    assert every(each.getresponse().read() for each in (long, *shorts))
    assert model.batches == [["wait"], ["one"] * 8, ["one", "long"], ["long"] * 3, ["long"] * 4, ["long"] * 4]


def test_a_full_queue_refuses_at_once_and_a_caller_that_hangs_up_frees_its_place(client, model):
    first = post(client, "Wait. Gone.")
    assert model.waits.wait(DEADLINE)
    others = [post(client, "Gone.") for _ in range(63)]
    settle(client)
    with pytest.raises(openai.RateLimitError, match="64 calls"):
        heard(client, "Good.", "alto")
    for each in (first, *others):
        each.close()
    settle(client)
    with closing(post(client, "Good.")) as last:
        settle(client)
        model.go_on.set()
        assert last.getresponse().status == 200
    assert model.batches == [["wait"], ["good"]]


def test_a_caller_that_does_not_read_holds_nobody_up_and_loses_its_place(client, model, monkeypatch):
    monkeypatch.setattr("lockstep.tools.serving.answer.STALL_SECONDS", 0.5)
    monkeypatch.setattr("lockstep.tools.serving.answer.MAX_CALLS", 2)
    model.seconds = 30  # Together that is 14 MB, which no socket's buffer holds.
    with closing(post(client, "Long. " * 10, response_format="pcm")) as slow:
        answer = slow.getresponse()
        assert len(heard(client, "Good.", "alto")) == 30 * RATE
        monkeypatch.setattr("lockstep.tools.serving.answer.MAX_CALLS", 1)
        deadline = time.monotonic() + DEADLINE
        while post(client, "Good.", response_format="wav").getresponse().status == 429:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        with pytest.raises(http.client.IncompleteRead):
            answer.read()


def test_any_address_but_loopback_needs_a_key(monkeypatch):
    for address in ("0.0.0.0", "::", "192.0.2.1"):  # Nothing is bound here.
        with pytest.raises(UsageError, match="LOCKSTEP_API_KEY"):
            require_key(address, "")
        require_key(address, "key")
    monkeypatch.setenv("LOCKSTEP_API_KEY", "secret\n")
    options = serve.parse(["--checkpoint=x"])
    assert (options.host, options.port, options.key) == ("127.0.0.1", 8000, "secret")
    monkeypatch.setattr("lockstep.tools.serving.port.is_loopback", lambda _: False)
    with pytest.raises(UsageError, match="LOCKSTEP_API_KEY"), reserve(options_of("--checkpoint=x")):
        pass


def test_a_port_is_held_while_the_model_loads_and_is_free_at_once_afterwards():
    with reserve(options := options_of("--checkpoint=nothing")) as port:
        address = port.getsockname()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with pytest.raises(UsageError, match="in use.*--port"):  # And not for the missing checkpoint.
            serve.main(["--checkpoint=nothing", f"--port={address[1]}"])
        listen(port, options)
        with socket.create_connection(address):
            port.accept()[0].close()
    with reserve(replace(options, port=address[1])) as port:
        assert listen(port, options) == f"http://127.0.0.1:{address[1]}/v1"


def ended_in_mid_batch(folder, how):
    """Returns what ends the command, what its caller gets, and the texts that were spoken."""
    port, texts, speak_many = free_port(), [], MelFamily.speak_many
    os.environ.pop("LOCKSTEP_API_KEY", None)
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def endless(family, model, pieces):
        texts.append(pieces[0].text)
        if pieces[0].text == "wait":
            if how == "CUDA":
                raise torch.AcceleratorError("CUDA error: device-side assert triggered")
            os.kill(os.getpid(), signal.Signals[how])
            time.sleep(10 * DEADLINE)
        return speak_many(family, model, pieces)

    def call():
        client = client_of(port)
        for _ in range(DEADLINE * 20):
            try:
                return heard(client, "wait", "alto")
            except openai.APIStatusError as error:
                return error.status_code
            except openai.APIConnectionError:
                time.sleep(0.05)

    MelFamily.speak_many = endless
    with ThreadPoolExecutor(1) as pool:
        status = pool.submit(call)
        try:
            serve.main([f"--checkpoint={folder}", f"--port={port}", "--device=cpu"])
        except BaseException as end:
            return repr(end), status.result(), texts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "end"),
    [("SIGINT", "KeyboardInterrupt"), ("SIGTERM", "SystemExit(0)"), ("CUDA", "AcceleratorError")],
)
def test_it_is_warm_before_it_listens_and_ends_within_a_batch(speech_run, how, end):
    ((ending, status, texts),) = launch(ended_in_mid_batch, 1, speech_run.folder, how).results
    assert ending.startswith(end) and (status, texts) == (503, ["Hello", "wait"])
