"""Decoding through PyAV what libsndfile cannot read, or cannot read whole: m4a, WebM, some MP3s and more."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from .errors import BadClip

_RUN_UP = 1.0  # seconds that are decoded before a segment, since a frame depends on those before it
_PADDING = 4096  # samples by which an encoder's delay and last frame can put a stated length off
_STATING = ("mov", "matroska", "flac", "wav", "aiff")  # The other containers' lengths may be estimates.
_JUNK_PACKETS = 8


def read(
    file: BinaryIO, name: str, start: float, end: float, max_seconds: float
) -> tuple[np.ndarray, int, int]:
    """The (N, channels) samples between two times, their rate, and the sample at which decoding ended."""
    with _opened(file, name) as (container, stream):
        stated = _stated_seconds(container, stream)
        parts, rate, position = [], 0, 0
        for at, rate, samples in _frames(container, stream, start):
            first, last = round(start * rate), round(end * rate)
            position = at + len(samples)
            parts.append(samples[max(first - at, 0) : None if end < 0 else max(last - at, 0)])
            if 0 <= last <= position:
                return np.concatenate(parts), rate, position
            if position - first > max_seconds * rate + _PADDING:
                raise BadClip("too_long", f"{name} lasts longer than the limit of {max_seconds:g} s")
        if not parts:
            raise BadClip(
                "bad_segment" if start else "empty_audio", f"{name} has no samples from {start:g} s on"
            )
        if position < round(stated * rate) - _PADDING:
            raise BadClip(
                "truncated_audio", f"{name} is cut off after {position / rate:.2f} of {stated:.2f} s"
            )
        samples, padding = np.concatenate(parts), position - round(stated * rate)
        if container.format.name.startswith("mov") and stated and 0 < padding < min(_PADDING, len(samples)):
            return samples[:-padding], rate, position - padding  # AAC fills its last frame up
        return samples, rate, position


def blocks(file: BinaryIO, name: str) -> Iterator[tuple[int, int, np.ndarray]]:
    """A whole file in order: each block's first sample, its rate, and its (n, channels) samples."""
    with _opened(file, name) as (container, stream):
        yield from _frames(container, stream, 0)


def count_seconds(file: BinaryIO, name: str) -> float:
    """The length of all packets together. None is decoded."""
    with _opened(file, name) as (container, stream):
        return float(sum(packet.duration or 0 for packet in container.demux(stream)) * stream.time_base)


@contextmanager
def _opened(file: BinaryIO, name: str) -> Iterator[tuple[Any, Any]]:
    import av

    file.seek(0)
    opened = False
    try:
        # Without a protocol, a playlist that poses as audio cannot open other files or the network.
        with av.open(
            file, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore"
        ) as container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise BadClip("unreadable_audio", f"{name} has no audio track that can be decoded")
            opened, stream = True, container.streams.audio[0]
            stream.codec_context.thread_count = 1
            if (container.format.name, stream.codec_context.name) == ("caf", "alac"):
                # Its last packet holds no padding, but FFmpeg would trim it as if it did.
                stream.codec_context.flags2 |= av.codec.context.Flags2.skip_manual
            yield container, stream
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        if opened:
            raise BadClip("truncated_audio", f"{name} is cut off or damaged: {cause}") from None
        raise BadClip("unreadable_audio", f"{name} cannot be read as audio: {cause}") from None


def _stated_seconds(container: Any, stream: Any) -> float:
    """0 where the file does not state its length."""
    if not container.format.name.startswith(_STATING):
        return 0.0
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if not container.duration or len(container.streams) > 1:  # a video may outlast its sound
        return 0.0
    return (container.duration - max(container.start_time or 0, 0)) / 1e6


def _frames(container: Any, stream: Any, start: float) -> Iterator[tuple[int, int, np.ndarray]]:
    """Each frame's first sample, rate and (n, channels) float32 samples, from shortly before `start`."""
    import av

    frames, position, origin = _decoded(container, stream), 0, None
    if start > 2 * _RUN_UP and (first := next(frames, None)):
        origin = first.pts or 0
        container.seek(origin + int((start - _RUN_UP) / stream.time_base), stream=stream)
        frames = _decoded(container, stream)
    to_float = av.AudioResampler(format="flt")
    for frame in frames:
        if origin is not None:
            position, origin = round((frame.pts - origin) * stream.time_base * frame.sample_rate), None
        for converted in to_float.resample(frame):
            yield position, converted.sample_rate, converted.to_ndarray().reshape(converted.samples, -1)
            position += converted.samples


def _decoded(container: Any, stream: Any) -> Iterator[Any]:
    import av

    junk = 0
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            junk += 1  # MP3s that were joined have tags between their frames
            if container.format.name != "mp3" or junk > _JUNK_PACKETS:
                raise
