"""ResNet's overlapping max pooling, whose backward pass reads only a one-byte index."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ascjax.machine import backend
from ascjax.ops.blockwise import Pair
from ascjax.ops.pooling import max_and_argmax


def _halving_forward(x: Array) -> tuple[Array, tuple[Array, Array]]:
    batch, height, width, channels = x.shape
    padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-np.inf)
    best, index = max_and_argmax(
        [
            lax.slice(padded, (0, i, j, 0), (batch, i + height, j + width, channels), (1, 2, 2, 1))
            for i, j in itertools.product(range(3), repeat=2)
        ]
    )
    return best, (index, x[:0])  # The empty slice carries the input's shape.


def halving_max_pool(
    x: Float[Array, "batch height width channels"],
) -> Float[Array, "batch half_height half_width channels"]:
    """`y[i, j]` is the maximum of the 3×3 window around `x[2 * i, 2 * j]`.

    >>> halving_max_pool(jnp.array([1.0, 5.0, 2.0, 0.0, 3.0]).reshape(1, 1, 5, 1)).ravel().tolist()
    [5.0, 5.0, 3.0]
    """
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
