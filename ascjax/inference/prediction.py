"""What a classifier says about one recording."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float

from ascjax.audio import silence
from ascjax.errors import UserError
from ascjax.inference.events import Event, events_of
from ascjax.inference.timeline import Timeline
from ascjax.tasks import SINGLE_LABEL, Task

Reason = Literal["silent", "unfamiliar"]


@dataclass(frozen=True)
class Window:
    """One row of a timeline. Its times are in seconds from the first sample."""

    start: float
    end: float
    label: str | None
    reason: Reason | None
    probabilities: Float[np.ndarray, " classes"]
    unfamiliarity: float


@dataclass(frozen=True)
class Prediction:
    """One recording's result. `probabilities` follows `labels`, and is pooled over its sound.

    If its `unfamiliarity` is over 1, it is unlike the training audio, and `cause` says how.
    """

    labels: tuple[str, ...]
    probabilities: Float[np.ndarray, " classes"]
    timeline: Timeline
    embedding: Float[np.ndarray, " latent"]
    task: Task = SINGLE_LABEL
    knows_silence: bool = False
    unfamiliarity: float = 0.0
    cause: str | None = None
    min_seconds: float = SINGLE_LABEL.event_seconds

    @property
    def reason(self) -> Reason | None:
        """Why the model has no answer, if it has none."""
        return self._reason(
            bool((self.timeline.activities == silence.SILENT).all()), self.unfamiliarity
        )

    @property
    def label(self) -> str | None:
        """The answer. A multi-label model joins its classes with ";". None is no answer."""
        return None if self.reason else self.task.label(self.probabilities, self.labels) or None

    def windows(self) -> Iterator[Window]:
        """The rows of the timeline, each with its own answer."""
        timeline = self.timeline
        rows = timeline.spans, timeline.probabilities, timeline.silent, timeline.unfamiliarity
        for span, values, is_silent, score in zip(*rows, strict=True):
            reason = self._reason(is_silent, score)
            label = None if reason else self.task.label(values, self.labels) or None
            yield Window(float(span[0]), float(span[1]), label, reason, values, float(score))

    def events(self, min_seconds: float | None = None) -> list[Event]:
        """The timeline as stretches with one label each, which for a multi-label model may overlap.

        None is shorter than `min_seconds`, whose default follows the model's training clips.
        """
        min_seconds = self.min_seconds if min_seconds is None else min_seconds
        if not min_seconds >= 0:
            raise UserError(f"min_seconds must be 0 or more, not {min_seconds}.")
        if self.reason == "silent":
            return []
        is_heard = self.timeline.non_silent | self.knows_silence
        # A recording with no answer has events only where it is far more familiar than as a whole.
        limit = np.median(self.timeline.unfamiliarity[is_heard]) / 2 if self.reason else np.inf
        return events_of(self.timeline, self.labels, is_heard, self.task, min_seconds, limit)

    def _reason(self, is_silent: bool, unfamiliarity: float) -> Reason | None:
        if is_silent:
            return None if self.knows_silence else "silent"
        return "unfamiliar" if unfamiliarity > 1 else None
