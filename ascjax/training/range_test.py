"""The fusion report's learning-rate range test, with sweeps vmapped a chunk at a time."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ascjax import progress
from ascjax.config import Config
from ascjax.data.loader import Order
from ascjax.errors import UserError
from ascjax.ops import runtime
from ascjax.ops.parallel import replicate
from ascjax.training.feed import Feed
from ascjax.training.step import Batch, Constants, State, programs

_DIVISOR = 10


@dataclass(frozen=True)
class RangeResult:
    """Each sweep's losses over `rates`, which end where the loss stops being finite."""

    peak_rate: float
    rates: list[float]
    losses: list[list[float]]


def peak_rate(rates: np.ndarray, losses: list[list[float]]) -> float:
    """A tenth of the median, over sweeps, of the rate at the lowest loss."""
    if not all(losses):
        raise UserError("The range test's first loss is not finite. Check the initial weights.")
    return float(np.median([rates[np.argmin(sweep)] for sweep in losses])) / _DIVISOR


def run_range_test(
    config: Config, start: State, feed: Feed, responses: np.ndarray | None
) -> RangeResult:
    """Sweeps from the state `start` over fresh batches of `feed`'s examples."""
    settings, size = config.range_test, config.train.batch_size
    compiled = programs(config, feed.examples.classes)
    count = len(feed.examples.segments)
    chunk = min(settings.chunk_size, settings.sweeps)
    rates = np.geomspace(settings.min_rate, settings.max_rate, settings.steps, dtype=np.float32)

    # The constants go to the devices once. Only the rate and the sweep's number change.
    fixed = Constants(np.int32(config.seed), rates[0], np.int32(1), responses)
    chunks = np.arange(-(-settings.sweeps // chunk) * chunk, dtype=np.int32).reshape(-1, chunk)
    fixed, step_rates, numbers = replicate((fixed, list(rates), list(chunks.flat)), feed.devices)

    def take_steps(states: list[State], batches: list[Batch], sweeps: np.ndarray, rate: Any) -> Any:
        constants = [fixed._replace(peak_rate=rate, sweep=numbers[sweep]) for sweep in sweeps]
        if chunk > 1:
            return compiled.steps(states, batches, constants)
        # Training's own program: vmap over weights makes convolutions grouped, and slower.
        state, loss = compiled.step(states[0], batches[0], constants[0])
        return [state], loss

    losses, lag = np.full((chunks.size, settings.steps), np.nan), runtime.steps_in_flight()
    with progress.bar("Range test", losses.size * size, "segments") as advance:
        for sweeps in chunks:
            states, results = [replicate(start, feed.devices) for _ in sweeps], []
            orders = [Order(count, size, (config.seed, 1 + int(sweep))) for sweep in sweeps]
            streams = [feed.batches(order.__getitem__, range(len(rates))) for order in orders]
            for rate, *batches in zip(step_rates, *streams, strict=True):
                states, result = take_steps(states, batches, sweeps, rate)
                results.append(result)
                # An older loss is the one read, so that the device never waits for the host.
                has_diverged = len(results) > lag and not np.isfinite(results[-1 - lag]).any()
                runtime.after_step()
                advance(chunk * size)
                if has_diverged:
                    break
            advance(chunk * size * (len(rates) - len(results)))
            losses[sweeps, : len(results)] = np.array(jax.device_get(results)).T
    finite = [row[np.isfinite(row).cumprod() > 0].tolist() for row in losses[: settings.sweeps]]
    return RangeResult(peak_rate(rates, finite), rates.tolist(), finite)
