"""lockstep.Voice in several threads."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lockstep
from lockstep.tools.families.mel.family import MelFamily
from tests.checks import every


@pytest.fixture
def quick_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def test_a_family_that_draws_from_torchs_generator_keeps_each_threads_seed(
    speech_run, monkeypatch, quick_switches
):
    monkeypatch.setattr(MelFamily, "speak", lambda *_: torch.cat([torch.rand(8) / 2 for _ in range(500)]))
    monkeypatch.setattr(MelFamily, "speak_many", lockstep.Family.speak_many)
    voices = [lockstep.Voice.load(speech_run.folder, device="cpu") for _ in range(2)]
    state = torch.get_rng_state()

    def speak(seed):
        pieces = voices[seed % 2].stream("Hello world. Thank you.", speaker="alto", seed=seed)
        return np.concatenate([piece.samples for piece in pieces])

    expected = list(map(speak, range(8)))
    assert expected[0].min() >= 0 and not np.array_equal(*expected[:2])
    unfinished = voices[0].stream("Hello world. Thank you.", speaker="alto")
    next(unfinished)  # It must not keep the others waiting.
    with ThreadPoolExecutor(4) as pool:
        heard = list(pool.map(speak, range(8), timeout=60))
        unfinished.close()
    assert every(np.array_equal(*pair) for pair in zip(heard, expected, strict=True))
    assert torch.equal(torch.get_rng_state(), state)
