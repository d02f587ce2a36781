"""Grouped and strided convolution on a CPU, as a few dense ones of stride 1.

XLA's CPU backend has one fast convolution: dense, channels last, and with some tens of channels.
So neighbouring groups are merged into a block whose kernel is zero off its diagonal, and a stride
of `s` becomes `s` times the channels, one set for each phase.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ascjax.system.cores import largest_divisor

Pair = tuple[int, int]

_GROUP_BLOCK = 32  # Groups are merged until they have this many channels.

channels_last = functools.partial(
    lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC")
)


def blockwise_convolve(x: Array, kernel: Array, stride: Pair) -> Array:
    """`convolve`. Two groups of one channel, with weights 2 and 3, become the matrix diag(2, 3):

    >>> kernel = jnp.array([2.0, 3.0]).reshape(1, 1, 1, 2)
    >>> _block_diagonal(kernel, groups=2).squeeze().tolist()
    [[2.0, 0.0], [0.0, 3.0]]
    >>> blockwise_convolve(jnp.ones((1, 1, 3, 2)), kernel, stride=(1, 2)).squeeze().tolist()
    [[2.0, 3.0], [2.0, 3.0]]
    """
    kernels = _block_diagonal(kernel, x.shape[-1] // kernel.shape[2])
    parts = jnp.moveaxis(x.reshape(*x.shape[:3], len(kernels), -1), 3, 0)
    parts, kernels = _without_stride(parts, kernels, stride)
    y = lax.map(lambda block: _valid(*block), (parts, kernels))
    return jnp.moveaxis(y, 0, 3).reshape(*y.shape[1:4], -1)


def _block_diagonal(kernel: Array, groups: int) -> Float[Array, "blocks kh kw in out"]:
    """Dense kernels that each serve a few neighbouring groups."""
    height, width, per_group, outputs = kernel.shape
    merged = largest_divisor(groups, _GROUP_BLOCK // per_group)
    owner = np.arange(outputs) // (outputs // groups) % merged
    wide = kernel[:, :, None] * np.eye(merged, dtype=kernel.dtype)[:, None, owner]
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
    return channels_last(x, kernel, (1, 1), "VALID")


def _valid_backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    """Both gradients as channels-last convolutions, the one layout that is fast inside a loop."""
    x, kernel = saved
    rows, columns, inputs, _ = kernel.shape
    flipped, padding = kernel[::-1, ::-1].swapaxes(2, 3), [(rows - 1,) * 2, (columns - 1,) * 2]
    if inputs >= _GROUP_BLOCK:
        x_grad = channels_last(grad, flipped, (1, 1), padding)
    else:  # So few outputs would miss the fast kernel, so the rows of taps become outputs too.
        wide = jnp.concatenate(list(flipped), axis=-1)[None]
        parts = jnp.split(channels_last(grad, wide, (1, 1), padding), rows, axis=-1)
        x_grad = functools.reduce(jnp.add, [y[:, i : i + x.shape[1]] for i, y in enumerate(parts)])
    # The barriers keep XLA from folding the transposes back into the convolution's layout.
    images, filters = lax.optimization_barrier((x.swapaxes(0, 3), jnp.moveaxis(grad, 0, 2)))
    kernel_grad = lax.optimization_barrier(channels_last(images, filters, (1, 1), "VALID"))
    return x_grad, jnp.moveaxis(kernel_grad, 0, 2)


_valid.defvjp(lambda x, kernel: (_valid(x, kernel), (x, kernel)), _valid_backward)
