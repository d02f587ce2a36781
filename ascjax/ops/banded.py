"""The product of a power spectrum with a filterbank, whose weights lie near its diagonal."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from ascjax.machine import backend

_BANDS_PER_PRODUCT = 32


def power_of(spectra: Complex[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`abs(spectra) ** 2`, with no square root to undo."""
    return spectra.real**2 + spectra.imag**2


def band_powers(
    spectra: Complex[Array, "*frames bins"],
    filterbank: Float[np.ndarray, "bins bands"],
    exponent: float = 2,
) -> Float[Array, "*frames bands"]:
    """`abs(spectra) ** exponent @ filterbank`, with no rounding of the operands on any backend.

    A CPU, and an export, multiply a few bands at a time, by only the bins that they cover.

    >>> filterbank = np.array([[1.0, 0.0], [0.5, 0.5], [0.0, 1.0]])
    >>> band_powers(jnp.array([1, 2j, 3 + 4j]), filterbank).tolist()
    [3.0, 27.0]
    """
    count, parts = filterbank.shape[1], []
    step = _BANDS_PER_PRODUCT if backend.on_cpu() or backend.is_plain() else count
    for first in range(0, count, step):
        weights = filterbank[:, first : first + step]
        used = np.flatnonzero(weights.any(axis=1))
        bins = slice(used[0], used[-1] + 1)
        power = power_of(spectra[..., bins])
        if exponent != 2:  # The floor keeps a root's gradient finite on silence.
            power = jnp.maximum(power, 1e-36) ** (exponent / 2)
        parts.append(jnp.matmul(power, weights[bins].astype(power.dtype), precision="highest"))
    return jnp.concatenate(parts, axis=-1)
