"""`lockstep serve` within a test's own process, on a free port of loopback."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from lockstep.tools import serve
from lockstep.tools.serving.port import reserve

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

DEADLINE = 60


def options_of(*words, key=""):
    return replace(serve.parse(["--host=127.0.0.1", "--port=0", "--device=cpu", *map(str, words)]), key=key)


def client_of(port, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    url = f"http://127.0.0.1:{port}/v1"
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=DEADLINE, http_client=direct)


@contextmanager
def served(*words, key=""):
    """Yields a client."""
    from lockstep.tools.serving.command import serving

    options = options_of(*words, key=key)
    with reserve(options) as port, serving(options, port) as worker:
        threading.Thread(target=worker.run, daemon=True).start()
        with client_of(port.getsockname()[1], key or "none") as client:
            yield client


def heard(client, text, voice="alloy", **fields):
    answer = client.audio.speech.create(
        model="tts-1", voice=voice, input=text, response_format="wav", **fields
    )
    return soundfile.read(io.BytesIO(answer.content))[0]


def check_a_crowd(client, voice, texts, speaker):
    """Sixteen callers at once get what `Voice` says for each alone."""
    calls = [(texts[seed % len(texts)], seed) for seed in range(16)]
    expected = [voice.speak(text, speaker=speaker, seed=seed).samples for text, seed in calls]
    assert len({each.tobytes() for each in expected}) > len(texts)
    with ThreadPoolExecutor(16) as pool:
        crowd = pool.map(lambda call: heard(client, call[0], speaker, extra_body={"seed": call[1]}), calls)
        for ours, alone in zip(crowd, expected, strict=True):
            assert len(ours) == len(alone) and np.linalg.norm(ours - alone) < 0.02 * np.linalg.norm(alone)
