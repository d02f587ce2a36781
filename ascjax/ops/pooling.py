"""Max pooling whose backward pass reads a one-byte index, not the input."""

import functools
import itertools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from ascjax.machine import backend
from ascjax.ops import scheduling
from ascjax.ops.conv import Convolver, Pair

Shape = tuple[int, ...]
Pooled = tuple[Array, ...]  # the extremes, then the two moments if there are bands for them

_SAVED = "pooling"


def pool(
    layer: Convolver,
    x: Float[Array, "batch height width in"],
    sign: Float[Array, " channels"],
    window: Pair,
) -> Float[Array, "batch new_height new_width channels"]:
    """Each window's maximum of `layer(x)`, or its minimum where `sign` is -1.

    Windows do not overlap, and a remainder is dropped.
    """
    return _pool_layer(layer, x, sign, window, bands=0)[0]


def pool_with_moments(
    layer: Convolver,
    x: Float[Array, "batch height width in"],
    sign: Float[Array, " channels"],
    window: Pair,
    bands: int = 1,
) -> tuple[
    Float[Array, "batch new_height new_width channels"], Float[Array, "2 batch bands channels"]
]:
    """`pool`, and the means of `y = layer(x)` and of `y²` in equal bands of its height.

    That is all that batch norm, a rising activation and max pooling need, because the first two
    are monotone in each channel.
    """
    best, *moments = _pool_layer(layer, x, sign, window, bands)
    return best, jnp.stack(moments)


def _pool_layer(layer: Convolver, x: Array, sign: Array, window: Pair, bands: int) -> Pooled:
    def pooled(x: Array) -> Pooled:
        y = layer(x)
        return _pool(y, sign.astype(y.dtype), window, bands, y.shape)

    if backend.is_plain():
        y = layer(x)
        return nn.max_pool(y * sign, window, window) * sign, *_band_moments(y, bands)

    # The layer's patches and tiles are quicker to build again than to keep for the backward pass.
    policy = jax.checkpoint_policies.save_only_these_names(_SAVED)
    lean = jax.checkpoint(pooled, policy=policy, prevent_cse=False)
    return scheduling.by_example(lean, x, example_size=x.shape[1] * x.shape[2] * len(sign))


def _windows(y: Array, window: Pair) -> Array:
    batch, height, width, channels = y.shape
    rows, columns = height // window[0], width // window[1]
    whole = y[:, : rows * window[0], : columns * window[1]]
    return whole.reshape(batch, rows, window[0], columns, window[1], channels)


def _best(candidates: list[Array]) -> tuple[Array, Array]:
    """The maximum, and the index of the first candidate that reaches it."""
    best, index = candidates[0], jnp.zeros(candidates[0].shape, jnp.int8)
    for position, candidate in enumerate(candidates[1:], start=1):
        index = jnp.where(candidate > best, jnp.int8(position), index)
        best = jnp.maximum(best, candidate)
    return best, index


def _reduce(y: Array, sign: Array, window: Pair, bands: int) -> tuple[Pooled, Array]:
    windows = _windows(y, window)
    positions = itertools.product(range(window[0]), range(window[1]))
    best, index = _best([windows[:, :, i, :, j] * sign for i, j in positions])
    return (best * sign, *_band_moments(y, bands)), index


def _band_moments(y: Array, bands: int) -> Pooled:
    if not bands:
        return ()
    wide = y.astype(backend.wide_dtype(y.dtype)).reshape(y.shape[0] * bands, -1, y.shape[-1])
    return tuple(x.mean(1).reshape(y.shape[0], bands, -1) for x in (wide, wide * wide))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _pool(y: Array, sign: Array, window: Pair, bands: int, shape: Shape) -> Pooled:
    return _reduce(y, sign, window, bands)[0]


def _forward(y: Array, sign: Array, window: Pair, bands: int, shape: Shape) -> tuple[Pooled, Any]:
    (best, *moments), index = _reduce(y, sign, window, bands)
    best, index = scheduling.in_one_pass((best, index))
    return (best, *moments), checkpoint_name((y if bands else None, index), _SAVED)


def _backward(window: Pair, bands: int, shape: Shape, saved: Any, grads: Pooled) -> Any:
    def unpool(y: Array | None, index: Array, grad: Array, *moment_grads: Array) -> Array:
        batch, height, width, channels = shape
        positions = np.arange(math.prod(window), dtype=np.int8).reshape(window[0], 1, window[1], 1)
        routed = jnp.where(index[:, :, None, :, None] == positions, grad[:, :, None, :, None], 0)
        routed = routed.reshape(batch, index.shape[1] * window[0], -1, channels)
        routed = jnp.pad(routed, [(0, 0), (0, height % window[0]), (0, width % window[1]), (0, 0)])
        if y is None:
            return routed
        rows = height // bands
        offset, slope = (jnp.repeat(g, rows, 1)[:, :, None] / (rows * width) for g in moment_grads)
        return routed + (offset + 2 * slope * y.astype(slope.dtype)).astype(y.dtype)

    return scheduling.unfused(unpool, *saved, *grads), None


_pool.defvjp(_forward, _backward)


def _halving_forward(x: Array) -> tuple[Array, tuple[Array, Array]]:
    batch, height, width, channels = x.shape
    padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-np.inf)
    best, index = _best(
        [
            lax.slice(padded, (0, i, j, 0), (batch, i + height, j + width, channels), (1, 2, 2, 1))
            for i, j in itertools.product(range(3), repeat=2)
        ]
    )
    return best, (index, x[:0])  # the empty slice carries the input's shape


def halving_max_pool(
    x: Float[Array, "batch height width channels"],
) -> Float[Array, "batch half_height half_width channels"]:
    """ResNet's pooling: 3×3 windows at stride 2, padded by one."""
    return nn.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2) if backend.is_plain() else _halving(x)


@jax.custom_vjp
def _halving(x: Array) -> Array:
    return _halving_forward(x)[0]


def _halving_backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array]:
    index, like = saved
    _, height, width, _ = like.shape
    after = [(0, 0), (0, 1), (0, 1), (0, 0)]
    batch, rows, columns, channels = grad.shape
    index, grad = jnp.pad(index, after), jnp.pad(grad, after)
    # An even position is the middle of one window; an odd one ends a window and starts the next.
    sources = ([(0, 1)], [(0, 2), (1, 0)])

    def phase(row_sources: list[Pair], column_sources: list[Pair]) -> Array:
        total = jnp.zeros((), grad.dtype)
        for (down, i), (right, j) in itertools.product(row_sources, column_sources):
            view = np.s_[:, down : down + rows, right : right + columns]
            total += jnp.where(index[view] == 3 * i + j, grad[view], 0)
        return total

    phases = jnp.stack([jnp.stack([phase(r, c) for c in sources], 3) for r in sources], 2)
    return (phases.reshape(batch, 2 * rows, 2 * columns, channels)[:, :height, :width],)


_halving.defvjp(_halving_forward, _halving_backward)
