"""What the devices can hold, how many share a batch, and how far the host runs ahead of them."""

import math
import os
from collections.abc import Callable

import jax

from ascjax.errors import UserError
from ascjax.machine import memory
from ascjax.machine.backend import on_cpu
from ascjax.system.cores import THREADS, largest_divisor

# Training audio and a vmapped range test may each take this share of a device's memory.
_RESIDENT_SHARE, _VMAPPED_SHARE = 0.4, 0.4
# `fusion` predicts in 80 bytes a sample, so this leaves room for far larger networks.
_BYTES_PER_SAMPLE, _MOST_BATCH_SAMPLES, _SMALL_BATCH_SHARE = 5_000, 2**24, 8
_CPU_BATCH_SAMPLES, _MOST_CPU_BATCH = 2**20, 16


def inference_batches(segment_samples: int, is_light: bool) -> tuple[int, int]:
    """The segments that prediction runs at once while many wait, and then for the last few.

    An accelerator's batches grow with its memory, and it takes hardly longer over a small one than
    over one segment. On a CPU, only a light network gains from a batch, by making fewer calls.
    """
    if not on_cpu():
        samples = int(min(device_memory() / _BYTES_PER_SAMPLE, _MOST_BATCH_SAMPLES))
        size = max(1, samples // segment_samples)
        return size, -(-size // _SMALL_BATCH_SHARE)
    most = _MOST_CPU_BATCH if is_light else 1
    return max(1, min(most, _CPU_BATCH_SAMPLES // segment_samples)), 1


def inference_lanes() -> list[jax.Device]:
    """A device for each batch that prediction keeps running at once.

    A CPU runs a batch on each core, all with one device and so one compilation. An accelerator
    receives one batch while it works on another.
    """
    devices = jax.local_devices()
    return devices[:1] * THREADS if on_cpu() else 2 * devices


def sends_pcm() -> bool:
    """An accelerator receives stored audio in 16 bits. A CPU would only compile another program."""
    return not on_cpu()


def fits_on_devices(size: int, devices: int) -> bool:
    """Whether to share `size` bytes of audio out over the devices. A CPU reads it in place."""
    return not on_cpu() and size < _RESIDENT_SHARE * device_memory() * devices


def copies_that_fit(size: Callable[[], int]) -> int:
    """How many copies of a train step, of `size()` bytes each, to run as one vmapped program.

    A CPU runs one: vmap over weights makes convolutions grouped, which it does slowly.
    """
    return 1 if on_cpu() else max(1, int(_VMAPPED_SHARE * device_memory() / size()))


def device_memory() -> float:
    """The bytes that one accelerator has, or else the host's own, where the system tells."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    is_known = hasattr(os, "sysconf")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if is_known else math.inf


def hardware(devices: int) -> str:
    return f"{devices * jax.process_count()} × {jax.devices()[0].device_kind}"


def steps_per_dispatch(is_tiny: bool = False) -> int:
    """An accelerator's step, or a tiny one, can take less time than the host needs to launch it."""
    return 32 if is_tiny else 1 if on_cpu() else 8


def dispatches_in_flight() -> int:
    """How far the host may run ahead. An accelerator must never wait for it.

    On a CPU, each queued step holds its memory, and queued collectives can deadlock the pool.
    """
    return 0 if on_cpu() else 2


def after_step() -> None:
    """Keeps a CPU run's memory near what one step needs."""
    if on_cpu():
        memory.release_gaps()


def devices_for(batch_size: int, is_tiny: bool = False) -> int:
    """How many of this host's devices share a batch. Cores may idle, but accelerators may not.

    A step that `is_tiny` takes less time than devices need to agree on its gradient.
    """
    hosts, local = jax.process_count(), jax.local_device_count()
    if is_tiny and hosts == 1:
        return 1
    if on_cpu() and hosts == 1:
        return largest_divisor(batch_size, local)
    if batch_size % (total := hosts * local):
        raise UserError(
            f"A batch of {batch_size} does not divide over {total} devices. "
            f"Set --config.train.batch_size={-(-batch_size // total) * total}."
        )
    return local
