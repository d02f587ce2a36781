"""The fusion report's learning-rate range test, with sweeps vmapped a chunk at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Int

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


def chunks(settings: RangeTest, step_size: Callable[[], int]) -> Int[np.ndarray, "rounds at_once"]:
    """The numbers of the sweeps, with a row for those that run together. Any spare ones pad it."""
    most = settings.chunk_size or runtime.copies_that_fit(step_size)
    rounds = math.ceil(settings.sweeps / most)
    return np.arange(rounds * math.ceil(settings.sweeps / rounds), dtype="i").reshape(rounds, -1)


def stacked(
    start: State, constants: Constants, sweeps: Int[np.ndarray, " n"], devices: int
) -> tuple[State, Constants]:
    """The inputs of some sweeps, on the devices. A lone sweep has no axis of sweeps."""
    if len(sweeps) == 1:
        return replicate((start, constants._replace(sweep=sweeps[..., 0])), devices)
    states = jax.tree.map(lambda x: np.stack([x] * len(sweeps)), start)
    return replicate((states, constants._replace(sweep=sweeps)), devices)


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

    rounds = chunks(settings, lambda: step_bytes(learner, start, next(batches_of(0))[1], fixed))
    losses, lag = np.full((rounds.size, settings.steps), np.nan), runtime.dispatches_in_flight()
    if is_stacked := rounds.shape[1] > 1:
        progress.say(f"The range test runs {rounds.shape[1]} sweeps at a time.")
    # One sweep at a time runs training's own program, and so compiles nothing more.
    program = compiled.sweeps if is_stacked else compiled.steps
    with progress.bar("Range test", losses.size * batch_size, "segments") as advance:
        for sweeps in rounds:
            states, constants = stacked(start, fixed, sweeps, loader.devices)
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
