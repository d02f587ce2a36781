"""Labels are intervals on a recording, and a window's targets come from all that cover it."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from ascjax.datasets.dataset import audio_clips, label_indices
from ascjax.datasets.times import SPAN
from ascjax.tasks import Task

# A span covers a window if they share this much of the shorter of the two.
_LEAST_SHARE = 0.5


def window_labels(
    clips: pd.DataFrame,
    labels: Sequence[str],
    task: Task,
    owners: Int[np.ndarray, " windows"],
    spans: Float[np.ndarray, "windows 2"],
) -> Int[np.ndarray, "windows most"]:
    """Each window's labels, as positions in `labels` that are padded with -1.

    `owners` gives each window's row in `clips`, and `spans` its times within that clip. Where a
    model gives one label only, the shortest span wins, since it says the most about that moment.
    """
    own = label_indices(clips, labels, task)
    if SPAN[0] not in clips:
        return own[owners]
    starts, ends = np.array([clip[1:] for clip in audio_clips(clips, "filename")]).T
    files = pd.factorize(clips["filename"])[0]
    windows, rows = _covered(files, starts, ends, owners, spans + starts[owners, None])
    if task.is_exclusive:
        order = np.lexsort((-starts[rows], (ends - starts)[rows], windows))
        return own[rows[order][np.unique(windows[order], return_index=True)[1]]]
    pairs = np.column_stack([windows.repeat(own.shape[1]), own[rows].ravel()])
    windows, classes = np.unique(pairs[pairs[:, 1] >= 0], axis=0).T
    places = np.arange(len(windows)) - np.searchsorted(windows, windows)
    table = np.full((len(owners), places.max(initial=0) + 1), -1, np.int32)
    table[windows, places] = classes
    return table


def _covered(
    files: np.ndarray, starts: np.ndarray, ends: np.ndarray, owners: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of a window and a row that covers it. A window's own row always does."""
    # With the files laid end to end, one search finds the windows that start near each span.
    longest, stride = np.diff(times).max(initial=0), 2 * times.max(initial=0) + 1
    places = files[owners] * stride + times[:, 0]
    order = np.argsort(places)
    reach = np.clip([starts - longest, ends], 0, stride / 2) + files * stride
    first, last = np.searchsorted(places[order], reach)
    rows = np.repeat(np.arange(len(files)), counts := last - first)
    windows = order[np.arange(len(rows)) + (last - np.cumsum(counts))[rows]]
    shared = np.minimum(ends[rows], times[windows, 1]) - np.maximum(starts[rows], times[windows, 0])
    shorter = np.minimum((ends - starts)[rows], np.diff(times)[windows, 0])
    covers = (shared >= _LEAST_SHARE * shorter) & (rows != owners[windows])
    return np.r_[np.arange(len(owners)), windows[covers]], np.r_[owners, rows[covers]]
