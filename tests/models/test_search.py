import importlib.util
import itertools
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from lockstep.models import ModelError
from lockstep.models.tts.search import best_starts, durations_on_device, move_gains, search_durations


def case(seed, tokens=5, frames=10):
    generator = torch.Generator().manual_seed(seed)
    text_lengths = torch.randint(1, tokens + 1, (3,), generator=generator)
    mel_lengths = torch.randint(1, frames + 1, (3,), generator=generator).maximum(text_lengths)
    return torch.randn(3, tokens, frames, generator=generator), text_lengths, mel_lengths


def by_trying_every_cut(scores):
    tokens, frames = scores.shape
    cuts = [(0, *inner, frames) for inner in itertools.combinations(range(1, frames), tokens - 1)]
    rows = scores.tolist()
    best = max(cuts, key=lambda cut: sum(sum(row[cut[i] : cut[i + 1]]) for i, row in enumerate(rows)))
    return [end - start for start, end in itertools.pairwise(best)]


@pytest.mark.parametrize("search", [search_durations, durations_on_device])
def test_finds_the_best_cut_whatever_is_in_the_padding(search):
    for seed in range(60):
        scores, text_lengths, mel_lengths = case(seed)
        expected = []
        for row, tokens, frames in zip(scores, text_lengths, mel_lengths, strict=True):
            expected.append(by_trying_every_cut(row[:tokens, :frames]) + [0] * int(5 - tokens))
            row[tokens:] = row[:, frames:] = torch.nan
        assert search(scores, text_lengths, mel_lengths).tolist() == expected, seed


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("search", [search_durations, durations_on_device])
def test_ties_and_broken_scores_give_a_valid_cut(search, value):
    for seed in range(10):
        scores, text_lengths, mel_lengths = case(seed)
        durations = search(scores.masked_fill(scores > seed / 3 - 2, value), text_lengths, mel_lengths)
        assert torch.equal(durations.sum(1), mel_lengths)
        assert torch.equal((durations > 0).sum(1), text_lengths)


def test_both_searches_break_ties_alike():
    for seed in range(20):
        scores, *lengths = case(seed, 8, 40)
        scores = scores.round()
        assert torch.equal(search_durations(scores, *lengths), durations_on_device(scores, *lengths)), seed


def test_more_tokens_than_frames_is_refused():
    with pytest.raises(ModelError, match="a frame for every token"):
        search_durations(torch.zeros(1, 4, 3), torch.tensor([4]), torch.tensor([3]))


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
def test_kernel_in_tritons_interpreter():
    # Triton reads the variable when it is first imported, so this needs a process of its own.
    subprocess.run(
        [sys.executable, "-c", "from tests.models.test_search import compare_kernel; compare_kernel()"],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        cwd=Path(__file__).parents[2],
        check=True,
        timeout=120,
    )


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Failed to find C compiler. Please specify via CC environment variable"),
        subprocess.CalledProcessError(1, ["gcc", "main.c"]),  # No Python.h.
    ],
)
def test_a_kernel_that_cannot_be_built_is_tried_once_and_replaced(monkeypatch, caplog, error):
    kernel = Mock(**{"best_starts_triton.side_effect": error})
    monkeypatch.setitem(sys.modules, "lockstep.models.tts.search_kernel", kernel)
    monkeypatch.setattr("lockstep.models.tts.search._triton_runs_on", lambda device: True)
    monkeypatch.setattr("lockstep.models.tts.search._without_kernel", set())
    for seed in range(3):
        assert torch.equal(durations_on_device(*case(seed)), search_durations(*case(seed)))
    assert kernel.best_starts_triton.call_count == caplog.text.count("C compiler, on the PATH") == 1


def compare_kernel():
    from lockstep.models.tts.search_kernel import best_starts_triton

    for seed, shape in enumerate([(1, 1), (5, 5), (5, 10), (5, 10), (4, 300)]):
        scores, *lengths = case(seed, *shape)
        gains = move_gains(scores.round() if seed % 2 else scores)  # whole numbers make ties
        assert torch.equal(best_starts_triton(gains.clone(), *lengths), best_starts(gains, *lengths)), seed


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 1), (5, 10), (60, 300), (300, 3000)])
def test_gpu_gives_the_cpu_result(shape):
    arguments = case(0, *shape)
    on_gpu = search_durations(*(argument.cuda() for argument in arguments))
    assert torch.equal(on_gpu.cpu(), search_durations(*arguments))
