"""Timing a function that may return before its device has finished."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

from ascjax.machine import runtime


def timed(function: Callable[[], Any], seconds: float = 1.5) -> tuple[float, float]:
    """The median time of a call, and how much longer the first took."""
    first, median = _mean_seconds(function, 1), median_seconds(function, seconds)
    return median, max(0.0, first - median)


def median_seconds(function: Callable[[], Any], seconds: float = 1.5) -> float:
    """The median time of a call that has run before, from up to 9 timings of `seconds` in all."""
    if (once := _mean_seconds(function, 1)) > 3:
        return once  # So long a call has averaged out the machine's noise by itself.
    if once > 0.3:
        return statistics.median([once, _mean_seconds(function, 1), _mean_seconds(function, 1)])
    calls = max(1, round(seconds / 9 / once))
    return statistics.median(_mean_seconds(function, calls) for _ in range(9))


def _mean_seconds(function: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = function()
        if not runtime.dispatches_in_flight():
            jax.block_until_ready(result)
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls
