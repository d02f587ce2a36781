"""Turns a timeline into a few labelled stretches, by a decoder that knows that scenes last.

It finds the labelling with the highest sum of log probabilities, less a penalty for each change of
label, among those in which no event is shorter than a minimum. So a few odd windows do not break a
stretch, while a real change is placed where the evidence turns.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ascjax.inference.timeline import Timeline
from ascjax.tasks import Task

# Probabilities are floored here, so that one confident wrong window cannot split an event.
_LEAST_PROBABILITY = 0.05
# A change of label costs this much for each window of the minimum length.
_TRANSITION_PENALTY = 2.5
# Leaving out a window of familiar sound costs more than any label for it.
_UNLABELLED = -5.0


class Event(NamedTuple):
    """`confidence` is the label's mean probability from `start` to `end`, which are in seconds."""

    start: float
    end: float
    label: str
    confidence: float


class Found(NamedTuple):
    """One recording's events, with its length, and when it `began` if its recorder says."""

    name: str
    events: list[Event]
    seconds: float
    began: datetime | None = None


def events_of(
    timeline: Timeline,
    labels: Sequence[str],
    is_heard: Bool[np.ndarray, " windows"],
    task: Task,
    min_seconds: float,
    most_unfamiliarity: float = np.inf,
) -> list[Event]:
    """The events in order of their starts. Silent and unfamiliar stretches lie in none of them.

    A hole of silence that is shorter than `min_seconds` does not end an event.
    """
    edges = timeline.edges
    wanted = min_seconds / np.median(np.diff(edges))  # It is the minimum in windows.
    rows = np.flatnonzero(is_heard)
    is_break = (np.diff(rows) > 1) & (edges[rows[1:]] - edges[rows[:-1] + 1] >= min_seconds - 1e-6)
    stretches = np.split(rows, np.flatnonzero(is_break) + 1)
    # A recording whose sound is shorter than the minimum can still be one event.
    least = int(np.clip(np.ceil(wanted - 0.1), 1, max(map(len, stretches))))
    penalty = _TRANSITION_PENALTY * (min(least, wanted) if task.is_exclusive else least - 1)
    found = []
    for stretch in (x for x in stretches if len(x) >= least):
        for index, own in _runs(timeline, stretch, task, least, penalty):
            if np.median(timeline.unfamiliarity[own]) <= most_unfamiliarity:
                start, end = float(edges[own[0]]), float(edges[own[-1] + 1])
                confidence = float(timeline.probabilities[own, index].mean())
                found.append(Event(start, end, labels[index], confidence))
    return sorted(found)


def _runs(
    timeline: Timeline, rows: Int[np.ndarray, " n"], task: Task, least: int, penalty: float
) -> Iterator[tuple[int, np.ndarray]]:
    """Each run of one class among these windows: the class, and its windows."""
    values = timeline.probabilities[rows].astype(np.float32)
    # Each class of a multi-label model has its own track, on which it competes only with a gap.
    present = np.flatnonzero(task.decisions(values).any(0))[:, None]
    classes = np.arange(values.shape[1])[None] if task.is_exclusive else present
    # A day has many windows, so their scores are worked out in place.
    scores = np.ones((len(values), len(classes), classes.shape[1] + 1), np.float32)
    scores[..., :-1] = values[:, classes]
    if not task.is_exclusive:
        scores[..., -1] -= scores[..., 0]
    is_unfamiliar = timeline.unfamiliarity[rows] > 1
    scores[is_unfamiliar, :, :-1] /= 2
    np.log(np.maximum(scores, _LEAST_PROBABILITY, out=scores), out=scores)
    if task.is_exclusive:
        scores[..., -1] = _UNLABELLED
    scores[is_unfamiliar, :, -1] = 0
    for own, path in zip(classes, best_paths(scores, least, penalty).T, strict=True):
        firsts = np.flatnonzero(np.diff(path, prepend=-1))
        for state, run in zip(path[firsts], np.split(rows, firsts[1:]), strict=True):
            if state < len(own):
                yield own[state], run


def best_paths(
    scores: Float[np.ndarray, "windows tracks states"], least: int, penalty: float
) -> Int[np.ndarray, "windows tracks"]:
    """Viterbi decoding of each track. Every state but the last must last for `least` windows.

    Each stretch of such a state costs the `penalty`. The last state, a gap, is free.
    """
    count, tracks, states = scores.shape
    lengths, penalties = np.full(states, least), np.full(states, float(penalty))
    lengths[-1], penalties[-1] = 1, 0
    # Row `least + t` has the best total of the first `t` windows, whichever state they end in.
    totals = np.full((least + count + 1, tracks), -np.inf)
    totals[least], best = 0, np.full((tracks, states), -np.inf)
    is_new, leaders = np.zeros(scores.shape, bool), np.zeros((count, tracks), int)
    recent = np.zeros((tracks, states))  # This is the sum of the last `least` windows.
    for t in range(1, count + 1):
        recent += scores[t - 1]
        recent -= scores[t - 1 - least] if t > least else 0
        stretch = recent.copy()
        stretch[:, -1] = scores[t - 1, :, -1]
        begun, continued = totals[least + t - lengths].T + stretch - penalties, best + scores[t - 1]
        is_new[t - 1], best = begun > continued, np.maximum(begun, continued)
        totals[least + t], leaders[t - 1] = best.max(1), best.argmax(1)
    paths = np.zeros((count, tracks), int)
    for track in range(tracks):
        end = count
        while end:
            t, state = end, leaders[end - 1, track]
            while not is_new[t - 1, track, state]:
                t -= 1
            paths[t - lengths[state] : end, track], end = state, t - lengths[state]
    return paths
