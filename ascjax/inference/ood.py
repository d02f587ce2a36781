"""An out-of-distribution detector: how far some audio is from a model's training audio.

There are five measures, each divided by the limit that new recordings of the training kind stay
under. So audio is unfamiliar when its score, the largest of the five, is over 1.

The functions of windows take NumPy or JAX arrays, so that an export computes the same score.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ascjax.frontends.long_term import LOW_BAND_HZ, without_level

CONTENT, SPECTRUM, LEVEL, EVENNESS, TONALITY = range(MEASURES := 5)
# The median of this many windows varies little enough for the tighter limits of clips.
LEAST_CLIP_WINDOWS = 3

# A model that has learned other recorders still answers on one, where it is at least this sure.
_SURE = 0.5
_LOWEST_EVEN_HZ, _PEAK_BANDS = 300, 3
# This is in nepers of power, of which one is 4.3 dB.
_MISSING_BAND = 4.0


class OodDetector(NamedTuple):
    """Averages over many segments, from which no audio can be rebuilt. Every field is an array.

    The `centres` are those of clusters of embeddings, after `(embedding - offset) * scale`. The
    `mean` and the `whitener` are of long-term spectra, whose bands end at `edges`. `limits` has a
    row for windows and one for clips.
    """

    offset: Float[np.ndarray, " latent"]
    scale: Float[np.ndarray, " latent"]
    centres: Float[np.ndarray, "clusters latent"]
    mean: Float[np.ndarray, " bands"]
    whitener: Float[np.ndarray, "bands bands"]
    edges: Float[np.ndarray, " bands"]
    limits: Float[np.ndarray, "2 measures"]
    shortest_seconds: Float[np.ndarray, ""]
    hears_level: np.ndarray
    knows_recorders: np.ndarray

    def measures(self, embeddings: Any, spectra: Any) -> Any:
        """A row of the five measures for each window."""
        xp, centres = spectra.__array_namespace__(), self.centres.astype(np.float32)
        x = (embeddings - self.offset) * self.scale
        content = (x * x).sum(1) + ((centres**2).sum(1) - 2 * (x @ centres.T)).min(1)
        low = spectra[:, : max(1, np.count_nonzero(self.edges <= LOW_BAND_HZ))]
        even = without_level(
            low[:, min(np.searchsorted(self.edges, _LOWEST_EVEN_HZ), low.shape[1] - 1) :]
        )
        gap = min(_PEAK_BANDS, (spectra.shape[1] - 1) // 2)
        above = spectra[:, gap:]
        # The lowest bands have none below them, so they are compared only with those above.
        below = xp.concat([above[:, :gap], spectra[:, : above.shape[1] - gap]], axis=1)
        whitened = (spectra - self.mean) @ self.whitener
        # This direction measures how much louder audio is than the training audio of that spectrum.
        louder = self.whitener.sum(0) / (np.sum(self.whitener.sum(0) ** 2) + 1e-9)
        columns = [
            content / len(self.scale),
            (whitened * whitened).mean(1),
            abs((whitened * louder).sum(1)) * self.hears_level,
            1 / xp.sqrt((even * even).mean(1) + 1e-4),
            (spectra[:, : above.shape[1]] - xp.maximum(above, below)).max(1),
        ]
        return xp.stack(columns, axis=1)

    def ratios(self, measures: Any, confidence: Any, is_clip: Any = False) -> Any:
        """Each measure as a multiple of its limit, given each row's top probability."""
        is_excused = (confidence[:, None] >= _SURE) & (np.arange(MEASURES) == SPECTRUM)
        limits = self.limits[0] + is_clip * (self.limits[1] - self.limits[0])
        return measures / limits * ~(is_excused & self.knows_recorders)

    def cause(
        self,
        ratios: Float[np.ndarray, " measures"],
        spectrum: Float[np.ndarray, " bands"],
        seconds: float,
    ) -> str:
        """Why a clip with this long-term spectrum is unfamiliar, in words."""
        if seconds < self.shortest_seconds:
            return "it is too short to judge"
        change = spectrum - self.mean
        level = np.median(change[: max(1, len(change) * 2 // 3)])
        kept = np.flatnonzero(change - level > -_MISSING_BAND)[-1]
        if ratios[EVENNESS] > 1:
            return "it is like white noise"
        if ratios[TONALITY] > 1:
            return "it is like a pure tone"
        if kept < len(change) - 1 and ratios[SPECTRUM] > 1:
            return f"it has a lower bandwidth, of about {self.edges[kept] / 1000:.2g} kHz"
        if ratios[LEVEL] > 1:
            return f"it is much {'louder' if level > 0 else 'quieter'}"
        if ratios[CONTENT] > 1:
            return "it has other sounds"
        return "it may be from another microphone"
