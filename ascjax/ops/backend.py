"""Which backend a program is traced for, and the choices that follow from it."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import DTypeLike

from ascjax.data.workers import THREADS
from ascjax.errors import UserError
from ascjax.ops import memory

T = TypeVar("T")

# `with target("cuda"):` traces the accelerator path on any machine. It is part of jit's cache key.
target = jax.make_user_context(None)
PORTABLE = "portable"  # the target for exports: whole batches and plain convolutions

# The share of a device's memory that training audio may take; the step needs the rest.
_RESIDENT_SHARE = 0.4
_CACHED_VALUES = 2**19
_MAX_CPU_DEVICES = 16
_LONG_STEP_SECONDS = 0.2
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


def by_example(function: Callable[..., T], *batches: jax.Array, example_size: int = 0) -> T:
    """Applies a batched function that treats examples independently.

    A CPU takes one example at a time, so that intermediate values stay in its cache, or a few if
    `example_size`, the number of values in the largest of them, leaves room.
    """
    if not on_cpu():
        return function(*batches)
    count, most = len(batches[0]), _CACHED_VALUES // example_size if example_size else 1
    size = max((n for n in range(1, most + 1) if count % n == 0), default=1)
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


def inference_batch(segment_samples: int) -> int:
    """The one batch size, per device, that prediction compiles. A CPU gains nothing from more."""
    return 1 if on_cpu() else max(1, _INFERENCE_SAMPLES // segment_samples)


def fits_on_device(size: int) -> bool:
    """Whether to keep `size` bytes of audio on each device. A CPU reads the store in place."""
    memory: dict[str, Any] = jax.local_devices()[0].memory_stats() or {}
    return not on_cpu() and size < _RESIDENT_SHARE * memory.get("bytes_limit", 0)


def hardware(devices: int) -> str:
    return f"{devices * jax.process_count()} × {jax.devices()[0].device_kind}"


def prepare_process(cache_root: Path) -> None:
    """The process-wide settings that training wants."""
    cache_compilations(cache_root)
    memory.keep_freed_memory()
    use_every_core()


def steps_in_flight() -> int:
    """How far the host may run ahead. An accelerator must never wait for it.

    On a CPU, each queued step holds its memory, and queued collectives can deadlock the pool.
    """
    return 0 if on_cpu() else 2


def after_step(seconds: float) -> None:
    """Keeps a CPU run's memory near what one step needs. Short steps need too little to matter."""
    if on_cpu() and seconds > _LONG_STEP_SECONDS:
        memory.release_gaps()


def use_every_core() -> None:
    """Makes each CPU core a device, which is faster than sharing every operation between them.

    It leaves alone a device count that the user has set, or that JAX has already started with.
    """
    is_set = jax.config.values["jax_num_cpu_devices"] != -1
    if not is_set and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", min(THREADS, _MAX_CPU_DEVICES))


def devices_for(batch_size: int) -> int:
    """How many of this host's devices share a batch. Cores may idle, but accelerators may not."""
    hosts, local = jax.process_count(), jax.local_device_count()
    if on_cpu() and hosts == 1:
        return max(count for count in range(1, local + 1) if batch_size % count == 0)
    if batch_size % (total := hosts * local):
        raise UserError(
            f"A batch of {batch_size} does not divide over {total} devices. "
            f"Set --config.train.batch_size={-(-batch_size // total) * total}."
        )
    return local


def cache_compilations(cache_root: Path) -> None:
    """Keeps compiled programs between processes, unless the user has set a cache of their own."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_root / "compiled-programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def unfused(function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` as a kernel of its own.

    XLA's CPU backend otherwise fuses it with the reshapes around it, into one loop whose index
    arithmetic it cannot vectorise. It removes an optimisation barrier before it fuses.
    """
    if not on_cpu():
        return function(*arguments)
    return set_xla_metadata(jax.jit(function)(*arguments), inlineable="false")
