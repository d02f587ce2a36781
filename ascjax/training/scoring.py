"""Scores a model on a split of its own run, from the decoded audio and as `predict` would.

Cached features are float16, which moves a probability by a few ten-thousandths.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from ascjax.datasets.coverage import window_labels
from ascjax.datasets.dataset import one_hot
from ascjax.evaluation.calibration import fit_temperature
from ascjax.evaluation.scores import Scores, scores_of
from ascjax.inference.engine import Results
from ascjax.inference.model import Model
from ascjax.inference.scorer import Windows
from ascjax.machine import hosts
from ascjax.training.features import FeatureCache
from ascjax.training.prepare import Prepared


@dataclass(frozen=True)
class StoredClips:
    """A run's data, with the cache of its frozen features if it has one."""

    data: Prepared
    features: FeatureCache | None

    def results(
        self, model: Model, segments: Int[np.ndarray, " n"], embed: bool = False
    ) -> Results:
        """Embeddings are large, so they come only with `embed`. Every host must call this."""
        engine, width = model.engine(), slice(None if embed else 0)

        def joined(parts: Iterable[Results], count: int) -> Results:
            kept = [x._replace(embeddings=x.embeddings[:, width].copy()) for x in parts]
            return Results(*(np.concatenate(x)[:count] for x in zip(*kept, strict=True)))

        if not self.features:
            store = self.data.store
            return hosts.shared_out(lambda x: joined(engine.results_of(store, x), len(x)), segments)
        batches = self.features.encoded(segments, engine.sizes[0])
        return joined(map(engine.classified, batches), len(segments))


def score_split(model: Model, stored: StoredClips, split: str) -> Scores:
    clips, store = stored.data.part(split), stored.data.store
    segments, owners = store.non_silent_of(clips.index.to_numpy())
    results, predictions = stored.results(model, segments), []
    for rows in np.split(np.arange(len(owners)), np.flatnonzero(np.diff(owners)) + 1):
        windows = Windows()
        windows.expect(store.spans[segments[rows]], store.activities[segments[rows]])
        windows.receive(Results(*(x[rows] for x in results)))
        predictions.append(windows.prediction(model))
    return scores_of(clips.reset_index(drop=True), predictions)


def validation_temperature(model: Model, stored: StoredClips) -> float:
    data, clips, task = stored.data, stored.data.part("validation"), model.spec.task
    segments, owners = data.store.non_silent_of(clips.index.to_numpy())
    logits = stored.results(model, segments).logits
    labels = window_labels(clips, data.labels, task, owners, data.store.spans[segments])
    return fit_temperature(logits.astype(float), one_hot(labels, len(data.labels)), task)
