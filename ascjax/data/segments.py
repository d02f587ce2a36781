"""The one rule that turns a recording into segments, for the store and for prediction alike."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int

from ascjax.data.recording import Recording, resampled

# What is left after the last whole segment gets a segment of its own if it passes this share.
_MIN_REMAINDER = 0.1
_PEAK_LEVEL = 32_767
_GROUP_SAMPLES = 2**20


class Segments(NamedTuple):
    """Some segments of a recording, and the span of each in seconds."""

    audio: Float32[np.ndarray, "count samples"]
    spans: Float[np.ndarray, "count 2"]


def cut(
    recording: Recording, sample_rate: int, length: int, hop: int, group: int | None = None
) -> Iterator[Segments]:
    """Cuts segments `hop` apart, in memory that does not grow with the recording.

    They come `group` at a time, until the last few. A recording shorter than one segment is looped
    to fill it. A remainder gets a last segment that ends where the recording ends, and so overlaps
    the one before.
    """
    group = group or max(1, _GROUP_SAMPLES // length)
    # The buffer begins at sample `offset` of the recording, and the next segment at `start`.
    buffer, offset, start = np.zeros(0, np.float32), 0, 0

    def windows() -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(buffer, length)

    def spans(starts: np.ndarray) -> np.ndarray:
        return np.stack([starts, starts + length], axis=1) / sample_rate

    for block in resampled(recording, sample_rate):
        used = max(0, min(start - offset, len(buffer) - length))
        buffer, offset = np.concatenate([buffer[used:], block]), offset + used
        while start + (group - 1) * hop + length <= offset + len(buffer):
            audio = windows()[start - offset :: hop][:group]  # This is a view, not a copy.
            yield Segments(audio, spans(start + hop * np.arange(group)))
            start += hop * group
    total = offset + len(buffer)
    if total < length:
        yield Segments(np.resize(buffer, (1, length)), np.array([[0, total / sample_rate]]))
        return
    starts = np.arange(start, total - length + 1, hop)
    if (total - length) % hop > _MIN_REMAINDER * hop:
        starts = np.append(starts, total - length)
    if len(starts):
        yield Segments(windows()[starts - offset], spans(starts))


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
