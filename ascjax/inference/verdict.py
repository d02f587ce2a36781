"""Gathers a model's results for one clip's windows, and makes a prediction of them."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ascjax.data import segments, silence
from ascjax.inference.engine import Results
from ascjax.inference.familiarity import LEAST_CLIP_WINDOWS, TOO_SHORT
from ascjax.inference.pooling import pooled_logits, probabilities_of, sharpened
from ascjax.inference.prediction import Prediction
from ascjax.inference.saved import SavedModel
from ascjax.inference.timeline import Timeline

_SCORE_OF_TOO_SHORT = 2.0
# One window that is this sure puts a class in a multi-label answer, however long the recording is.
_CLEARLY_PRESENT = 0.8


@dataclass
class Windows:
    """One model's windows of one clip, and its results for them as they arrive."""

    spans: list[np.ndarray] = field(default_factory=list)
    activities: list[np.ndarray] = field(default_factory=list)
    logits: list[np.ndarray] = field(default_factory=list)
    measures: list[np.ndarray] = field(default_factory=list)
    peaks: list[np.ndarray] = field(default_factory=list)
    unanswered: collections.deque[int] = field(default_factory=collections.deque)
    # Which windows count is known only at the end, so each level of activity has its own sums.
    embedding_sums: dict[int, Any] = field(default_factory=dict)
    spectrum_sums: dict[int, Any] = field(default_factory=dict)

    def expect(self, spans: np.ndarray, activities: silence.Activity) -> None:
        self.spans.append(spans)
        self.activities.append(activities)
        self.unanswered.extend(activities.tolist())

    def receive(self, results: Results) -> None:
        self.logits.append(results.logits)
        self.measures.append(results.measures)
        self.peaks.append(results.peaks)
        for embedding, spectrum in zip(
            results.embeddings.astype(float), results.spectra, strict=True
        ):
            level = self.unanswered.popleft()
            self.embedding_sums[level] = self.embedding_sums.get(level, 0) + embedding
            self.spectrum_sums[level] = self.spectrum_sums.get(level, 0) + spectrum


def verdict(model: SavedModel, windows: Windows) -> Prediction:
    """One model's prediction, once all of its windows have their results."""
    multi_label, most = model.config.train.multi_label, max(windows.embedding_sums)
    logits = np.concatenate(windows.logits, dtype=float) / model.temperature
    spans, measures = np.concatenate(windows.spans), np.concatenate(windows.measures)
    activities = np.concatenate(windows.activities)
    count = int((votes := activities == most).sum())
    by_window = probabilities_of(logits, multi_label)
    if model.clip_gain is None:
        pooled = by_window[votes].mean(0)
        if model.hears_brief_sounds:
            peaks = by_window[votes].max(0)
            pooled = np.where(peaks >= _CLEARLY_PRESENT, peaks, pooled)
    else:
        (mean,) = pooled_logits(
            logits[votes], np.concatenate(windows.peaks)[votes, 0], np.array([count])
        )
        pooled = probabilities_of(sharpened(mean, count, model.clip_gain), multi_label)
    scores, score, cause = np.zeros(len(spans)), 0.0, None
    if (familiar := model.familiar) and measures.size and most != silence.SILENT:
        scores = familiar.ratios(measures, by_window.max(1)).max(1) * (activities == silence.SOUND)
        middle = np.sort(measures[votes], axis=0)[[(count - 1) // 2, count // 2]].mean(0)
        (ratios,) = familiar.ratios(middle, pooled.max(keepdims=True), count >= LEAST_CLIP_WINDOWS)
        if spans[-1, 1] < familiar.shortest_seconds:
            scores[:], score, cause = _SCORE_OF_TOO_SHORT, _SCORE_OF_TOO_SHORT, TOO_SHORT
        elif (score := float(ratios.max())) > 1:
            cause = familiar.cause(ratios, windows.spectrum_sums[most] / count)
    return Prediction(
        labels=model.labels,
        probabilities=pooled,
        timeline=Timeline(spans, by_window, activities, scores),
        embedding=windows.embedding_sums[most] / count,
        multi_label=multi_label,
        knows_silence=model.knows_silence,
        unfamiliarity=score,
        cause=cause,
        min_seconds=model.min_event_seconds,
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
        voters = np.flatnonzero(timeline.votes)
        in_sound = voters[segments.nearest(finest.spans, timeline.spans[voters])]
        values = np.column_stack([timeline.probabilities[:, order], timeline.unfamiliarity])
        return values[np.where(finest.votes, in_sound, anywhere)]

    pairs = list(zip(members, orders, strict=True))
    windows = np.mean([aligned(x.timeline, order) for x, order in pairs], axis=0)
    score = float(np.mean([x.unfamiliarity for x in members]))
    return replace(
        first,
        probabilities=np.mean([x.probabilities[order] for x, order in pairs], axis=0),
        timeline=replace(finest, probabilities=windows[:, :-1], unfamiliarity=windows[:, -1]),
        embedding=np.concatenate([x.embedding for x in members]),
        knows_silence=all(x.knows_silence for x in members),
        min_seconds=min(x.min_seconds for x in members),
        unfamiliarity=score,
        cause=max(members, key=lambda x: x.unfamiliarity).cause if score > 1 else None,
    )
