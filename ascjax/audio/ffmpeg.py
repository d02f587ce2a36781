"""Phone and video formats, through the FFmpeg libraries that PyAV's wheels hold."""

import contextlib
import io
import itertools
from collections.abc import Iterable, Iterator

import av
import numpy as np

from ascjax.audio.recording import BadAudioError, Block, Header, Recording, mixed_down

# Playlists are left out, since they would have FFmpeg open other files and addresses.
_FORMATS = "mov,matroska,aac,amr,ac3,eac3,asf,avi,mpegts,ogg,ape,wv,caf,wav,mp3"
_BLOCK_SAMPLES = 2**17
# Frames' times jitter by less than the first. A jump past the second is a broken clock.
_LEAST_GAP_SECONDS, _MOST_GAP_SECONDS = 0.1, 6 * 3600


def _open(file: io.FileIO) -> av.container.InputContainer:
    try:
        container = av.open(file, "r", options={"format_whitelist": _FORMATS})
    except av.FFmpegError, OSError:
        raise BadAudioError("is not audio that can be decoded") from None
    if not container.streams.audio:
        container.close()
        raise BadAudioError("has no audio track")
    return container


def _default_track(container: av.container.InputContainer) -> av.AudioStream:
    default = av.stream.Disposition.default
    return max(container.streams.audio, key=lambda x: bool(x.disposition & default))


def header_of(path: str) -> Header:
    with io.FileIO(path) as file, _open(file) as container:
        if (track := _default_track(container).codec_context) is None:
            return Header()
        header = Header((container.duration or 0) / av.time_base, track.sample_rate, track.channels)
        return header._replace(codec=track.codec.canonical_name) if track.codec.lossy else header


def parts(path: str, passes_damage: bool = False) -> Iterator[Recording]:
    """The track that a player would play, in a new part wherever its rate or channels change."""
    with io.FileIO(path) as file, _open(file) as container:
        runs = itertools.groupby(
            _timed(container, _frames(container, passes_damage)),
            lambda x: (x[1].sample_rate, x[1].layout.nb_channels, x[1].format.name),
        )
        for (rate, channels, _), frames in runs:
            yield mixed_down(rate, channels, _blocks(frames, channels))


def _frames(container: av.container.InputContainer, passes_damage: bool) -> Iterator[av.AudioFrame]:
    try:
        for packet in container.demux(_default_track(container)):
            with contextlib.suppress(*[av.InvalidDataError] * passes_damage):
                yield from packet.decode()
    except av.FFmpegError as error:
        raise BadAudioError(f"is damaged or cut short ({error.strerror})") from None


def _timed(
    container: av.container.InputContainer, frames: Iterator[av.AudioFrame]
) -> Iterator[tuple[float, av.AudioFrame]]:
    """Each frame, after the seconds that the container's clock says are missing before it."""
    end, seconds = (container.start_time or 0) / av.time_base, 0.0
    for frame in frames:
        start, length = end if frame.time is None else frame.time, frame.samples / frame.sample_rate
        gap = start - end if start - end > _LEAST_GAP_SECONDS else 0.0
        if gap > _MOST_GAP_SECONDS:
            raise BadAudioError(
                f"has a gap of {gap / 3600:.0f} hours, and the limit is 6; split it"
            )
        end, seconds = start + length, seconds + gap + length
        yield gap, frame
    # Matroska's reader passes over damage in silence. With one track, the stated length is exact.
    stated = (container.duration or 0) / av.time_base
    is_exact = "matroska" in container.format.name and len(container.streams) == 1
    if is_exact and end < 0.9 * stated - 0.1:
        raise BadAudioError(
            f"is damaged or cut short ({seconds:.1f} of its {stated:.1f} s are left)"
        )


def _blocks(frames: Iterable[tuple[float, av.AudioFrame]], channels: int) -> Iterator[Block]:
    def converted(frame: av.AudioFrame | None) -> Iterator[Block]:
        return (x.to_ndarray().reshape(-1, channels) for x in to_floats.resample(frame))

    to_floats = av.AudioResampler("flt", frame_size=_BLOCK_SAMPLES)
    for gap, frame in frames:
        if missing := round(gap * frame.sample_rate):
            yield from converted(None)  # None flushes what the converter holds.
            to_floats = av.AudioResampler("flt", frame_size=_BLOCK_SAMPLES)
        for first in range(0, missing, _BLOCK_SAMPLES):
            yield np.zeros((min(_BLOCK_SAMPLES, missing - first), channels), np.float32)
        yield from converted(frame)
    yield from converted(None)
