"""A first block's convolution and pooling, without ever writing the convolution's output.

With one input channel and a small kernel, each output is a sum of a few products, which
costs less to compute than to store and read back. So every pooling window computes its own. The
output's moments follow from the input's: if `p` is the vector of samples under the kernel `k`, the
mean of `y` is `k @ mean(p)`, and that of `y²` is `k @ mean(outer(p, p)) @ k`.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ascjax.machine import backend
from ascjax.ops import scheduling
from ascjax.ops.blockwise import Pair
from ascjax.ops.pooling import candidates, max_and_argmax

_MOST_TERMS = 9


def suits(kernel: Float[Array, "kh kw in out"]) -> bool:
    """A CPU's matrix products are several times faster than its loops, so it keeps to those."""
    return kernel[..., 0].size <= _MOST_TERMS and not (backend.on_cpu() or backend.is_plain())


def pool_directly(
    x: Float[Array, "batch height width in"],
    kernel: Float[Array, "kh kw in out"],
    sign: Float[Array, " out"],
    window: Pair,
    bands: int,
    dtype: DTypeLike,
) -> tuple[Float[Array, "batch new_height new_width out"], Float[Array, "2 batch bands out"]]:
    """`pool_with_moments` of a convolution. Here that is 3, 6, 9 and 7:

    >>> x = jnp.array([1.0, 2.0, 3.0, 4.0]).reshape(1, 1, 4, 1)
    >>> highs, moments = pool_directly(x, jnp.ones((1, 3, 1, 1)), jnp.ones(1), (1, 2), 1, "float32")
    >>> highs.ravel().tolist(), moments.ravel().tolist()
    ([6.0, 9.0], [6.25, 43.75])
    """
    x = x.astype(kernel.dtype)
    weights = kernel.reshape(-1, kernel.shape[-1])
    patches = jnp.stack(_terms(x, kernel), axis=1).reshape(len(x), len(weights), bands, -1)
    products = jnp.einsum("nibt,njbt->nbij", patches, patches, precision="highest")
    mean = (patches.mean(3)[..., None] * weights[:, None]).sum(1)
    mean_square = (products[..., None] * weights[:, None] * weights).sum((2, 3)) / patches.shape[3]
    moments = jnp.stack([mean, jnp.maximum(mean_square, 0)])
    return _pooled(x, kernel, sign.astype(kernel.dtype), window, dtype), moments


def _terms(x: Array, kernel: Array) -> list[Float[Array, "batch height width 1"]]:
    """What each of the kernel's weights multiplies: a shifted copy of one channel."""
    (rows, columns, channels, _), (_, height, width, _) = kernel.shape, x.shape
    padded = jnp.pad(x, [(0, 0), (rows // 2,) * 2, (columns // 2,) * 2, (0, 0)])
    shifts = np.ndindex(rows, columns, channels)
    return [padded[:, i : i + height, j : j + width, c : c + 1] for i, j, c in shifts]


def _weighted(terms: Iterable[Array], weights: Array) -> Array:
    return functools.reduce(jnp.add, map(jnp.multiply, terms, weights, strict=False))


def _forward(x: Array, kernel: Array, sign: Array, window: Pair, dtype: DTypeLike) -> Any:
    weights, outputs = kernel.reshape(-1, len(sign)) * sign, []
    for terms in zip(*(candidates(term, window) for term in _terms(x, kernel)), strict=True):
        outputs.append(_weighted(terms, weights))
    best, index = max_and_argmax(outputs)
    best, index = scheduling.in_one_pass(((best * sign).astype(dtype), index))
    return best, (x, kernel, index)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _pooled(x: Array, kernel: Array, sign: Array, window: Pair, dtype: DTypeLike) -> Array:
    return _forward(x, kernel, sign, window, dtype)[0]


def _backward(window: Pair, dtype: DTypeLike, saved: Any, grad: Array) -> Any:
    """Once each window's winner is known, the result is a plain weighted sum."""
    x, kernel, index = saved

    def winners(term: Array) -> Array:
        first, *others = candidates(term, window)
        for position, other in enumerate(others, start=1):
            first = jnp.where(index == position, other, first)
        return first

    def weighted(x: Array, kernel: Array) -> Array:
        return _weighted(map(winners, _terms(x, kernel)), kernel.reshape(-1, kernel.shape[3]))

    return *jax.vjp(weighted, x, kernel)[1](grad.astype(kernel.dtype)), None


_pooled.defvjp(_forward, _backward)
