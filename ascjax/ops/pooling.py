"""Max pooling whose backward pass reads a one-byte index, not the input."""

import functools
import itertools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from ascjax.machine import backend
from ascjax.ops import scheduling
from ascjax.ops.blockwise import Pair
from ascjax.ops.conv import Convolver

Shape = tuple[int, ...]
Pooled = tuple[Array, ...]  # The extremes come first, then two moments if there are bands.

_SAVED = "pooling"


def pool(
    layer: Convolver,
    x: Float[Array, "batch height width in"],
    sign: Float[Array, " channels"],
    window: Pair,
) -> Float[Array, "batch new_height new_width channels"]:
    """Each window's maximum of `layer(x)`, or its minimum where `sign` is -1.

    Windows do not overlap, and a remainder is dropped. The forward pass keeps the position of each
    extreme, so the backward pass can route gradients without the layer's large output.

    >>> x = jnp.array([1.0, 4.0, 3.0, 2.0, 9.0]).reshape(1, 1, 5, 1)
    >>> pool(lambda x: x, x, sign=jnp.ones(1), window=(1, 2)).ravel().tolist()
    [4.0, 3.0]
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
    are monotone in each channel: `max(g * y + b)` is `g * max(y) + b` where the gain `g` is
    positive, and `g * min(y) + b` where it is negative. So only the small result is normalised.

    >>> x = jnp.array([1.0, 4.0, 3.0, 2.0]).reshape(1, 1, 4, 1)
    >>> lows, moments = pool_with_moments(lambda x: x, x, sign=-jnp.ones(1), window=(1, 2))
    >>> lows.ravel().tolist(), moments.ravel().tolist()
    ([1.0, 2.0], [2.5, 7.5])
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


def windows_of(y: Array, window: Pair) -> Array:
    batch, height, width, channels = y.shape
    rows, columns = height // window[0], width // window[1]
    whole = y[:, : rows * window[0], : columns * window[1]]
    return whole.reshape(batch, rows, window[0], columns, window[1], channels)


def max_and_argmax(candidates: list[Array]) -> tuple[Array, Array]:
    """The maximum, and the index of the first candidate that reaches it."""
    best, index = candidates[0], jnp.zeros(candidates[0].shape, jnp.int8)
    for position, candidate in enumerate(candidates[1:], start=1):
        index = jnp.where(candidate > best, jnp.int8(position), index)
        best = jnp.maximum(best, candidate)
    return best, index


def candidates(x: Array, window: Pair) -> list[Array]:
    """For each position within a window, the value there in every window."""
    windows = windows_of(x, window)
    return [windows[:, :, i, :, j] for i, j in itertools.product(*map(range, window))]


def _reduce(y: Array, sign: Array, window: Pair, bands: int) -> tuple[Pooled, Array]:
    best, index = max_and_argmax([x * sign for x in candidates(y, window)])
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
