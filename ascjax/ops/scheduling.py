"""How a backend should go through a batch. These change the speed, and not the result."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from ascjax.machine.backend import is_plain, on_cpu
from ascjax.system.cores import THREADS, largest_divisor

_CACHED_VALUES = 2**19
_SAMPLES_PER_THREAD = 2**18


def by_example[T](function: Callable[..., T], *batches: jax.Array, example_size: int = 0) -> T:
    """`function(*batches)`, for a function that treats the examples of a batch independently.

    A CPU takes one example at a time, so that intermediate values stay in its cache. It takes a
    few if `example_size`, the number of values in the largest of those, leaves room.

    >>> by_example(lambda x: x.sum(axis=1), jnp.ones((3, 2))).tolist()
    [2.0, 2.0, 2.0]
    """
    if not on_cpu():
        return function(*batches)
    count, most = len(batches[0]), _CACHED_VALUES // example_size if example_size else 1
    size = largest_divisor(count, most)
    if size == count:
        return function(*batches)
    chunks = [x.reshape(-1, size, *x.shape[1:]) for x in batches]
    results = jax.lax.map(lambda chunk: function(*chunk), chunks)
    return jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), results)


def where_chosen(
    chosen: jax.Array,
    chance: float,
    change: Callable[[jax.Array, jax.Array], jax.Array],
    keys: jax.Array,
    batch: jax.Array,
) -> jax.Array:
    """`change(key, example)` for the examples that were `chosen` with this `chance`.

    A CPU skips the others. An accelerator's shapes are fixed, so it works on as many examples as
    are ever chosen, but for one batch in a million, in which the last few stay as they are.
    """

    def one(example: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        return jax.lax.cond(example[0], change, lambda _, x: x, *example[1:])

    if on_cpu():
        return jax.lax.map(one, (chosen, keys, batch))
    from scipy.special import bdtrc  # This is the binomial distribution's upper tail.

    most = max(1, np.count_nonzero(bdtrc(np.arange(len(batch)), len(batch), chance) > 1e-6))
    if most == len(batch):
        return jax.vmap(one)((chosen, keys, batch))
    rows = jnp.argsort(~chosen, stable=True)[:most]
    changed = jax.vmap(one)((chosen[rows], keys[rows], batch[rows]))
    return batch.at[rows].set(changed, unique_indices=True)


def unfused[T](function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` as a kernel of its own.

    XLA's CPU backend otherwise fuses it with the reshapes around it, into one loop whose index
    arithmetic it cannot vectorise. An optimisation barrier is no help: it is removed before fusion.
    """
    if not on_cpu():
        return function(*arguments)
    return set_xla_metadata(jax.jit(function)(*arguments), inlineable="false")


def in_one_pass[T](results: T) -> T:
    """Has a GPU write `results` from one pass over their input, and not one pass for each user."""
    return results if on_cpu() or is_plain() else jax.lax.optimization_barrier(results)


def across_cores(function: Callable[[Any], jax.Array], clips: Any) -> jax.Array:
    """Applies a jitted function to clips that it treats independently, on every core of a CPU.

    One program runs mostly on one core. Under a transformation, the caller shares out the work.
    """
    is_concrete = isinstance(clips, np.ndarray | jax.Array) and not isinstance(
        clips, jax.core.Tracer
    )
    # Other types would need JAX's settings, such as 64-bit mode, which do not reach new threads.
    if not (is_concrete and on_cpu() and clips.ndim > 1 and clips.dtype == np.float32):
        return function(clips)
    if (count := min(THREADS, len(clips), clips.size // _SAMPLES_PER_THREAD)) < 2:
        return function(clips)
    with ThreadPoolExecutor(count) as pool:
        parts = np.array_split(np.asarray(clips), count)
        return jnp.concatenate(list(pool.map(lambda x: function(x).block_until_ready(), parts)))
