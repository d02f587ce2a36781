"""ascjax's side of each row."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax

import ascjax
from ascjax import Config, frontends
from ascjax.datasets.layouts import load_dataset
from ascjax.datasets.provenance import Provenance
from ascjax.inference.classifier import Classifier
from ascjax.inference.saved import save_model
from ascjax.machine import backend, runtime
from ascjax.machine.program_cache import cache_compilations
from ascjax.system import files
from ascjax.training.examples import training_examples
from ascjax.training.loader import Loader
from ascjax.training.order import Order
from ascjax.training.prepare import prepare
from ascjax.training.range_test import run_range_test
from ascjax.training.step import learner_of, starting_state
from ascjax.workflows.benchmark import BareStep, random_batch, random_model
from tools.cases import CLASSES, SWEEP_STEPS, SWEEPS, Case, Contender, Contenders
from tools.host import stand_in_examples


def contenders(case: Case, folder: Path, compiled: bool) -> Contenders:
    ascjax.tune_process()
    cache_compilations(files.cache_root())
    run = _WORK[case.work](case, case.config(), folder)
    repeats = runtime.steps_per_dispatch() if case.work == "step" else 1
    yield Contender("ascjax", "default", run, case.work in ("resident", "streamed"), repeats)


def _step(case: Case, config: Config, folder: Path) -> Any:
    return BareStep(config, runtime.devices_for(case.batch))


def _on_files(case: Case, config: Config, folder: Path) -> Any:
    """The speed that the command itself reports, over one epoch or else 600 quick steps."""
    changes = {
        "batch_size": case.batch,
        "data_location": "device" if case.work == "resident" else "stream",
        "learning_rate": 1e-3,
        "epochs": 1,
        "min_steps": 0 if backend.on_cpu() and case.recipe == "fusion" else 600,
    }

    def run() -> float:
        with tempfile.TemporaryDirectory() as workdir:
            flags = [f"--config.train.{name}={value}" for name, value in changes.items()]
            places = f"--data={folder}/audio", f"--workdir={workdir}"
            _command(f"--config={case.recipe}", *places, *flags)
            metrics = files.read_json(Path(workdir, "metrics.json"))
        return case.batch / metrics["train_segments_per_second"]

    return run


def _range_test(case: Case, config: Config, folder: Path) -> Any:
    short = {"range_test.sweeps": SWEEPS, "range_test.steps": SWEEP_STEPS}
    config = config.override(short | {"range_test.max_rate": 0.01})
    examples = stand_in_examples(random_batch(config, 1).pcm[0, 0], CLASSES)
    feed = Loader(examples, "auto", runtime.devices_for(case.batch))
    start = starting_state(learner := learner_of(config, CLASSES), 0, case.batch)
    search = learner, config.range_test, start, feed, 0, case.batch, None
    return functools.partial(run_range_test, *search)


def _predict(case: Case, config: Config, folder: Path) -> Any:
    """Through the public API, from host memory to probabilities."""
    audio, rate = case.audio().ravel(), config.audio.sample_rate
    return functools.partial(Classifier([random_model(config)]).predict, audio, rate)


def _predict_files(case: Case, config: Config, folder: Path) -> Any:
    paths = sorted((folder / "audio").rglob("*.wav"))
    return functools.partial(Classifier([random_model(config)]).predict_many, paths)


def _predict_command(case: Case, config: Config, folder: Path) -> Any:
    save_model(random_model(config), folder / "model")
    return functools.partial(_command, "predict", f"--model={folder}/model", f"{folder}/audio")


def _evaluate(case: Case, config: Config, folder: Path) -> Any:
    return functools.partial(ascjax.evaluate, Classifier([random_model(config)]), folder / "audio")


def _front_end(case: Case, config: Config, folder: Path) -> Any:
    front_end = frontends.log_mel if case.work == "mel" else frontends.cqt
    settings = {"sample_rate": config.audio.sample_rate, "hop_length": config.features.hop_length}
    return functools.partial(front_end, jax.device_put(case.audio()), **settings)


def _prepare(case: Case, config: Config, folder: Path) -> Any:
    def first_batch() -> Any:
        with tempfile.TemporaryDirectory() as cache:
            dataset = load_dataset(folder / "audio")
            data = prepare(dataset, config, None, Provenance(), Path(cache), False)
            feed = Loader(training_examples(data, config, None), "auto", 1)
            return next(feed.batches(Order(128, 128, (0,)), 0, 1))

    return first_batch


def _command(*arguments: str) -> None:
    command = [sys.executable, "-m", "ascjax.main", *arguments]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise RuntimeError(result.stderr)


_WORK = {
    "step": _step,
    "resident": _on_files,
    "streamed": _on_files,
    "range": _range_test,
    "predict": _predict,
    "files": _predict_files,
    "command": _predict_command,
    "evaluate": _evaluate,
    "mel": _front_end,
    "cqt": _front_end,
    "prepare": _prepare,
}
