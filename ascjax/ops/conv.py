"""Convolution over (batch, height, width, channels), padded by half the kernel on each side."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ascjax.ops import backend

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
    per_group, outputs = kernel.shape[2:]
    if per_group == x.shape[-1]:
        if kernel.shape[:2] == (1, 1):
            return x[:, :: stride[0], :: stride[1]] @ kernel[0, 0]
        return _dense(x, kernel, stride)
    if per_group == 1 and outputs == x.shape[-1]:
        return _depthwise(x, kernel, stride)
    return _grouped(x, kernel, stride)


def plain_convolve(x: Array, kernel: Array, stride: Pair = (1, 1)) -> Array:
    """The definition, and the path that accelerators take."""
    padding = [(size // 2, size // 2) for size in kernel.shape[:2]]
    return _conv(x, kernel, stride, padding, feature_group_count=x.shape[-1] // kernel.shape[2])


_conv = functools.partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _dense(x: Array, kernel: Array, stride: Pair) -> Array:
    return plain_convolve(x, kernel, stride)


def _dense_backward(stride: Pair, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    """Both gradients as channels-last convolutions, the one layout that is fast inside a loop."""
    x, kernel = saved
    grad = _undo_stride(grad, x.shape, stride)
    x_grad = plain_convolve(grad, kernel[::-1, ::-1].swapaxes(2, 3))
    padding = [(size // 2, size // 2) for size in kernel.shape[:2]]
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    # The barrier keeps XLA from folding the transposes back into the convolution's layout.
    images, filters = lax.optimization_barrier((x.swapaxes(0, 3), jnp.moveaxis(grad, 0, 2)))
    kernel_grad = lax.optimization_barrier(_conv(images, filters, (1, 1), "VALID"))
    return x_grad, jnp.moveaxis(kernel_grad, 0, 2)


_dense.defvjp(lambda x, kernel, stride: (_dense(x, kernel, stride), (x, kernel)), _dense_backward)


def _undo_stride(grad: Array, shape: tuple[int, ...], stride: Pair) -> Array:
    """Spreads a strided output's gradient over the input's grid, with zeros between."""
    gaps = [(0, (size - 1) % step, step - 1) for size, step in zip(shape[1:3], stride, strict=True)]
    return lax.pad(grad, jnp.zeros((), grad.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])


def _taps(x: Array, size: tuple[int, ...], stride: Pair) -> list[Array]:
    """The view of `x` that each position of the kernel multiplies."""
    _, height, width, _ = x.shape
    x = jnp.pad(x, [(0, 0), (size[0] // 2,) * 2, (size[1] // 2,) * 2, (0, 0)])
    return [
        lax.slice(x, (0, i, j, 0), (len(x), i + height, j + width, x.shape[3]), (1, *stride, 1))
        for i, j in itertools.product(range(size[0]), range(size[1]))
    ]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _depthwise(x: Array, kernel: Array, stride: Pair) -> Array:
    weights = kernel.reshape(-1, x.shape[-1])
    products = [tap * weights[i] for i, tap in enumerate(_taps(x, kernel.shape, stride))]
    return functools.reduce(jnp.add, products)


def _depthwise_backward(
    stride: Pair, saved: tuple[Array, Array], grad: Array
) -> tuple[Array, Array]:
    x, kernel = saved
    x_grad = _depthwise(_undo_stride(grad, x.shape, stride), kernel[::-1, ::-1], (1, 1))
    sums = [(tap * grad).sum((0, 1, 2)) for tap in _taps(x, kernel.shape, stride)]
    return x_grad, jnp.stack(sums).reshape(kernel.shape)


_depthwise.defvjp(
    lambda x, kernel, stride: (_depthwise(x, kernel, stride), (x, kernel)), _depthwise_backward
)


def _grouped(x: Array, kernel: Array, stride: Pair) -> Array:
    """Runs a few groups at a time as one dense convolution with a block-diagonal kernel."""
    height, width, per_group, outputs = kernel.shape
    groups = x.shape[-1] // per_group
    merged = max(n for n in range(1, max(1, _GROUP_BLOCK // per_group) + 1) if groups % n == 0)
    blocks = groups // merged
    kernel = kernel.reshape(height, width, per_group, blocks, merged, outputs // groups)
    kernels = jnp.einsum("hwibgo,fg->bhwfigo", kernel, jnp.eye(merged, dtype=kernel.dtype))
    kernels = kernels.reshape(blocks, height, width, merged * per_group, outputs // blocks)
    parts = jnp.moveaxis(x.reshape(*x.shape[:3], blocks, -1), 3, 0)
    y = lax.map(lambda block: _dense(*block, stride), (parts, kernels))
    return jnp.moveaxis(y, 0, 3).reshape(*y.shape[1:4], outputs)
