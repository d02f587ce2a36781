"""Throughput on this machine, on random audio, with no data set."""

import importlib.metadata
import math
import platform
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import soundfile

from ascjax import __version__
from ascjax.augment.pipeline import augmented_views
from ascjax.config import Config
from ascjax.inference.classifier import Classifier
from ascjax.inference.model import Model, spec_of
from ascjax.inference.saved import load_model
from ascjax.machine import backend, runtime
from ascjax.machine.parallel import WHOLE, data_parallel, replicate
from ascjax.system import progress
from ascjax.system.progress import say
from ascjax.training.ahead import batch_shapes
from ascjax.training.checkpoints import on_host
from ascjax.training.examples import impulse_responses
from ascjax.training.run import train
from ascjax.training.step import (
    Batch,
    Constants,
    learner_of,
    programs,
    starting_state,
    state_of,
    step_bytes,
)
from ascjax.training.transfer import starting_variables
from ascjax.workflows.describe import training_flops
from ascjax.workflows.timing import timed

CLASSES = 10
REPORT_SEGMENTS = 86_460  # This is the size of the fusion report's training set.
_TRAINING_SECONDS, _LEAST_STEPS, _MOST_FILES = 5.0, 4, 500


def random_batch(config: Config, devices: int, steps: int = 1) -> Batch:
    rng, like = np.random.default_rng(0), batch_shapes(config, CLASSES, devices, steps)
    shape, features = like.gains.shape, (like.features or {}).items()
    values = {name: rng.normal(size=x.shape).astype(x.dtype) for name, x in features}
    return Batch(
        pcm=None if like.pcm is None else rng.integers(-32_767, 32_767, like.pcm.shape, np.int16),
        gains=np.full(shape, 1e-6, np.float32),
        targets=np.eye(CLASSES, dtype=np.float32)[rng.integers(0, CLASSES, shape)],
        takes_response=np.ones(shape, bool),
        features=values or None,
    )


def random_model(config: Config) -> Model:
    spec, learner = spec_of(config, tuple(map(str, range(CLASSES)))), learner_of(config, CLASSES)
    head = starting_state(learner, config.seed, config.train.batch_size).variables
    return Model(spec, starting_variables(spec.network, head, spec.labels, None), config)


class BareStep:
    """Training on batches that stay on the devices. Each call is one dispatch, of `segments`."""

    def __init__(self, config: Config, devices: int) -> None:
        self._learner, steps = (
            learner_of(config, CLASSES),
            runtime.steps_per_dispatch(config.caches_features),
        )
        variables = random_model(config).variables
        head = self._learner.network.split(variables)[1]
        start = on_host(state_of(self._learner, head if config.caches_features else variables))
        constants = Constants(
            np.int32(0), np.float32(1e-4), np.int32(10**9), impulse_responses(config)
        )
        self._state, self._constants = replicate((start, constants), devices)
        self._batches = data_parallel(lambda x: x, (0,), 0)(random_batch(config, devices, steps))
        self._steps, self.segments = programs(self._learner).steps, steps * config.train.batch_size

    def __call__(self) -> Any:
        self._state, losses = self._steps(
            self._state, self._batches, self._constants, np.int32(10**9)
        )
        return losses

    def compiled(self) -> jax.stages.Compiled:
        arguments = self._state, self._batches, self._constants, np.int32(0)
        return self._steps.lower(*arguments).compile()

    def memory(self) -> int:
        return step_bytes(self._learner, self._state, self._batches, self._constants)


def benchmark(
    config: Config,
    batch_sizes: Sequence[int] = (),
    precisions: Sequence[str] = (),
    segments: int = REPORT_SEGMENTS,
    trace: str | None = None,
) -> dict[str, Any]:
    """Times training for each batch size, precision and device count, then stages and whole jobs.

    The projected time is for the recipe's epochs over `segments` training segments.
    """
    most, flops = jax.local_device_count(), training_flops(config)
    rows: list[dict[str, Any]] = []
    prediction, passes, once = _prediction(config), 1.0, 0.0
    if config.caches_features:
        # Each copy is encoded once, and an ensemble also trains on them all in each of its folds.
        copies = 1 + config.train.copies
        passes = copies * (config.train.blend_folds if config.network().traits.prefit else 1)
        once = copies / prediction[0]["segments_per_second"] / len(runtime.inference_lanes())
    for precision in precisions or [config.train.precision]:
        for size in batch_sizes or [config.train.batch_size]:
            variant = config.override({"train.precision": precision, "train.batch_size": size})
            for devices in sorted(
                {runtime.devices_for(size, config.caches_features), 1}, reverse=True
            ):
                say(f"Timing batch {size} at {precision} precision on {devices} of {most} devices.")
                step = BareStep(variant, devices)
                seconds, compile_seconds = timed(step)
                seconds *= size / step.segments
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
                        "projected_seconds": segments
                        * (once + passes * config.train.epochs * seconds / size),
                    }
                )
    alone = next(row for row in rows if row["devices"] == 1)
    return {
        "name": config.name,
        "hardware": runtime.hardware(most),
        "machine": platform.machine(),
        "versions": {"python": platform.python_version(), "ascjax": __version__}
        | {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")},
        "train_segments_per_second": rows[0]["segments_per_second"],
        "projected_for": {"segments": segments, "epochs": config.train.epochs},
        "train": rows,
        "stage_seconds_per_segment": _stages(config, alone),
        "predict": prediction,
        "segments_per_second_on_files": _on_files(config, rows[0]),
    }


def _audio(size: int, samples: int) -> jax.Array:
    return 0.01 * jax.random.normal(jax.random.key(0), (size, samples))


def _stages(config: Config, step: dict[str, Any]) -> dict[str, float]:
    """The front end and the augmentation are timed alone; the network is the rest of a step."""
    size, key = step["batch_size"], jax.random.key(0)
    whole, cropped = _audio(size, config.audio.segment_samples), _audio(size, config.crop_samples)
    targets = jax.nn.one_hot(np.arange(size) % CLASSES, CLASSES)
    network, responses = config.network(), impulse_responses(config)
    parts = network.views, config.augmentations()
    context: Any = {"sample_rate": network.sample_rate, "labels": targets, "responses": responses}
    plain = jax.jit(network.views_of)
    augmented = jax.jit(lambda k, x: augmented_views(k, x, targets, *parts, shard=WHOLE, **context))
    front_end = timed(lambda: plain(cropped), 0.5)[0] / size
    both = max(front_end, timed(lambda: augmented(key, whole), 0.5)[0] / size)
    rest = max(0.0, 1 / step["segments_per_second"] - both * (not config.caches_features))
    return {"front_end": front_end, "augmentation": both - front_end, "network_and_update": rest}


def _prediction(config: Config) -> list[dict[str, float]]:
    """One full batch at a time, on one device or core, from the host's memory and back."""
    engine = random_model(config).engine()
    audio = np.asarray(_audio(engine.sizes[0], config.audio.segment_samples))
    seconds, _ = timed(engine.job([(audio,)], len(audio)), 0.5)
    return [{"batch_size": len(audio), "segments_per_second": len(audio) / seconds}]


def _on_files(config: Config, step: dict[str, Any]) -> dict[str, float]:
    """A short run of `train`, and `predict` with its model, on files of noise.

    A shipped network's step has been compiled by now, and a user's is only traced again. So start
    to end, `train` has decoding, the loop, checkpoints, scoring and the report. `predict` is timed
    on its second pass, for the same reason.
    """
    rate, length = config.audio.sample_rate, config.audio.segment_samples
    wanted = _TRAINING_SECONDS * step["segments_per_second"]
    steps = max(_LEAST_STEPS * runtime.steps_per_dispatch(), math.ceil(wanted / step["batch_size"]))
    count = int(np.clip(wanted, 5 * CLASSES, _MOST_FILES))
    short = {"epochs": 1, "min_steps": steps, "batch_size": step["batch_size"]}
    short |= {"precision": "float32" if step["precision"] == "float32" else "mixed"}
    short |= {"learning_rate": 1e-4, "init_from": None, "teacher": None}
    config = config.override({f"train.{name}": value for name, value in short.items()})
    say(f"Timing train and predict on {count} files.")
    with tempfile.TemporaryDirectory() as scratch, progress.silenced():
        folder, noise = Path(scratch), np.asarray(_audio(count, length))
        paths = [folder / f"clips/{index % CLASSES}/{index}.wav" for index in range(count)]
        for path, audio in zip([*paths, folder / "long.wav"], [*noise, noise.ravel()], strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(path, audio, rate)
        lines: list[dict[str, Any]] = []
        start = time.perf_counter()
        train(
            config,
            folder / "clips",
            folder / "run",
            cache_dir=folder,
            on_epoch=lines.append,
        )
        seconds, model = time.perf_counter() - start, Classifier([load_model(folder / "run")])
        results = {
            "train_loop": lines[-1]["segments_per_second"],
            "train_start_to_end": lines[-1]["step"] * step["batch_size"] / seconds,
        }
        for name, some in (("predict_one_file", [folder / "long.wav"]), ("predict_files", paths)):
            model.predict_many(some)
            start = time.perf_counter()
            model.predict_many(some)
            results[name] = count / (time.perf_counter() - start)
    return results
