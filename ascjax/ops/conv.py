"""Convolution over (batch, height, width, channels), padded by half the kernel on each side."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ascjax.ops import backend
from ascjax.ops.product import product

Pair = tuple[int, int]

# Narrow groups are merged into dense kernels this wide; XLA's grouped CPU kernels are far slower.
_GROUP_BLOCK = 32


def convolve(
    x: Float[Array, "batch height width in"],
    kernel: Float[Array, "kh kw in_per_group out"],
    stride: Pair = (1, 1),
) -> Float[Array, "batch new_height new_width out"]:
    """Cross-correlation with an odd-sized kernel. Its shape sets the number of groups."""
    if not backend.on_cpu():
        return plain_convolve(x, kernel, stride)
    if kernel.shape[:3] == (1, 1, x.shape[-1]):
        x = lax.slice(x, (0, 0, 0, 0), x.shape, (1, *stride, 1))
        return product(x.reshape(-1, x.shape[-1]), kernel[0, 0]).reshape(*x.shape[:3], -1)
    kernels = _block_diagonal(kernel, x.shape[-1] // kernel.shape[2])
    parts = jnp.moveaxis(x.reshape(*x.shape[:3], len(kernels), -1), 3, 0)
    parts, kernels = _without_stride(parts, kernels, stride)
    y = lax.map(lambda block: _valid(*block), (parts, kernels))
    return jnp.moveaxis(y, 0, 3).reshape(*y.shape[1:4], -1)


def plain_convolve(x: Array, kernel: Array, stride: Pair = (1, 1)) -> Array:
    """The definition, and the path that accelerators take."""
    padding = [(size // 2, size // 2) for size in kernel.shape[:2]]
    return _conv(x, kernel, stride, padding, feature_group_count=x.shape[-1] // kernel.shape[2])


_conv = functools.partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _block_diagonal(kernel: Array, groups: int) -> Float[Array, "blocks kh kw in out"]:
    """Dense kernels that each serve a few neighbouring groups."""
    height, width, per_group, outputs = kernel.shape
    merged = max(n for n in range(1, max(1, _GROUP_BLOCK // per_group) + 1) if groups % n == 0)
    # Masks, because XLA in JAX 0.10 can crash on the gradient of a product with an identity.
    owner = np.arange(outputs) // (outputs // groups) % merged
    rows = [jnp.where(owner == group, kernel, 0) for group in range(merged)]
    wide = jnp.concatenate(rows, axis=2)
    return jnp.moveaxis(wide.reshape(height, width, merged * per_group, groups // merged, -1), 3, 0)


def _without_stride(parts: Array, kernels: Array, stride: Pair) -> tuple[Array, Array]:
    """Pads the input, and moves the phases of the stride into the channels of both operands."""
    (blocks, batch, *size, _), taps = parts.shape, kernels.shape[1:3]
    reach = [math.ceil(n / step) for n, step in zip(taps, stride, strict=True)]
    grid = [math.ceil(n / step) + r - 1 for n, step, r in zip(size, stride, reach, strict=True)]

    def fold(x: Array, cells: list[int], before: list[int]) -> Array:
        """(lead, height, width, rest) to (lead, cells down, cells across, phases × rest)."""
        spans = zip(cells, stride, x.shape[1:3], before, strict=True)
        widths = [(first, count * step - n - first, 0) for count, step, n, first in spans]
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *widths, (0, 0, 0)])
        x = x.reshape(len(x), cells[0], stride[0], cells[1], -1).swapaxes(2, 3)
        return x.reshape(len(x), *cells, -1)

    parts = fold(parts.reshape(blocks * batch, *size, -1), grid, [n // 2 for n in taps])
    folded = fold(kernels.reshape(blocks, *taps, -1), reach, [0, 0])
    outputs = kernels.shape[-1]
    return parts.reshape(blocks, batch, *grid, -1), folded.reshape(blocks, *reach, -1, outputs)


@jax.custom_vjp
def _valid(x: Array, kernel: Array) -> Array:
    return _conv(x, kernel, (1, 1), "VALID")


def _valid_backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    """Both gradients as channels-last convolutions, the one layout that is fast inside a loop."""
    x, kernel = saved
    padding = [(size - 1, size - 1) for size in kernel.shape[:2]]
    x_grad = _conv(grad, kernel[::-1, ::-1].swapaxes(2, 3), (1, 1), padding)
    # The barriers keep XLA from folding the transposes back into the convolution's layout.
    images, filters = lax.optimization_barrier((x.swapaxes(0, 3), jnp.moveaxis(grad, 0, 2)))
    kernel_grad = lax.optimization_barrier(_conv(images, filters, (1, 1), "VALID"))
    return x_grad, jnp.moveaxis(kernel_grad, 0, 2)


_valid.defvjp(lambda x, kernel: (_valid(x, kernel), (x, kernel)), _valid_backward)
