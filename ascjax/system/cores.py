"""How many cores this process may use, and how work divides over them."""

import contextlib
import math
import os
from pathlib import Path


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The cores that this process may run on, or its container's quota if that is smaller."""
    cores = os.process_cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # With no quota, the file says "max".
        quota, period = map(int, quota_file.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


THREADS = min(32, usable_cores())


def largest_divisor(count: int, most: int) -> int:
    """The largest number, up to `most`, that divides `count`."""
    return max((n for n in range(1, most + 1) if count % n == 0), default=1)
