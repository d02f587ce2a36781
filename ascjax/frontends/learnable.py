"""Learnable filterbanks: the taps that follow from each filter's two parameters."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ascjax.frontends import scales

TAPS = 251
_HALF = TAPS // 2
_MIN_HZ = 50.0
_HALF_MAXIMUM = math.sqrt(2 * math.log(2))


def sinc_start(filters: int, sample_rate: int) -> tuple[np.ndarray, np.ndarray]:
    """Initial `low_hz` and `band_hz`: adjacent bands on the HTK mel scale."""
    edges = scales.htk_mel_points(30, sample_rate / 2 - 2 * _MIN_HZ, filters + 1)
    return edges[:-1], np.diff(edges)


def sinc_taps(
    low_hz: Float[Array, " filters"], band_hz: Float[Array, " filters"], sample_rate: int
) -> Float[Array, "251 filters"]:
    """SincNet's windowed band-pass filters, with a centre tap of 1."""
    nyquist = sample_rate / 2
    low = jnp.minimum(_MIN_HZ + jnp.abs(low_hz), nyquist - _MIN_HZ)  # This keeps every band open.
    high = jnp.minimum(low + _MIN_HZ + jnp.abs(band_hz), nyquist)
    # Only the left half is computed, so nothing divides by zero at the centre.
    angle = (np.pi * np.arange(-_HALF, 0)[:, None] / sample_rate).astype(low.dtype)
    window = 0.54 - 0.46 * np.cos(2 * np.pi * np.linspace(0, TAPS / 2 - 1, _HALF) / TAPS)
    # A product, because the difference of two sines cancels badly in float32.
    envelope = jnp.sin(angle * (high - low)) / (angle * (high - low))
    left = envelope * jnp.cos(angle * (high + low)) * window[:, None].astype(low.dtype)
    return jnp.concatenate([left, jnp.ones_like(left[:1]), left[::-1]])


def gabor_start(filters: int, sample_rate: int) -> tuple[np.ndarray, np.ndarray]:
    """Initial `centre` and `width`, matching each mel triangle's peak and width at half height."""
    points = scales.htk_mel_points(60, 0.975 * sample_rate / 2, filters + 2)
    points *= 2 * np.pi / sample_rate
    return points[1:-1], 4 * _HALF_MAXIMUM / (points[2:] - points[:-2])


def gabor_taps(
    centre: Float[Array, " filters"], width: Float[Array, " filters"]
) -> Float[Array, "251 2*filters"]:
    """LEAF's complex filters, real parts then imaginary, from radians and samples."""
    centre = jnp.clip(centre, 0, np.pi)
    width = jnp.clip(width, 4 * _HALF_MAXIMUM / np.pi, TAPS * _HALF_MAXIMUM / np.pi)
    time = np.arange(-_HALF, _HALF + 1, dtype=centre.dtype)[:, None]
    envelope = jnp.exp(-(time**2) / (2 * width**2)) / (width * math.sqrt(2 * np.pi))
    return jnp.hstack([envelope * jnp.cos(centre * time), envelope * jnp.sin(centre * time)])
