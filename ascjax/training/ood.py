"""Fits a model's out-of-distribution detector to its training audio."""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float

from ascjax.audio import silence
from ascjax.datasets.splits import evenly_spaced, fold_numbers
from ascjax.frontends.long_term import Gaussian, band_edges, without_level
from ascjax.inference.model import Model
from ascjax.inference.ood import MEASURES, OodDetector
from ascjax.training.scoring import StoredClips

_MOST_CLIPS, _CLIPS_PER_CLASS, _WINDOWS_PER_CLIP, _FOLDS = 320, 4, 8, 5
_MOST_CLUSTERS, _LEAST_CLUSTER, _ROUNDS = 32, 8, 8
_LEVEL_TRIALS = 16
_QUANTILE, _MARGIN = 0.98, 1.1
# However alike the training clips are, some room is left around them, such as 6 dB of level. Audio
# is like white noise only if its bands lie within 1.2 dB of their mean, and like a tone only if one
# stands out by 35 dB.
_LEAST_LIMITS = (0.25, 2.0, 1.4, 3.5, 8.0)


def fitted_detector(model: Model, stored: StoredClips) -> OodDetector | None:
    """The limits come from recordings that are left out of the averages in turn."""
    clips, store, audio = stored.data.part("train"), stored.data.store, model.spec.framing
    count = min(len(clips), max(_MOST_CLIPS, _CLIPS_PER_CLASS * len(model.spec.labels)))
    clips = clips.sort_values("label", kind="stable").iloc[evenly_spaced(len(clips), count)]
    segments, owners = store.non_silent_of(clips.index.to_numpy())
    sounding = np.flatnonzero(store.activities[segments] != silence.SILENT)
    if not len(sounding):
        return None
    by_clip = np.split(sounding, np.flatnonzero(np.diff(owners[sounding])) + 1)
    # A few long recordings give as many windows as many short ones would.
    windows = _WINDOWS_PER_CLIP * max(_MOST_CLIPS, count) // count
    kept = np.concatenate([x[evenly_spaced(len(x), windows)] for x in by_clip])
    segments, owners = segments[kept], owners[kept]
    engine, edges = model.engine(), band_edges(audio.sample_rate, audio.length)
    _, embeddings, spectra, *_ = stored.results(model, segments, embed=True)
    usual, louder = (
        np.vstack([x.embeddings for x in engine.results_of(at_gain, segments[:_LEVEL_TRIALS])])
        for at_gain in (store, replace(store, gains=4 * store.gains))
    )
    durations = store.spans[store.bounds[clips.index + 1] - 1, 1]
    unknown: Any = dict.fromkeys(OodDetector._fields)
    blank = OodDetector(**unknown)._replace(
        edges=edges,
        limits=np.ones((2, MEASURES), np.float32),
        shortest_seconds=np.asarray(
            min(durations.min(), audio.length / audio.sample_rate, 2.0) / 2
        ),
        hears_level=np.asarray((louder - usual).std() > 0.02 * embeddings.std(0).mean()),
        knows_recorders=np.asarray(
            any(x.component.is_recorder for x in model.config.augmentations())
        ),
    )
    folds, measures = fold_numbers(clips, _FOLDS)[owners], np.zeros((len(segments), MEASURES))
    for held in (folds == fold for fold in np.unique(folds)):
        rest = ~held | held.all()
        others = _averaged(blank, embeddings[rest], spectra[rest])
        measures[held] = others.measures(embeddings[held], spectra[held])
    medians = [
        np.median(x, axis=0) for x in np.split(measures, np.flatnonzero(np.diff(owners)) + 1)
    ]
    # The fewer the clips, the likelier it is that a new one lies beyond them all.
    margin = _MARGIN + 5 / len(medians)
    limits = margin * np.array([np.quantile(x, _QUANTILE, axis=0) for x in (measures, medians)])
    limits = np.maximum(limits, _LEAST_LIMITS).astype(np.float32)
    return _averaged(blank, embeddings, spectra)._replace(limits=limits)


def _averaged(
    blank: OodDetector,
    embeddings: Float[np.ndarray, "n latent"],
    spectra: Float[np.ndarray, "n bands"],
) -> OodDetector:
    offset, variances = embeddings.mean(0), embeddings.var(0)
    scale = 1 / np.sqrt(variances + 0.05 * variances.mean() + 1e-12)
    whitener = Gaussian.fitted(spectra if blank.hears_level else without_level(spectra)).whitener
    return blank._replace(
        offset=offset,
        scale=scale,
        centres=_centres((embeddings - offset) * scale).astype(np.float16),
        mean=spectra.mean(0),
        # With columns that sum to zero, a change of level moves nothing.
        whitener=whitener if blank.hears_level else without_level(whitener.T).T,
    )


def _centres(x: Float[np.ndarray, "n latent"]) -> Float[np.ndarray, "clusters latent"]:
    """K-means. A cluster of only a few segments is dropped, so that none is stored as it is."""
    centres = x[evenly_spaced(len(x), max(1, min(_MOST_CLUSTERS, len(x) // (2 * _LEAST_CLUSTER))))]
    for _ in range(_ROUNDS):
        nearest = ((centres**2).sum(1) - 2 * x @ centres.T).argmin(1)
        members = np.eye(len(centres), dtype=x.dtype)[nearest]
        members = members[:, members.sum(0) >= min(_LEAST_CLUSTER, len(x))]
        centres = members.T @ x / members.sum(0)[:, None]
    return centres
