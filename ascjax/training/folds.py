"""The training set that a network's `prefit` borrows: frozen features, and runs on their folds."""

import functools
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from ascjax.config import Config
from ascjax.datasets.dataset import one_hot
from ascjax.datasets.splits import evenly_spaced
from ascjax.frontends.views import Views
from ascjax.machine import runtime
from ascjax.machine.parallel import replicate
from ascjax.models.network import Network, Variables, merged
from ascjax.models.stacking import OutOfFold
from ascjax.system.cores import THREADS
from ascjax.system.progress import say
from ascjax.tasks import Task
from ascjax.training.checkpoints import on_host
from ascjax.training.examples import epochs_of, training_order
from ascjax.training.loader import Examples, Loader
from ascjax.training.step import Constants, Learner, State, programs

_MOST_ROWS, _MOST_LOGITS, _ROWS_AT_ONCE = 20_000, 500_000, 512
_RUN_WINDOWS, _LEAST_RUNS = 10, 4


@dataclass(frozen=True)
class Folds:
    """`numbers` has each example's fold. The examples begin with those that are not augmented."""

    config: Config
    learner: Learner
    start: State
    examples: Examples
    numbers: Int[np.ndarray, " n"]

    @property
    def task(self) -> Task:
        return self.config.task

    def sample(self) -> Mapping[str, np.ndarray]:
        return self.examples.features_of(evenly_spaced(len(self.numbers), _MOST_ROWS))

    def out_of_fold(self, fitted: Mapping[str, np.ndarray], method: str) -> OutOfFold:
        examples, folds, stop = self.examples, self.numbers, threading.Event()
        say(f"Weighing the heads on {self.config.train.blend_folds} folds of the recordings.")
        start = self.start._replace(
            variables=merged(self.start.variables, {"fitted": dict(fitted)})
        )
        clips = np.cumsum(np.diff(examples.store.clips_of(examples.segments), prepend=-1) != 0)
        is_held = sampled(examples.labels, clips, examples.classes)
        is_held &= ~pd.Series(examples.feature_rows).duplicated().to_numpy()
        apply = functools.partial(_apply, self.learner.network, method)
        first = examples.features_of(np.zeros(_ROWS_AT_ONCE, int))
        like = jax.eval_shape(apply, start.variables, first)

        def of_fold(fold: int) -> tuple[np.ndarray, np.ndarray]:
            # A class that the other folds lack says nothing about how good a head is.
            is_known = np.isin(examples.labels, np.union1d(examples.labels[folds != fold], [-1]))
            held = np.flatnonzero((folds == fold) & is_held & is_known.all(1))
            if not (len(held) and (folds != fold).any()):
                return held[:0], np.zeros((0, *like.shape[1:]))
            variables = self._trained(start, examples.subset(np.flatnonzero(folds != fold)), stop)
            batches = np.resize(held, (-(-len(held) // _ROWS_AT_ONCE), _ROWS_AT_ONCE))
            logits = [apply(variables, examples.features_of(rows)) for rows in batches]
            return held, np.concatenate(logits)[: len(held)]

        # Several hosts must launch their collectives in one order, so they take the folds in turn.
        with ThreadPoolExecutor(THREADS + 1 if jax.process_count() == 1 else 1) as pool:
            try:
                results = list(pool.map(of_fold, np.unique(folds)))
            finally:
                stop.set()  # After Ctrl-C, the folds that are still running need not finish.
        held, logits = map(np.concatenate, zip(*results, strict=True))
        order = np.argsort(held)
        found = examples.subset(held := held[order])
        return OutOfFold(
            logits=logits[order],
            targets=one_hot(found.labels, found.classes),
            clips=clips[held],
            peaks=found.store.gains[found.segments].astype(float),
            is_original=found.feature_rows == found.segments,
            as_recorded=found.features["as_recorded"][found.feature_rows],
        )

    def _trained(self, start: State, examples: Examples, stop: threading.Event) -> Variables:
        """The run's own schedule on these examples. It takes seconds, so it keeps no checkpoint."""
        settings, order = self.config.train, training_order(self.config, examples, is_quiet=True)
        total = epochs_of(self.config, order) * order.steps_per_epoch
        loader = Loader(examples, "stream", runtime.devices_for(settings.batch_size, is_tiny=True))
        seed, rate = np.int32(self.config.seed), np.float32(settings.learning_rate)
        state, constants = replicate(
            (start, Constants(seed, rate, np.int32(total))), loader.devices
        )
        for steps, batches in loader.batches(order, 0, total):
            state, losses = programs(self.learner).steps(
                state, batches, constants, np.int32(steps.stop)
            )
            losses.block_until_ready()
            if stop.is_set():
                break
        return on_host(state.variables)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(network: Network, method: str, variables: Variables, features: Any) -> Any:
    with jax.default_matmul_precision("highest"):
        return network.module.apply(variables, Views.widened(features), False, method=method)


def sampled(
    labels: Int[np.ndarray, "n most"], clips: Int[np.ndarray, " n"], classes: int
) -> Bool[np.ndarray, " n"]:
    """As many windows as a fit has time for: short runs of them, evenly from every class."""
    if len(clips) * classes <= _MOST_LOGITS:
        return np.ones(len(clips), bool)
    per_class = max(_LEAST_RUNS, _MOST_LOGITS // classes**2)
    length = min(_RUN_WINDOWS, per_class // _LEAST_RUNS)
    is_first = (np.arange(len(clips)) - np.searchsorted(clips, clips)) % length == 0
    runs, of_runs = np.cumsum(is_first) - 1, labels[is_first]
    chosen, rng = np.zeros(len(of_runs), bool), np.random.default_rng(0)
    for label in range(classes):
        members = np.flatnonzero((of_runs == label).any(1))
        chosen[rng.permutation(members)[: per_class * len(of_runs) // len(clips) + 1]] = True
    return chosen[runs]
