"""Settings that hold for the whole process, and cannot be taken back."""

import contextlib
import importlib.metadata
import importlib.util
import os

import jax

from ascjax.machine import memory
from ascjax.system.cores import THREADS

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
    # The allocator is best set before JAX starts its threads, so JAX is asked only if it must be.
    if not _may_have_accelerator() or jax.default_backend() == "cpu":
        memory.keep_freed_memory()


def _may_have_accelerator() -> bool:
    if jax.config.values["jax_platforms"] == "cpu":
        return False
    has_plugin = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    return has_plugin or bool(importlib.metadata.entry_points(group="jax_plugins"))
