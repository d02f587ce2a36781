"""The training loop: steps, validation, checkpoints and orderly stops."""

import collections
import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ascjax.config import Train
from ascjax.errors import UserError
from ascjax.machine import hosts, runtime
from ascjax.machine.parallel import replicate
from ascjax.models.network import Variables
from ascjax.system import progress as display
from ascjax.training.checkpoints import Checkpoints, Progress, on_host
from ascjax.training.loader import Loader
from ascjax.training.optimizers import one_cycle
from ascjax.training.order import Order
from ascjax.training.step import Constants, State

_LINES = 5  # A run prints this many of its epochs. `history.jsonl` has them all.
_STEPS_BETWEEN_VOTES = 16  # Hosts must agree to stop or to save, and a vote makes them wait.


@dataclass(frozen=True)
class Job:
    """Everything that stays the same through a run."""

    settings: Train
    steps: Callable[..., tuple[State, jax.Array]]
    constants: Constants
    loader: Loader
    order: Order
    validate: Callable[[Variables], dict[str, Any]] | None
    record: Callable[[list[dict[str, Any]]], None]


def run_loop(job: Job, start: State, checkpoints: Checkpoints) -> tuple[Variables, Progress]:
    """Trains from the latest checkpoint, or else from `start`, and returns the chosen weights."""
    saved, best, progress = checkpoints.restore(start) or (start, None, Progress())
    total, size = int(job.constants.total_steps), job.settings.batch_size
    if progress.step:
        display.say(f"Resuming at step {progress.step:,} of {total:,}.")
    job.record(progress.history)
    state, constants = replicate((saved, job.constants), job.loader.devices)
    first_step, per_epoch = progress.step, job.order.steps_per_epoch
    groups = job.loader.batches(job.order, first_step, total, per_epoch if job.validate else None)
    pending: collections.deque[tuple[range, jax.Array]] = collections.deque()
    vote_every = 1
    if jax.process_count() > 1:
        vote_every = max(1, _STEPS_BETWEEN_VOTES // job.loader.steps)
    interval, in_flight = job.settings.checkpoint_seconds, runtime.dispatches_in_flight()
    clock = last_save = time.perf_counter()

    def finite_copy() -> State:
        copy = on_host(state)
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(copy)):
            raise _diverged(progress.step, job)
        return copy

    def settle(leaving: int) -> None:
        """Counts the oldest steps. The device works on the later ones meanwhile."""
        nonlocal best, clock
        while len(pending) > leaving:
            steps, result = pending.popleft()
            losses = np.asarray(result).tolist()[: len(steps)]
            advance(size * len(steps))
            # The first dispatch also compiles, so it is timed only if it is the only one.
            if steps.start > first_step or steps.stop == total:
                progress.timed_segments += size * len(steps)
                progress.timed_seconds += time.perf_counter() - clock
            clock = time.perf_counter()
            for loss in losses:
                progress.step += 1
                if not math.isfinite(loss):
                    raise _diverged(progress.step, job)
                progress.epoch_loss_sum += loss
                if progress.step % per_epoch == 0 and job.validate:
                    variables = finite_copy().variables
                    is_best = _end_epoch(job, progress, job.validate(variables))
                    best = variables if is_best else best
                    clock = time.perf_counter()  # The speed leaves out validation, but not saving.
                elif progress.step % per_epoch == 0:
                    _end_epoch(job, progress, None)

    with (
        _noting_signals() as signals,
        display.bar("Training", total * size, "segments", progress.step * size) as advance,
    ):
        for count, (steps, batches) in enumerate(groups, 1):
            step = steps.stop
            state, losses = job.steps(state, batches, constants, np.int32(step))
            losses.copy_to_host_async()
            pending.append((steps, losses))
            is_due = bool(signals) or time.perf_counter() - last_save >= interval
            saves = step == total or (count % vote_every == 0 and hosts.any_host(is_due))
            # Whatever reads the state must wait until the counts have caught up with it.
            reads_state = saves or (job.validate is not None and step % per_epoch == 0)
            settle(leaving=0 if reads_state or count == 1 else in_flight)
            runtime.after_step()
            if saves:
                saved = finite_copy()
                checkpoints.save(saved, best, progress)
                last_save = time.perf_counter()
                if step < total and hosts.any_host(bool(signals)):
                    display.say(f"Stopped at step {step:,}. The same command resumes.")
                    break
        else:
            if not signals or jax.process_count() > 1:
                return best or saved.variables, progress
    raise KeyboardInterrupt if signal.SIGINT in signals else SystemExit(128 + signal.SIGTERM)


def _end_epoch(job: Job, progress: Progress, scores: dict[str, Any] | None) -> bool:
    """Adds a line to the history. Returns whether the validation `scores` are the best so far."""
    per_epoch, total = job.order.steps_per_epoch, int(job.constants.total_steps)
    share, _ = one_cycle(progress.step - 1, total, job.settings.warmup)
    line: dict[str, Any] = {
        "epoch": progress.step // per_epoch,
        "step": progress.step,
        "train_loss": progress.epoch_loss_sum / per_epoch,
        "learning_rate": float(share * job.constants.peak_rate),
        "segments_per_second": progress.timed_segments / (progress.timed_seconds or math.inf),
    }
    epochs = total // per_epoch
    text = f"Epoch {line['epoch']}/{epochs}: loss {line['train_loss']:.3f}"
    is_best = False
    if scores:
        loss, accuracy = scores["segment"]["log_loss"], scores["clip"]["accuracy"]
        line |= {"validation_log_loss": loss, "validation_accuracy": accuracy}
        text += f", validation loss {loss:.3f} and clip accuracy {accuracy:.1%}"
        if job.settings.keep_best and (progress.best_loss is None or loss < progress.best_loss):
            progress.best_epoch, progress.best_loss, is_best = line["epoch"], loss, True
    progress.history.append(line)
    progress.epoch_loss_sum = 0.0
    job.record(progress.history)
    if line["epoch"] * _LINES // epochs > (line["epoch"] - 1) * _LINES // epochs:
        display.say(f"{text}, {line['segments_per_second']:,.1f} segments/s")
    return is_best


def _diverged(step: int, job: Job) -> UserError:
    return UserError(
        f"The loss or the weights stopped being finite at step {step:,}. The last good checkpoint, "
        "if there is one, is untouched. Train into a new --workdir with a "
        f"--config.train.learning_rate below {float(job.constants.peak_rate):.3g}."
    )


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Holds back the first Ctrl-C or SIGTERM, so that the loop can save before it stops."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()

    def note(number: int, _: Any) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
