"""Scores a model on a split of its own run, from the decoded audio and as `predict` would."""

import numpy as np

from ascjax.datasets.coverage import window_labels
from ascjax.datasets.dataset import one_hot
from ascjax.evaluation.calibration import fit_temperature
from ascjax.evaluation.scores import Scores, scores_of
from ascjax.inference.engine import Results
from ascjax.inference.model import Model
from ascjax.inference.scorer import Windows
from ascjax.training.prepare import Prepared


def score_split(model: Model, data: Prepared, split: str) -> Scores:
    clips, store = data.part(split), data.store
    segments, owners = store.non_silent_of(clips.index.to_numpy())
    results, predictions = model.engine().results_of(store, segments), []
    for rows in np.split(np.arange(len(owners)), np.flatnonzero(np.diff(owners)) + 1):
        windows = Windows()
        windows.expect(store.spans[segments[rows]], store.activities[segments[rows]])
        windows.receive(Results(*(x[rows] for x in results)))
        predictions.append(windows.prediction(model))
    return scores_of(clips.reset_index(drop=True), predictions)


def validation_temperature(model: Model, data: Prepared) -> float:
    clips, task = data.part("validation"), model.spec.task
    segments, owners = data.store.non_silent_of(clips.index.to_numpy())
    logits = model.engine().results_of(data.store, segments).logits
    labels = window_labels(clips, data.labels, task, owners, data.store.spans[segments])
    return fit_temperature(logits.astype(float), one_hot(labels, len(data.labels)), task)
