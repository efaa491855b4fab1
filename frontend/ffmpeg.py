"""This module decodes through PyAV what libsndfile cannot read, or cannot read whole.

It reads a file as a player does: the default track, at the times that the container gives it.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, groupby, pairwise
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from . import id3
from .errors import BadClip

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream
    from av.container import InputContainer

_RUN_UP = 1.0  # seconds that are decoded before a segment, since a frame depends on those before it
_PADDING = 4096  # samples by which an encoder's delay and last frame can put a stated length off
_STATING = ("mov", "matroska", "flac", "wav", "aiff")  # The other containers' lengths may be estimates.
_JUNK_PACKETS = 8
_PRIMING = 0.03  # seconds at the start of a file that a decoder may swallow
_JITTER = 0.1  # seconds by which a timestamp may be off and no sample is added or dropped, as in FFmpeg
_LONGEST_OVERLAP, _LONGEST_GAP = 1.0, 3600.0  # seconds; beyond these, the clock has been set anew
_SPLICE = 10.0  # seconds; in a broadcast, a longer jump of all streams is a splice, as in FFmpeg

#: Whether each file that can be joined end to end is in one piece, by its name and size.
_in_one_piece: dict[tuple[str, int], bool] = {}


class Track(NamedTuple):
    number: int  # from 1, among the audio tracks
    language: str  # as it is tagged, such as `eng`; it may be empty
    channels: int


class Block(NamedTuple):
    position: int  # of its first sample
    rate: int
    samples: np.ndarray  # (n, channels) float32
    #: Whether the channels are the left, the right and the centre of a downmix of surround sound.
    is_surround: bool = False

    @property
    def end(self) -> int:
        return self.position + len(self.samples)


def read(
    file: BinaryIO, name: str, start: float, end: float, max_seconds: float, downmix: bool = True
) -> Block:
    """Return the samples between two times, in seconds. A negative `end` is the end of the file."""
    can_seek = start > 2 * _RUN_UP and _is_in_one_piece(file, name)
    with _opened(file, name) as (container, stream):
        parts, block = [], None
        for block in _blocks(container, stream, start * can_seek, downmix):
            first, last = round(start * block.rate), round(end * block.rate)
            if block.end > first:
                stop = None if end < 0 else max(last - block.position, 0)
                parts.append(block.samples[max(first - block.position, 0) : stop])
                if 0 <= last <= block.end:
                    return block._replace(position=first, samples=np.concatenate(parts))
            if block.end - first > max_seconds * block.rate + _PADDING:
                raise BadClip("too_long", f"{name} lasts longer than the limit of {max_seconds:g} s")
        if block is None:
            reason = "bad_segment" if start else "empty_audio"
            raise BadClip(reason, f"{name} has no samples from {start:g} s on")
        stated, reached = _stated_seconds(container, stream), block.end / block.rate
        padding = block.end - round(stated * block.rate)
        if padding < -_PADDING:
            raise BadClip("truncated_audio", f"{name} is cut off after {reached:.2f} of {stated:.2f} s")
        if not parts:
            raise BadClip("bad_segment", f"{name} ends at {reached:.2f} s, before {start:g} s")
        samples = np.concatenate(parts)
        if container.format.name.startswith("mov") and stated and 0 < padding < min(_PADDING, len(samples)):
            samples = samples[:-padding]  # AAC fills its last frame up.
        return block._replace(position=first, samples=samples)


def blocks(file: BinaryIO, name: str, track: int | None = None) -> Iterator[Block]:
    """Yield a whole track in order, by default the one that a player takes."""
    with _opened(file, name, track) as (container, stream):
        yield from _blocks(container, stream, 0, True)


def tracks(file: BinaryIO, name: str) -> list[Track]:
    """Return the audio tracks that can be decoded, with the one that a player takes first."""
    with _opened(file, name) as (container, _):
        return [
            Track(number, stream.language or "", stream.codec_context.layout.nb_channels)
            for number, stream in _audio_streams(container).items()
        ]


def count_seconds(file: BinaryIO, name: str) -> float:
    """Return the length of all packets together, without decoding them."""
    with _opened(file, name) as (container, stream):
        return _seconds(stream, sum(packet.duration or 0 for packet in container.demux(stream)))


@contextmanager
def _opened(
    file: BinaryIO, name: str, track: int | None = None
) -> Iterator[tuple["InputContainer", "AudioStream"]]:
    import av

    id3.start_of_sound(file)
    source = id3.WithoutInnerTags(file) if file.read(1) == b"\xff" else file  # So an MP3's frames start.
    source.seek(0)
    # Before version 19, PyAV refuses a title that is not in UTF-8. Python 3.10 gets no later version.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    opened = False
    try:
        # Without a protocol, a playlist that poses as audio cannot open other files or the network.
        with av.open(source, "r", options={"protocol_whitelist": "none"}, **lenient) as container:
            streams = _audio_streams(container)
            stream = streams.get(track) if track else next(iter(streams.values()), None)
            if stream is None:
                raise BadClip("unreadable_audio", f"{name} has no audio track that can be decoded")
            opened = True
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


def _audio_streams(container: "InputContainer") -> dict[int, "AudioStream"]:
    """Return the streams that can be decoded by their numbers: default ones first, commentaries last."""
    from av.stream import Disposition

    def rank(entry: tuple[int, "AudioStream"]) -> tuple[bool, bool]:
        flags = entry[1].disposition
        return Disposition.default not in flags, bool(
            flags & (Disposition.comment | Disposition.visual_impaired)
        )

    numbered = enumerate(container.streams.audio, 1)
    return dict(sorted((entry for entry in numbered if entry[1].codec_context is not None), key=rank))


def _seconds(stream: "AudioStream", ticks: int) -> float:
    return float(ticks * (stream.time_base or 0))


def _lead(container: "InputContainer", time: float | None) -> float:
    """Return the seconds by which sound that starts at this timestamp comes after the start of the file."""
    lead = 0.0 if time is None or container.start_time is None else time - container.start_time / 1e6
    return lead if _PRIMING < lead < _LONGEST_GAP and len(container.streams) > 1 else 0.0


def _stated_seconds(container: "InputContainer", stream: "AudioStream") -> float:
    """Return the time at which the file says that the stream ends, or 0 if it does not say."""
    if not container.format.name.startswith(_STATING):
        return 0.0
    if stream.duration:
        return _lead(container, _seconds(stream, stream.start_time or 0)) + _seconds(stream, stream.duration)
    if not container.duration or len(container.streams) > 1:  # A video may outlast its sound.
        return 0.0
    return (container.duration - max(container.start_time or 0, 0)) / 1e6


def _can_be_spliced(container: "InputContainer") -> bool:
    """Return whether this kind of file may be joined end to end or have dropouts, as MPEG-TS may."""
    from av.format import Flags

    return Flags.ts_discont in Flags(container.format.flags)


def _is_in_one_piece(file: BinaryIO, name: str) -> bool:
    """Return whether a file's timestamps are fit to seek by, which they are not in one that was joined."""
    if (key := (name, file.seek(0, 2))) in _in_one_piece:
        return _in_one_piece[key]
    with _opened(file, name) as (container, stream):
        if _can_be_spliced(container):
            times = (_seconds(stream, each.pts) for each in container.demux(stream) if each.pts is not None)
            _in_one_piece[key] = all(-_JITTER < two - one < _SPLICE for one, two in pairwise(times))
    return _in_one_piece.get(key, True)


def _blocks(
    container: "InputContainer", stream: "AudioStream", start: float, downmix: bool
) -> Iterator[Block]:
    """Yield the samples from shortly before `start` on, at the rate and in the layout of the first frame.

    Silence fills a late start and each gap, and samples whose time has passed already are dropped.
    """
    frames = _frames(container, stream)
    if (opening := next(frames, None)) is None:
        return
    first, lead = opening[0], _lead(container, opening[0].time)
    rate, names = first.sample_rate, {channel.name for channel in first.layout.channels}
    # Players take six channels that have no names for 5.1.
    is_surround = downmix and (len(names) > 2 or first.layout.nb_channels == 6)
    layout = "3.0" if is_surround else first.layout.name
    origin = (first.time or 0) - lead  # the timestamp at which the file starts
    position, has_sought = 0, start > lead + 2 * _RUN_UP
    if has_sought:
        container.seek(int((origin + start - _RUN_UP) / _seconds(stream, 1)), stream=stream)
        frames = _frames(container, stream)
    else:
        frames = chain([opening], frames)
    for time, pictured, samples in _converted(frames, layout, rate):
        if has_sought and time is not None:
            position, has_sought = round(min(time - origin, start) * rate), False
        late = 0.0 if time is None else time - origin - position / rate
        is_spliced = late > _SPLICE and position / rate + late > pictured + _SPLICE and position
        if is_spliced or not -_LONGEST_OVERLAP < late < _LONGEST_GAP:
            origin += late
        elif late > _JITTER or not position and late > 0:
            for missing in range(round(late * rate), 0, -rate):
                silence = np.zeros((min(missing, rate), samples.shape[1]), np.float32)
                yield Block(position, rate, silence, is_surround)
                position += len(silence)
        elif late < -_JITTER:
            samples = samples[round(-late * rate) :]
        yield Block(position, rate, samples, is_surround)
        position += len(samples)


def _converted(
    frames: Iterator[tuple["AudioFrame", float]], layout: str, rate: int
) -> Iterator[tuple[float | None, float, np.ndarray]]:
    """Yield the results of `_frames` with each frame as its time and its (n, channels) float32 samples."""
    import av

    def form(entry: tuple["AudioFrame", float]) -> tuple[str, str, int]:
        return entry[0].format.name, entry[0].layout.name, entry[0].sample_rate

    for _, alike in groupby(frames, form):  # Files that were joined may differ in their form.
        resampler = av.AudioResampler("flt", layout, rate)
        for frame, pictured in chain(alike, [(None, math.inf)]):
            time = None if frame is None else frame.time
            for converted in resampler.resample(frame):
                yield time, pictured, converted.to_ndarray().reshape(converted.samples, -1)
                time = None


def _frames(container: "InputContainer", stream: "AudioStream") -> Iterator[tuple["AudioFrame", float]]:
    """Yield each decoded frame with the seconds of picture before it, which tell a gap from a splice.

    Those are infinite in a kind of file that has no splices.
    """
    import av

    is_mp3, can_be_spliced = container.format.name == "mp3", _can_be_spliced(container)
    packets = container.demux(stream, *(container.streams.video[:1] if can_be_spliced else ()))
    junk, clock, pictured = 0, math.inf, 0.0 if can_be_spliced else math.inf
    for packet in packets:
        if packet.stream is not stream:
            time = clock if packet.dts is None else float(packet.dts * packet.time_base)
            pictured += time - clock if 0 < time - clock < _SPLICE else 0
            clock = time
            continue
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            junk += not bytes(packet).startswith((b"TAG", b"APETAGEX"))
            if container.format.name != "mpegts" and (not is_mp3 or junk > _JUNK_PACKETS):
                raise
            continue  # A broadcast has dropouts, and joined MP3s have tags between their frames.
        yield from ((frame, pictured) for frame in frames)
