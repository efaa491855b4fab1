"""Videos with a black picture and any audio tracks, written by PyAV."""

from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np

_FPS = 25


class Sound(NamedTuple):
    parts: dict  # (N,) or (channels, N) samples, by the second at which they start
    codec: str = "flac"
    rate: int = 48000
    layout: str = "mono"
    language: str = ""
    is_default: bool = False


def video(path, sounds, seconds, start=0):
    with av.open(str(path), "w") as file:
        picture = file.add_stream("libvpx" if str(path).endswith("webm") else "libx264", rate=_FPS)
        picture.codec_context.width = picture.codec_context.height = 16
        picture.codec_context.max_b_frames = 0
        streams = [file.add_stream(sound.codec, rate=sound.rate, layout=sound.layout) for sound in sounds]
        for stream, sound in zip(streams, sounds, strict=True):
            stream.metadata["language"] = sound.language or "und"
            stream.disposition = av.stream.Disposition.default.value * sound.is_default
        packets = []
        for at in range(round(seconds * _FPS)):
            frame = av.VideoFrame.from_ndarray(np.zeros((24, 16), np.uint8), format="yuv420p")
            frame.pts, frame.time_base = start * _FPS + at, Fraction(1, _FPS)
            packets += picture.encode(frame)
        packets += picture.encode(None)
        for stream, sound in zip(streams, sounds, strict=True):
            packets += _encoded(stream, sound)
        for packet in sorted(packets, key=lambda packet: (packet.dts or 0) * packet.time_base):
            file.mux(packet)
    return str(path)


def _encoded(stream, sound):
    """The parts are encoded end to end, and their packets are then moved to their times."""
    parts = [np.atleast_2d(np.float32(part)) for part in sound.parts.values()]
    samples = np.ascontiguousarray(np.concatenate(parts, 1))
    frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout=sound.layout)
    frame.sample_rate, frame.pts, frame.time_base = sound.rate, 0, Fraction(1, sound.rate)
    firsts = np.cumsum([0, *(part.shape[1] for part in parts[:-1])]) / sound.rate
    for packet in filter(lambda packet: packet.size, [*stream.encode(frame), *stream.encode(None)]):
        at = max(np.searchsorted(firsts, float(packet.pts * packet.time_base), "right") - 1, 0)
        packet.pts = packet.dts = packet.pts + round((list(sound.parts)[at] - firsts[at]) / packet.time_base)
        yield packet
