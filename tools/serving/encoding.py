"""This module encodes an answer's sentences, one after the other, as a single stream of audio."""

import io
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np


class Format(NamedTuple):
    container: str
    codec: str
    content_type: str
    #: Without one, the voice's own rate is kept if the codec has it.
    rate: int | None = None
    options: tuple[tuple[str, str], ...] = ()


FORMATS = {
    "mp3": Format("mp3", "libmp3lame", "audio/mpeg"),
    "opus": Format("ogg", "libopus", "audio/ogg", options=(("page_duration", "40000"),)),
    "aac": Format("adts", "aac", "audio/aac"),
    "flac": Format("flac", "flac", "audio/flac"),
    "wav": Format("wav", "pcm_s16le", "audio/wav"),
    "pcm": Format("s16le", "pcm_s16le", "audio/pcm", 24000),  # It has no header, so apps assume this rate.
}
_BIT_RATE = 64000


class _Pipe(io.BytesIO):
    """FFmpeg cannot go back in this, and so writes headers that leave the length open."""

    def seekable(self) -> bool:
        return False


class Encoder:
    """An Encoder keeps one resampler and one codec for all sentences, so that they join without a gap.

    With `whole`, it gets all samples at once, and the header states their length.
    """

    def __init__(self, name: str, sample_rate: int, whole: bool) -> None:
        kind = FORMATS[name]
        self._sample_rate, self._position = sample_rate, 0
        self._file = io.BytesIO() if whole else _Pipe()
        # Nothing waits in a buffer or an Ogg page, and no random number or version number is written.
        options = {"flush_packets": "1", "fflags": "+bitexact", **dict(kind.options)}
        self._container = av.open(self._file, "w", kind.container, container_options=options)
        rates = av.Codec(kind.codec, "w").audio_rates or [sample_rate]
        rate = kind.rate or min((each for each in rates if each >= sample_rate), default=max(rates))
        stream = self._container.add_stream(kind.codec, rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        stream.codec_context.bit_rate = min(_BIT_RATE, 4 * rate)
        self._stream = stream
        self._container.start_encoding()

    def encode(self, samples: np.ndarray, last: bool) -> bytes:
        """Take the next (N,) samples, and return the bytes that are ready."""
        if len(samples):
            frame = av.AudioFrame.from_ndarray(np.array(samples[None], np.float32), "flt", "mono")
            frame.sample_rate, frame.time_base = self._sample_rate, Fraction(1, self._sample_rate)
            frame.pts, self._position = self._position, self._position + len(samples)
            self._write(frame)
        if last:
            self._write(None)
            self._container.close()
        ready = self._file.getvalue()
        self._file.seek(0)
        self._file.truncate()
        return ready

    def _write(self, frame: av.AudioFrame | None) -> None:
        for packet in self._stream.encode(frame):
            # Up to 24 kHz, MP3's delay is longer than a packet. Newer FFmpegs then spread it over two,
            # but put only the first one's share into the header.
            if packet.pts is not None and packet.pts < 0 and packet.has_sidedata("skip_samples"):
                skip = packet.get_sidedata("skip_samples")
                skip.update((-packet.pts).to_bytes(4, "little") + bytes(skip)[4:])
                packet.set_sidedata(skip)
            self._container.mux(packet)
