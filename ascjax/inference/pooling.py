"""From logits to the probabilities of windows, and of the clips that they make up."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int


def probabilities_of(
    logits: Float[np.ndarray, "n classes"], multi_label: bool, temperature: float = 1.0
) -> Float[np.ndarray, "n classes"]:
    scaled = np.asarray(logits, np.float64) / temperature
    if multi_label:
        return np.exp(-np.logaddexp(0, -scaled))
    return np.exp(scaled - np.logaddexp.reduce(scaled, axis=-1, keepdims=True))


def pooled_logits(
    logits: Float[np.ndarray, "windows *rest"],
    peaks: Float[np.ndarray, " windows"],
    counts: Int[np.ndarray, " clips"],
) -> Float[np.ndarray, "clips *rest"]:
    """The mean of each clip's windows, of which it has the next `counts`.

    A panel hears every window at one level. So louder ones weigh more here, or else the quiet after
    a single sound would outvote it.
    """
    weights, starts = np.sqrt(peaks, dtype=float), np.cumsum(counts) - counts
    return (np.add.reduceat(logits.T * weights, starts, -1) / np.add.reduceat(weights, starts)).T


def sharpened(mean_logits: Any, windows: Any, gain: Any) -> Any:
    """Mean logits, scaled by 1 for a lone window and by nearly `gain` for many.

    Windows of one clip share most of their errors, so more of them soon add no certainty.
    """
    return mean_logits * (gain + (1 - gain) / windows)
