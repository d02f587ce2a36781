"""Throughput on this machine, on random audio, with no data set."""

import functools
import importlib.metadata
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ascjax.augment.pipeline import augmented_views
from ascjax.config import Config
from ascjax.frontends.views import views_of
from ascjax.inference.forward import bound_forward
from ascjax.ops import backend, runtime, staging
from ascjax.ops.parallel import WHOLE, data_parallel, replicate
from ascjax.progress import say
from ascjax.training.step import Batch, Constants, programs, starting_state
from ascjax.workflows.describe import training_flops

CLASSES = 10
REPORT_SEGMENTS = 86_460  # the fusion report's training set


def timed(function: Callable[[], Any], seconds: float = 1.5) -> tuple[float, float]:
    """The median time of a call, and how much longer the first took."""
    first, median = _mean_seconds(function, 1), median_seconds(function, seconds)
    return median, max(0.0, first - median)


def median_seconds(function: Callable[[], Any], seconds: float = 1.5) -> float:
    """The median time of a call that has run before, from 3 to 9 timings of `seconds` in all."""
    if (once := _mean_seconds(function, 1)) > 4:
        return statistics.median([once, _mean_seconds(function, 1), _mean_seconds(function, 1)])
    calls = max(1, round(seconds / 9 / once))
    count = 9 if once < 2 else 5  # enough to outvote the early calls that still fault pages in
    return statistics.median(_mean_seconds(function, calls) for _ in range(count))


def _mean_seconds(function: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = function()
        if not runtime.steps_in_flight():
            jax.block_until_ready(result)
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def random_batch(config: Config, devices: int) -> Batch:
    rng, shape = np.random.default_rng(0), (devices, config.train.batch_size // devices)
    return Batch(
        levels=rng.integers(-32_767, 32_767, (*shape, config.audio.segment_samples), np.int16),
        gains=np.full(shape, 1e-6, np.float32),
        targets=np.eye(CLASSES, dtype=np.float32)[rng.integers(0, CLASSES, shape)],
        takes_response=np.ones(shape, bool),
    )


class BareStep:
    """The train step on one batch that stays on the devices. Each call takes a step."""

    def __init__(self, config: Config, devices: int) -> None:
        compiled = programs(config, CLASSES)
        constants = Constants(np.int32(0), np.float32(1e-4), np.int32(10**6))
        self._step = compiled.step
        self._state, self._constants = replicate(
            (starting_state(config, CLASSES), constants), devices
        )
        self._batch = data_parallel(lambda batch: batch, (0,), 0)(random_batch(config, devices))

    def __call__(self) -> Any:
        self._state, loss = self._step(self._state, self._batch, self._constants)
        return loss

    def memory(self) -> int:
        """The compiler's count of the bytes that a step needs on each device."""
        lowered = self._step.lower(self._state, self._batch, self._constants)
        sizes = lowered.compile().memory_analysis()
        return int(sizes.temp_size_in_bytes + sizes.argument_size_in_bytes)


def benchmark(
    config: Config,
    batch_sizes: Sequence[int] = (),
    precisions: Sequence[str] = (),
    segments: int = REPORT_SEGMENTS,
    trace: str | None = None,
) -> dict[str, Any]:
    """Times training for each batch size, precision and device count, then stages and prediction.

    The projected time is for the recipe's epochs over `segments` training segments.
    """
    most, flops = jax.local_device_count(), training_flops(config)
    rows: list[dict[str, Any]] = []
    for precision in precisions or [config.train.precision]:
        for size in batch_sizes or [config.train.batch_size]:
            variant = config.override({"train.precision": precision, "train.batch_size": size})
            for devices in sorted({runtime.devices_for(size), 1}, reverse=True):
                say(f"Timing batch {size} at {precision} precision on {devices} of {most} devices.")
                step = BareStep(variant, devices)
                seconds, compile_seconds = timed(step)
                if trace and not rows:
                    with jax.profiler.trace(trace):
                        jax.block_until_ready([step(), step()])
                rows.append(
                    {
                        "batch_size": size,
                        "precision": np.dtype(backend.compute_dtype(precision)).name,
                        "devices": devices,
                        "segments_per_second": size / seconds,
                        "flops_per_second": flops * size / seconds,
                        "compile_seconds": compile_seconds,
                        "memory_bytes": step.memory(),
                        "projected_seconds": config.train.epochs * segments * seconds / size,
                    }
                )
    alone = next(row for row in rows if row["devices"] == 1)
    return {
        "name": config.name,
        "hardware": runtime.hardware(most),
        "machine": platform.machine(),
        "versions": {"python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in ("ascjax", "jax", "jaxlib", "flax")},
        "train_segments_per_second": rows[0]["segments_per_second"],
        "projected_for": {"segments": segments, "epochs": config.train.epochs},
        "train": rows,
        "stage_seconds_per_segment": _stages(config, alone),
        "predict": _prediction(config),
    }


def _audio(size: int, samples: int) -> jax.Array:
    return 0.01 * jax.random.normal(jax.random.key(0), (size, samples))


def _stages(config: Config, step: dict[str, Any]) -> dict[str, float]:
    """The front end and the augmentation are timed alone; the network is the rest of a step."""
    size, key = step["batch_size"], jax.random.key(0)
    whole, cropped = _audio(size, config.audio.segment_samples), _audio(size, config.crop_samples)
    targets = jax.nn.one_hot(np.arange(size) % CLASSES, CLASSES)
    plain = jax.jit(lambda audio: views_of(audio, config))
    augmented = jax.jit(lambda key, audio: augmented_views(key, audio, targets, config, WHOLE))
    front_end = timed(lambda: plain(cropped), 0.5)[0] / size
    both = max(front_end, timed(lambda: augmented(key, whole), 0.5)[0] / size)
    rest = max(0.0, 1 / step["segments_per_second"] - both)
    return {"front_end": front_end, "augmentation": both - front_end, "network_and_update": rest}


def _prediction(config: Config) -> list[dict[str, float]]:
    length = config.audio.segment_samples
    model = bound_forward(programs(config, CLASSES).start(0).variables, config)
    audio = _audio(runtime.inference_batch(length), length)
    seconds, _ = timed(functools.partial(staging.call, model, audio), 0.5)
    return [{"batch_size": len(audio), "segments_per_second": len(audio) / seconds}]
