"""Convolution with a kernel that is its own mirror image in half the work, as for sinc filters."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ascjax.ops import scheduling
from ascjax.ops.conv import Convolver
from ascjax.ops.framing import frame, pad_last
from ascjax.ops.product import product
from ascjax.ops.toeplitz import diagonals


def mirrored_convolver(kernel: Float[Array, "1 taps 1 out"], pool: int) -> Convolver:
    """Half the work, for a kernel that is its own mirror image and a width that `2 * pool` divides.

    A block is two pooling windows. Mirroring its input swaps them, so the input's even and odd
    parts give their sum and their difference. The second window comes out reversed, which neither
    pooling nor statistics can see. In this example, the plain result is 4, 8, 12 and 11.

    >>> layer = mirrored_convolver(jnp.array([1.0, 2.0, 1.0]).reshape(1, 3, 1, 1), pool=2)
    >>> layer(jnp.array([1.0, 2.0, 3.0, 4.0]).reshape(1, 1, 4, 1)).ravel().tolist()
    [4.0, 8.0, 11.0, 12.0]
    """
    _, taps, _, outputs = kernel.shape
    half = pool + taps // 2
    matrix = diagonals(kernel[:, :, 0], 2 * pool)[0, :, : pool * outputs] / 2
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
