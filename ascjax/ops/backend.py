"""Which backend a program is traced for, and the choices that follow from it."""

import ctypes
import functools
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

T = TypeVar("T")

# `with target("cuda"):` traces the accelerator path on any machine. It is part of jit's cache key.
target = jax.make_user_context(None)
PORTABLE = "portable"  # the target for exports: whole batches and plain convolutions

# The share of a device's memory that training audio may take; the step needs the rest.
_RESIDENT_SHARE = 0.4
_INFERENCE_SAMPLES = 64 * 48_000


def on_cpu() -> bool:
    return (target.value or jax.default_backend()) == "cpu"


def compute_dtype(precision: str) -> DTypeLike:
    """The type of activations for a `train.precision` setting."""
    mixed = precision == "mixed" or (precision == "auto" and not on_cpu())
    return jnp.bfloat16 if mixed else jnp.float32


def wide_dtype(dtype: DTypeLike) -> DTypeLike:
    """The type for sums and statistics: float32, or float64 where the input is."""
    return jnp.float64 if dtype == jnp.float64 else jnp.float32


def by_example(function: Callable[..., T], *batches: jax.Array) -> T:
    """Applies a batched function that treats examples independently.

    A CPU takes one example at a time, so that intermediate values stay in its cache.
    """
    if not on_cpu() or batches[0].shape[0] == 1:
        return function(*batches)
    results = jax.lax.map(lambda example: function(*example), [x[:, None] for x in batches])
    return jax.tree.map(lambda x: x[:, 0], results)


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


def inference_batch(segment_samples: int) -> int:
    """The one batch size, per device, that prediction compiles. A CPU gains nothing from more."""
    return 1 if on_cpu() else max(1, _INFERENCE_SAMPLES // segment_samples)


def fits_on_device(size: int) -> bool:
    """Whether to keep `size` bytes of audio on each device. A CPU reads the store in place."""
    memory: dict[str, Any] = jax.local_devices()[0].memory_stats() or {}
    return not on_cpu() and size < _RESIDENT_SHARE * memory.get("bytes_limit", 0)


def hardware() -> str:
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}"


def prepare_process(cache_root: Path) -> None:
    """The process-wide settings that training wants."""
    cache_compilations(cache_root)
    keep_freed_memory()


def cache_compilations(cache_root: Path) -> None:
    """Keeps compiled programs between processes, unless the user has set a cache of their own."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_root / "compiled-programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@functools.cache
def keep_freed_memory() -> None:
    """Stops glibc from unmapping a step's scratch memory, only to fault it in for the next."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # from malloc.h
        for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
