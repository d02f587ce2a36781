"""Dense convolution in about a quarter of the multiplications (Toom-Cook, or Winograd).

XLA's CPU products already run at the processor's peak, so only fewer of them can be faster. A tile
of the input and the kernel are evaluated at a few points, multiplied there, and interpolated back.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ascjax.ops.conv import Convolver
from ascjax.ops.product import product

# Evaluation points by kernel size, besides infinity. With these, float32 keeps five to six digits.
_POINTS = {
    1: [],
    3: [0, 2 / 3, -2 / 3, 3 / 2, -3 / 2],
    7: [0, 1, -1, 2 / 3, -2 / 3, 3 / 2, -3 / 2, 1 / 3, -1 / 3, 3, -3],
}


def has_transform(size: tuple[int, ...]) -> bool:
    """Whether this size has points here. Seven taps both ways would lose too many digits."""
    return set(size) <= _POINTS.keys() and 1 < math.prod(size) <= 9


def _tile(size: int) -> int:
    """The outputs that one tile gives."""
    return len(_POINTS[size]) + 2 - size


def _transforms(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The matrices that take the input to the points, the kernel to them, and them to outputs."""

    def evaluation(terms: int) -> np.ndarray:
        finite = np.vander(np.array(_POINTS[size], float), terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    tile = _tile(size)
    return np.linalg.inv(evaluation(tile + size - 1)).T, evaluation(size), evaluation(tile).T


def _times(matrix: np.ndarray, x: Array) -> Array:
    """`matrix @ x` along the first axis. Storing the transpose halves the gradient's time."""

    @jax.custom_vjp
    def apply(x: Array) -> Array:
        return matrix @ x

    apply.defvjp(lambda x: (matrix @ x, None), lambda _, grad: (matrix.T.copy() @ grad,))
    return apply(x.reshape(matrix.shape[1], -1))


def winograd_convolver(kernel: Float[Array, "kh kw in out"]) -> Convolver:
    """Transforms the kernel once, and returns the function that applies it at stride 1.

    For each tile, `y = A @ ((G @ kernel) * (B @ x))` with fixed matrices `A`, `G` and `B`. With
    three taps, four outputs take six multiplications for each pair of channels, and not twelve.

    >>> layer = winograd_convolver(jnp.ones((1, 3, 1, 1)))
    >>> layer(jnp.array([1.0, 2.0, 3.0, 4.0]).reshape(1, 1, 4, 1)).ravel().round().tolist()
    [3.0, 6.0, 9.0, 7.0]
    """
    size, (inputs, outputs) = kernel.shape[:2], kernel.shape[2:]
    down, across = map(_tile, size)
    from_input, from_kernel, to_output = (
        np.kron(*pair).astype(kernel.dtype) for pair in zip(*map(_transforms, size), strict=True)
    )
    filters = _times(from_kernel, kernel).reshape(-1, inputs, outputs)

    def apply(x: Array) -> Array:
        batch, height, width, _ = x.shape
        rows, columns = math.ceil(height / down), math.ceil(width / across)
        values = _times(from_input, _tiles(x, size)).reshape(len(filters), -1, inputs)
        y = _times(to_output, product(values, filters)).reshape(
            down, across, batch, rows, columns, outputs
        )
        y = y.transpose(2, 3, 0, 4, 1, 5).reshape(batch, rows * down, columns * across, outputs)
        return y[:, :height, :width]

    return apply


def _tiles(x: Array, size: tuple[int, ...]) -> Float[Array, "down across batch rows columns in"]:
    """Overlapping tiles. Each takes its context from the start of the next."""
    grid, padding = [], []
    for length, taps in zip(x.shape[1:3], size, strict=True):
        count = math.ceil(length / _tile(taps)) + (taps > 1)
        grid += [count, _tile(taps)]
        padding.append((taps // 2, count * _tile(taps) - length - taps // 2))
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)]).reshape(len(x), *grid, -1)
    x = x.transpose(2, 4, 0, 1, 3, 5)
    if size[1] > 1:
        x = jnp.concatenate([x[:, :, :, :, :-1], x[:, : size[1] - 1, :, :, 1:]], axis=1)
    if size[0] > 1:
        x = jnp.concatenate([x[:, :, :, :-1], x[: size[0] - 1, :, :, 1:]], axis=0)
    return x
