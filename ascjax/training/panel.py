"""Gets a panel ready for its steps: its trunk, its summaries, their scales and its blend."""

import functools
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from ascjax.config import Config
from ascjax.data.splits import evenly_spaced, fold_numbers
from ascjax.frontends.colour import Gaussian
from ascjax.machine import runtime
from ascjax.machine.parallel import replicate
from ascjax.models.network import Network, Variables
from ascjax.progress import say
from ascjax.training import transfer
from ascjax.training.blending import blend_of
from ascjax.training.checkpoints import on_host
from ascjax.training.examples import epochs_of, training_order
from ascjax.training.feed import Examples, Feed, dispatches
from ascjax.training.prepare import Prepared
from ascjax.training.step import Constants, Learner, State, learner_of, programs, starting_state
from ascjax.training.summaries import with_summaries

_MOST_ROWS = 20_000


def prepared(
    config: Config,
    data: Prepared,
    examples: Examples,
    donor: transfer.Donor | None,
    responses: np.ndarray | None,
) -> tuple[State, Examples, Variables]:
    """The state to start from, the examples to train on, and the trunk if the state lacks it."""
    settings, learner = config.train, learner_of(config, len(data.labels))
    network, experts = learner.network, replace(learner, on_summaries=True)
    start = starting_state(experts, config.seed, settings.batch_size)
    variables = _with_trunk(learner, start.variables, is_replaced=donor is not None)
    if donor:
        variables = transfer.transplant(network, variables, data.labels, donor)
    summarized = with_summaries(
        examples, network, variables, learner.augmentations, settings.copies, responses
    )
    own = {name: variables["params"][name] for name in start.variables["params"]}
    trunk = {name: x for name, x in variables["params"].items() if name not in own}
    fitted = variables["fitted"] | _scales(network, summarized)
    start = start._replace(variables={"params": own, "fitted": fitted})

    say(f"Weighing the experts on {settings.blend_folds} folds of the training recordings.")
    clips = data.part("train")
    folds = pd.Series(fold_numbers(clips, settings.blend_folds), clips.index)
    folds = folds[data.store.clips_of(summarized.segments)].to_numpy()
    trained_on = functools.partial(_trained, config, experts, start, responses)
    fitted = fitted | blend_of(network, summarized, folds, trained_on, settings.multi_label)
    if not settings.fine_tune:
        return start._replace(variables={"params": own, "fitted": fitted}), summarized, trunk
    moments = _zeros(jax.eval_shape(learner.optimizer.at(0.0, 0.0).init, own | trunk))
    return State(start.step, {"params": own | trunk, "fitted": fitted}, moments), examples, {}


def _zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


def _with_trunk(learner: Learner, variables: Variables, is_replaced: bool) -> Variables:
    """Drawing millions of weights that a donor's will replace would only waste seconds."""
    if not learner.network.optional("has_trunk"):
        return variables
    if is_replaced:
        whole = _zeros(learner.network.shapes())
    else:
        whole = starting_state(replace(learner, on_summaries=False), 0, 2).variables
    return variables | {"params": whole["params"] | variables["params"]}


def _scales(network: Network, examples: Examples) -> dict[str, np.ndarray]:
    """The mean and the scale of what each expert learns from, and the usual colour."""
    rows = evenly_spaced(len(examples.segments), _MOST_ROWS)
    sample, as_recorded = examples.summaries_of(rows), examples.as_recorded[rows]
    usual = Gaussian.fitted(sample["colour"][as_recorded])
    fitted = {"colour_mean": usual.mean, "colour_whitener": usual.whitener}
    for expert in network.optional("experts"):
        x = sample[expert.name][as_recorded | (not expert.trusting)].astype(np.float32)
        fitted[f"{expert.name}_mean"], variances = x.mean(0), x.var(0)
        # A value that hardly varies in training must not swamp the rest when it does.
        fitted[f"{expert.name}_scale"] = 1 / np.sqrt(variances + 0.01 * variances.mean() + 1e-6)
    return fitted


def _trained(
    config: Config, learner: Learner, start: State, responses: Any, examples: Examples
) -> Variables:
    """The run's own schedule on these examples. It takes seconds, so it keeps no checkpoint."""
    order = training_order(config, examples, is_quiet=True)
    total = np.int32(epochs_of(config, order) * order.steps_per_epoch)
    feed = Feed(examples, "stream", runtime.devices_for(config.train.batch_size, is_tiny=True))
    rate = np.float32(config.train.learning_rate)
    constants = Constants(np.int32(config.seed), rate, total, responses)
    state, constants = replicate((start, constants), feed.devices)
    for steps, batches in feed.batches(order.__getitem__, dispatches(0, int(total))):
        state, losses = programs(learner).steps(state, batches, constants, np.int32(steps.stop))
        losses.block_until_ready()
    return on_host(state.variables)
