"""The one scorer: from a clip's windows to its answer.

`score` takes NumPy or JAX arrays, so validation, `evaluate`, `predict`, streams and exports all
run the same formulas. It uses masks in place of indexing, because a graph has no other way.
"""

import collections
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ascjax.audio import segments, silence
from ascjax.inference.engine import Results
from ascjax.inference.model import Model
from ascjax.inference.ood import LEAST_CLIP_WINDOWS
from ascjax.inference.prediction import Prediction
from ascjax.inference.timeline import Timeline

# This is the unfamiliarity of audio that cannot be judged at all. Anything over 1 gets no label.
UNJUDGED = 2.0


class Score(NamedTuple):
    """`ratios` are the clip's out-of-distribution measures, as multiples of their limits."""

    window_probabilities: Any
    window_unfamiliarity: Any
    probabilities: Any
    ratios: Any


def score(model: Model, results: Results, activities: Any, seconds: Any) -> Score:
    """Scores a clip of this length. Digital silence counts only if the clip has nothing else."""
    xp, task = results.logits.__array_namespace__(), model.spec.task
    logits, is_counted = results.logits / model.spec.temperature, activities == activities.max()
    by_window = task.probabilities(logits)
    pooled = model.pooling(task, logits, results.peaks, is_counted)
    if not (model.detector and results.measures.shape[1]):
        return Score(by_window, 0 * results.peaks, pooled, 0 * pooled[:1])
    windows = model.detector.ratios(results.measures, by_window.max(1)).max(1)
    is_long = is_counted.sum() >= LEAST_CLIP_WINDOWS
    ratios = model.detector.ratios(
        _median(results.measures, is_counted), pooled.max()[None], is_long
    )
    is_short, has_sound = (
        seconds < model.detector.shortest_seconds,
        activities.max() > silence.SILENT,
    )
    windows = xp.where(is_short, UNJUDGED, windows * (activities == silence.SOUND))
    ratios = xp.where(is_short, UNJUDGED, ratios[0])
    return Score(by_window, windows * has_sound, pooled, ratios * has_sound)


def _median(values: Any, is_counted: Any) -> Any:
    """The median of the rows that count, which sort before the others."""
    xp = values.__array_namespace__()
    ordered = xp.sort(xp.where(is_counted[:, None], values, np.inf), axis=0)
    ranks = xp.cumsum(xp.ones_like(values[:, 0]))  # An export does not know how many rows it has.
    is_middle = abs(ranks - (is_counted.sum() + 1) / 2) < 1
    return xp.where(is_middle[:, None], ordered, 0).sum(0) / is_middle.sum()


class Windows:
    """Gathers one clip's windows, and a model's results for them as they arrive."""

    def __init__(self) -> None:
        self._expected: list[tuple[np.ndarray, silence.Activity]] = []
        self._received: list[Results] = []
        self.unanswered = collections.deque[int]()
        # Embeddings are too large to keep for a day of audio, and which windows count is known
        # only at the end. So each level of activity has a running sum.
        self._sums: dict[int, Any] = collections.defaultdict(float)

    def expect(self, spans: np.ndarray, activities: silence.Activity) -> None:
        self._expected.append((spans, activities))
        self.unanswered.extend(activities.tolist())

    def receive(self, results: Results) -> None:
        nothing = np.zeros((len(results.logits), 0))
        self._received.append(results._replace(embeddings=nothing, spectra=nothing))
        self._bands = results.spectra.shape[1]
        for row in np.hstack([results.spectra, results.embeddings], dtype=float):
            self._sums[self.unanswered.popleft()] += row

    def prediction(self, model: Model) -> Prediction:
        """Call it once every window has its results."""
        spans, activities = map(np.concatenate, zip(*self._expected, strict=True))
        columns = zip(*self._received, strict=True)
        results, spec = Results(*(np.concatenate(x, dtype=float) for x in columns)), model.spec
        found = score(model, results, activities, seconds := spans[-1, 1])
        mean = self._sums[most := max(self._sums)] / np.count_nonzero(activities == most)
        cause = None
        if (unfamiliarity := float(found.ratios.max())) > 1 and model.detector:
            cause = model.detector.cause(found.ratios, mean[: self._bands], seconds)
        timeline = Timeline(
            spans, found.window_probabilities, activities, found.window_unfamiliarity
        )
        return Prediction(
            labels=spec.labels,
            probabilities=found.probabilities,
            timeline=timeline,
            embedding=mean[self._bands :],
            task=spec.task,
            knows_silence=spec.knows_silence,
            unfamiliarity=unfamiliarity,
            cause=cause,
            min_seconds=spec.min_event_seconds,
        )


def mean_prediction(members: Sequence[Prediction]) -> Prediction:
    """An ensemble's prediction, with the labels in the first member's order."""
    if len(members) == 1:
        return members[0]
    first = members[0]
    orders = [[x.labels.index(label) for label in first.labels] for x in members]
    finest = max((x.timeline for x in members), key=lambda timeline: len(timeline.spans))

    def aligned(timeline: Timeline, order: list[int]) -> np.ndarray:
        """Where the finest member hears sound, another's window of silence has no say."""
        anywhere = segments.nearest(finest.spans, timeline.spans)
        counted = np.flatnonzero(timeline.non_silent)
        in_sound = counted[segments.nearest(finest.spans, timeline.spans[counted])]
        values = np.column_stack([timeline.probabilities[:, order], timeline.unfamiliarity])
        return values[np.where(finest.non_silent, in_sound, anywhere)]

    pairs = list(zip(members, orders, strict=True))
    windows = np.mean([aligned(x.timeline, order) for x, order in pairs], axis=0)
    unfamiliarity = float(np.mean([x.unfamiliarity for x in members]))
    return replace(
        first,
        probabilities=np.mean([x.probabilities[order] for x, order in pairs], axis=0),
        timeline=replace(finest, probabilities=windows[:, :-1], unfamiliarity=windows[:, -1]),
        embedding=np.concatenate([x.embedding for x in members]),
        knows_silence=all(x.knows_silence for x in members),
        min_seconds=min(x.min_seconds for x in members),
        unfamiliarity=unfamiliarity,
        cause=max(members, key=lambda x: x.unfamiliarity).cause if unfamiliarity > 1 else None,
    )
