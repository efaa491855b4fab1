"""Small messages give the same answer through the hub and, where there can be none, through gloo."""

import os
import tempfile
from pathlib import Path

import pytest
import torch

from lockstep.executor.distributed import hub
from lockstep.executor.distributed.ranks import Ranks
from tests.launch import launch


def refuse(*_):
    raise ConnectionRefusedError


def exchange(obstacle, folder):
    tempfile.tempdir = str(folder)
    if obstacle == "two machines":
        os.environ["LOCAL_WORLD_SIZE"] = "2"
    if obstacle == "one rank is out of reach" and os.environ["RANK"] == "1":
        hub.Client = refuse
    ranks = Ranks("cpu")
    weight = torch.tensor(0.25 + ranks.rank, dtype=torch.float64)
    ranks.start_sum(weight)()
    large = ranks.all_gather(bytes([ranks.rank]) * 1_000_000)  # More than a socket's buffer holds.
    answers = ranks.all_sum([1, ranks.rank]), weight.item(), [(each[0], len(each)) for each in large]
    return ranks._hub is not None, answers, list(Path(folder).iterdir())


@pytest.mark.parametrize("obstacle", [None, "two machines", "one rank is out of reach", "a long path"])
def test_all_ranks_take_the_same_way_and_get_the_same_answer(obstacle):
    with tempfile.TemporaryDirectory(prefix="x" * 120 if obstacle == "a long path" else None) as folder:
        results = launch(exchange, 3, obstacle, folder).results
    answers = [3, 3], 3.75, [(0, 1_000_000), (1, 1_000_000), (2, 1_000_000)]
    assert results == [(obstacle is None, answers, [])] * 3
