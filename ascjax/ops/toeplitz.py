"""Convolution of an input with one or two channels as a dense matrix product.

So thin an input leaves matrix units idle. Here each row of the product is a block of time steps
with its context, and the kernel is repeated along a diagonal, once for each step in the block.
"""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ascjax.machine import backend
from ascjax.ops import scheduling
from ascjax.ops.conv import Convolver
from ascjax.ops.framing import frame, frame_pieces, pad_last
from ascjax.ops.product import product


def _diagonals(kernel: Float[Array, "rows taps out"], block: int) -> Float[Array, "rows span wide"]:
    shifts = [[(0, 0), (step, block - 1 - step), (0, 0)] for step in range(block)]
    return jnp.concatenate([jnp.pad(kernel, shift) for shift in shifts], axis=-1)


def thin_convolver(kernel: Float[Array, "kh kw in out"], dtype: DTypeLike) -> Convolver:
    """Expands the kernel once, and returns the function that applies it.

    The input keeps about float32's precision even when the output `dtype` is bfloat16: scenes
    span 80 dB between bands, and rounding them to 8 bits would bury the quiet ones.
    """
    rows, taps, inputs, outputs = kernel.shape
    block = 4 if taps < 16 else 16 if backend.on_cpu() else 64
    spare = 0 if backend.on_cpu() else -(block + taps - 1) % 8  # matrix units take eights
    kernel = jnp.pad(kernel, [(0, 0), (0, spare), (0, 0), (0, 0)])
    matrix = _diagonals(kernel.swapaxes(1, 2).reshape(rows * inputs, -1, outputs), block)
    span, matrix = matrix.shape[1], matrix.reshape(-1, block * outputs)

    def patches(*signals: Array) -> Array:
        _, height, width, _ = signals[0].shape
        margins = [(0, 0), (0, 0), (rows // 2,) * 2, (taps // 2, 0)]
        padded = [jnp.pad(jnp.moveaxis(x, 3, 0), margins) for x in signals]
        parts = [
            piece[j, :, i : i + height]
            for x, i, j in itertools.product(padded, range(rows), range(inputs))
            for piece in frame_pieces(x, span, block, -(-width // block))
        ]
        return jnp.concatenate(parts, axis=-1).reshape(-1, len(signals) * len(matrix))

    def apply(x: Array) -> Array:
        y = (
            _split_product(patches, x, matrix)
            if dtype == jnp.bfloat16
            else product(patches(x), matrix)
        )
        return y.reshape(*x.shape[:2], -1, outputs)[:, :, : x.shape[2]]

    return apply


def mirrored_convolver(kernel: Float[Array, "1 taps 1 out"], pool: int) -> Convolver:
    """Half the work, for a kernel that is its own mirror image and a width that `2 * pool` divides.

    A block is two pooling windows. Mirroring its input swaps them, so the input's even and odd
    parts give their sum and their difference. The second window comes out reversed, which neither
    pooling nor statistics can see.
    """
    _, taps, _, outputs = kernel.shape
    half = pool + taps // 2
    matrix = _diagonals(kernel[:, :, 0], 2 * pool)[0, :, : pool * outputs] / 2
    top, bottom = matrix[:half], matrix[half:][::-1]
    of_even, of_odd = top + bottom, top - bottom

    def apply(x: Array) -> Array:
        batch, _, width, _ = x.shape
        padded = pad_last(x[:, 0, :, 0], taps // 2, taps // 2)
        front, back = (
            frame(y, half, 2 * pool, width // (2 * pool)) for y in (padded, padded[:, ::-1])
        )
        front, back = front.reshape(-1, half), back[:, ::-1].reshape(-1, half)
        y = _butterfly(product(front + back, of_even), product(front - back, of_odd))
        return y.reshape(batch, 1, width, outputs)

    return apply


@jax.custom_vjp
def _butterfly(a: Float[Array, "n m"], b: Float[Array, "n m"]) -> Float[Array, "n 2 m"]:
    """The sum and the difference."""
    signs = jnp.array([[1], [-1]], a.dtype)
    return scheduling.unfused(lambda a, b: a[:, None] + signs * b[:, None], a, b)


def _butterfly_backward(_: None, grad: Array) -> tuple[Array, Array]:
    return scheduling.unfused(lambda g: (g[:, 0] + g[:, 1], g[:, 0] - g[:, 1]), grad)


_butterfly.defvjp(lambda a, b: (_butterfly(a, b), None), _butterfly_backward)


def _split(x: Array) -> tuple[Array, Array]:
    """Two bfloat16 parts whose sum is `x` to 16 bits."""
    # XLA may drop a round trip through astype, but never reduce_precision.
    high = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return high.astype(jnp.bfloat16), (x - high).astype(jnp.bfloat16)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _split_product(patches: Callable[..., Array], x: Array, b: Array) -> Array:
    """`patches(x) @ b` from three bfloat16 products that share one accumulator."""
    (x_high, x_low), (b_high, b_low) = _split(x), _split(b)
    return patches(x_high, x_low, x_high) @ jnp.vstack([b_high, b_high, b_low])


def _split_product_backward(
    patches: Callable[..., Array], saved: tuple[Array, Array], grad: Array
) -> tuple[Array, Array]:
    x, b = saved
    parts = jnp.matmul(patches(*_split(x)).T, grad, preferred_element_type=b.dtype)
    (x_grad,) = jax.vjp(patches, x)[1](grad.astype(x.dtype) @ b.T)
    return x_grad, parts[: len(b)] + parts[len(b) :]


_split_product.defvjp(
    lambda patches, x, b: (_split_product(patches, x, b), (x, b)), _split_product_backward
)
