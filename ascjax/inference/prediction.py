"""What a classifier says about one recording."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float

THRESHOLD = 0.5

Reason = Literal["silent", "unfamiliar"]


@dataclass(frozen=True)
class Timeline:
    """Probabilities window by window. Each span is a start and an end in seconds.

    `silent` marks the windows of digital silence. A window whose `unfamiliarity` is over 1 is
    unlike the training audio.
    """

    spans: Float[np.ndarray, "windows 2"]
    probabilities: Float[np.ndarray, "windows classes"]
    silent: Bool[np.ndarray, " windows"]
    unfamiliarity: Float[np.ndarray, " windows"]

    @property
    def votes(self) -> Bool[np.ndarray, " windows"]:
        """The windows that stand for the recording: those with sound, or all if it has none."""
        return self.silent if self.silent.all() else ~self.silent

    def smoothed(self, seconds: float) -> "Timeline":
        """Averages each window that votes with those whose centres are within half of `seconds`."""
        centres, reach = self.spans[self.votes].mean(axis=1), seconds / 2 + 1e-6
        first, last = np.searchsorted(centres, [centres - reach, centres + reach])
        values = np.column_stack([self.probabilities, self.unfamiliarity])
        sums = np.pad(np.cumsum(values[self.votes], axis=0), [(1, 0), (0, 0)])
        values[self.votes] = (sums[last] - sums[first]) / (last - first)[:, None]
        return replace(self, probabilities=values[:, :-1], unfamiliarity=values[:, -1])


@dataclass(frozen=True)
class Prediction:
    """One recording's result. `probabilities` follows `labels`, and is pooled over its sound.

    If its `unfamiliarity` is over 1, it is unlike the training audio, and `cause` says how.
    """

    labels: tuple[str, ...]
    probabilities: Float[np.ndarray, " classes"]
    timeline: Timeline
    embedding: Float[np.ndarray, " latent"]
    multi_label: bool = False
    knows_silence: bool = False
    unfamiliarity: float = 0.0
    cause: str | None = None

    @property
    def reason(self) -> Reason | None:
        """Why the model has no answer, if it has none."""
        return self._reason(bool(self.timeline.silent.all()), self.unfamiliarity)

    @property
    def label(self) -> str | None:
        """The answer. A multi-label model joins its classes with ";". None is no answer."""
        return None if self.reason else label_of(self.probabilities, self.labels, self.multi_label)

    def window_answer(self, index: int) -> tuple[str | None, Reason | None]:
        """The label and the reason for one window of the timeline."""
        if reason := self._reason(self.timeline.silent[index], self.timeline.unfamiliarity[index]):
            return None, reason
        return label_of(self.timeline.probabilities[index], self.labels, self.multi_label), None

    def _reason(self, is_silent: bool, unfamiliarity: float) -> Reason | None:
        if is_silent:
            return None if self.knows_silence else "silent"
        return "unfamiliar" if unfamiliarity > 1 else None


def label_of(
    probabilities: Float[np.ndarray, " classes"], labels: Sequence[str], multi_label: bool
) -> str | None:
    """The likeliest class, or every class over the threshold with the likeliest first."""
    if not multi_label:
        return labels[int(probabilities.argmax())]
    ranked = np.argsort(-probabilities, kind="stable")
    return ";".join(labels[i] for i in ranked[probabilities[ranked] > THRESHOLD]) or None
