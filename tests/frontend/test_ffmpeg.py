"""Audio that libsndfile cannot read, or cannot read whole. The files are written by PyAV."""

import io

import av
import numpy as np
import pytest
import soundfile

from lockstep.frontend.audio import decode
from lockstep.frontend.errors import BadClip, DataError
from tests.frontend.corpora import load, loader, write_lines

RATE = 48000
CODECS = {"m4a": "aac", "aac": "aac", "webm": "libopus", "mka": "flac", "wma": "wmav2", "caf": "alac"}


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def chirp(seconds):
    """No part of it is like another, so a shift shows."""
    time = np.arange(round(seconds * RATE)) / RATE
    return (0.4 * np.sin(2 * np.pi * (150 * time + 40 * time**2))).astype(np.float32)


def encode(target, samples, codec, container=None, options=None, bit_rate=96000):
    with av.open(target, "w", format=container, options=options) as file:
        stream = file.add_stream(codec, rate=RATE, layout="mono")
        stream.bit_rate = bit_rate
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = RATE, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return target


def headerless_mp3(loud_start):
    """Its first frame is far larger or smaller than the others, and so the estimate of its length is off."""
    parts = [
        encode(
            Pipe(), chirp(seconds), "libmp3lame", "mp3", {"write_xing": "0", "id3v2_version": "0"}, bit_rate
        )
        for seconds, bit_rate in ((1, 320_000), (4, 32_000))
    ]
    return b"".join(part.getvalue() for part in (parts if loud_start else parts[::-1]))


@pytest.mark.parametrize("suffix", CODECS)
def test_a_file_has_its_length_and_a_segment_is_a_slice_of_it(tmp_path, suffix):
    path = encode(str(tmp_path / f"a é.{suffix}"), chirp(5), CODECS[suffix])
    whole, rate = decode(path, path)
    is_exact = suffix not in ("aac", "wma")  # These two do not record the encoder's delay.
    assert rate == RATE and abs(len(whole) - 5 * RATE) <= (0 if is_exact else 2048)
    assert np.array_equal(decode((tmp_path / f"a é.{suffix}").read_bytes(), "bytes")[0], whole)
    if is_exact:
        assert np.abs(whole - chirp(5))[4000:-4000].max() < 0.1
    for start in (0.5, 3.25):
        part, first = decode(path, path, start, start + 1)[0], round(start * RATE)
        # Matroska keeps times in milliseconds.
        errors = [np.abs(part - whole[first + shift :][:RATE]).max() for shift in range(-48, 49)]
        assert len(part) == RATE and min(errors) < 0.02


@pytest.mark.parametrize("loud_start", [True, False])
def test_the_estimated_length_of_an_mp3_is_not_believed(tmp_path, loud_start):
    (tmp_path / "a.mp3").write_bytes(headerless_mp3(loud_start))
    assert not 4 < soundfile.info(tmp_path / "a.mp3").duration < 6
    corpus = load(write_lines(tmp_path / "a.csv", ["a|all of it"]), max_seconds=6)
    assert corpus.column("seconds")[0] == pytest.approx(5, abs=0.1)
    assert len(decode(str(tmp_path / "a.mp3"), "a", 3.5, 4.5)[0]) == RATE
    with pytest.raises(BadClip, match="limit"):
        decode(str(tmp_path / "a.mp3"), "a", max_seconds=4)


def test_an_mp3s_segments_are_those_of_the_whole_and_print_nothing(tmp_path, capfd):
    noise = np.random.default_rng(0).normal(0, 0.03, 12 * 22050)
    soundfile.write(path := str(tmp_path / "a.mp3"), 0.3 * np.sin(np.arange(len(noise)) / 16) + noise, 22050)
    whole, rate = decode(path, "a")
    for start in np.arange(0, 11, 0.37):
        first, last = round(start * rate), round((start + 1) * rate)
        np.testing.assert_allclose(decode(path, "a", start, start + 1)[0], whole[first:last], atol=1e-4)
    assert not capfd.readouterr().err


def test_joined_mp3s_are_read_beyond_the_first_ones_header(tmp_path):
    soundfile.write(tmp_path / "a.mp3", chirp(2), RATE)
    assert len(decode((tmp_path / "a.mp3").read_bytes() * 2, "a")[0]) / RATE == pytest.approx(4, abs=0.15)


def test_a_browsers_webm_without_a_length_is_read():
    content = encode(Pipe(), chirp(2), "libopus", "webm", {"live": "1"}).getvalue()
    assert len(decode(content, "a")[0]) / RATE == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize("suffix", ["m4a", "webm", "mka"])
def test_a_cut_off_file_is_refused(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    encode(
        str(path), chirp(3), CODECS[suffix], options={"movflags": "faststart"} if suffix == "m4a" else None
    )
    with pytest.raises(DataError, match="cut off"):
        decode(path.read_bytes()[: path.stat().st_size // 2], "a")


def test_a_playlist_that_poses_as_audio_opens_no_other_file(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "other.wav", chirp(1), RATE)
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "a.m4a", ["ffconcat version 1.0", "file other.wav"])
    with pytest.raises(BadClip):
        decode(str(tmp_path / "a.m4a"), "a")


def test_every_audio_file_of_a_folder_is_read_or_counted(tmp_path):
    for suffix, codec in CODECS.items():
        encode(
            str(write_lines(tmp_path / f"{suffix}.txt", ["hi"]).with_suffix(f".{suffix}")), chirp(1), codec
        )
    write_lines(tmp_path / "junk.txt", ["hi"]).with_suffix(".amr").write_bytes(b"junk")
    encode(str(tmp_path / "untold.M4A"), chirp(1), "aac", "mp4")
    corpus = load(tmp_path)
    assert corpus.skipped == {"unreadable_audio": 1, "no_transcript": 1}
    assert sorted(utt for batch in loader(corpus) for utt in batch["utts"]) == sorted(CODECS)
