"""Keeps compiled programs between processes, in JAX's persistent cache."""

import contextlib
import os
from compression import zstd
from pathlib import Path

import jax


def cache_compilations(cache_root: Path) -> None:
    """Turns the cache on, unless the user has set one of their own or ours is read-only.

    Hosts compile some programs together, so one that found a program in its own cache would leave
    the others waiting. A run on several hosts therefore has none.
    """
    folder = cache_root / "compiled-programs"
    if not (jax.config.values["jax_compilation_cache_dir"] or jax.distributed.is_initialized()):
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            drop_damaged_programs(folder)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def drop_damaged_programs(folder: Path) -> None:
    """Removes the programs that a crash or a full disk has cut short.

    JAX would warn of such a file on every run, and never write it again. Only the files that have
    changed since the last check are read.
    """
    stamp = folder / ".checked"
    since = stamp.stat().st_ctime_ns if stamp.exists() else 0
    stamp.write_bytes(b"")
    for entry in os.scandir(folder):
        try:
            if entry.name.endswith("-cache") and entry.stat().st_ctime_ns >= since:
                zstd.decompress(Path(entry).read_bytes())
        except zstd.ZstdError, OSError:
            Path(entry).unlink(missing_ok=True)
