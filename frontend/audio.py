"""This module reads, checks, resamples and writes audio."""

import functools
import io
import math
import os
import re
import stat
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile
import torch
import torchaudio
from torch import Tensor

from . import ffmpeg, id3
from .errors import BadClip, DataError

#: The usual suffixes of what libsndfile reads. Of two files with one name, these are preferred.
SNDFILE_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".oga", ".aif", ".aiff", ".sph")
AUDIO_SUFFIXES = (
    *SNDFILE_SUFFIXES,
    *(".m4a", ".aac", ".webm", ".weba", ".mp4", ".m4b", ".mka", ".mkv", ".mov", ".avi", ".flv", ".3gp"),
    *(".3ga", ".wma", ".asf", ".amr", ".awb", ".caf", ".aifc", ".au", ".snd", ".wave", ".w64", ".rf64"),
    *(".voc", ".nist", ".wv", ".ape", ".tta", ".shn", ".alac", ".ac3", ".eac3", ".dts", ".mp2", ".mpga"),
    *(".spx", ".gsm", ".pcm", ".raw", ".m4r", ".m4v", ".wmv", ".mpg", ".mpeg", ".ogv", ".g722"),
    *(".ts", ".mts", ".m2ts", ".m2t", ".vob", ".mxf", ".3g2", ".f4v", ".f4a", ".qt", ".ogm", ".wtv", ".rm"),
    *(".rmvb", ".ra", ".mpa", ".m2a", ".adts", ".ec3", ".thd", ".mpc", ".tak", ".dsf", ".bwf"),
)
SILENCE_PEAK = 1e-3  # -60 dB of full scale
MAX_SECONDS = 3600.0
SEGMENT_OVERSHOOT = 0.5  # seconds by which a segment may end after its recording, as in Kaldi
_INVERTED = -0.5  # a channel's correlation with the loudest, below which it counts as inverted
_FAINT_CENTRE = 0.25  # of the sides' amplitude; a centre channel below that holds no dialogue
_UNKNOWN_LENGTH = 2**62
_MAX_KERNEL = 2_000_000


def read_audio(path: str | os.PathLike[str], rate: int) -> Tensor:
    """Return a file's samples as (N,) float32, mixed down to mono and resampled to `rate`."""
    samples, own_rate = decode(os.fspath(path), os.fspath(path))
    return resample(torch.from_numpy(samples), own_rate, rate)


def encode_audio(wav: Tensor, rate: int, kind: str, name: object, comment: str = "") -> bytes:
    """Return (N,) samples, clipped to [-1, 1], as a file of a `kind` such as wav. `name` is for errors."""
    samples, encoded, kind = wav.detach().float().cpu().clamp(-1, 1).numpy(), io.BytesIO(), kind.upper()
    try:
        channels = samples.shape[1] if samples.ndim > 1 else 1
        with soundfile.SoundFile(encoded, "w", rate, channels, format=kind) as sound:
            # In a WAV the comment goes last, so that the samples start where simple readers expect them.
            if comment and kind != "WAV":
                sound.comment = comment
            sound.write(samples)
            if comment and kind == "WAV":
                sound.comment = comment
    except (ValueError, TypeError, soundfile.SoundFileError) as error:
        raise DataError(f"cannot write {name}: {error}. Write it as .wav or .flac.") from error
    return encoded.getvalue()


def write_audio(
    path: str | os.PathLike[str], wav: Tensor, rate: int, comment: str = "", kind: str | None = None
) -> None:
    """Write (N,) samples, by default in the format that the suffix names: whole, or not at all."""
    encoded = encode_audio(wav, rate, kind or Path(path).suffix[1:], path, comment)
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch.write_bytes(encoded)
        scratch.replace(target)
    except OSError as error:
        raise DataError(f"cannot write {path}: {error.strerror}. Check the path and the space.") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def comment_of(path: Path) -> str:
    """Return the comment that `write_audio` was given. It is empty if the file has none or is no audio."""
    try:
        with soundfile.SoundFile(path) as sound:
            return str(sound.comment)
    except (TypeError, soundfile.SoundFileError):
        return ""


def decode(
    source: str | bytes,
    name: str,
    start: float = 0.0,
    end: float = -1.0,
    max_seconds: float = MAX_SECONDS,
    channel: int | None = None,
) -> tuple[np.ndarray, int]:
    """Return the mono (N,) float32 samples and the rate of a file or of its bytes, or raise `BadClip`.

    `start` and `end` are seconds; a negative `end` is the end of the file.
    Without a `channel`, all are mixed.
    """
    with _open(source, name) as file:
        _check_size(file, name)
        return _mono(file, name, start, end, max_seconds, channel)


def tracks(path: str) -> list[ffmpeg.Track]:
    """Return a file's audio tracks, with the one that `decode` reads first, or raise `BadClip`."""
    with _open(path, path) as file:
        return ffmpeg.tracks(file, path)


def stream(
    path: str, spans: Iterable[tuple[float, float]], track: int | None = None
) -> Iterator[tuple[np.ndarray, int]]:
    """Decode each span of seconds, in one pass over a file of any length, and with no seeking.

    The spans are sorted by their start, and may overlap. Those after the end of the file are left out.
    """
    with _open(path, path) as file:
        _check_size(file, path)
        blocks, held = ffmpeg.blocks(file, path, track), deque[ffmpeg.Block]()
        rate, reached = 1, 0
        for start, end in spans:
            while reached < end * rate and (block := next(blocks, None)):
                rate, reached = block.rate, block.end
                if reached > start * rate:
                    held.append(block)
            first, last = round(start * rate), round(end * rate)
            while held and held[0].end <= first:
                held.popleft()
            if not held:
                return
            samples = np.concatenate([each.samples for each in held])
            samples = samples[first - held[0].position : last - held[0].position]
            yield _finite_mono(samples, path, held[0].is_surround), rate


def _mono(
    file: BinaryIO, name: str, start: float, end: float, max_seconds: float, channel: int | None = None
) -> tuple[np.ndarray, int]:
    arguments = file, name, start, end, max_seconds, channel is None
    _, rate, samples, is_surround = _read_sndfile(*arguments) or _read_ffmpeg(*arguments)
    if channel is not None:
        if channel >= samples.shape[1]:
            raise BadClip("bad_segment", f"{name} has no channel {channel}")
        samples = samples[:, [channel]]
    return _finite_mono(samples, name, is_surround), rate


def _finite_mono(samples: np.ndarray, name: str, is_surround: bool) -> np.ndarray:
    if not np.isfinite(samples).all():
        raise BadClip("nan_samples", f"{name} holds samples that are NaN or infinite")
    if is_surround:
        return _dialogue(samples)
    return samples[:, 0] if samples.shape[1] == 1 else _mixed(samples)


def _dialogue(samples: np.ndarray) -> np.ndarray:
    """Return the centre of (N, 3) left, right and centre, since the sides hold the music and the effects.

    Where the centre is faint, as it is in stereo that was stored as 5.1, all three are mixed.
    """
    sides, centre = _mixed(samples[:, :2]), np.ascontiguousarray(samples[:, 2])
    return centre if centre.std() >= _FAINT_CENTRE * sides.std() else sides + centre


def _mixed(samples: np.ndarray) -> np.ndarray:
    """Return the mean of (N, channels). An inverted channel, which would cancel out, is flipped first."""
    centred = samples - samples.mean(axis=0, dtype=np.float64).astype(np.float32)
    products = centred.T @ centred
    levels = np.sqrt(products.diagonal())
    loudest = levels.argmax()
    signs = np.where(products[loudest] < _INVERTED * levels[loudest] * levels, -1, 1).astype(np.float32)
    return (samples if signs.min() > 0 else samples * (signs * signs[0])).mean(axis=1)


def decode_speech(
    source: str | bytes, name: str, start: float, end: float, max_seconds: float, channel: int | None = None
) -> tuple[np.ndarray, int]:
    """Decode as `decode` does, but take silence for a fault too."""
    return _audible(*decode(source, name, start, end, max_seconds, channel), name)


def decode_opening(path: str, seconds: float) -> tuple[np.ndarray, int]:
    """Decode the speech of a file's first `seconds`, or all of a shorter file. The rest is not checked."""
    try:
        with _open(path, path) as file:
            samples, rate = _mono(file, path, 0.0, seconds, MAX_SECONDS)
        if len(samples) >= round(seconds * rate):
            return _audible(samples, rate, f"{path}, in the first {seconds:g} s that are used,")
    except BadClip as error:
        if error.reason in ("silence", "nan_samples"):
            raise
    return decode_speech(path, path, 0.0, -1.0, MAX_SECONDS)


def _audible(samples: np.ndarray, rate: int, name: str) -> tuple[np.ndarray, int]:
    if samples.max() - samples.min() < 2 * SILENCE_PEAK:
        raise BadClip("silence", f"{name} is silent (its peak is below -60 dB)")
    return samples, rate


def resample(wav: Tensor, source_rate: int, target_rate: int) -> Tensor:
    """Return (N,) samples at another rate."""
    if source_rate == target_rate:
        return wav
    with torch.autocast("cpu", enabled=False):
        if source_rate * target_rate // math.gcd(source_rate, target_rate) ** 2 > _MAX_KERNEL:
            return _resample_by_fft(wav, math.ceil(len(wav) * target_rate / source_rate))
        return _resampler(source_rate, target_rate)(wav)


@functools.lru_cache(maxsize=16)
def _resampler(source_rate: int, target_rate: int) -> torchaudio.transforms.Resample:
    return torchaudio.transforms.Resample(source_rate, target_rate, lowpass_filter_width=16)


def _resample_by_fft(wav: Tensor, length: int) -> Tensor:
    """Resample from a rate such as 22,051 Hz, whose polyphase kernel would take gigabytes."""
    spectrum = torch.fft.rfft(torch.nn.functional.pad(wav, (0, len(wav))), norm="forward")
    return torch.fft.irfft(spectrum, 2 * length, norm="forward")[:length]


def _read_sndfile(
    file: BinaryIO, name: str, start: float, end: float, max_seconds: float, downmix: bool
) -> ffmpeg.Block | None:
    """Return the samples between two times, or None if libsndfile cannot read them or would misread them."""
    try:
        sound = _sound_file(file)
    except soundfile.SoundFileError:
        return None
    with sound:
        rate, total, is_mp3 = sound.samplerate, sound.frames, sound.format == "MP3"
        # After a seek in an MP3, its decoder lacks the bits of earlier frames, and garbles the first ones.
        if total > _UNKNOWN_LENGTH or (is_mp3 and start):
            return None
        # It does not say which channel is which, and it reads only the first stream of an Ogg file.
        if downmix and sound.channels > 2 or sound.format == "OGG" and _has_several_ogg_streams(file):
            return None
        stated = _mp3_stated_bytes(file) if is_mp3 else None
        is_estimate = is_mp3 and stated is None
        # It reads no further than that length, so count the frames of an MP3 that may go on.
        if (
            is_estimate or stated is not None and stated < _size(file) - 4096
        ) and not 0 <= end * rate <= total:
            with _keeping_position(file):
                surplus = ffmpeg.count_seconds(file, name) * rate - total
            if not -_mp3_slack(total) <= surplus <= total // 2000 + (1 if is_estimate else 4 * 1152):
                return None
        first, count = _span(total, rate, name, start, end, max_seconds)
        if first:
            sound.seek(first)
        samples = sound.read(count, dtype="float32", always_2d=True)
    if len(samples) < max(count - is_mp3 * _mp3_slack(count), 1):
        if is_estimate:
            return None
        raise BadClip("truncated_audio", f"{name} is cut off after {len(samples)} of {count} samples")
    return ffmpeg.Block(first, rate, samples)


def _read_ffmpeg(
    file: BinaryIO, name: str, start: float, end: float, max_seconds: float, downmix: bool
) -> ffmpeg.Block:
    block = ffmpeg.read(file, name, start, end, max_seconds, downmix)
    _span(block.end, block.rate, name, start, end, max_seconds)
    return block


def _has_several_ogg_streams(file: BinaryIO) -> bool:
    """Return whether the first and the last page differ in their serial number, as in joined files."""
    with _keeping_position(file):
        file.seek(0)
        return file.read(18)[14:] != _last_ogg_page(file)[14:18]


def _last_ogg_page(file: BinaryIO) -> bytes:
    file.seek(max(_size(file) - 65536, 0))
    tail = file.read()
    return tail[tail.rfind(b"OggS\0") :]


def _sound_file(file: BinaryIO) -> soundfile.SoundFile:
    # libsndfile closes a descriptor that it cannot read, whatever it is told, so it gets its own.
    return soundfile.SoundFile(file if isinstance(file, io.BytesIO) else os.dup(file.fileno()))


def _mp3_slack(samples: int) -> int:
    """Return by how much an MP3 may be shorter than its length, which includes the encoder's padding."""
    return max(2304, samples // 100)


def _mp3_stated_bytes(file: BinaryIO) -> int | None:
    """Return where the frames end by the Xing or Info header. Without one, the length is an estimate."""
    with _keeping_position(file):
        start = id3.start_of_sound(file)
        header = re.search(rb"(?s)(?:Xing|Info)...(.)....(....)", file.read(64))
    return start + int.from_bytes(header[2], "big") if header and header[1][0] & 3 == 3 else None


@contextmanager
def _keeping_position(file: BinaryIO) -> Iterator[None]:
    """Restore the file's position afterwards, since libsndfile shares it."""
    position = file.tell()
    yield
    file.seek(position)


def _size(file: BinaryIO) -> int:
    with _keeping_position(file):
        return file.seek(0, os.SEEK_END)


@contextmanager
def _open(source: str | bytes, name: str) -> Iterator[BinaryIO]:
    try:
        if isinstance(source, str) and not stat.S_ISREG(os.stat(source).st_mode):
            raise BadClip("missing_audio", f"{name} is not a regular file")
        with open(source, "rb", buffering=0) if isinstance(source, str) else io.BytesIO(source) as file:
            yield file
    except (FileNotFoundError, NotADirectoryError):
        raise BadClip("missing_audio", f"{name} does not exist") from None
    except (OSError, ValueError, soundfile.SoundFileError) as error:
        cause = getattr(error, "error_string", None) or getattr(error, "strerror", None) or error
        if source and any(sign in str(cause) for sign in ("lost sync", "psf_fseek")):
            raise BadClip("truncated_audio", f"{name} is cut off or damaged: {cause}") from None
        raise BadClip("unreadable_audio", f"{name} cannot be read as audio: {cause}") from None


def _check_size(file: BinaryIO, name: str) -> None:
    """Refuse an empty file, and a WAV or Ogg file that stops early, which libsndfile reads silently."""
    size = file.seek(0, os.SEEK_END)
    if size == 0:
        raise BadClip("empty_audio", f"{name} is empty")
    file.seek(0)
    magic = file.read(12)
    if magic[:4] == b"RIFF" and magic[8:] == b"WAVE":
        while len(header := file.read(8)) == 8:
            kind, length = struct.unpack("<4sI", header)
            if kind == b"data":
                # Programs that write to a pipe leave a huge placeholder for the length.
                if size - file.tell() + 1 < length < 0x7FFF0000:
                    raise BadClip("truncated_audio", f"{name} is cut off: its header promises {length} bytes")
                break
            file.seek(length + length % 2, os.SEEK_CUR)
    elif magic[:4] == b"OggS":
        page = _last_ogg_page(file)
        if len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]]):
            raise BadClip("truncated_audio", f"{name} is cut off inside its last Ogg page")
    file.seek(0)


def _span(total: int, rate: int, name: str, start: float, end: float, max_seconds: float) -> tuple[int, int]:
    """Return the first sample and the number of samples between two times."""
    if total == 0:
        raise BadClip("empty_audio", f"{name} holds no samples")
    first, last = round(start * rate), total if end < 0 else round(end * rate)
    if first >= total or last > total + SEGMENT_OVERSHOOT * rate:
        raise BadClip("bad_segment", f"{name} ends at {total / rate:.2f} s, before {start:g} to {end:g} s")
    count = min(last, total) - first
    if count > max_seconds * rate:
        raise BadClip("too_long", f"{name} lasts {count / rate:.2f} s; the limit is {max_seconds:g} s")
    if count < 1:
        raise BadClip("bad_segment", f"{name} has no samples from {start:g} to {end:g} s")
    return first, count
