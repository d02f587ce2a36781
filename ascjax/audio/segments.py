"""The one rule that turns a recording into segments, for the store and for prediction alike."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Float32, Int

from ascjax.audio.recording import NO_SAMPLES, Recording, Samples, resampler
from ascjax.settings import Audio

# What is left after the last whole segment gets a segment of its own if it passes this share.
MIN_REMAINDER = 0.1
_PEAK_LEVEL = 32_767


class Segments(NamedTuple):
    """Some segments of a recording, and the span of each in seconds."""

    audio: Float32[np.ndarray, "count samples"]
    spans: Float[np.ndarray, "count 2"]


class Framing(NamedTuple):
    """How a model cuts audio, in samples at its own rate. It hears nothing above `cutoff` Hz."""

    sample_rate: int
    length: int
    hop: int
    cutoff: int | None = None

    @classmethod
    def of(cls, audio: Audio) -> Self:
        return cls(audio.sample_rate, audio.segment_samples, audio.segment_samples, audio.cutoff)

    def resampler(self, source_rate: int) -> Callable[[Samples, bool], Samples]:
        """Passing through a lower rate removes a band just as saving at that rate does."""
        return resampler(source_rate, 2 * (self.cutoff or 0) or self.sample_rate, self.sample_rate)


class Cutter:
    """Resamples audio as it arrives and cuts segments `hop` apart, in memory that does not grow.

    A recording shorter than one segment is looped to fill it. A remainder gets a last segment that
    ends where the recording ends, and so overlaps the one before.
    """

    def __init__(self, source_rate: int, framing: Framing) -> None:
        self._rate, self._length, self._hop, _ = framing
        self._resample = framing.resampler(source_rate)
        # The buffer begins at sample `_offset` of the recording, and the next segment at `_start`.
        self._buffer, self._offset, self._start = NO_SAMPLES, 0, 0

    def push(self, block: Samples, is_last: bool = False) -> Segments:
        """The segments that this block completes, which may be none."""
        block, length, hop = self._resample(block, is_last), self._length, self._hop
        used = max(0, min(self._start - self._offset, len(self._buffer) - length))
        kept, self._offset = self._buffer[used:], self._offset + used
        buffer = self._buffer = np.concatenate([kept, block]) if len(kept) else block
        total = self._offset + len(buffer)
        if total < length:
            count = int(is_last)
            spans = np.array([[0, total / self._rate]])[:count]
            return Segments(np.resize(buffer, (count, length)), spans)
        starts = np.arange(self._start, total - length + 1, hop)
        self._start += hop * len(starts)
        size, step = (len(buffer) - length + 1, length), buffer.strides[0]
        windows = np.lib.stride_tricks.as_strided(buffer, size, (step, step), writeable=False)
        if is_last and (total - length) % hop > MIN_REMAINDER * hop:
            starts = np.append(starts, total - length)
            audio = windows[starts - self._offset]
        else:
            audio = windows[self._start - hop * len(starts) - self._offset :: hop]
        return Segments(audio, (starts[:, None] + (0, length)) / self._rate)


def with_last(blocks: Iterator[Samples]) -> Iterator[tuple[Samples, bool]]:
    """Each block, and whether it is the last."""
    held = next(blocks, NO_SAMPLES)
    for block in blocks:
        yield held, False
        held = block
    yield held, True


def cut(recording: Recording, framing: Framing) -> Iterator[Segments]:
    """All of a recording's segments, a few at a time."""
    cutter = Cutter(recording.sample_rate, framing)
    for block, is_last in with_last(recording.blocks):
        if len((group := cutter.push(block, is_last)).audio):
            yield group


def quantize(audio: Any) -> tuple[Any, Any]:
    """Whole numbers that fit int16, and a gain per segment. Takes NumPy or JAX arrays.

    Rounding fills empty bands with noise, so prediction rounds just as the store does.
    """
    gains = abs(audio).max(axis=-1).clip(min=1e-20) / _PEAK_LEVEL
    return (audio / gains[..., None]).round(), gains


def nearest(
    spans: Float[np.ndarray, "n 2"], others: Float[np.ndarray, "m 2"]
) -> Int[np.ndarray, " n"]:
    """For each span, the index of the span among `others` with the closest centre."""
    centres = others.mean(axis=1)
    return np.searchsorted((centres[1:] + centres[:-1]) / 2, spans.mean(axis=1))
