"""Turns the logits of a clip's windows into the clip's probabilities, in NumPy or JAX."""

from typing import Any, NamedTuple

from ascjax.tasks import Task

# One window that is this sure puts a class in a multi-label answer, however long the clip is.
_CLEARLY_PRESENT = 0.8


class Pooling(NamedTuple):
    """With a `gain`, logits are averaged by loudness and then sharpened. Without, probabilities are
    averaged, and a pooling that `keeps_peaks` reports a class that one window clearly has.
    """

    gain: float | None = None
    keeps_peaks: bool = False

    def __call__(self, task: Task, logits: Any, peaks: Any, is_counted: Any) -> Any:
        """`logits` is (windows, classes). `peaks` and `is_counted` have a value for each window."""
        count = is_counted.sum()
        if self.gain is not None:
            weights = loudness_weights(peaks) * is_counted
            mean = (logits * weights[:, None]).sum(0) / weights.sum()
            return task.probabilities(sharpened(mean, count, self.gain))
        counted = task.probabilities(logits) * is_counted[:, None]
        mean, most = counted.sum(0) / count, counted.max(0)
        return mean + (most - mean) * (most >= _CLEARLY_PRESENT) if self.keeps_peaks else mean


def loudness_weights(peaks: Any) -> Any:
    """A model may hear every window at one level. The quiet after a bark must not outweigh it."""
    return peaks**0.5


def sharpened(mean_logits: Any, windows: Any, gain: Any) -> Any:
    """Mean logits, scaled by 1 for a lone window and by nearly `gain` for many.

    Windows of one clip share most of their errors, so more of them soon add no certainty.
    """
    return mean_logits * (gain + (1 - gain) / windows)
