"""Convolution of an input with one or two channels, a block of time steps at a time.

So thin an input leaves matrix units idle. Here a block of steps, with its context, is multiplied by
a matrix in which the kernel is repeated along a diagonal, once for each step in the block.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ascjax.machine import backend
from ascjax.ops.conv import Convolver, plain_convolve
from ascjax.ops.framing import frame_pieces
from ascjax.ops.product import product


def diagonals(kernel: Float[Array, "rows taps out"], block: int) -> Float[Array, "rows span wide"]:
    """The matrix that takes a block of input with its context to that block's outputs.

    >>> diagonals(jnp.array([1, 2, 3]).reshape(1, 3, 1), block=2)[0].tolist()
    [[1, 0], [2, 1], [3, 2], [0, 3]]
    """
    shifts = [[(0, 0), (step, block - 1 - step), (0, 0)] for step in range(block)]
    return jnp.concatenate([jnp.pad(kernel, shift) for shift in shifts], axis=-1)


def thin_convolver(kernel: Float[Array, "kh kw in out"], dtype: DTypeLike) -> Convolver:
    """Expands the kernel once, and returns the function that applies it.

    The input keeps about float32's precision even when the output `dtype` is bfloat16: scenes
    span 80 dB between bands, and rounding them to 8 bits would bury the quiet ones.

    >>> layer = thin_convolver(jnp.ones((1, 3, 1, 1)), jnp.float32)
    >>> layer(jnp.array([1.0, 2.0, 3.0, 4.0]).reshape(1, 1, 4, 1)).ravel().tolist()
    [3.0, 6.0, 9.0, 7.0]
    """
    rows, taps, inputs, outputs = kernel.shape
    # Matrix units take channels in eights, and the usual pooling sizes divide 48.
    short, long = (4, 16) if backend.on_cpu() else (8, 48)
    block = short if taps < 16 else long
    matrix = diagonals(kernel.swapaxes(1, 2).reshape(rows * inputs, taps, outputs), block)
    by_blocks = _by_patches if backend.on_cpu() else _by_convolution

    def apply(x: Array) -> Array:
        padded = jnp.pad(x, [(0, 0), (rows // 2,) * 2, (taps // 2, 0), (0, 0)])
        y = by_blocks(padded, matrix, block, -(-x.shape[2] // block), dtype)
        return y.reshape(*x.shape[:2], -1, outputs)[:, :, : x.shape[2]].astype(dtype)

    return apply


def _by_patches(x: Array, matrix: Array, block: int, count: int, dtype: DTypeLike) -> Array:
    """A CPU copies each block and its context into a row of one matrix product."""
    inputs, span = x.shape[3], matrix.shape[1]
    rows, signals = len(matrix) // inputs, jnp.moveaxis(x, 3, 0).astype(matrix.dtype)
    parts = [
        piece[j, :, i : i + x.shape[1] - rows + 1]
        for i, j in itertools.product(range(rows), range(inputs))
        for piece in frame_pieces(signals, span, block, count)
    ]
    patches = jnp.concatenate(parts, axis=-1).reshape(-1, len(matrix) * span)
    return product(patches, matrix.reshape(-1, matrix.shape[2]))


def _by_convolution(x: Array, matrix: Array, block: int, count: int, dtype: DTypeLike) -> Array:
    """An accelerator spares that copy: with a block's steps as channels, it is a convolution."""
    inputs, (_, span, wide) = x.shape[3], matrix.shape
    reach = -(-span // block)
    x = jnp.pad(x, [(0, 0), (0, 0), (0, (count + reach - 1) * block - x.shape[2]), (0, 0)])
    matrix = jnp.pad(matrix, [(0, 0), (0, reach * block - span), (0, 0)])
    filters = jnp.moveaxis(matrix.reshape(-1, inputs, reach, block, wide), 1, 3)
    filters = filters.reshape(-1, reach, block * inputs, wide)
    blocks = x.reshape(*x.shape[:2], -1, block * inputs).astype(filters.dtype)
    return (_split_convolve if dtype == jnp.bfloat16 else _valid)(blocks, filters)


_valid = functools.partial(plain_convolve, padded=False)


def _split(x: Array) -> tuple[Array, Array]:
    """Two bfloat16 parts whose sum is `x` to 16 bits."""
    # XLA may drop a round trip through astype, but never reduce_precision.
    high = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return high.astype(jnp.bfloat16), (x - high).astype(jnp.bfloat16)


@jax.custom_vjp
def _split_convolve(x: Array, kernel: Array) -> Array:
    """A convolution from three bfloat16 ones that share one accumulator."""
    (x_high, x_low), (high, low) = _split(x), _split(kernel)
    inputs = jnp.concatenate([x_high, x_low, x_high], axis=3)
    return _valid(inputs, jnp.concatenate([high, high, low], axis=2))


def _split_backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    """The kernel's gradient is a matrix product, since a convolution would round it to bfloat16."""
    (x, kernel), (_, height, width, _) = saved, grad.shape
    shifts = list(np.ndindex(*kernel.shape[:2]))
    patches = [part[:, i : i + height, j : j + width] for part in _split(x) for i, j in shifts]
    # Fused with the vmapped range test's transposes, this product does not always compile.
    rows = lax.optimization_barrier(jnp.concatenate(patches, 3).reshape(grad[..., 0].size, -1))
    both = jnp.matmul(rows.T, grad.reshape(len(rows), -1), preferred_element_type=kernel.dtype)
    (x_grad,) = jax.vjp(lambda x: _valid(x, kernel), x)[1](grad.astype(x.dtype))
    return x_grad, both.reshape(2, *kernel.shape).sum(0)


_split_convolve.defvjp(lambda x, kernel: (_split_convolve(x, kernel), (x, kernel)), _split_backward)
