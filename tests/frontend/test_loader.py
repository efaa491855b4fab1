import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from lockstep.frontend.corpus import clips
from lockstep.frontend.errors import DataError
from lockstep.frontend.mel import MelSpectrogram
from lockstep.frontend.workers import Workers
from tests.checks import every
from tests.frontend import corpora
from tests.frontend.corpora import MEL, RATE, load, loader, plain
from tests.frontend.test_corpus import count_calls

pytestmark = pytest.mark.slow

linux = pytest.mark.skipif(sys.platform != "linux", reason="workers are processes on Linux only")


@pytest.fixture(params=["files", "streamed shards", "both"])
def corpus(request, tmp_path):
    rows = corpora.make_rows(tmp_path, 24)
    cut = {"files": 0, "streamed shards": 24, "both": 12}[request.param]
    sources = [corpora.write_shards(tmp_path, rows[:cut], 8)] if cut else []
    sources += [corpora.write_jsonl(tmp_path, rows[cut:])] if rows[cut:] else []
    corpus = load(sources, shard_buffer_mb=0.01)
    assert corpus.streams == bool(cut)
    return corpus


def utts(batches):
    return [utt for batch in batches if batch for utt in batch["utts"]]


def test_a_batch_holds_what_its_utterances_hold(corpus):
    for batch in loader(corpus, train=False):
        for at, utt in enumerate(batch["utts"]):
            _, text, speaker = corpus.utterance(int(utt))
            wanted = {
                ("mel", "mel_lengths"): MelSpectrogram(MEL)(corpus.audio(int(utt), RATE)),
                ("text", "text_lengths"): torch.tensor(corpus.vocabulary().encode(text)),
                ("wav_16k", "wav_lengths"): corpus.audio(int(utt), 16000),
            }
            for (name, lengths), value in wanted.items():
                torch.testing.assert_close(batch[name][at, : batch[lengths][at]], value)
                assert not batch[name][at, len(value) :].any()
            assert batch["speakers"][at] == speaker == ["ann", "bob"][batch["speaker_id"][at] - 1]
        assert batch["audio_seconds"] == pytest.approx(int(batch["wav_lengths"].sum()) / 16000)


@pytest.mark.parametrize("world_size", [2, 5, 30])
def test_ranks_cover_each_utterance_once_and_cv_seeds_follow_the_id(corpus, world_size):
    def seeds(batches):
        return {utt: int(seed) for b in batches for utt, seed in zip(b["utts"], b["seeds"], strict=True)}

    for train in (True, False):
        loaders = [loader(corpus, train=train, rank=r, world_size=world_size) for r in range(world_size)]
        batches = [batch for each in loaders for batch in each]
        assert sorted(utts(batches)) == [f"{number:03d}" for number in range(24)]
        assert sum(map(len, loaders)) == len(batches) == loaders[0].total_batches
    assert seeds(batches) == seeds(loader(load(corpus.sources, max_frames=900), train=False))
    assert len(set(seeds(batches).values())) == 24


def test_workers_change_nothing_and_no_global_generator_moves(corpus, two_threads):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, threads = states(), torch.get_num_threads()
    alone, helped = loader(corpus), loader(corpus, num_workers=3, prefetch=100)
    next(iter(helped))  # an abandoned iteration leaves nothing behind
    epochs = []
    for epoch in (0, 1):
        alone.set_epoch(epoch)
        helped.set_epoch(epoch)
        epochs.append(plain(alone))
        assert plain(helped) == epochs[-1]
    helped.close()
    assert epochs[0] != epochs[1] and states() == before and torch.get_num_threads() == threads


def test_skipping_decodes_nothing_and_holds_for_one_iteration(corpus, monkeypatch):
    batches = loader(corpus, rank=1, world_size=2)
    whole = list(batches)
    decodes = count_calls(monkeypatch, clips, "decode_speech")
    batches.skip([[3, 2]])
    assert plain(batches) == plain(whole[2:]) and len(decodes) == len(utts(whole[2:])) > 0
    assert plain(batches) == plain(whole)


def test_a_rank_reads_only_its_own_shards_and_each_once(tmp_path, monkeypatch):
    corpus = load(corpora.write_shards(tmp_path, corpora.make_rows(tmp_path, 24), 2), shard_buffer_mb=0.001)
    reads = count_calls(monkeypatch, clips, "read_group")
    assert len(utts(loader(corpus, rank=1, world_size=3))) == 8
    assert len(reads) == len({path for path, _, _ in reads}) == 4


def test_the_plan_names_what_cuts_batches_and_the_largest_batch_is_large(corpus):
    batches = loader(corpus)
    assert batches.plan == loader(corpus, rank=1, world_size=2, num_workers=2).plan
    assert (
        len({batches.plan, loader(corpus, seed=1).plan, loader(load(corpus.sources, max_frames=7)).plan}) == 3
    )
    sizes = [batch["mel"].numel() + 40 * batch["text"].numel() for batch in batches]
    largest = batches.largest_batch()
    assert largest["mel"].numel() + 40 * largest["text"].numel() >= 0.99 * max(sizes)


@pytest.mark.parametrize("workers", [0, 1])
def test_broken_files_are_dropped_and_positions_hold(tmp_path, rows, caplog, workers):
    batches = loader(load(corpora.write_jsonl(tmp_path, rows)), num_workers=workers)
    first, *rest = before = [batch["utts"] for batch in batches]
    broken = [*first, max(rest, key=len)[0]]
    for utt in broken:
        (tmp_path / "wavs" / f"{utt}.wav").write_bytes(b"junk")
    after = [batch and batch["utts"] for batch in batches]
    assert after == [[utt for utt in batch if utt not in broken] or None for batch in before]
    assert every(f"Dropped {utt}" in caplog.text for utt in broken)
    shutil.rmtree(tmp_path / "wavs")
    with pytest.raises(DataError, match="does not exist.*still mounted"):
        list(batches)
    batches.close()


@pytest.mark.parametrize("replaced", [False, True])
def test_a_broken_or_replaced_shard_costs_only_its_own_utterances(tmp_path, replaced):
    rows = corpora.make_rows(tmp_path, 9)
    batches = loader(load(corpora.write_shards(tmp_path, rows), shard_buffer_mb=0.001))
    content = (tmp_path / "parquet_000000001.tar").read_bytes() if replaced else b"junk"
    (tmp_path / "parquet_000000000.tar").write_bytes(content)
    found = list(batches)
    assert len(found) == len(batches) and sorted(utts(found)) == [row["utt"] for row in rows[3:]]


def test_speech_tokens_are_required_when_asked_for(corpus):
    with pytest.raises(DataError, match="24 of the 24 .* no speech_token"):
        loader(corpus, speech_tokens=True)


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@linux
def test_workers_persist_ignore_stop_signals_and_end_on_close(tmp_path, rows):
    batches = loader(load(corpora.write_jsonl(tmp_path, rows)), num_workers=2)
    whole, pids = plain(batches), list(batches._workers.pids)
    for pid in pids:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
            os.kill(pid, number)
    assert plain(batches) == whole and batches._workers.pids == pids and every(map(alive, pids))
    batches.close()
    assert not any(map(alive, pids))
    assert plain(batches) == whole
    for pid in batches._workers.pids:
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(DataError, match="a data worker died.*lower --num_workers"):
        list(batches)
    batches.close()


@linux
def test_a_worker_that_is_killed_halfway_through_a_result_is_an_error_and_no_hang():
    workers = Workers(bytes, 1)
    results = workers.map([1, 10**7], 2)
    assert next(results) == bytes(1)
    (pid,) = workers.pids
    time.sleep(0.3)  # The next result fills the pipe, and is stuck there.
    os.kill(pid, signal.SIGSTOP)
    threading.Timer(0.3, os.kill, (pid, signal.SIGKILL)).start()
    with pytest.raises(DataError, match="a data worker died"):
        next(results)
    workers.close()


BUSY_WORKERS = """
import os, sys, time
from lockstep.frontend.workers import Workers
for killed in (True, False):
    if killed and os.fork():
        os.wait()
        continue
    workers = Workers(time.sleep, 2)
    next(workers.map([0, 600, 600, 600], 4))
    print(*workers.pids, file=open(sys.argv[1], "a"), flush=True)
    if killed:
        os.kill(os.getpid(), 9)
"""


@linux
def test_busy_workers_neither_outlive_a_killed_parent_nor_block_its_exit(tmp_path):
    subprocess.run([sys.executable, "-c", BUSY_WORKERS, tmp_path / "pids"], check=True, timeout=120)
    assert time.time() - (tmp_path / "pids").stat().st_mtime < 15, "the exit has waited for the workers"
    pids, deadline = (tmp_path / "pids").read_text().split(), time.monotonic() + 30
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(pids) == 4 and not any(map(alive, pids))


def test_a_forgotten_loader_takes_its_threads_with_it(tmp_path, rows):
    corpus, before = load(corpora.write_jsonl(tmp_path, rows)), set(threading.enumerate())
    assert len(utts(loader(corpus, num_workers=2))) == 8
    for thread in set(threading.enumerate()) - before:
        thread.join(10)  # A queue's own thread ends a moment after the queue is closed.
    assert set(threading.enumerate()) <= before


@pytest.mark.gpu
def test_batches_are_pinned(corpus):
    assert every(batch["mel"].is_pinned() for batch in loader(corpus, num_workers=1, pin_memory=True))
