"""Compiles a run's programs while its audio decodes, each in a thread of its own.

JAX keeps what it has compiled, so the run finds these programs ready. Nothing here changes a
result, and a failure is ignored, because the run meets it again and reports it in its place.
"""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from ascjax.config import Config
from ascjax.inference.engine import Engine
from ascjax.machine import runtime
from ascjax.training import range_test
from ascjax.training.step import (
    Batch,
    Constants,
    State,
    learner_of,
    programs,
    require_memory,
    starting_state,
    step_bytes,
)

_BYTES_PER_SAMPLE = 200  # A step of `fusion` needs about this much memory on a GPU.


@contextlib.contextmanager
def compiling(config: Config, responses: np.ndarray | None, classes: int) -> Iterator[None]:
    """Compiles during the block, and then waits for the programs, unless the block has failed."""
    if jax.process_count() > 1:  # Hosts compile together, and so must keep to one order.
        yield
        return
    pool = ThreadPoolExecutor(3, "ascjax-compiler")
    pool.submit(_prediction, config, classes)
    if not config.train.fine_tune:  # Its state takes in the encoder's weights, which come later.
        for job in (_step, _sweeps):
            pool.submit(job, config, classes, responses)
    pool.shutdown(wait=False)
    yield
    pool.shutdown()


def batch_shapes(config: Config, classes: int, devices: int, steps: int) -> Batch:
    """The shapes and types of what the loader gives for one dispatch."""

    def like(dtype: Any, *rest: int) -> Any:
        shape = devices, steps, config.train.batch_size // devices, *rest
        return jax.ShapeDtypeStruct(shape, dtype)

    batch = Batch(
        pcm=like(np.int16, config.audio.segment_samples),
        gains=like(np.float32),
        targets=like(np.float32, classes),
        takes_response=like(bool),
        teacher=like(np.float32, classes) if config.train.teacher else None,
    )
    if not config.caches_features:
        return batch
    shapes = vars(config.network().encoder_shapes()[0]).items()
    features = {name: like(np.float16, *x.shape[1:]) for name, x in shapes}
    return batch._replace(pcm=None, features=features | {"as_recorded": like(bool)})


def _inputs(config: Config, classes: int, responses: Any) -> tuple[State, Batch, Constants]:
    size, is_tiny = config.train.batch_size, config.caches_features
    devices, steps = runtime.devices_for(size, is_tiny), runtime.steps_per_dispatch(is_tiny)
    return (
        starting_state(learner_of(config, classes), config.seed, size),
        batch_shapes(config, classes, devices, steps),
        Constants(np.int32(0), np.float32(1), np.int32(1), responses),
    )


def _step(config: Config, classes: int, responses: Any) -> None:
    step_bytes(learner_of(config, classes), *_inputs(config, classes, responses))


def _sweeps(config: Config, classes: int, responses: Any) -> None:
    """The step's memory is known only once it is compiled, so this goes by an estimate."""
    size = _BYTES_PER_SAMPLE * config.train.batch_size * config.audio.segment_samples
    sweeps = range_test.chunks(config.range_test, lambda: size // jax.local_device_count())[0]
    if config.train.learning_rate is None and len(sweeps) > 1:
        state, batch, constants = _inputs(config, classes, responses)
        states, constants = range_test.stacked(state, constants, sweeps, batch.gains.shape[0])
        program = programs(learner_of(config, classes)).sweeps
        program.lower(states, [batch] * len(sweeps), constants, np.int32(0)).compile()


def _prediction(config: Config, classes: int) -> None:
    network = config.network(classes)
    require_memory(shapes := network.shapes(), network, config.train.batch_size)
    Engine(network, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)).compile()
