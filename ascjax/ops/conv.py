"""Convolution over (batch, height, width, channels), padded by half the kernel on each side."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ascjax.cores import largest_divisor
from ascjax.machine import backend
from ascjax.ops import scheduling
from ascjax.ops.product import product

Pair = tuple[int, int]
Convolver = Callable[
    [Float[Array, "batch height width in"]], Float[Array, "batch height width out"]
]

# Narrow groups are merged into dense kernels this wide; XLA's grouped CPU kernels are far slower.
_GROUP_BLOCK = 32
_NARROW_GROUP = 8  # up to this width, merging wastes more than a plain loop does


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
    if kernel.shape[2] <= _NARROW_GROUP < x.shape[-1] // kernel.shape[2]:
        return _narrow(x, kernel, stride)
    return _blockwise(x, kernel, stride)


def plain_convolve(x: Array, kernel: Array, stride: Pair = (1, 1)) -> Array:
    """The definition, and the path that accelerators take."""
    padding = [(size // 2, size // 2) for size in kernel.shape[:2]]
    groups, precision = x.shape[-1] // kernel.shape[2], backend.product_precision(x.dtype)
    conv = functools.partial(_conv, feature_group_count=groups, precision=precision)
    if x.shape[1] == len(kernel) == 1:
        # With an axis of one, XLA misses cuDNN's weight gradient and transposes both operands.
        layout = ("NWC", "WIO", "NWC")
        return conv(x[:, 0], kernel[0], stride[1:], padding[1:], dimension_numbers=layout)[:, None]
    return conv(x, kernel, stride, padding)


_conv = functools.partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _narrow(x: Array, kernel: Array, stride: Pair) -> Array:
    """Many narrow groups as one sum of products, with a group in each lane of a vector."""
    (batch, height, width, channels), (rows, columns, per_group, _) = x.shape, kernel.shape

    def groups_last(x: Array) -> Array:
        return x.reshape(*x.shape[:3], channels // per_group, -1).swapaxes(3, 4)

    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (rows // 2,) * 2, (columns // 2,) * 2, (0, 0), (0, 0)])

    def total(x: Array, kernel: Array) -> Array:
        terms = [
            lax.slice(x, (0, i, j, c, 0), (batch, i + height, j + width, c + 1, x.shape[4]), steps)
            * kernel[i, j, c]
            for i, j, c in np.ndindex(rows, columns, per_group)
        ]
        return functools.reduce(jnp.add, terms)

    steps, x = (1, *stride, 1, 1), scheduling.unfused(lambda x: pad(groups_last(x)), x)
    y = scheduling.unfused(total, x, scheduling.unfused(groups_last, kernel))
    return y.swapaxes(3, 4).reshape(*y.shape[:3], -1)


def _narrow_backward(stride: Pair, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = saved
    x_grad, kernel_grad = jax.vjp(functools.partial(_blockwise, stride=stride), x, kernel)[1](grad)
    if stride == (1, 1):
        grouped = kernel[::-1, ::-1].reshape(*kernel.shape[:3], x.shape[3] // kernel.shape[2], -1)
        x_grad = _narrow(
            grad, grouped.swapaxes(2, 4).reshape(*kernel.shape[:2], -1, x.shape[3]), stride
        )
    return x_grad, kernel_grad


_narrow.defvjp(
    lambda x, kernel, stride: (_narrow(x, kernel, stride), (x, kernel)), _narrow_backward
)


def _blockwise(x: Array, kernel: Array, stride: Pair) -> Array:
    kernels = _block_diagonal(kernel, x.shape[-1] // kernel.shape[2])
    parts = jnp.moveaxis(x.reshape(*x.shape[:3], len(kernels), -1), 3, 0)
    parts, kernels = _without_stride(parts, kernels, stride)
    y = lax.map(lambda block: _valid(*block), (parts, kernels))
    return jnp.moveaxis(y, 0, 3).reshape(*y.shape[1:4], -1)


def _block_diagonal(kernel: Array, groups: int) -> Float[Array, "blocks kh kw in out"]:
    """Dense kernels that each serve a few neighbouring groups."""
    height, width, per_group, outputs = kernel.shape
    merged = largest_divisor(groups, _GROUP_BLOCK // per_group)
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
    rows, columns, inputs, _ = kernel.shape
    flipped, padding = kernel[::-1, ::-1].swapaxes(2, 3), [(rows - 1,) * 2, (columns - 1,) * 2]
    if inputs >= _GROUP_BLOCK:
        x_grad = _conv(grad, flipped, (1, 1), padding)
    else:  # so few outputs miss the fast kernel, so the rows of taps become outputs too
        wide = jnp.concatenate(list(flipped), axis=-1)[None]
        parts = jnp.split(_conv(grad, wide, (1, 1), padding), rows, axis=-1)
        x_grad = functools.reduce(jnp.add, [y[:, i : i + x.shape[1]] for i, y in enumerate(parts)])
    # The barriers keep XLA from folding the transposes back into the convolution's layout.
    images, filters = lax.optimization_barrier((x.swapaxes(0, 3), jnp.moveaxis(grad, 0, 2)))
    kernel_grad = lax.optimization_barrier(_conv(images, filters, (1, 1), "VALID"))
    return x_grad, jnp.moveaxis(kernel_grad, 0, 2)


_valid.defvjp(lambda x, kernel: (_valid(x, kernel), (x, kernel)), _valid_backward)
