"""What a classifier says about each window of a recording."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float

from ascjax.audio import silence


@dataclass(frozen=True)
class Timeline:
    """Probabilities window by window. Each span is a start and an end in seconds.

    A window whose `unfamiliarity` is over 1 is unlike the training audio.
    """

    spans: Float[np.ndarray, "windows 2"]
    probabilities: Float[np.ndarray, "windows classes"]
    activities: silence.Activity
    unfamiliarity: Float[np.ndarray, " windows"]

    @property
    def silent(self) -> Bool[np.ndarray, " windows"]:
        """The windows of digital silence, with at most a trace of sound."""
        return self.activities != silence.SOUND

    @property
    def non_silent(self) -> Bool[np.ndarray, " windows"]:
        """The windows that stand for the recording: those with sound, or all if it has none."""
        return silence.non_silent(self.activities)

    @property
    def edges(self) -> Float[np.ndarray, " windows+1"]:
        """The times at which one window gives way to the next, where they may overlap."""
        turns = (self.spans[:-1, 1] + self.spans[1:, 0]) / 2
        return np.concatenate([self.spans[:1, 0], turns, self.spans[-1:, 1]])

    def smoothed(self, seconds: float) -> "Timeline":
        """Averages each non-silent window with those within half of `seconds` of it."""
        centres, reach = self.spans[self.non_silent].mean(axis=1), seconds / 2 + 1e-6
        first, last = np.searchsorted(centres, [centres - reach, centres + reach])
        values = np.column_stack([self.probabilities, self.unfamiliarity])
        sums = np.pad(np.cumsum(values[self.non_silent], axis=0), [(1, 0), (0, 0)])
        values[self.non_silent] = (sums[last] - sums[first]) / (last - first)[:, None]
        return replace(self, probabilities=values[:, :-1], unfamiliarity=values[:, -1])
