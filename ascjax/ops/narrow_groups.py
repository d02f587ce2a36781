"""Convolution in many groups of a few channels on a CPU, with a group in each lane of a vector.

Such groups are too small for a matrix product. But all of them do the same arithmetic, so with the
groups on the last axis, `y[i, j, o, g]` is the sum over `a`, `b` and `c` of
`x[i + a, j + b, c, g] * kernel[a, b, c, o, g]`, and each term is one product of whole vectors.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ascjax.ops import scheduling
from ascjax.ops.blockwise import Pair, blockwise_convolve


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def narrow_convolve(x: Array, kernel: Array, stride: Pair) -> Array:
    """`convolve`. Here each of two channels is a group, and is summed with its neighbours in time:

    >>> x = jnp.array([[1.0, 10.0], [2.0, 20.0], [3.0, 30.0]]).reshape(1, 1, 3, 2)
    >>> narrow_convolve(x, jnp.ones((1, 3, 1, 2)), (1, 1)).squeeze().tolist()
    [[3.0, 30.0], [6.0, 60.0], [5.0, 50.0]]
    """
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
    x_grad, kernel_grad = jax.vjp(functools.partial(blockwise_convolve, stride=stride), x, kernel)[
        1
    ](grad)
    if stride == (1, 1):
        grouped = kernel[::-1, ::-1].reshape(*kernel.shape[:3], x.shape[3] // kernel.shape[2], -1)
        x_grad = narrow_convolve(
            grad, grouped.swapaxes(2, 4).reshape(*kernel.shape[:2], -1, x.shape[3]), stride
        )
    return x_grad, kernel_grad


narrow_convolve.defvjp(
    lambda x, kernel, stride: (narrow_convolve(x, kernel, stride), (x, kernel)), _narrow_backward
)
