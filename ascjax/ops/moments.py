"""The statistics of a filterbank's output, found without computing that output."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ascjax.ops.banded import power_of
from ascjax.ops.framing import pad_last
from ascjax.ops.toeplitz import thin_convolver


def filtered_moments(
    x: Float[Array, "batch samples"], taps: Float[Array, "taps filters"]
) -> tuple[Float[Array, " filters"], Float[Array, " filters"]]:
    """The means of `y` and `y²`, where `y` is `x` filtered and cut to its own length.

    Parseval's theorem gives the energy of the whole convolution, and what overhangs the two ends
    is taken off. The input's Gram matrix would give the same, but in float32 it loses a band that
    lies 70 dB under the loudest one.

    Here `y` is 3, 6 and 5. The whole convolution also has a 1 before those, and a 3 after them.

    >>> mean, mean_square = filtered_moments(jnp.array([[1.0, 2.0, 3.0]]), jnp.ones((3, 1)))
    >>> round(3 * mean.item()), round(3 * mean_square.item())
    (14, 70)
    """
    reach = len(taps) // 2
    padded = pad_last(x, reach, reach)
    size = _smooth_length(padded.shape[1])

    def power(signals: Array) -> Array:
        return power_of(jnp.fft.rfft(signals, size))

    mirrored = np.r_[1, np.full(size // 2 - 1, 2), 1].astype(x.dtype)  # Most bins stand for two.
    energy = (power(taps.T) * (power(x).sum(0) * mirrored / size)).sum(1)
    ends = jnp.hstack([padded[:, -2 * reach :], padded[:, : 2 * reach]])
    overhang = thin_convolver(taps[None, :, None], x.dtype)(ends[:, None, :, None])
    overhang = overhang[:, 0, reach : 3 * reach].reshape(-1, taps.shape[1])
    total = x.sum() * taps.sum(0) - overhang.sum(0)
    return total / x.size, (energy - (overhang * overhang).sum(0)) / x.size


def _smooth_length(least: int) -> int:
    """A power of two, or three or five times one, since every FFT is quick at those."""
    return min(odd * 2 ** max(1, math.ceil(math.log2(least / odd))) for odd in (1, 3, 5))
