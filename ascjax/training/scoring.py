"""Scores a model on a split of its own run, from the decoded audio and as `predict` would."""

import numpy as np

from ascjax.data.coverage import window_labels
from ascjax.data.dataset import one_hot
from ascjax.evaluation.calibration import fit_temperature
from ascjax.evaluation.scores import Scores, scores_of
from ascjax.inference.engine import Results
from ascjax.inference.saved import SavedModel
from ascjax.inference.verdict import Windows, verdict
from ascjax.training.prepare import Prepared


def score_split(model: SavedModel, data: Prepared, split: str) -> Scores:
    clips, store = data.part(split), data.store
    segments, owners = store.voters_of(clips.index.to_numpy())
    widths: list[int] = []

    def keep(results: Results) -> np.ndarray:
        kept = results._replace(embeddings=results.logits[:, :0], summaries=results.logits[:, :0])
        widths[:] = [x.shape[1] for x in kept]
        return np.hstack(kept)

    columns = np.hsplit(model.engine().results_of(store, segments, keep), np.cumsum(widths)[:-1])
    predictions = []
    for rows in np.split(np.arange(len(owners)), np.flatnonzero(np.diff(owners)) + 1):
        windows = Windows()
        windows.expect(store.spans[segments[rows]], store.activities[segments[rows]])
        windows.receive(Results(*(x[rows] for x in columns)))
        predictions.append(verdict(model, windows))
    return scores_of(clips.reset_index(drop=True), predictions)


def validation_temperature(model: SavedModel, data: Prepared) -> float:
    clips, multi_label = data.part("validation"), model.config.train.multi_label
    segments, owners = data.store.voters_of(clips.index.to_numpy())
    logits = model.engine().results_of(data.store, segments, lambda x: x.logits)
    labels = window_labels(clips, data.labels, multi_label, owners, data.store.spans[segments])
    return fit_temperature(logits, one_hot(labels, len(data.labels)), multi_label)
