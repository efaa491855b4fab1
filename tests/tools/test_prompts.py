"""Prompts and requests: nothing about a voice is guessed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import lockstep
from lockstep.frontend.audio import decode
from lockstep.frontend.errors import DataError
from lockstep.tools import generate, pack_shards
from lockstep.tools.core.errors import UsageError
from lockstep.tools.inference.request_lists import SpeechRequest, read_requests
from tests.tools import runs
from tests.tools.test_export import assert_names_no_path, exported

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def voice(speech_run):
    return lockstep.Voice.load(speech_run.folder, device="cpu")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Two shards of the same clips: with the embeddings of the `untrained` encoder, and with others."""
    root = tmp_path_factory.mktemp("shards")
    words = [
        runs.kaldi_subset(root / "data", 60),
        "--out_dir",
        root / "packed",
        "--embeddings",
        "--device=cpu",
    ]
    pack_shards.main([*map(str, words), "speaker_encoder.weights=untrained"])
    rows = [row | {"speech_token": [1, 2]} for row in pq.read_table(*root.glob("packed/*.tar")).to_pylist()]
    pq.write_table(pa.Table.from_pylist(rows), root / "own.parquet")
    for row in rows:
        row["utt_embedding"] = row["utt_embedding"][::-1]
    pq.write_table(pa.Table.from_pylist(rows), root / "other.parquet")
    return root / "own.parquet", root / "other.parquet"


def fit_on_stored(recipe, shard, folder, *more):
    words = ["--config", recipe, "--device=cpu", "--train_data", str(shard), "train_conf.max_steps=1", *more]
    words += [
        "speaker_encoder={stored: true, weights: untrained}",
        "train_conf.scheduler_conf.warmup_steps=1",
    ]
    runs.fit(words, folder, "--num_workers=0", "train_conf.precision=fp32")
    return folder


def test_a_prompt_needs_the_encoder_that_made_the_stored_embeddings(shards, speech_run, tmp_path):
    own, other = shards
    wrong = fit_on_stored("demo", other, tmp_path / "wrong", *runs.TINY_ACOUSTIC)
    with pytest.raises(UsageError, match="did not make the embeddings.*speaker_encoder.weights"):
        lockstep.Voice.load(wrong).mel("no", prompt=speech_run.prompt)
    with pytest.raises(UsageError, match="(?s)did not make.*--no_speaker_encoder"):
        exported(wrong, tmp_path / "out")
    named = lockstep.Voice.load(exported(wrong, tmp_path / "out", "--no_speaker_encoder"))
    assert np.isfinite(named.mel("no", speaker="alto")).all()
    with pytest.raises(UsageError, match="--stored_embeddings"):
        named.mel("no", prompt=speech_run.prompt)

    shard = shutil.copy(own, tmp_path)
    right = fit_on_stored("demo", shard, tmp_path / "right", *runs.TINY_ACOUSTIC)
    expected = lockstep.Voice.load(right).mel("no", prompt=speech_run.prompt)
    assert_names_no_path(exported(right, tmp_path / "out"), tmp_path)
    Path(shard).unlink()
    with pytest.raises(UsageError, match="--stored_embeddings"):
        lockstep.Voice.load(right).mel("no", prompt=speech_run.prompt)
    for voice in (lockstep.Voice.load(right, stored_embeddings=own), lockstep.Voice.load(tmp_path / "out")):
        assert np.array_equal(voice.mel("no", prompt=speech_run.prompt), expected)


def test_generate_checks_its_encoder_too(shards, speech_run, tmp_path, capsys):
    sizes = "model={width: 16, layers: 1, heads: 2, speech_vocab_size: 8}"
    words = ["--text=no", "--max_tokens=3", f"--prompt={speech_run.prompt}", "--checkpoint"]
    with pytest.raises(UsageError, match="did not make the embeddings"):
        generate.main([*words, str(fit_on_stored("speech_lm", shards[1], tmp_path / "wrong", sizes))])
    generate.main([*words, str(fit_on_stored("speech_lm", shards[0], tmp_path / "right", sizes))])
    assert {*capsys.readouterr().out.splitlines()[-1].split()} <= {*"01234567"}


def test_only_the_seconds_that_are_used_are_judged(voice, speech_run, tmp_path):
    path, speech = tmp_path / "long.wav", np.resize(soundfile.read(speech_run.prompt)[0], 30 * 8000)
    soundfile.write(path, np.concatenate([0 * speech, speech]), 8000)
    with pytest.raises(DataError, match="first 30 s.*silent"):
        voice.mel("no", prompt=path)
    soundfile.write(path, speech, 8000, "FLOAT")
    expected = voice.mel("no", prompt=path)
    soundfile.write(path, np.concatenate([speech, speech * np.nan]), 8000, "FLOAT")
    path.write_bytes(path.read_bytes()[:-999])
    assert np.array_equal(voice.mel("no", prompt=path), expected)
    path.write_bytes(path.read_bytes()[:99_999])
    with pytest.raises(DataError, match="cut off"):
        voice.mel("no", prompt=path)


@pytest.mark.parametrize("gains", [(1, -1), (0.5, -1), (1, 1), (1, 0), (0, 1, -1), (1, -1, 1, -1)])
def test_inverted_channels_do_not_cancel(speech_run, tmp_path, gains):
    speech = soundfile.read(speech_run.prompt)[0]
    soundfile.write(tmp_path / "a.wav", np.outer(speech, gains), 8000, "FLOAT")
    mixed, _ = decode(str(tmp_path / "a.wav"), "a")
    np.testing.assert_allclose(mixed, speech * np.abs(gains).mean(), atol=1e-6)


def request_of(folder, row):
    (folder / "me.wav").touch()
    (folder / "r.jsonl").write_text(json.dumps(row))
    return read_requests(folder / "r.jsonl", folder, SpeechRequest("", None, {}, folder), True)[0]


@pytest.mark.parametrize(
    ("more", "options"),
    [
        ({"spk": "ann", "Speed": 2, "lang": "de"}, {"speaker": "ann", "speed": 2, "language": "de"}),
        ({"Speaker": "ann", "speaker_id": 7, "max-characters": 9}, {"speaker": "ann", "max_characters": 9}),
        ({"speaker_id": 7, "spk": ""}, {"speaker": "7"}),
        (dict.fromkeys(["audio", "duration", "gender", "test", "id", "speech"], "x"), {}),
        (dict.fromkeys(["ref_text", "speaker_age", "session"], "x"), {"prompt_text": "x"}),
    ],
)
def test_a_key_with_one_meaning_is_taken(tmp_path, more, options):
    request = request_of(tmp_path, {"UTT": "a", "text": "no", "prompt_wav": "me.wav", **more})
    assert (request.out.name, request.prompt) == ("a.wav", tmp_path / "me.wav")
    assert request.options == options


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"sped": 2}, "no key 'sped'. Did you mean speed or seed"),
        ({"promt_wav": "me.wav"}, "Did you mean prompt"),
        ({"voice": "ann"}, "speaker or prompt"),
        ({"speaker": "ann", "spk": "bob"}, "two values of speaker"),
    ],
)
def test_a_near_miss_is_refused(tmp_path, more, message):
    with pytest.raises(UsageError, match=f"r.jsonl:1: .*{message}"):
        request_of(tmp_path, {"utt": "a", "text": "no", **more})


def test_no_error_quotes_a_huge_text(voice, tmp_path):
    huge = "你" * 9000
    for attempt in (
        lambda: voice.mel(huge, speaker="alto"),
        lambda: voice.mel("no", speaker=huge),
        lambda: request_of(tmp_path, {"utt": huge, "text": "no"}),
        lambda: request_of(tmp_path, {"utt": "a", "text": "no", "prompt": huge}),
    ):
        with pytest.raises(UsageError) as caught:
            attempt()
        assert len(str(caught.value)) < 600
