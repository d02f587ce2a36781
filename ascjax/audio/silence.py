"""Digital silence: padding, gaps and muted inputs. It says nothing about a scene."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int8

THRESHOLD = 1e-5  # -100 dBFS, which is under one step of 16-bit audio
# Resamplers and codecs ring on into the silence that follows a sound, for less than this.
_TRACE_SECONDS, _TRACE_SHARE = 0.05, 0.1
_STRIDE = 31

SILENT, TRACE, SOUND = 0, 1, 2
Activity = Int8[np.ndarray, " segments"]


def activity(segments: Float[np.ndarray, "segments samples"], sample_rate: int) -> Activity:
    """Whether each segment is `SILENT`, holds a mere `TRACE` of sound, or holds `SOUND`."""
    result = np.full(len(segments), SOUND, np.int8)
    # A few samples settle nearly every segment, so only the doubtful ones are read whole.
    shares = _is_moving(segments[:, ::_STRIDE], segments).mean(1)
    for index in np.flatnonzero(shares < 0.5):
        result[index] = exact_activity(segments[index, None], sample_rate)[0]
    return result


def exact_activity(segments: Any, sample_rate: int) -> Any:
    """`activity` as a plain formula, for NumPy or JAX arrays."""
    share = _is_moving(segments, segments).mean(1)
    return 1.0 * (share > 0) + (
        share > min(_TRACE_SECONDS * sample_rate / segments.shape[1], _TRACE_SHARE)
    )


def _is_moving(samples: Any, segments: Any) -> Any:
    # Silence may rest at an offset from zero, which the middle sample stands for.
    return abs(samples - segments[:, segments.shape[1] // 2, None]) > THRESHOLD


def non_silent(
    activities: Activity, owners: np.ndarray | None = None
) -> Bool[np.ndarray, " segments"]:
    """The segments that stand for their clip: those with sound, or all if the clip has none.

    `owners` gives each segment's clip, when they are of several.
    """
    owners = np.zeros(len(activities), int) if owners is None else owners
    most = np.zeros(owners.max(initial=0) + 1, np.int8)
    np.maximum.at(most, owners, activities)
    return activities == most[owners]
