"""Convolution over (batch, height, width, channels), padded by half the kernel on each side."""

import functools
from collections.abc import Callable

from jax import lax
from jaxtyping import Array, Float

from ascjax.machine import backend
from ascjax.ops.blockwise import Pair, blockwise_convolve, channels_last
from ascjax.ops.narrow_groups import narrow_convolve
from ascjax.ops.product import product

Convolver = Callable[
    [Float[Array, "batch height width in"]], Float[Array, "batch height width out"]
]

_NARROW_GROUP = 8  # Up to this width, merging groups wastes more than a plain loop does.


def convolve(
    x: Float[Array, "batch height width in"],
    kernel: Float[Array, "kh kw in_per_group out"],
    stride: Pair = (1, 1),
) -> Float[Array, "batch new_height new_width out"]:
    """Cross-correlation with an odd-sized kernel, whose shape sets the number of groups.

    With one group, `y[i, j, o]` is the sum over `a`, `b` and `c` of
    `padded[stride[0] * i + a, stride[1] * j + b, c] * kernel[a, b, c, o]`.

    >>> import numpy as np
    >>> x = np.array([1, 2, 3, 4], "f").reshape(1, 1, 4, 1)
    >>> convolve(x, np.ones((1, 3, 1, 1), "f")).ravel().tolist()
    [3.0, 6.0, 9.0, 7.0]
    """
    if not backend.on_cpu():
        return plain_convolve(x, kernel, stride)
    if kernel.shape[:3] == (1, 1, x.shape[-1]):
        x = lax.slice(x, (0, 0, 0, 0), x.shape, (1, *stride, 1))
        return product(x.reshape(-1, x.shape[-1]), kernel[0, 0]).reshape(*x.shape[:3], -1)
    if kernel.shape[2] <= _NARROW_GROUP < x.shape[-1] // kernel.shape[2]:
        return narrow_convolve(x, kernel, stride)
    return blockwise_convolve(x, kernel, stride)


def plain_convolve(x: Array, kernel: Array, stride: Pair = (1, 1), padded: bool = True) -> Array:
    """The definition, and the path that accelerators take."""
    padding = [(size // 2 * padded,) * 2 for size in kernel.shape[:2]]
    groups, precision = x.shape[-1] // kernel.shape[2], backend.product_precision(x.dtype)
    conv = functools.partial(channels_last, feature_group_count=groups, precision=precision)
    if x.shape[1] == len(kernel) == 1:
        # With an axis of one, XLA misses cuDNN's weight gradient and transposes both operands.
        layout = ("NWC", "WIO", "NWC")
        return conv(x[:, 0], kernel[0], stride[1:], padding[1:], dimension_numbers=layout)[:, None]
    return conv(x, kernel, stride, padding)
