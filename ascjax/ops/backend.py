"""Which backend a program is traced for, and the choices that follow from it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import DTypeLike

T = TypeVar("T")

# `with target("cuda"):` traces the accelerator path on any machine. It is part of jit's cache key.
target = jax.make_user_context(None)
PORTABLE = "portable"  # the target for exports: whole batches and plain convolutions

_CACHED_VALUES = 2**19


def on_cpu() -> bool:
    return (target.value or jax.default_backend()) == "cpu"


def compute_dtype(precision: str) -> DTypeLike:
    """The type of activations for a `train.precision` setting."""
    mixed = precision == "mixed" or (precision == "auto" and not on_cpu())
    return jnp.bfloat16 if mixed else jnp.float32


def wide_dtype(dtype: DTypeLike) -> DTypeLike:
    """The type for sums and statistics: float32, or float64 where the input is."""
    return jnp.float64 if dtype == jnp.float64 else jnp.float32


def product_precision(dtype: DTypeLike) -> str | None:
    """Keeps float32 whole. By default a GPU rounds it to 11 bits in a product, and a TPU to 8."""
    return None if dtype == jnp.bfloat16 else "highest"


def largest_divisor(count: int, most: int) -> int:
    return max((n for n in range(1, most + 1) if count % n == 0), default=1)


def by_example(function: Callable[..., T], *batches: jax.Array, example_size: int = 0) -> T:
    """Applies a batched function that treats examples independently.

    A CPU takes one example at a time, so that intermediate values stay in its cache, or a few if
    `example_size`, the number of values in the largest of them, leaves room.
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
    change: Callable[[jax.Array, jax.Array], jax.Array],
    keys: jax.Array,
    batch: jax.Array,
) -> jax.Array:
    """`change(key, example)` for the chosen examples. A CPU skips the work for the others."""

    def one(example: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        return jax.lax.cond(example[0], change, lambda _, x: x, *example[1:])

    examples = chosen, keys, batch
    return jax.lax.map(one, examples) if on_cpu() else jax.vmap(one)(examples)


def unfused(function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` as a kernel of its own.

    XLA's CPU backend otherwise fuses it with the reshapes around it, into one loop whose index
    arithmetic it cannot vectorise. It removes an optimisation barrier before it fuses.
    """
    if not on_cpu():
        return function(*arguments)
    return set_xla_metadata(jax.jit(function)(*arguments), inlineable="false")


def together(results: T) -> T:
    """Has a GPU write `results` from one pass over their input, and not one pass for each user."""
    return results if on_cpu() else jax.lax.optimization_barrier(results)
