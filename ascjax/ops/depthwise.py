"""A convolution in which each channel has a filter of its own."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ascjax.machine import backend
from ascjax.ops import scheduling
from ascjax.ops.blockwise import channels_last


def depthwise_convolve(
    x: Float[Array, "batch height width channels"],
    kernel: Float[Array, "kh kw 1 channels"],
    stride: int,
) -> Float[Array, "batch new_height new_width channels"]:
    """Cross-correlation with TensorFlow's "SAME" padding, whose odd zero goes at the end.

    A CPU adds up shifted copies of the input, each times one tap, in a single pass.

    >>> x = jnp.array([1.0, 2.0, 3.0, 4.0]).reshape(1, 1, 4, 1)
    >>> depthwise_convolve(x, jnp.ones((1, 3, 1, 1)), stride=2).ravel().tolist()
    [6.0, 7.0]
    """
    strides = stride, stride
    if not backend.on_cpu():
        precision = backend.product_precision(x.dtype)
        return channels_last(
            x, kernel, strides, "SAME", feature_group_count=x.shape[-1], precision=precision
        )
    batch, height, width, channels = x.shape
    padding = lax.padtype_to_pads((height, width), kernel.shape[:2], strides, "SAME")
    x = scheduling.unfused(lambda x: jnp.pad(x, [(0, 0), *padding, (0, 0)]), x)
    rows, columns = np.subtract(x.shape[1:3], kernel.shape[:2]) + 1
    terms = (
        lax.slice(x, (0, i, j, 0), (batch, i + rows, j + columns, channels), (1, *strides, 1))
        * kernel[i, j, 0]
        for i, j in np.ndindex(kernel.shape[:2])
    )
    return functools.reduce(jnp.add, terms)
