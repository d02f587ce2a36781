"""Cutting signals into overlapping frames."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ascjax.machine import backend

_MAX_SLICES = 64


def pad_last(x: Array, before: int, after: int) -> Array:
    """Pads the last axis with zeros; a negative amount cuts it."""
    widths = [(0, 0, 0)] * (x.ndim - 1) + [(before, after, 0)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), widths)


def reflect(x: Float[Array, "*batch n"], before: int, after: int) -> Float[Array, "*batch m"]:
    """Mirrors the last axis at both ends, as many times as it takes."""
    if max(before, after) >= x.shape[-1]:
        return x[..., np.pad(np.arange(x.shape[-1]), (before, after), mode="reflect")]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)], mode="reflect")


def frame(
    x: Float[Array, "*batch samples"], length: int, hop: int, count: int
) -> Float[Array, "*batch count length"]:
    """`count` frames, `hop` apart, from the start of `x`. Zeros follow its end.

    >>> frame(jnp.arange(1, 6), length=3, hop=2, count=3).tolist()
    [[1, 2, 3], [3, 4, 5], [5, 0, 0]]
    """
    return jnp.concatenate(frame_pieces(x, length, hop, count), axis=-1)


def whole_frames(
    x: Float[Array, "*batch samples"], length: int, hop: int
) -> Float[Array, "*batch count length"]:
    """The frames that lie inside `x`. A CPU copies long ones fastest one by one."""
    count = 1 + (x.shape[-1] - length) // hop
    if not backend.on_cpu() or length <= 2 * hop:
        return frame(x, length, hop, count)

    def at(start: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(x, start, length, -1, allow_negative_indices=False)

    return jax.vmap(at, out_axes=-2)(hop * jnp.arange(count))


def frame_pieces(x: Array, length: int, hop: int, count: int) -> list[Array]:
    """`frame` before its pieces are joined, for a caller that joins more and would copy twice."""
    slices = -(-length // hop)
    x = pad_last(x, 0, (count + slices - 1) * hop - x.shape[-1])
    if slices > _MAX_SLICES:
        return [x[..., hop * jnp.arange(count)[:, None] + jnp.arange(length)]]
    # Shifted views of whole hops are plain copies, where a gather would index every sample.
    hops = x.reshape(*x.shape[:-1], count + slices - 1, hop)
    return [hops[..., i : i + count, : min(hop, length - i * hop)] for i in range(slices)]
