"""The long-term spectrum, which shows what a recorder did to audio, and how usual that is."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ascjax.frontends.stft import stft
from ascjax.ops.banded import power_of

# Audio saved at 16 kHz is whole up to here.
LOW_BAND_HZ = 7_200

_FRAME_SECONDS, _MOST_FRAMES = 0.032, 16
_SINGLE_BINS, _BANDS_PER_OCTAVE = 8, 4
# This share of the mean power lies above the noise that storing audio in 16 bits adds.
_RELATIVE_FLOOR = 1e-8
# No direction counts as having varied by less than this, which is a deviation of 1 dB.
_LEAST_VARIANCE = 0.05


def _frame_length(sample_rate: int, samples: int) -> int:
    return 2 ** min(round(math.log2(_FRAME_SECONDS * sample_rate)), int(math.log2(samples)))


def _octaves(n_fft: int) -> list[int]:
    """The first bin of each octave that is divided into bands."""
    return [2**power for power in range(int(math.log2(_SINGLE_BINS)), int(math.log2(n_fft)) - 1)]


def band_edges(sample_rate: int, samples: int) -> Float[np.ndarray, " bands"]:
    """The frequency at which each of `coarse_spectrum`'s bands ends."""
    n_fft = _frame_length(sample_rate, samples)
    steps = 1 + np.arange(1, _BANDS_PER_OCTAVE + 1) / _BANDS_PER_OCTAVE
    single = np.arange(1, 1 + min(_SINGLE_BINS, n_fft // 2))
    return np.hstack([single, *(first * steps for first in _octaves(n_fft))]) * sample_rate / n_fft


def coarse_spectrum(
    audio: Float[Array, "batch samples"], sample_rate: int
) -> Float[Array, "batch bands"]:
    """Mean log power over a few frames from all through each example, in quarter octaves."""
    n_fft = _frame_length(sample_rate, audio.shape[1])
    count = min(_MOST_FRAMES, audio.shape[1] // n_fft)
    hop = audio.shape[1] // count
    frames = audio[:, : count * hop].reshape(len(audio), count, hop)[..., :n_fft]
    frames = frames - frames.mean(2, keepdims=True)
    power = power_of(stft(frames, n_fft, n_fft))[:, :, 0, :-1] / n_fft
    shape = *power.shape[:2], _BANDS_PER_OCTAVE, -1
    octaves = (power[..., x : 2 * x].reshape(shape).mean(3) for x in _octaves(n_fft))
    bands = jnp.concatenate([power[..., :_SINGLE_BINS], *octaves], axis=2)
    # A mean of logarithms follows the steady background, and so shows the recorder best.
    return jnp.log(bands + _RELATIVE_FLOOR * power.mean((1, 2), keepdims=True) + 1e-20).mean(1)


def without_level(spectra: Any) -> Any:
    """Long-term spectra, less their mean. It takes NumPy or JAX arrays."""
    return spectra - spectra.mean(-1, keepdims=True)


class Gaussian(NamedTuple):
    """The usual values of some vectors. The `whitener` gives each direction a variance of 1."""

    mean: Any
    whitener: Any

    @classmethod
    def fitted(cls, vectors: Float[np.ndarray, "n size"]) -> "Gaussian":
        centred = vectors - (mean := vectors.mean(0, dtype=float))
        variances, directions = np.linalg.eigh(centred.T @ centred / len(vectors))
        floored = np.abs(variances) + _LEAST_VARIANCE
        whitener = directions / np.sqrt(floored * max(0.5, np.mean(variances / floored)))
        return cls(mean.astype(np.float32), whitener.astype(np.float32))

    def distance(self, vectors: Any) -> Any:
        """The squared Mahalanobis distance for each dimension, which is about 1 for usual ones."""
        return (((vectors - self.mean) @ self.whitener) ** 2).mean(-1)
