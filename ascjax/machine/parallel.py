"""Data parallelism: the one call to `pmap`, and what a step needs to see the global batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray, Shaped


@dataclass(frozen=True)
class Shard:
    """One device's part of the global batch. With no axis name, it is the whole batch."""

    axis_name: str | None = None

    @property
    def count(self) -> int:
        return lax.axis_size(self.axis_name) if self.axis_name else 1

    def mean[T](self, tree: T) -> T:
        """The mean over devices."""
        return lax.pmean(tree, self.axis_name) if self.axis_name else tree

    def gather(self, x: Shaped[Array, "local *rest"]) -> Shaped[Array, "global *rest"]:
        return lax.all_gather(x, self.axis_name, tiled=True) if self.count > 1 else x

    def positions(self, size: int) -> Int[Array, " size"]:
        """Where this device's `size` examples stand in the global batch."""
        first = lax.axis_index(self.axis_name) * size if self.axis_name else 0
        return first + jnp.arange(size, dtype=jnp.int32)

    def keys(self, key: PRNGKeyArray, size: int) -> PRNGKeyArray:
        """A key per example, the same however many devices share the batch."""
        return jax.vmap(jax.random.fold_in, (None, 0))(key, self.positions(size))

    def partners(self, key: PRNGKeyArray, x: Shaped[Array, "local *rest"]) -> Array:
        """Each example's partner under a random permutation of the global batch."""
        order = jax.random.permutation(key, len(x) * self.count)
        return self.gather(x)[order[self.positions(len(x))]]


WHOLE, DEVICES = Shard(), Shard("batch")


def data_parallel(
    function: Callable[..., Any],
    in_axes: Sequence[int | None],
    out_axes: int | None = None,
    donate: Sequence[int] = (),
) -> Any:
    """Compiles `function` for every device. Axis 0 is split over them; None is replicated."""
    return jax.pmap(
        function,
        DEVICES.axis_name,
        in_axes=tuple(in_axes),
        out_axes=out_axes,
        donate_argnums=tuple(donate),
    )


def replicate[T](tree: T, devices: int) -> T:
    """Copies host arrays to local devices, once, in the form that `data_parallel` returns."""
    return _identity(tree, np.zeros(devices, np.float32))


_identity = data_parallel(lambda tree, _: tree, (None, 0))


def host_part(
    batch: Shaped[np.ndarray, " global"], devices: int
) -> Shaped[np.ndarray, "devices n"]:
    """This host's share of a global batch, with a row for each of its devices."""
    return batch.reshape(jax.process_count(), devices, -1)[jax.process_index()]
