"""What CosyVoice's preparation adds to a corpus reaches the clips, from every place that can hold it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lockstep.frontend.corpus.formats.shards import ALL_COLUMNS
from lockstep.frontend.corpus.packing import pack_shards
from lockstep.frontend.errors import DataError
from lockstep.frontend.speaker.embeddings import SpeakerEmbeddings
from lockstep.frontend.speaker.encoder import SpeakerEncoderConfig
from tests.frontend import corpora
from tests.frontend.corpora import RATE, load, loader, write_lines

ADDED = ("instruct", "speech_token", "reject_speech_token")


def prepared(root):
    rows = corpora.make_rows(root, 4)
    for number, row in enumerate(rows):
        row |= {
            "instruct": f"Voice {number}.<|endofprompt|>",
            "speech_token": [number, 7],
            "reject_speech_token": [9, number, 20 * number] if number else None,
            "utt_embedding": [3.0, 4.0 * number],
            "spk_embedding": [0.5, number % 2],
        }
    return rows


def write_prepared_kaldi(root, rows):
    write_lines(root / "instruct", (f"{row['utt']} {row['instruct']}" for row in rows[::-1]))
    rejected = root.with_name(f"{root.name}_reject")
    rejected.mkdir(exist_ok=True)
    for path, key, name in (
        (root / "utt2speech_token.pt", "utt", "speech_token"),
        (rejected / "utt2speech_token.pt", "utt", "reject_speech_token"),
        (root / "utt2embedding.pt", "utt", "utt_embedding"),
        (root / "spk2embedding.pt", "speaker", "spk_embedding"),
    ):
        torch.save({row[key]: row[name] for row in rows if row[name]}, path)
    return corpora.write_kaldi(root, rows)


def clips(corpus, columns=(ALL_COLUMNS,)):
    return [clip for _, clip in sorted(corpus.read(np.arange(len(corpus)), columns))]


@pytest.mark.parametrize("write", [write_prepared_kaldi, corpora.write_jsonl, corpora.write_shards])
def test_the_columns_are_read_and_packed(tmp_path, write):
    rows = prepared(tmp_path / "train")
    corpus = load(write(tmp_path / "train", rows))
    packed = load(pack_shards(corpus, tmp_path / "packed", 3))
    names = ADDED if write is corpora.write_jsonl else (*ADDED, "utt_embedding", "spk_embedding")
    for each in (corpus, packed):
        for clip, row in zip(clips(each), rows, strict=True):
            assert [getattr(clip, name) or None for name in names] == [row[name] for name in names]
            assert (clip.sample_rate, clip.samples) == (RATE, round(row["duration"] * RATE))
        assert each.has("reject_speech_token").tolist() == [False, True, True, True]
        each.check_speech_tokens(61, "the size")
        with pytest.raises(DataError, match="utterance 003 has the speech token 60, but the size is 60"):
            each.check_speech_tokens(60, "the size")
    assert packed.extended_identity == corpus.extended_identity != corpus.identity


def test_only_the_extended_identity_sees_them(tmp_path):
    rows = prepared(tmp_path)
    bare = load(
        corpora.write_jsonl(tmp_path, [{**r, "instruct": "", "reject_speech_token": []} for r in rows])
    )
    before = load(corpora.write_jsonl(tmp_path, rows))
    assert bare.extended_identity == bare.identity == before.identity
    rows[2]["instruct"] = "Whisper."
    now = load(corpora.write_jsonl(tmp_path, rows))
    assert now.changes_since(before.extended_identity) == ["1 instruction differs, such as 002"]
    assert now.changes_since(before.identity) == []


def test_a_kaldi_folders_embeddings_serve_as_stored_ones(tmp_path, caplog):
    rows = prepared(tmp_path / "train")
    source = write_prepared_kaldi(tmp_path / "train", rows)
    for vector in ([3.0, 4.0], [4.0, 3.0]):  # A new extraction is noticed.
        torch.save({row["utt"]: torch.tensor([vector]) for row in rows}, source / "utt2embedding.pt")
        corpus = load(source, max_frames=1000)
        (batch,) = loader(corpus, SpeakerEmbeddings(corpus, None, SpeakerEncoderConfig(stored=True)))
        torch.testing.assert_close(batch["embedding"], torch.tensor([vector] * 4) / 5)
    (source / "utt2embedding.pt").write_bytes(b"damaged")
    assert not load(source).has("utt_embedding").any() and "utt2embedding.pt is not a dict" in caplog.text


def test_a_shards_own_columns_come_on_request(tmp_path, rows):
    corpora.write_shards(tmp_path, rows[:2])
    shard = tmp_path / "parquet_000000000.tar"
    pq.write_table(pq.read_table(shard).append_column("seconds_of_noise", pa.array([[1], [2, 3]])), shard)
    corpus = load(shard)
    assert clips(corpus, ["seconds_of_noise"])[1].extra == {"seconds_of_noise": [2, 3]}
    assert set(clips(corpus)[1].extra) == {"wav", "text", "spk", "seconds_of_noise"}
    assert clips(corpus, ["audio_data"])[1].extra == {}
