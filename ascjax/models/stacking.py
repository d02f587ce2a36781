"""Stacking (Wolpert, 1992): weights for an ensemble's heads, fitted to out-of-fold logits.

A head is right on nearly every clip that it trained on, so its worth shows only on others. Fitting
the weights to those also calibrates the ensemble. It costs no training clip, because the heads that
are kept then train on them all.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int

from ascjax.models.pooling import loudness_weights, sharpened
from ascjax.tasks import Task

# Weights that few clips support are pulled towards equal ones, as if by this many more clips.
_PRIOR_CLIPS = 1.0
_WINDOW_WEIGHT = 0.25  # Clips matter most, but a timeline's windows should be calibrated too.


class OutOfFold(NamedTuple):
    """A row for each window. Those of one clip have the same number, and the numbers rise.

    A window is either the original or one of its augmented copies. A copy is still `as_recorded`
    if no simulated recorder happened to be applied to it.
    """

    logits: Float[np.ndarray, "n heads classes"]
    targets: Float[np.ndarray, "n classes"]
    clips: Int[np.ndarray, " n"]
    peaks: Float[np.ndarray, " n"]
    is_original: Bool[np.ndarray, " n"]
    as_recorded: Bool[np.ndarray, " n"]

    def rows(self, chosen: Bool[np.ndarray, " n"]) -> OutOfFold:
        return OutOfFold(*(x[chosen] for x in self))


class TrainingSet(Protocol):
    """What the trainer lends to a network's `prefit`."""

    @property
    def task(self) -> Task: ...

    def sample(self) -> Mapping[str, np.ndarray]:
        """The frozen features of some thousands of windows, and "as_recorded"."""

    def out_of_fold(self, fitted: Mapping[str, np.ndarray], method: str) -> OutOfFold:
        """What a method gives for each fold of the recordings, after training on the others."""


def stacking_weights(
    held: OutOfFold, heads: Bool[np.ndarray, " heads"], task: Task, by_clip: bool
) -> tuple[Float[np.ndarray, " heads"], float]:
    """The weights of some heads with the lowest log loss, and `by_clip`, the pooling's gain too."""
    from scipy.optimize import minimize  # Prediction imports this module, and never fits.

    weights, counts = heads / heads.sum(), np.unique(held.clips, return_counts=True)[1]
    if not len(counts):
        return weights, 1.0
    windows = np.ascontiguousarray(held.logits[:, heads].swapaxes(1, 2), float)
    loudness, firsts = loudness_weights(held.peaks)[:, None, None], np.cumsum(counts) - counts
    means = np.add.reduceat(windows * loudness, firsts) / np.add.reduceat(loudness, firsts)
    start = np.append(weights[heads], 1.0)

    def log_loss(logits: np.ndarray, targets: np.ndarray) -> float:
        mean = task.log_losses(task.probabilities(logits), targets).mean()
        return float(mean) * (1 if task.is_exclusive else targets.shape[1])

    def loss(values: np.ndarray) -> float:
        total = log_loss(windows @ values[:-1], held.targets)
        if by_clip:
            logits = sharpened(means @ values[:-1], counts[:, None], values[-1])
            total = _WINDOW_WEIGHT * total + log_loss(logits, held.targets[firsts])
        return total + _PRIOR_CLIPS * ((values - start) ** 2).sum() / len(counts)

    best = minimize(loss, start, method="L-BFGS-B", bounds=[(0, 10)] * len(start), tol=1e-6).x
    weights[heads] = best[:-1]
    return weights, float(best[-1])
