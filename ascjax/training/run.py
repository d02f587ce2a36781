"""A whole run: prepare the data, train or resume, then save, score and report."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ascjax import components
from ascjax.config import Config
from ascjax.datasets.layouts import Data, load_dataset
from ascjax.datasets.provenance import Provenance, combined
from ascjax.datasets.splits import fold_numbers, location_fingerprints, with_familiarity
from ascjax.evaluation import robustness as trials
from ascjax.evaluation.metrics import metrics_of, overall
from ascjax.evaluation.report import write_report
from ascjax.evaluation.scores import save_scores
from ascjax.inference.classifier import Classifier, load
from ascjax.inference.model import Model, spec_of
from ascjax.inference.saved import as_stored, save_model
from ascjax.machine import hosts, runtime
from ascjax.machine.program_cache import cache_compilations
from ascjax.models.network import Variables, merged, parameter_count
from ascjax.recipes import recipe
from ascjax.system import files
from ascjax.system.progress import say
from ascjax.training import ahead, transfer
from ascjax.training import workdir as folders
from ascjax.training.checkpoints import Checkpoints, Progress, on_host
from ascjax.training.examples import (
    epochs_of,
    impulse_responses,
    shortest_class_seconds,
    silent_classes,
    training_examples,
    training_order,
)
from ascjax.training.features import FeatureCache
from ascjax.training.folds import Folds
from ascjax.training.loader import Examples, Loader
from ascjax.training.loop import Job, run_loop
from ascjax.training.ood import fitted_detector
from ascjax.training.prepare import Prepared, prepare
from ascjax.training.range_test import run_range_test
from ascjax.training.scoring import StoredClips, score_split, validation_temperature
from ascjax.training.step import Constants, State, learner_of, programs, starting_state, state_of


def default_workdir(*parts: str | None) -> Path:
    return Path("runs") / safe_name("-".join(part for part in parts if part))


def safe_name(text: str) -> str:
    """`text` as one folder name."""
    return re.sub(r"[^\w.+=-]+|^\.", "_", text)[:100] or "_"


def train(
    config: Config | files.PathLike,
    data: Data,
    workdir: files.PathLike | None = None,
    *,
    holdout: str | None = None,
    cache_dir: files.PathLike | None = None,
    skip_bad_files: bool = False,
    on_epoch: Callable[[dict[str, Any]], object] | None = None,
    robustness: bool = True,
) -> dict[str, Any]:
    """Trains, scores the test split and saves the model. Returns what `metrics.json` holds.

    `config` is a config, a shipped recipe's name or a recipe's file. Called again with the same
    `workdir`, it resumes the run, or returns its metrics if it has finished. `on_epoch` receives
    each epoch's metrics as the epoch ends. With `robustness`, some test clips are also scored as
    other recorders would have given them. On a CPU, it is fastest after `tune_process`.
    """
    components.forget_traces()
    config = recipe(config)
    dataset = load_dataset(data)
    folder = files.local_path(workdir or default_workdir(config.name, dataset.name, holdout))
    cache_root = files.cache_root(cache_dir)
    cache_compilations(cache_root)
    # These refuse before the slow part.
    runtime.devices_for(config.train.batch_size, config.caches_features)
    transfer.check_parts(config.network(), config.train)
    with folders.locked(folder) if hosts.is_writer() else contextlib.nullcontext():
        config = folders.continued(folder, config)
        settings, responses = config.train, impulse_responses(config)
        donor = None
        if settings.init_from:
            donor = transfer.load_donor(settings.init_from, cache_root, folders.revision(folder))
        teacher = (
            load(settings.teacher.split(","), cache_dir=cache_root) if settings.teacher else None
        )
        known = combined([x.provenance for x in (donor, teacher) if x])
        kept = folders.kept_split(folder)
        meanwhile: Any = functools.partial(ahead.compiling, config, responses)
        meanwhile = contextlib.nullcontext if folders.is_finished(folder) else meanwhile
        given = dataset, config, holdout, known, cache_root, skip_bad_files
        prepared = prepare(*given, kept, meanwhile)
        if hosts.is_writer():
            folders.claim(folder, config, prepared.clips, known.revision)
        if hosts.any_host(hosts.is_writer() and folders.is_finished(folder)):
            say(f"{folder} holds this run, finished. Give another --workdir to train again.")
            return files.read_json(folder / "metrics.json")
        config = dataclasses.replace(config, audio=prepared.audio)
        variables, progress, stored = _fit(
            config, prepared, folder, donor, teacher, responses, on_epoch
        )
        model = _model(config, stored, variables, known)
        return _finish(model, stored, progress, folder, robustness)


def _start(
    config: Config, data: Prepared, examples: Examples, donor: transfer.Donor | None, responses: Any
) -> tuple[State, Variables, Examples, FeatureCache | None]:
    """The first state, the frozen variables that it leaves out, the examples, and their cache."""
    settings, learner = config.train, learner_of(config, len(data.labels))
    network, cached, cache = learner.network, examples, None
    start = starting_state(learner, config.seed, settings.batch_size)
    variables = transfer.starting_variables(network, start.variables, data.labels, donor)
    encoder, head = network.split(variables)
    start = start._replace(variables=head)
    if config.caches_features or network.traits.prefit:
        worth = math.ceil((settings.copy_budget or 2**40) / len(data.store.rows))
        distinct = min(settings.copies, worth)
        cache = FeatureCache(
            examples, network, variables, learner.augmentations, responses, distinct
        )
        cached = cache.examples(examples, settings.copies)
    if network.traits.prefit:
        clips = data.part("train")
        folds = pd.Series(fold_numbers(clips, settings.blend_folds), clips.index)
        numbers = folds[data.store.clips_of(cached.segments)].to_numpy()
        fitted = network.traits.prefit(Folds(config, learner, start, cached, numbers))
        head = merged(head, {"fitted": {k: np.asarray(x, np.float32) for k, x in fitted.items()}})
    if settings.fine_tune:
        return on_host(state_of(learner, merged(encoder, head))), {}, examples, None
    return (
        start._replace(variables=head),
        encoder,
        cached,
        cache if config.caches_features else None,
    )


def _fit(
    config: Config,
    data: Prepared,
    folder: Path,
    donor: transfer.Donor | None,
    teacher: Classifier | None,
    responses: np.ndarray | None,
    on_epoch: Callable[[dict[str, Any]], object] | None,
) -> tuple[Variables, Progress, StoredClips]:
    settings, learner = config.train, learner_of(config, len(data.labels))
    examples = training_examples(data, config, teacher)
    start, frozen, examples, cache = _start(config, data, examples, donor, responses)
    stored = StoredClips(data, cache)
    if donor and frozen and hosts.is_writer():
        folders.pin_encoder(folder, frozen)
    devices = runtime.devices_for(settings.batch_size, config.caches_features)
    loader = Loader(examples, settings.data_location, devices)
    order = training_order(config, examples)
    epochs = epochs_of(config, order)
    say(
        f"Training {parameter_count(start.variables):,} parameters on "
        f"{len(examples.segments):,} segments of {len(data.labels)} classes for {epochs} epochs, "
        f"on {runtime.hardware(devices)}, in {folder}."
    )

    peak, record = settings.learning_rate, folder / "range_test.json"
    if peak is None and hosts.any_host(record.is_file()):
        peak = files.read_json(record)["peak_rate"]
    elif peak is None:
        result = run_range_test(
            learner, config.range_test, start, loader, config.seed, settings.batch_size, responses
        )
        peak = result.peak_rate
        say(f"The range test picked a peak rate of {peak:.3g}.")
        if hosts.is_writer():
            files.write_json(record, dataclasses.asdict(result))

    def validate(variables: Variables) -> dict[str, Any]:
        model = Model(spec_of(config, data.labels), merged(frozen, variables), config)
        return overall(score_split(model, stored, "validation"))

    total = np.int32(epochs * order.steps_per_epoch)
    with (
        contextlib.closing(folders.History(folder, on_epoch)) as history,
        contextlib.closing(Checkpoints(folder / "checkpoints")) as checkpoints,
    ):
        job = Job(
            settings=settings,
            steps=programs(learner).steps,
            constants=Constants(np.int32(config.seed), np.float32(peak), total, responses),
            loader=loader,
            order=order,
            validate=validate if len(data.part("validation")) else None,
            record=history if hosts.is_writer() else lambda _: None,
        )
        variables, progress = run_loop(job, start, checkpoints)
    return merged(frozen, variables), progress, stored


def _model(
    config: Config, stored: StoredClips, variables: Variables, inherited: Provenance
) -> Model:
    data = stored.data
    used = data.clips[data.clips["split"] != "test"]  # Validation clips shape the model too.
    own = Provenance(
        np.r_[used["fingerprint"], location_fingerprints(used)],
        data.store.sketches.of(used.index.to_numpy()),
        tuple(data.part("train").get("device", ())),
    )
    spec = spec_of(
        config,
        data.labels,
        knows_silence=bool(silent_classes(data)),
        clip_seconds=shortest_class_seconds(data),
        hears_brief_sounds=not config.task.is_exclusive,
    )
    model = Model(spec, as_stored(variables, config), config, combined([inherited, own]))
    if config.train.calibrate:
        spec = dataclasses.replace(spec, temperature=validation_temperature(model, stored))
    return dataclasses.replace(model, spec=spec, detector=fitted_detector(model, stored))


def _finish(
    model: Model, stored: StoredClips, progress: Progress, folder: Path, robustness: bool
) -> dict[str, Any]:
    data, scores = stored.data, score_split(model, stored, "test")
    clips = with_familiarity(scores.clips, model.provenance.seen)
    scores = dataclasses.replace(scores, clips=clips, trained_devices=model.provenance.devices)
    metrics = metrics_of(scores) | {
        "train_segments_per_second": progress.timed_segments / progress.timed_seconds,
        "giveaways": data.giveaways,
        "train_seconds": progress.timed_seconds,
        "parameters": parameter_count(model.variables),
        "epoch": progress.best_epoch or len(progress.history),
    }
    if len(data.part("validation")):
        metrics["validation"] = overall(score_split(model, stored, "validation"))
    if hosts.is_writer():
        save_model(model, folder / "model")
        save_scores(scores, folder)
        if robustness:
            metrics["robustness"] = trials.robustness(Classifier([model]), scores, is_quick=True)
        write_report(folder, folder.name, scores, metrics, model=model, clips=data.clips)
        files.write_json(folder / "metrics.json", metrics)  # It comes last, and marks the end.
    hosts.wait_for_all()
    return metrics
