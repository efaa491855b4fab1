"""Audio that libsndfile cannot read, or cannot read whole. The files are written by PyAV."""

import io
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

from lockstep.frontend.audio import decode, stream, tracks
from lockstep.frontend.errors import BadClip, DataError
from tests.checks import every
from tests.frontend.corpora import load, loader, write_lines
from tests.frontend.videos import Sound, video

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
        stream.codec_context.bit_rate = bit_rate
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


def test_a_title_that_is_not_in_utf_8_does_no_harm(tmp_path):
    whole = Path(encode(str(tmp_path / "a.mka"), chirp(1), "aac")).read_bytes()
    assert b"Lavf" in whole
    assert np.array_equal(decode(whole.replace(b"Lavf", b"Caf\xe9"), "a")[0], decode(whole, "a")[0])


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


def seconds_of_sound(samples, rate):
    """The times at which sound starts and stops, to 20 ms."""
    levels = samples[: len(samples) // (rate // 50) * (rate // 50)].reshape(-1, rate // 50).std(1)
    return (np.flatnonzero(np.diff(levels > 0.1, prepend=False, append=False)) / 50).tolist()


def whole_stream(path, track=None):
    return next(stream(str(path), [(0, 1000)], track))


VIDEOS = {"mkv": "flac", "mp4": "aac", "ts": "mp2", "m2ts": "ac3", "webm": "libopus", "mov": "aac"}


@pytest.mark.parametrize("suffix", VIDEOS)
def test_sound_that_starts_after_the_picture_keeps_its_time(tmp_path, suffix):
    path = video(tmp_path / f"a.{suffix}", [Sound({3.5: chirp(4)}, VIDEOS[suffix])], 8)
    whole, rate = decode(path, path)
    for samples in (whole, whole_stream(path)[0]):
        assert seconds_of_sound(samples, rate) == pytest.approx([3.5, 7.5], abs=0.05)
    assert seconds_of_sound(*decode(path, path, 3, 5)) == pytest.approx([0.5, 2], abs=0.05)
    part = decode(path, path, 6, 7)[0]
    assert min(np.abs(part - whole[6 * RATE + shift :][:RATE]).max() for shift in range(-48, 49)) < 0.02
    write_lines(tmp_path / "a.txt", ["hi"])
    assert load(tmp_path).column("seconds")[0] == pytest.approx(7.5, abs=0.06)


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "ts"])
def test_sound_may_start_later_than_ffmpeg_looks_ahead(tmp_path, suffix):
    path = video(tmp_path / f"a.{suffix}", [Sound({40: chirp(1)}, VIDEOS[suffix])], 41)
    assert seconds_of_sound(*decode(path, path)) == pytest.approx([40, 41], abs=0.05)


@pytest.mark.parametrize(("suffix", "gap"), [("mkv", 2), ("ts", 2), ("ts", 15), ("webm", 0.5)])
def test_a_gap_in_the_sound_is_silence(tmp_path, suffix, gap):
    path = video(tmp_path / f"a.{suffix}", [Sound({0: chirp(2), 2 + gap: chirp(2)}, VIDEOS[suffix])], 4 + gap)
    for found in (decode(path, path), whole_stream(path)):
        assert seconds_of_sound(*found) == pytest.approx([0, 2, 2 + gap, 4 + gap], abs=0.05)
    assert seconds_of_sound(*decode(path, path, 3 + gap, 4 + gap)) == pytest.approx([0, 1], abs=0.05)
    assert seconds_of_sound(*decode(path, path, 1.7 + gap, 3 + gap)) == pytest.approx([0.3, 1.3], abs=0.05)


@pytest.mark.parametrize("second_start", [0, 5000])
def test_broadcasts_that_were_joined_go_on_without_a_gap(tmp_path, second_start):
    sound = np.pad(chirp(2), RATE)
    one = video(tmp_path / "1.ts", [Sound({0: sound}, "mp2")], 4)
    two = video(tmp_path / "2.ts", [Sound({second_start: sound}, "mp2")], 4, second_start)
    joined = Path(one).read_bytes() + Path(two).read_bytes()
    assert seconds_of_sound(*decode(joined, "a")) == pytest.approx([1, 3, 5, 7], abs=0.07)
    assert seconds_of_sound(*decode(joined, f"{second_start}", 4, 6)) == pytest.approx([1, 2], abs=0.07)


def test_a_dropout_in_a_broadcast_costs_only_its_own_time(tmp_path):
    sound = np.concatenate([np.zeros(5 * RATE, np.float32), chirp(1)])
    content = Path(video(tmp_path / "a.ts", [Sound({0: sound}, "ac3")], 6)).read_bytes()
    third = len(content) // 188 // 3 * 188
    damaged = content[:third] + content[third + 188 * 50 :]
    assert seconds_of_sound(*decode(damaged, "a"))[-2:] == pytest.approx([5, 6], abs=0.1)


def test_the_default_track_is_read_unless_another_is_asked_for(tmp_path):
    sounds = [Sound({0: chirp(1)}, language="deu"), Sound({0: chirp(2)}, language="eng", is_default=True)]
    path = video(tmp_path / "a.mkv", sounds, 2)
    assert [track[:2] for track in tracks(path)] == [(2, "eng"), (1, "deu")]
    assert len(decode(path, path)[0]) == len(whole_stream(path)[0]) == 2 * RATE
    assert len(whole_stream(path, 1)[0]) == RATE


@pytest.mark.parametrize("suffix", ["wav", "flac", "mkv"])
def test_surround_sound_gives_its_dialogue(tmp_path, suffix):
    def mono(channels):
        path = str(tmp_path / f"a.{suffix}")
        if suffix == "mkv":
            video(path, [Sound({0: channels.T}, layout="5.1")], 1)
        else:
            soundfile.write(path, channels, RATE)
        np.testing.assert_allclose(decode(path, path, channel=3)[0], channels[:, 3], atol=1e-3)
        np.testing.assert_allclose(whole_stream(path)[0], decode(path, path)[0], atol=1e-6)
        return decode(path, path)[0]

    film = np.random.default_rng(0).uniform(-0.3, 0.3, (RATE, 6)).astype(np.float32)
    film[:, 2] = chirp(1)
    np.testing.assert_allclose(mono(film), chirp(1), atol=1e-3)
    film[:, :2], film[:, [2, 4, 5]] = chirp(1)[:, None], 0  # Stereo, with a rumble in the bass channel.
    np.testing.assert_allclose(mono(film), chirp(1), atol=1e-3)


def test_joined_mp3s_may_have_pictures_and_differ_in_rate_and_channels(tmp_path):
    picture = np.random.default_rng(0).bytes(2**17)
    content = b""
    for rate, channels in [(44100, 2), (22050, 1), (48000, 2)] * 4:
        tone = np.pad(0.4 * np.sin(np.arange(rate) * 2000 / rate), rate // 2)
        soundfile.write(part := io.BytesIO(), np.tile(tone[:, None], channels), rate, format="MP3")
        content += b"ID3\3\0\0\0\x08\0\0" + picture + part.getvalue() + b"TAG" + bytes(125)
    (path := tmp_path / "a.mp3").write_bytes(content)
    whole, rate = decode(str(path), "a")
    lengths = np.diff(seconds_of_sound(whole, rate))
    assert lengths[::2] == pytest.approx([1] * 12, abs=0.03)
    assert every(1 <= pause < 1.15 for pause in lengths[1::2])  # Each part keeps its encoder's padding.
    np.testing.assert_array_equal(whole_stream(path)[0], whole)
    late = seconds_of_sound(whole[20 * rate : 23 * rate], rate)
    assert seconds_of_sound(*decode(str(path), "a", 20, 23)) == pytest.approx(late, abs=0.1)


def test_joined_ogg_files_are_read_beyond_the_first(tmp_path):
    for name in "ab":
        soundfile.write(tmp_path / f"{name}.ogg", chirp(2), RATE)
    joined = (tmp_path / "a.ogg").read_bytes() + (tmp_path / "b.ogg").read_bytes()
    assert len(decode(joined, "a")[0]) / RATE == pytest.approx(4, abs=0.05)
