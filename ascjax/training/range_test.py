"""The fusion report's learning-rate range test, with sweeps vmapped a chunk at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np

from ascjax.config import RangeTest
from ascjax.errors import UserError
from ascjax.machine import runtime
from ascjax.machine.parallel import replicate
from ascjax.system import progress
from ascjax.training.loader import Loader
from ascjax.training.order import Order
from ascjax.training.step import Batch, Constants, Learner, State, programs, step_bytes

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
    learner: Learner,
    settings: RangeTest,
    start: State,
    loader: Loader,
    seed: int,
    batch_size: int,
    responses: np.ndarray | None,
) -> RangeResult:
    """Sweeps from the state `start` over fresh batches of `loader`'s examples."""
    compiled, count = programs(learner), len(loader.examples.segments)
    rates = np.geomspace(settings.min_rate, settings.max_rate, settings.steps, dtype=np.float32)
    growth = np.float32((settings.max_rate / settings.min_rate) ** (1 / (settings.steps - 1)))
    fixed = Constants(np.int32(seed), rates[0], np.int32(1), responses, growth=growth)

    def batches_of(sweep: int) -> Iterator[tuple[range, Batch]]:
        order = Order(count, batch_size, (seed, 1 + sweep))
        return loader.batches(order, 0, settings.steps)

    most = settings.chunk_size or runtime.copies_that_fit(
        lambda: step_bytes(learner, start, next(batches_of(0))[1], fixed)
    )
    rounds = math.ceil(settings.sweeps / most)
    chunks = np.arange(rounds * math.ceil(settings.sweeps / rounds), dtype=np.int32)
    losses, lag = np.full((len(chunks), settings.steps), np.nan), runtime.dispatches_in_flight()
    if (count_at_once := len(chunks) // rounds) > 1:
        progress.say(f"The range test runs {count_at_once} sweeps at a time.")
    with progress.bar("Range test", losses.size * batch_size, "segments") as advance:
        for sweeps in chunks.reshape(rounds, -1):
            # One sweep at a time runs training's own program, and so compiles nothing more.
            program, states, numbers = compiled.steps, start, sweeps[..., 0]
            if is_stacked := len(sweeps) > 1:
                states = jax.tree.map(lambda *x: np.stack(x), *[start] * len(sweeps))
                program, numbers = compiled.sweeps, sweeps
            states, constants = replicate((states, fixed._replace(sweep=numbers)), loader.devices)
            results, done = [], 0
            for groups in zip(*map(batches_of, sweeps.tolist()), strict=True):
                steps, batches = groups[0][0], [batch for _, batch in groups]
                given, done = batches if is_stacked else batches[0], steps.stop
                states, result = program(states, given, constants, np.int32(done))
                results.append(result)
                # An older loss is the one read, so that the device never waits for the host.
                has_diverged = len(results) > lag and not np.isfinite(results[-1 - lag]).any()
                runtime.after_step()
                advance(len(sweeps) * len(steps) * batch_size)
                if has_diverged:
                    break
            advance(len(sweeps) * (settings.steps - done) * batch_size)
            losses[sweeps, :done] = np.concatenate(jax.device_get(results), axis=-1)[..., :done]
    finite = [row[np.isfinite(row).cumprod() > 0].tolist() for row in losses[: settings.sweeps]]
    return RangeResult(peak_rate(rates, finite), rates.tolist(), finite)
