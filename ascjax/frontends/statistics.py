"""Fixed statistics of how a log-mel moves, which stand in for learned convolutions.

A few hundred clips cannot teach a network such filters as well as they can be written down. Each
function gives a row of values for every band, so that a caller can keep only the low bands.
"""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ascjax.ops.banded import power_of
from ascjax.ops.framing import pad_last
from ascjax.system.cores import largest_divisor

LogMel = Float[Array, "batch bins frames"]

_MODULATION_OCTAVES, _MEANS_PER_PRODUCT = 7, 64
_EDGE_BANDS, _EDGE_BINS, _EDGE_FRAMES = 16, (1, 2, 4, 8), (1, 3, 8)


def pooled(x: Array, size: int, axis: int) -> Array:
    """Means of `size` neighbours along an axis, whose remainder is dropped."""
    if (size := min(size, x.shape[axis])) == 1:
        return x
    # A product is faster than a reduction over so short an axis, in XLA and in ONNX Runtime.
    x, count = jnp.moveaxis(x, axis, -1), x.shape[axis] // size
    block = largest_divisor(count, _MEANS_PER_PRODUCT)
    means = np.eye(block, dtype=x.dtype).repeat(size, axis=0) / size
    y = jnp.matmul(x[..., : count * size].reshape(-1, block * size), means, precision="highest")
    return jnp.moveaxis(y.reshape(*x.shape[:-1], count), -1, axis)


def envelope_statistics(x: LogMel) -> Float[Array, "batch bins statistics"]:
    """Each band's modulation spectrum by octave, its peakiness, and its ties to other bands.

    Clicks and drops give a skewed envelope whose changes have heavy tails. Wind moves all the bands
    at once, and birds only a few.
    """
    x = x - x.mean(2, keepdims=True)
    size = 2 ** max(_MODULATION_OCTAVES + 1, math.ceil(math.log2(x.shape[2])))
    power = power_of(jnp.fft.rfft(pad_last(x, 0, size - x.shape[2]))) / x.shape[2]
    edges = [size >> octave for octave in range(_MODULATION_OCTAVES + 1, 0, -1)]
    octaves = [jnp.log(power[..., a:b].mean(2) + 1e-4) for a, b in itertools.pairwise(edges)]
    unit, change = _standardized(x), _standardized(x[..., 1:] - x[..., :-1])
    peakiness = [
        (unit**3).mean(2),
        (change**3).mean(2),
        jnp.log((change**4).mean(2) + 1),
        jnp.log(jnp.exp(x).mean(2)),
    ]
    # Each band is compared with lower ones, so the low bands' rows never depend on the high bands.
    lower = (jnp.pad(unit, [(0, 0), (gap, 0), (0, 0)])[:, : x.shape[1]] for gap in (2, 4, 8))
    return jnp.stack([*octaves, *peakiness, *((unit * other).mean(2) for other in lower)], axis=2)


def _standardized(x: LogMel) -> LogMel:
    return x / (jnp.sqrt((x * x).mean(2, keepdims=True)) + 0.05)


def edge_energies(x: LogMel) -> Float[Array, "batch bands statistics"]:
    """The log energy of passing ridges along frequency, at several widths and durations.

    Voices and bird calls have narrow, lasting ones. Noise has none that outlast a frame.
    """
    x, bands, energies = x - x.mean(2, keepdims=True), largest_divisor(x.shape[1], _EDGE_BANDS), []
    for frames in _EDGE_FRAMES:
        lasting = pooled(x, frames, axis=2)
        for bins in _EDGE_BINS:
            wide = pooled(lasting, largest_divisor(x.shape[1] // bands, bins), axis=1)
            edges = wide - jnp.hstack([wide[:, 1:2], wide[:, :-1]])[:, : wide.shape[1]]
            energies.append((edges * edges).reshape(len(x), bands, -1).mean(2))
    return jnp.log(jnp.stack(energies, axis=2) + 1e-3)
