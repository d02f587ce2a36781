"""Max pooling whose backward pass reads a one-byte index, not the input."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from ascjax.ops import backend

Pair = tuple[int, int]
Pooled = tuple[Array, Array, Array]

_SAVED = "pooling"


def pool_with_moments(
    layer: Callable[[Array], Float[Array, "batch height width channels"]],
    x: Float[Array, "batch height width in"],
    sign: Float[Array, " channels"],
    window: Pair,
) -> tuple[
    Float[Array, "batch new_height new_width channels"],
    Float[Array, "batch channels"],
    Float[Array, "batch channels"],
]:
    """For `y = layer(x)`: each window's maximum (minimum where `sign` is -1), and two means.

    With the means of `y` and `y²`, this is all that batch norm, a rising activation and max pooling
    need, because the first two are monotone in each channel. Windows do not overlap, and a
    remainder is dropped.
    """

    def pool(x: Array) -> Pooled:
        y = layer(x)
        return _pool_with_moments(y, sign.astype(y.dtype), window)

    # The layer's patches and tiles are quicker to build again than to keep for the backward pass.
    policy = jax.checkpoint_policies.save_only_these_names(_SAVED)
    lean = jax.checkpoint(pool, policy=policy, prevent_cse=False)
    return backend.by_example(lean, x, example_size=x.shape[1] * x.shape[2] * len(sign))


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


def _forward(y: Array, sign: Array, window: Pair) -> tuple[Pooled, tuple[Array, Array]]:
    windows = _windows(y, window)
    positions = itertools.product(range(window[0]), range(window[1]))
    best, index = _best([windows[:, :, i, :, j] * sign for i, j in positions])
    wide = y.astype(backend.wide_dtype(y.dtype)).reshape(y.shape[0], -1, y.shape[-1])
    return (best * sign, wide.mean(1), (wide * wide).mean(1)), checkpoint_name((y, index), _SAVED)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _pool_with_moments(y: Array, sign: Array, window: Pair) -> Pooled:
    return _forward(y, sign, window)[0]


def _backward(window: Pair, saved: tuple[Array, Array], grads: Pooled) -> tuple[Array, None]:
    return backend.unfused(functools.partial(_unpool, window), *saved, *grads), None


def _unpool(
    window: Pair, y: Array, index: Array, pooled_grad: Array, mean_grad: Array, square_grad: Array
) -> Array:
    batch, height, width, channels = y.shape
    positions = np.arange(window[0] * window[1], dtype=np.int8).reshape(window[0], 1, window[1], 1)
    routed = jnp.where(index[:, :, None, :, None] == positions, pooled_grad[:, :, None, :, None], 0)
    routed = routed.reshape(batch, index.shape[1] * window[0], -1, channels)
    routed = jnp.pad(routed, [(0, 0), (0, height % window[0]), (0, width % window[1]), (0, 0)])
    offset, slope = (g[:, None, None] / (height * width) for g in (mean_grad, 2 * square_grad))
    return routed + (offset + slope * y.astype(slope.dtype)).astype(y.dtype)


_pool_with_moments.defvjp(_forward, _backward)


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


@jax.custom_vjp
def halving_max_pool(
    x: Float[Array, "batch height width channels"],
) -> Float[Array, "batch half_height half_width channels"]:
    """ResNet's pooling: 3×3 windows at stride 2, padded by one."""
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


halving_max_pool.defvjp(_halving_forward, _halving_backward)
