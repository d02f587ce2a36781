"""The constant-Q transform, as nnAudio's CQT1992v2 defines it.

Audio is cut into blocks of one hop, so that each kernel becomes a short filter over blocks. Within
a block, an octave's kernels span few dimensions, because they are narrow in frequency. Projecting
the blocks on that subspace does the work of decimation, for any hop and with a known error.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from ascjax.frontends import scales
from ascjax.frontends.contract import compiled, over_clips, require_positive
from ascjax.frontends.stft import hann
from ascjax.ops.framing import reflect

# Singular values below this share of an octave's largest are dropped.
_TOLERANCE = 1e-6


@compiled
def cqt(
    audio: Float[ArrayLike, "*clips samples"],
    *,
    sample_rate: int,
    hop_length: int = 512,
    fmin: float = 55.0,
    n_bins: int = 128,
    bins_per_octave: int = 16,
) -> Float[Array, "*clips n_bins frames"]:
    """Constant-Q magnitudes, in `1 + samples // hop_length` frames aligned with `log_mel`'s."""
    require_positive(
        sample_rate=sample_rate,
        hop_length=hop_length,
        fmin=fmin,
        n_bins=n_bins,
        bins_per_octave=bins_per_octave,
    )
    scales.check_cqt(sample_rate, fmin, n_bins, bins_per_octave)
    octaves = _octaves(sample_rate, hop_length, fmin, n_bins, bins_per_octave)
    reach = len(octaves[0][1]) // 2  # It counts blocks, to each side of a frame's own.

    def transform(clips: Array) -> Array:
        batch, samples = clips.shape
        frames = 1 + samples // hop_length
        before, length = reach * hop_length + hop_length // 2, (frames + 2 * reach) * hop_length
        padded = reflect(clips, before, max(0, length - before - samples))[:, :length]
        blocks = padded.reshape(batch, -1, hop_length)
        magnitudes = []
        for basis, filters in octaves:
            unused = reach - len(filters) // 2
            projected = jnp.matmul(blocks, basis.astype(clips.dtype), precision="highest")
            parts = jax.lax.conv_general_dilated(
                projected[:, unused : frames + 2 * reach - unused],
                jnp.asarray(filters, clips.dtype),
                window_strides=(1,),
                padding="VALID",
                dimension_numbers=("NWC", "WIO", "NWC"),
                precision="highest",
            )
            real, imaginary = jnp.split(parts, 2, axis=-1)
            # The floor keeps the square root's gradient finite on silence.
            magnitudes.append(jnp.sqrt(jnp.maximum(real**2 + imaginary**2, 1e-30)))
        return jnp.concatenate(magnitudes, axis=-1)

    return over_clips(transform, audio)


@functools.lru_cache(maxsize=8)
def _octaves(
    sample_rate: int, hop: int, fmin: float, n_bins: int, bins_per_octave: int
) -> list[tuple[Float[np.ndarray, "hop rank"], Float[np.ndarray, "blocks rank parts"]]]:
    """Each octave's basis, and its kernels in that basis: real parts, then imaginary."""
    quality = 1 / (2 ** (1 / bins_per_octave) - 1)
    cycles_per_sample = fmin * 2 ** (np.arange(n_bins) / bins_per_octave) / sample_rate
    octaves = []
    for first in range(0, n_bins, bins_per_octave):
        frequencies = cycles_per_sample[first : first + bins_per_octave]
        lengths = np.ceil(quality / frequencies).astype(int)
        reach = max(0, math.ceil((lengths[0] / 2 + 1 - hop // 2) / hop))
        kernels = np.zeros(((2 * reach + 1) * hop, len(frequencies)), complex)
        for column, (frequency, length) in enumerate(zip(frequencies, lengths, strict=True)):
            offsets, window = np.arange(length) + -length // 2, hann(length)
            wave = window * np.exp(-2j * np.pi * frequency * offsets)
            kernels[reach * hop + hop // 2 + offsets, column] = wave * length**0.5 / window.sum()
        blocks = np.hstack([kernels.real, kernels.imag]).reshape(2 * reach + 1, hop, -1)
        basis, strengths, _ = np.linalg.svd(np.hstack(list(blocks)), full_matrices=False)
        basis = basis[:, strengths > _TOLERANCE * strengths[0]]
        octaves.append((basis, basis.T @ blocks))
    return octaves
