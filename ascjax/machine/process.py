"""Settings that hold for the whole process, and cannot be taken back."""

import contextlib
import os

import jax

from ascjax.cores import THREADS
from ascjax.machine import memory

_MAX_CPU_DEVICES = 16


def tune_process() -> None:
    """Makes training on a CPU faster. Call it before anything else has used JAX.

    Each core becomes a device, which is faster than sharing every operation between the cores, and
    glibc is told to keep the memory that is freed. A device count that the user has set stays, and
    so does the allocator of an accelerator's host. The command line calls this by itself.
    """
    is_set = jax.config.values["jax_num_cpu_devices"] != -1
    if not is_set and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        with contextlib.suppress(RuntimeError):  # JAX has already started.
            jax.config.update("jax_num_cpu_devices", min(THREADS, _MAX_CPU_DEVICES))
    if jax.default_backend() == "cpu":
        memory.keep_freed_memory()
