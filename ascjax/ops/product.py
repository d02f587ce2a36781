"""A matrix product whose weight gradient stays on XLA's fast CPU kernels."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ascjax.ops import scheduling


@jax.custom_vjp
def product(
    x: Float[Array, "*stack rows in"], weights: Float[Array, "*stack in out"]
) -> Float[Array, "*stack rows out"]:
    """`x @ weights`, with no rounding of the operands on any backend.

    The weights' gradient is `x.T @ grad`, as ever, but with the transpose made beforehand.

    >>> jax.grad(lambda w: product(jnp.array([[1.0, 2.0]]), w).sum())(jnp.ones((2, 1))).tolist()
    [[1.0], [2.0]]
    """
    return jnp.matmul(x, weights, precision="highest")


def _backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    """A product with a transposed left side takes a slower kernel, whose threads fight over malloc.

    Transposing the narrower operand beforehand costs less.
    """
    x, weights = saved
    if x.shape[-1] <= grad.shape[-1]:
        weights_grad = product(scheduling.unfused(jnp.matrix_transpose, x), grad)
    else:
        flipped = product(scheduling.unfused(jnp.matrix_transpose, grad), x)
        weights_grad = scheduling.unfused(jnp.matrix_transpose, flipped)
    return product(grad, weights.mT), weights_grad


product.defvjp(lambda x, weights: (product(x, weights), (x, weights)), _backward)
