"""What is held out for CV or for testing is not trained on."""

import csv
import shutil

import numpy as np
import pytest
import soundfile

from lockstep.frontend import Corpus, DataConfig, DataError
from lockstep.frontend.corpus import overlap, probe
from tests.frontend import corpora
from tests.frontend.corpora import MEL, RATE, count_calls, load, sound, write_jsonl


def ids(corpus):
    return corpus.table["utt"].to_pylist()


def elsewhere(root, rows):
    shutil.copytree(root / "wavs", root / "cv" / "wavs")
    return root / "cv", rows


@pytest.mark.parametrize("trust", [None, 0], ids=["decoded", "trusted"])
@pytest.mark.parametrize("write", [write_jsonl, corpora.write_shards, corpora.write_segments])
def test_a_copy_in_any_format_is_left_out_and_counted(tmp_path, rows, write, trust):
    whole = load(write_jsonl(tmp_path, rows), trust_durations_above=trust)
    renamed = [row | {"utt": f"cv{row['utt']}"} for row in rows[2:6]]
    cv = load(write(*elsewhere(tmp_path, renamed)), trust_durations_above=trust)
    train = whole.without(cv)
    train.check()  # Half is gone, and that is no loss.
    assert ids(train) == ["000", "001", "006", "007"] and train.skipped == {"in_cv": 4}
    train.write_report(tmp_path / "skipped.tsv")
    report = csv.DictReader((tmp_path / "skipped.tsv").read_text().splitlines(), delimiter="\t")
    assert [(row["utt"], row["detail"][-5:]) for row in report] == [
        (f"00{n}", f"cv00{n}") for n in range(2, 6)
    ]

    clean = load(write_jsonl(tmp_path, rows[:2] + rows[6:]))
    assert train.vocabulary() == clean.vocabulary() and train.mel_statistics() == clean.mel_statistics()
    assert train.identity != whole.identity


def test_equal_ids_texts_and_lengths_do_not_make_the_same_utterance(tmp_path, rows):
    folder, _ = elsewhere(tmp_path, rows)
    for number, row in enumerate(rows):
        soundfile.write(folder / row["audio"], sound(100 + number, row["duration"]), RATE)
    for trust in (None, 0):
        train, cv = (load(write_jsonl(at, rows), trust_durations_above=trust) for at in (tmp_path, folder))
        assert train.without(cv) is train


def test_a_copy_with_another_id_and_text_is_the_same_utterance(tmp_path, rows):
    cv = load(write_jsonl(*elsewhere(tmp_path, [rows[0] | {"utt": "x", "text": "corrected"}])))
    assert ids(load(write_jsonl(tmp_path, rows)).without(cv)) == [row["utt"] for row in rows[1:]]


@pytest.mark.parametrize("name", ["tape.wav", "link.wav", "copy.wav"])
def test_segments_that_overlap_are_the_same_and_neighbours_are_not(tmp_path, name):
    soundfile.write(tmp_path / "tape.wav", sound(0, 5), RATE)
    (tmp_path / "link.wav").symlink_to("tape.wav")
    shutil.copy(tmp_path / "tape.wav", tmp_path / "copy.wav")

    def segments(folder, audio, spans):
        rows = [{"utt": f"u{a}", "audio": f"../{audio}", "text": "a", "start": a, "end": b} for a, b in spans]
        return load(write_jsonl(tmp_path / folder, rows))

    train = segments("train", "tape.wav", [(n, n + 1) for n in range(5)])
    assert ids(train.without(segments("cv", name, [(1.5, 3)]))) == ["u0", "u3", "u4"]


def test_spans_against_all_pairs():
    random = np.random.default_rng(0)
    for _ in range(50):
        (a, b), (c, d) = (random.integers(1, 40, (2, n)).cumsum(0) for n in random.integers(0, 9, 2))
        meets = (a[:, None] < d) & (c < b[:, None])
        found = overlap._overlapping(a, b, c, d)
        assert np.array_equal(found >= 0, meets.any(1)) and meets[found >= 0, found[found >= 0]].all()


def test_a_source_that_is_given_for_both_is_meant(tmp_path, rows):
    def listed(name, part):
        return write_jsonl(tmp_path / name, [row | {"audio": f"../{row['audio']}"} for row in part])

    first, second, third = listed("a", rows[:4]), listed("b", rows[4:]), listed("c", rows[:1])
    train = load([first, second])
    for same in ([first, second], second, corpora.write_kaldi(tmp_path, rows)):
        assert train.without(Corpus.load(same, mel=MEL, train=False)) is train
    assert train.without(load([second, third])).skipped == {"in_cv": 1}
    with pytest.raises(DataError, match="every training utterance is in the CV data"):
        load(third).without(load(first))


def test_a_resumed_run_leaves_out_the_same_rows_when_a_file_has_broken(tmp_path, rows):
    source, cv = write_jsonl(tmp_path, rows), load(write_jsonl(*elsewhere(tmp_path, rows[:2])))
    began = load(source).without(cv).identity
    (tmp_path / rows[5]["audio"]).unlink()
    assert Corpus.load(source, DataConfig(), MEL, resuming=began).without(cv).identity == began


def test_of_trusted_rows_only_the_likely_twins_are_decoded(tmp_path, rows, monkeypatch):
    monkeypatch.setattr(probe, "_SPOT_CHECKS", 1)
    train = load(write_jsonl(tmp_path, rows), trust_durations_above=0)
    cv = load(write_jsonl(*elsewhere(tmp_path, rows[:2])))
    decoded = count_calls(monkeypatch, probe, "decode_speech")
    assert len(train.without(cv)) == 6 and 1 <= len(decoded) <= 2
