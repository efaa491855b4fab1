"""The benchmark's parts do the work that they claim. Nothing here looks at how long they take."""

import json

import pytest
import torch

from lockstep.executor.distributed.ranks import Ranks
from lockstep.frontend import SpeakerEncoder
from lockstep.frontend.speaker.campplus import untrained_state
from lockstep.tools import benchmark
from lockstep.tools.benchmarks import gpu, loops, saving
from lockstep.tools.benchmarks.plain_campplus import PlainCAMPlusPlus, kaldi_fbank
from lockstep.tools.benchmarks.team import compare, in_turns
from lockstep.tools.errors import UsageError
from tests.launch import launch


def test_the_peer_campplus_gives_our_embedding():
    wav = torch.randn(36000, generator=torch.Generator().manual_seed(0)) / 9
    peer = torch.nn.functional.normalize(PlainCAMPlusPlus(untrained_state())(kaldi_fbank(wav)[None]))
    torch.testing.assert_close(peer, SpeakerEncoder.load("untrained").embed(wav), rtol=0, atol=1e-4)


def test_contenders_take_turns_and_ratios_pair_the_rounds():
    calls = []
    in_turns({name: lambda name=name: calls.append(name) for name in "abc"}, 3)
    assert "".join(calls) == "abcbcacab"
    assert compare(ours=[1, 10, 2], theirs=[3, 20, 8])["ratio"] == {"median": 3, "min": 2, "max": 4}


def loops_and_saves(folder):
    Ranks("cpu")
    return loops._take_turns([loops.lockstep, loops.bare_ddp], 5, 1, folder), saving._stalls(folder, 2, 1)


def test_the_timed_loop_logs_and_the_timed_save_writes(tmp_path):
    turns, stalls = launch(loops_and_saves, 2, tmp_path).results[0]
    assert {name: len(times) for name, times in turns.items()} == {"lockstep": 5, "bare_ddp": 5}
    rows = (tmp_path / "loop-2/metrics.jsonl").read_text().splitlines()
    assert [json.loads(row)["step"] for row in rows] == [20, 24]
    assert len(stalls) == 4 and (tmp_path / "saves/epoch_0_step_4.pt").exists()
    state = sum(path.stat().st_size for path in (tmp_path / "saves/state").rglob("*") if path.is_file())
    assert state > 3 * 4 * saving.SIDE**2  # Weights and both of Adam's moments.


def test_an_error_in_a_timed_loop_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        loops.Clock(lambda _: 1 / 0).turn()


def test_the_gpu_part_runs_on_a_cpu_at_a_small_size(tmp_path):
    sizes = [f"model.{part}={{width: 16, layers: 1, heads: 2}}" for part in ("encoder", "decoder")]
    overrides = [*sizes, "data.max_frames=1", "train_conf.batches_per_step=1", "train_conf.precision=fp32"]
    result = launch(gpu.measure, 1, "cpu", tmp_path, overrides, 1).results[0]
    assert set(result) == {"device", "steps_per_second", "peak_memory_gib"}


@pytest.mark.gpu
def test_the_gpu_part_on_a_gpu(tmp_path):
    assert gpu.measure("cuda", tmp_path, ["data.max_frames=2000"], 1)["peak_memory_gib"]["max"] > 4


def test_missing_data_is_named(tmp_path):
    with pytest.raises(UsageError, match="train/ and cv/"):
        benchmark.main(["--only", "cv", "--out", str(tmp_path / "out.json")])
