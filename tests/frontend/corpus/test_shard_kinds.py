"""Hugging Face's Parquet, WebDataset's tars and Lhotse's cuts, written by hand to reach the odd cases."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch

from lockstep.frontend.corpus import clips
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.corpus.formats import tars
from lockstep.frontend.corpus.packing import pack_shards
from lockstep.frontend.errors import DataError
from tests.frontend import corpora
from tests.frontend.corpora import (
    MEL,
    RATE,
    count_calls,
    expected,
    load,
    loader,
    plain,
    utterances,
    write_lines,
)


def write_parquet(path, root, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    records = [
        {
            "audio": {"bytes": (root / row["audio"]).read_bytes(), "path": row["audio"]},
            "sentence": row["text"],
            "speaker_id": row["speaker"],
        }
        for row in rows
    ]
    pq.write_table(pa.Table.from_pylist(records), path, row_group_size=2)
    return path


def write_members(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def write_tar(path, root, rows):
    members = {}
    for row in rows:
        values = {key: value for key, value in row.items() if key not in ("utt", "audio")}
        members[f"{row['utt']}.wav"] = (root / row["audio"]).read_bytes()
        members[f"{row['utt']}.json"] = json.dumps(values).encode()
    return write_members(path, members)


def utts(batches):
    return [utt for batch in batches if batch for utt in batch["utts"]]


KINDS = {"parquet": write_parquet, "tar": write_tar, "tgz": write_tar}


@pytest.fixture(params=KINDS)
def shards(request, tmp_path, monkeypatch):
    """Six shards of four rows, each in two groups unless it is compressed."""
    monkeypatch.setattr(tars, "_GROUP_BYTES", 10_000)
    rows, write = corpora.make_rows(tmp_path, 24), KINDS[request.param]
    (tmp_path / "set").mkdir()
    return [write(tmp_path / f"set/{n}.{request.param}", tmp_path, rows[4 * n :][:4]) for n in range(6)]


def test_ranks_stream_each_utterance_once_and_resume_without_replay(shards, monkeypatch):
    corpus = load(shards[0].parent, shard_buffer_mb=0.001)
    assert corpus.streams and len(corpus.group_bytes) == (6 if shards[0].suffix == ".tgz" else 12)
    reads = count_calls(monkeypatch, clips, "read_group")
    parts = [list(loader(corpus, rank=rank, world_size=2)) for rank in range(2)]
    assert sorted(utts(parts[0] + parts[1])) == [f"{number:03d}" for number in range(24)]
    assert len(reads) <= len(corpus.group_bytes) + 1  # Neighbouring ranks may share one.
    resumed = loader(corpus, rank=1, world_size=2)
    resumed.skip([[2, 2]])
    assert plain(resumed) == plain(parts[1][2:])


def test_a_shard_that_is_replaced_in_a_run_costs_only_its_own_utterances(shards):
    batches = loader(load(shards[0].parent, shard_buffer_mb=0.001))
    shards[0].write_bytes(shards[2].read_bytes())  # It has the same texts, over other audio.
    assert sorted(utts(batches)) == [f"{number:03d}" for number in range(4, 24)]


def test_a_cut_off_shard_stops_the_reading(shards):
    shards[1].write_bytes(shards[1].read_bytes()[:10240])
    with pytest.raises(DataError, match=f"{shards[1].name} cannot be read"):
        load(shards[0].parent)


def test_shards_are_named_by_a_range_a_star_or_a_list(shards):
    folder, suffix = shards[0].parent, shards[0].suffix
    listing = write_lines(folder.parent / "shards.txt", shards[:3])
    sources = (f"{folder}/{{0..2}}{suffix}", f"{folder}/*{suffix}", listing)
    assert [len(load(source)) for source in sources] == [12, 24, 12]


@pytest.mark.parametrize("name", ["data/{}-00000-of-00001.parquet", "en/{}/0000.parquet", "{}-000000.tar"])
def test_a_root_folder_gives_the_split_that_suits_the_use(tmp_path, rows, name):
    parts = {"train": rows[:4], "validation": rows[4:6], "test": rows[6:]}
    (root := tmp_path / "set").mkdir()
    for split, part in parts.items():
        KINDS[name.rpartition(".")[2]](root / name.format(split), tmp_path, part)
    for source, train, split in (
        (root, True, "train"),
        (root, False, "validation"),
        (f"{root}:test", True, "test"),
    ):
        assert utterances(Corpus.load(source, mel=MEL, train=train)) == expected(parts[split])
    with pytest.raises(DataError, match="has the splits .*validation"):
        load(f"{root}:dev")


def test_a_root_without_a_cv_split_lends_no_training_data_to_cv(tmp_path, rows):
    write_parquet(tmp_path / "set/data/train-00000-of-00001.parquet", tmp_path, rows)
    with pytest.raises(DataError, match="only the split train"):
        Corpus.load(tmp_path / "set", mel=MEL, train=False)
    assert len(Corpus.load(f"{tmp_path}/set:train", mel=MEL, train=False)) == 8


def test_odd_samples_are_counted_and_no_pickle_is_opened(tmp_path, rows):
    wav = (tmp_path / rows[0]["audio"]).read_bytes()
    members = {"a.wav": wav, "a.txt": b"hi", "b.txt": b"hi", "c.wav": wav, "c.json": b"{", "d.wav": wav}
    members |= {"e.wav": wav, "e.pyd": b"cos\nmkdir\n(S'%b/ran'\ntR." % bytes(tmp_path), "._a.wav": b"macOS"}
    corpus = load(write_members(tmp_path / "a.tar", members), max_skipped_share=1)
    assert utterances(corpus) == [("a", "hi", "")] and not (tmp_path / "ran").exists()
    assert corpus.skipped == dict.fromkeys(
        ["missing_audio", "malformed_row", "no_transcript", "unsupported"], 1
    )


def test_a_tars_instructions_and_tokens_are_packed(tmp_path, rows):
    added = {"instruct": "Whisper.", "speech_token": [1, 2], "reject_speech_token": [3]}
    corpus = load(write_tar(tmp_path / "a.tar", tmp_path, [row | added for row in rows]))
    (shard,) = pack_shards(corpus, tmp_path / "packed", 8).read_text().split()
    assert pq.read_table(shard, columns=list(added)).to_pylist() == [added] * 8


def test_nemos_manifest_describes_the_tars_beside_it(tmp_path, rows):
    (root := tmp_path / "set").mkdir()
    write_members(
        root / "audio_0.tar", {f"{r['utt']}.wav": (tmp_path / r["audio"]).read_bytes() for r in rows[:7]}
    )
    lines = ({"audio_filepath": f"{r['utt']}.wav", "text": r["text"], "speaker": r["speaker"]} for r in rows)
    write_lines(root / "tarred_audio_manifest.json", map(json.dumps, lines))
    corpus = load(root)
    assert utterances(corpus) == expected(rows[:7]) and corpus.skipped == {"missing_audio": 1}
    assert plain(loader(corpus)) == plain(loader(load(corpora.write_jsonl(tmp_path, rows[:7]))))


@pytest.mark.parametrize("in_shar", [False, True])
def test_a_supervision_is_cut_from_its_own_channel_at_its_cuts_offset(tmp_path, in_shar):
    samples = np.stack([corpora.sound(0, 2), corpora.sound(1, 2)], 1)
    soundfile.write(tmp_path / "call.wav", samples, RATE)
    file = {"type": "shar" if in_shar else "file", "channels": [0, 1], "source": "call.wav"}
    recording = {"id": "call", "sources": [file], "sampling_rate": RATE, "duration": 2}
    turns = [{"id": f"t{n}", "start": n / 2, "duration": 0.5, "channel": n, "text": "hi"} for n in range(2)]
    cut = {"id": "c", "type": "MultiCut", "start": 0.25, "recording": recording, "supervisions": turns}
    faster = cut | {"recording": recording | {"transforms": [{"name": "Speed"}]}}
    faster["supervisions"] = [turns[0] | {"id": "fast"}]
    if in_shar:
        write_members(tmp_path / "recording.000000.tar", {"c.wav": (tmp_path / "call.wav").read_bytes()})
    corpus = load(
        write_lines(tmp_path / "cuts.000000.jsonl", map(json.dumps, [cut, faster])), max_skipped_share=1
    )
    assert corpus.skipped == {"unsupported": 1}
    for each in (corpus, load(pack_shards(corpus, tmp_path / "packed", 8))):
        for turn, first in enumerate((2000, 6000)):
            assert torch.equal(
                each.audio(turn, RATE), torch.tensor(samples[first:][:4000, turn] / 32768).float()
            )
