"""Keeps programs between processes: compiled ones in JAX's own cache, and traced ones beside it."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from compression import zstd
from pathlib import Path
from typing import Any

import flax
import jax
import numpy as np

from ascjax.system import files

_STAMP = ".checked"
# The source is read on import, so that this is the code that runs, even if it is edited later.
_SOURCE = hashlib.sha256(
    b"".join(x.read_bytes() for x in sorted(Path(__file__).parents[1].rglob("[!.]*.py")))
).hexdigest()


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
    stamp = folder / _STAMP
    since = stamp.stat().st_ctime_ns if stamp.exists() else 0
    stamp.write_bytes(b"")
    for entry in os.scandir(folder):
        try:
            if entry.name.endswith("-cache") and entry.stat().st_ctime_ns >= since:
                zstd.decompress(Path(entry).read_bytes())
        except zstd.ZstdError, OSError:
            Path(entry).unlink(missing_ok=True)


def remembered(
    key: str, count: int, traced: Callable[[], list[tuple[Any, ...]]]
) -> list[Callable[..., Any]]:
    """Some functions of ascjax's own, which an earlier process may have traced already.

    JAX finds a compiled program by its text, and so traces it first, which takes longer than
    classifying a short file. `traced` is called only if there is no such trace. It returns `count`
    tuples, each of a function and its example arguments.
    """
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not folder or not Path(folder, _STAMP).exists():  # The user's own cache is left to JAX.
        return [function for function, *_ in traced()]
    name = hashlib.sha256((key + _environment()).encode()).hexdigest()
    paths = [Path(folder, f"traced{index}-{name}-cache") for index in range(count)]
    with contextlib.suppress(OSError, zstd.ZstdError):
        contents = [bytearray(zstd.decompress(path.read_bytes())) for path in paths]
        return [jax.export.deserialize(content).call for content in contents]
    exported = [jax.export.export(jax.jit(function))(*inputs) for function, *inputs in traced()]
    with contextlib.suppress(OSError):  # The cache may be read-only.
        for path, program in zip(paths, exported, strict=True):
            files.write(path, zstd.compress(program.serialize()))
    return [program.call for program in exported]


def _environment() -> str:
    """All else that a trace depends on."""
    settings = [jax.config.values[f"jax_{x}"] for x in ("enable_x64", "default_matmul_precision")]
    versions = jax.__version__, flax.__version__, np.__version__
    return repr((_SOURCE, versions, jax.default_backend(), settings))
