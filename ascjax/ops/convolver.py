"""Picks the fastest form of a stride-1 convolution whose output is about to be pooled."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ascjax.machine import backend
from ascjax.ops.conv import Convolver, convolve, plain_convolve
from ascjax.ops.mirrored import mirrored_convolver
from ascjax.ops.toeplitz import thin_convolver
from ascjax.ops.winograd import has_transform, winograd_convolver


def convolver(
    kernel: Float[Array, "kh kw in out"], dtype: DTypeLike, width: int, mirrored_pool: int = 0
) -> Convolver:
    """Prepares `kernel` once, for inputs of that `width`.

    A caller whose kernel is its own mirror image gives its pooling size as `mirrored_pool`, and
    may then get the outputs of a pooling window in any order.
    """
    if backend.is_plain():
        return lambda x: plain_convolve(x, kernel)
    if kernel.shape[2] <= 2:
        folds = mirrored_pool and width % (2 * mirrored_pool) == 0
        if folds and backend.on_cpu() and dtype != jnp.bfloat16:
            return mirrored_convolver(kernel, mirrored_pool)
        return thin_convolver(kernel, dtype)
    if backend.on_cpu() and has_transform(kernel.shape[:2]):
        apply = winograd_convolver(kernel)  # It would use up the digits of bfloat16.
        return lambda x: apply(x.astype(kernel.dtype)).astype(dtype)
    return lambda x: convolve(x.astype(dtype), kernel.astype(dtype))
