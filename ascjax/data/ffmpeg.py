"""Phone and video formats, through the FFmpeg libraries that PyAV's wheels hold."""

import io
import itertools
from collections.abc import Iterable, Iterator

import av

from ascjax.data.recording import BadAudioError, Block, Recording, mixed_down

# Playlists are left out, since they would have FFmpeg open other files and addresses.
_FORMATS = "mov,matroska,aac,amr,ac3,eac3,asf,avi,mpegts,ogg,ape,wv,caf,wav"
_BLOCK_SAMPLES = 2**17


def _open(file: io.FileIO) -> av.container.InputContainer:
    try:
        container = av.open(file, "r", options={"format_whitelist": _FORMATS})
    except av.FFmpegError, OSError:
        raise BadAudioError("is not audio that can be decoded") from None
    if not container.streams.audio:
        container.close()
        raise BadAudioError("has no audio track")
    return container


def stated_seconds(path: str) -> float:
    with io.FileIO(path) as file, _open(file) as container:
        return (container.duration or 0) / av.time_base


def parts(path: str) -> Iterator[Recording]:
    """The first audio track, in a new part wherever its rate or its channels change."""
    with io.FileIO(path) as file, _open(file) as container:
        runs = itertools.groupby(
            _frames(container), lambda x: (x.sample_rate, x.layout.nb_channels, x.format.name)
        )
        for (rate, channels, _), frames in runs:
            yield mixed_down(rate, channels, _blocks(frames, channels))


def _frames(container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    seconds = 0.0
    try:
        for frame in container.decode(audio=0):
            seconds += frame.samples / frame.sample_rate
            yield frame
    except av.FFmpegError as error:
        raise BadAudioError(f"is damaged or cut short ({error.strerror})") from None
    # Matroska's reader passes over damage in silence. With one track, the stated length is exact.
    stated = (container.duration or 0) / av.time_base
    if (
        "matroska" in container.format.name
        and len(container.streams) == 1
        and seconds < 0.9 * stated - 0.1
    ):
        raise BadAudioError(
            f"is damaged or cut short ({seconds:.1f} of its {stated:.1f} s are left)"
        )


def _blocks(frames: Iterable[av.AudioFrame], channels: int) -> Iterator[Block]:
    to_floats = av.AudioResampler("flt", frame_size=_BLOCK_SAMPLES)
    for frame in itertools.chain(frames, [None]):  # None flushes the last block.
        for block in to_floats.resample(frame):
            yield block.to_ndarray().reshape(-1, channels)
