"""Convolution of a one-channel input as a dense matrix product.

One input channel leaves matrix units idle. Here each row of the product is a block of time steps
with its context, and the kernel is repeated along a diagonal, once for each step in the block.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ascjax.ops import backend
from ascjax.ops.framing import frame, pad_last


def one_channel_convolver(
    kernel: Float[Array, "kh kw 1 out"], dtype: DTypeLike
) -> Callable[[Float[Array, "batch height width 1"]], Float[Array, "batch height width out"]]:
    """Expands the kernel once, and returns the function that applies it.

    The input keeps about float32's precision even when the output `dtype` is bfloat16: scenes
    span 80 dB between bands, and rounding them to 8 bits would bury the quiet ones.
    """
    rows, taps, _, outputs = kernel.shape
    block = 4 if taps < 16 else 16 if backend.on_cpu() else 64
    span = block + taps - 1
    shifted = [
        jnp.pad(kernel[:, :, 0], [(0, 0), (step, block - 1 - step), (0, 0)])
        for step in range(block)
    ]
    matrix = jnp.concatenate(shifted, axis=-1).reshape(rows * span, block * outputs)

    def apply(x: Array) -> Array:
        batch, height, width, _ = x.shape
        blocks = -(-width // block)
        padded = pad_last(jnp.pad(x[..., 0], [(0, 0), (rows // 2,) * 2, (0, 0)]), taps // 2, 0)
        frames = frame(padded, span, block, blocks)
        patches = jnp.concatenate([frames[:, i : i + height] for i in range(rows)], axis=-1)
        patches = patches.reshape(-1, rows * span)
        if dtype == jnp.bfloat16:
            y = _split_product(patches, matrix)
        else:
            y = jnp.matmul(patches, matrix, precision=lax.Precision.HIGHEST)
        return y.reshape(batch, height, blocks * block, outputs)[:, :, :width]

    return apply


def _split(x: Array) -> tuple[Array, Array]:
    """Two bfloat16 parts whose sum is `x` to 16 bits."""
    # XLA may drop a round trip through astype, but never reduce_precision.
    high = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return high.astype(jnp.bfloat16), (x - high).astype(jnp.bfloat16)


@jax.custom_vjp
def _split_product(a: Array, b: Array) -> Array:
    """`a @ b` from three bfloat16 products that share one accumulator."""
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    return jnp.hstack([a_high, a_low, a_high]) @ jnp.vstack([b_high, b_high, b_low])


def _split_product_backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    a, b = saved
    parts = jnp.matmul(jnp.hstack(_split(a)).T, grad, preferred_element_type=b.dtype)
    return grad.astype(a.dtype) @ b.T, parts[: len(b)] + parts[len(b) :]


_split_product.defvjp(lambda a, b: (_split_product(a, b), (a, b)), _split_product_backward)
