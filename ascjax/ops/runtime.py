"""How this process uses its machine: devices, memory, caches, and how far the host runs ahead."""

import contextlib
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ascjax.data.workers import THREADS
from ascjax.errors import UserError
from ascjax.ops import memory
from ascjax.ops.backend import largest_divisor, on_cpu
from ascjax.ops.program_cache import cache_compilations

# The share of a device's memory that training audio may take; the step needs the rest.
_RESIDENT_SHARE = 0.4
_MAX_CPU_DEVICES = 16
_INFERENCE_SAMPLES = 64 * 48_000
_SAMPLES_PER_THREAD = 2**18


def inference_batch(segment_samples: int) -> int:
    """The one batch size, per device, that prediction compiles. A CPU gains nothing from more."""
    return 1 if on_cpu() else max(1, _INFERENCE_SAMPLES // segment_samples)


def fits_on_device(size: int) -> bool:
    """Whether to keep `size` bytes of audio on each device. A CPU reads the store in place."""
    return not on_cpu() and size < _RESIDENT_SHARE * device_memory()


def device_memory() -> float:
    """The bytes that one accelerator has, or else the host's own, where the system tells."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    is_known = hasattr(os, "sysconf")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if is_known else math.inf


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
    return 0 if on_cpu() else 8


def after_step() -> None:
    """Keeps a CPU run's memory near what one step needs."""
    if on_cpu():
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
        return largest_divisor(batch_size, local)
    if batch_size % (total := hosts * local):
        raise UserError(
            f"A batch of {batch_size} does not divide over {total} devices. "
            f"Set --config.train.batch_size={-(-batch_size // total) * total}."
        )
    return local


def across_cores(function: Callable[[Any], jax.Array], clips: Any) -> jax.Array:
    """Applies a jitted function to clips that it treats independently, on every core of a CPU.

    One program runs mostly on one core. Under a transformation, the caller shares out the work.
    """
    is_concrete = isinstance(clips, np.ndarray | jax.Array) and not isinstance(
        clips, jax.core.Tracer
    )
    # Other types would need JAX's settings, such as 64-bit mode, which do not reach new threads.
    if not (on_cpu() and is_concrete and clips.ndim > 1 and clips.dtype == np.float32):
        return function(clips)
    if (count := min(THREADS, len(clips), clips.size // _SAMPLES_PER_THREAD)) < 2:
        return function(clips)
    with ThreadPoolExecutor(count) as pool:
        parts = np.array_split(np.asarray(clips), count)
        return jnp.concatenate(list(pool.map(lambda x: function(x).block_until_ready(), parts)))
