"""The host's share of a run on an accelerator, measured on any machine.

    python -m tools.host

It runs the real loop, feed, checkpoints and history with the accelerators' settings. The state is
the recipe's own, but the step does nothing and the segments are a few samples long, so that no time
goes to what a device would do.
"""

import contextlib
import math
import tempfile
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from ascjax import recipe
from ascjax.evaluation.tables import Table
from ascjax.machine import backend
from ascjax.machine.parallel import data_parallel
from ascjax.store.store import Store
from ascjax.system import progress
from ascjax.training.checkpoints import Checkpoints
from ascjax.training.examples import training_order
from ascjax.training.loader import Examples, Loader
from ascjax.training.loop import Job, run_loop
from ascjax.training.step import Batch, Constants, State, learner_of, starting_state
from ascjax.training.workdir import History

# A recipe, and the training segments and classes of a data set.
RUNS = {
    "fusion, on TAU 2021": ("fusion", 86_460, 10),
    "texture, on 342 clips": ("texture", 3420, 15),
}


def stand_in_examples(pcm: np.ndarray, classes: int) -> Examples:
    rows, nothing = np.arange(len(pcm)), np.zeros(0, np.int64)
    store = Store(pcm, rows, np.full(len(pcm), 1e-6, np.float32), *[nothing] * 4, {})
    return Examples(store, rows, rows, rows[:, None] % classes, classes, np.ones(len(pcm), bool))


def idle_steps(state: State, batches: Batch, constants: Constants, stop: int) -> tuple:
    """It reads every input, so that none of their transfers is optimised away."""
    losses = batches.pcm[:, 0, 0] * batches.gains[:, 0] + batches.targets[:, 0, 0]
    return state._replace(step=jnp.asarray(stop)), losses + batches.takes_response[:, 0]


def timed_run(name: str, segments: int, classes: int, folder: Path) -> tuple[int, float]:
    config = recipe(name)
    start = starting_state(learner_of(config, classes), 0, config.train.batch_size)
    examples = stand_in_examples(np.ones((segments, 4), np.int16), classes)
    order, settings = training_order(config, examples), config.train
    per_epoch = order.steps_per_epoch
    total = per_epoch * max(settings.epochs, math.ceil(settings.min_steps / per_epoch))
    steps = data_parallel(idle_steps, (None, 0, None, None), donate=(0,))
    constants = Constants(np.int32(0), np.float32(1), np.int32(total))
    began = time.perf_counter()
    with (
        contextlib.closing(History(folder, None)) as history,
        contextlib.closing(Checkpoints(folder / "checkpoints")) as checkpoints,
    ):
        job = Job(settings, steps, constants, Loader(examples, "auto", 1), order, None, history)
        run_loop(job, start, checkpoints)
    return total, time.perf_counter() - began


def main() -> None:
    rows = []
    for title, run in RUNS.items():
        with tempfile.TemporaryDirectory() as folder, backend.target("cuda"), progress.silenced():
            steps, seconds = timed_run(*run, Path(folder))
        rows.append([title, f"{steps:,}", f"{seconds:.2f}", f"{1e6 * seconds / steps:.0f}"])
    Table("With a step that costs nothing", ["Run", "Steps", "Seconds", "µs a step"], rows).print()


if __name__ == "__main__":
    main()
