"""A table too large for one device, shared out over those of a host, from which any may read."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Shaped

from ascjax.machine.parallel import DEVICES, data_parallel

_PIECE_BYTES = 2**26


class ShardedRows:
    """Row `r` lives on device `r % devices`. Each host holds a whole table of its own.

    It is loaded a piece at a time, so neither the host nor a device ever holds a second copy.
    """

    def __init__(self, read: Callable[[np.ndarray], np.ndarray], count: int, devices: int) -> None:
        like, slots = read(np.zeros((), int)), -(-count // devices)
        empty = data_parallel(lambda _: jnp.zeros((slots, *like.shape), like.dtype), (0,), 0)
        self._shards, self._devices = empty(np.zeros(devices)), devices
        piece = min(slots, max(1, _PIECE_BYTES // (like.nbytes * devices)))
        for first in range(0, slots, piece):
            first = min(first, slots - piece)  # The last piece overlaps, so all have one shape.
            rows = (first + np.arange(piece)) * devices + np.arange(devices)[:, None]
            firsts = np.full(devices, first, np.int32)
            self._shards = _put(self._shards, read(rows.clip(max=count - 1)), firsts)
            jax.block_until_ready(self._shards)

    def take(self, rows: Int[np.ndarray, "devices *shape"]) -> Shaped[Array, "devices *shape row"]:
        """The rows that each device asks for, on that device."""
        every = np.broadcast_to(rows.astype(np.int32), (self._devices, *rows.shape))
        return _take(self._shards, every)


def _gathered(shard: Array, rows: Int[Array, "devices *shape"]) -> Any:
    """Each device sends every other one a candidate for each row, and keeps those of the owners."""
    devices = len(rows)
    candidates = shard[rows // devices]
    if devices == 1:
        return candidates[0]
    hosts = np.arange(DEVICES.count).reshape(-1, devices).tolist()
    received = lax.all_to_all(candidates, DEVICES.axis_name, 0, 0, axis_index_groups=hosts)
    owners = rows[lax.axis_index(DEVICES.axis_name) % devices] % devices
    return jnp.take_along_axis(received, owners[None, ..., None], axis=0)[0]


# Gathering is compiled separately from the train step, so a new data set does not recompile that.
_take = data_parallel(_gathered, (0, 0), 0)
_put = data_parallel(
    lambda shard, piece, first: lax.dynamic_update_slice_in_dim(shard, piece, first, 0),
    in_axes=(0, 0, 0),
    out_axes=0,
    donate=(0,),
)
