"""One compiled step: augmentation, front end, network, loss and update."""

import functools
import json
from dataclasses import asdict, replace
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int16

from ascjax import files
from ascjax.augment.pipeline import augmented_views
from ascjax.config import Config, RangeTest, Train, from_dict
from ascjax.errors import UserError
from ascjax.models.layers import Mode
from ascjax.models.network import Variables, build, initial_variables
from ascjax.ops import backend, runtime
from ascjax.ops.parallel import DEVICES, data_parallel
from ascjax.training.optimizers import one_cycle, optimizer

Data = Array | np.ndarray

_SWEEP_MOMENTUM = 0.9


class State(NamedTuple):
    step: Any
    variables: Variables
    optimizer: Any


class Batch(NamedTuple):
    """One device's examples. `teacher` holds softened probabilities when distilling."""

    levels: Int16[Data, "batch samples"]
    gains: Float[Data, " batch"]
    targets: Float[Data, "batch classes"]
    takes_response: Bool[Data, " batch"]
    teacher: Float[Data, "batch classes"] | None = None


class Constants(NamedTuple):
    """What differs between seeds and folds. These are inputs, so they share a compiled step.

    So does the range test: a `sweep` from 0 up takes the peak rate as it is, and has no mixup.
    """

    seed: Any
    peak_rate: Any
    total_steps: Any
    responses: Any = None  # (count, taps)
    sweep: Any = np.int32(-1)


def initial_state(config: Config, classes: int, seed: Any) -> State:
    variables = initial_variables(config, classes, jax.random.key(seed))
    moments = optimizer(config.train, 0.0, 0.0).init(variables["params"])
    return State(jnp.zeros((), jnp.int32), variables, moments)


def train_step(
    state: State, batch: Batch, constants: Constants, config: Config
) -> tuple[State, Float[Array, ""]]:
    """The state after one batch, and the loss before it. It runs under `data_parallel`."""
    settings, trains = config.train, constants.sweep < 0
    share, momentum = one_cycle(state.step, constants.total_steps, settings.warmup)
    rate = constants.peak_rate * jnp.where(trains, share, 1)
    momentum = jnp.where(trains, momentum, _SWEEP_MOMENTUM)
    key = jax.random.fold_in(jax.random.key(constants.seed), 2 + constants.sweep)
    augment_key, dropout_key = jax.random.split(jax.random.fold_in(key, state.step))
    views, (targets, teacher) = augmented_views(
        augment_key,
        jnp.asarray(batch.levels) * batch.gains[:, None],
        (batch.targets, batch.teacher),
        config,
        DEVICES,
        constants.responses,
        jnp.asarray(batch.takes_response),
        mixes=trains,
    )
    if smoothing := settings.label_smoothing:
        chance = 0.5 if settings.multi_label else 1 / targets.shape[1]
        targets = (1 - smoothing) * targets + smoothing * chance
    mode = Mode(True, backend.compute_dtype(settings.precision), DEVICES)
    network = build(config, targets.shape[1], mode)
    entropy = (
        optax.sigmoid_binary_cross_entropy if settings.multi_label else optax.softmax_cross_entropy
    )

    def loss_of(params: Any) -> tuple[Array, Any]:
        outputs: Any = network.apply(
            {**state.variables, "params": params},
            views,
            rngs={"dropout": dropout_key},
            mutable=["batch_stats"],
        )
        (logits, _), statistics = outputs
        loss = entropy(logits, targets).mean()
        if teacher is not None:
            weight, temperature = settings.teacher_weight, settings.teacher_temperature
            imitation = temperature**2 * entropy(logits / temperature, teacher).mean()
            loss = (1 - weight) * loss + weight * imitation
        return loss, statistics

    params = state.variables["params"]
    (loss, statistics), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
    loss, grads = DEVICES.mean((loss, grads))
    changes, moments = optimizer(settings, rate, momentum).update(grads, state.optimizer, params)
    variables = {**statistics, "params": optax.apply_updates(params, changes)}
    return State(state.step + 1, variables, moments), loss


class Programs(NamedTuple):
    """`start(seed)` gives a state; `step(state, batch, constants)` donates its state.

    `steps` is `step` vmapped over lists of its arguments.
    """

    start: Any
    step: Any
    steps: Any


def programs(config: Config, classes: int) -> Programs:
    """A config's compiled functions, shared by the runs that differ only in their constants."""
    # A setting that the step reads must be listed here. The others share one compiled program.
    read = "optimizer warmup weight_decay precision label_smoothing multi_label teacher_weight"
    names = [*read.split(), "teacher_temperature"]
    train = Train(learning_rate=1.0, **{name: getattr(config.train, name) for name in names})
    shared = replace(config, name="", seed=0, train=train, range_test=RangeTest())
    return _programs(json.dumps(asdict(shared)), classes)


@functools.lru_cache(maxsize=4)
def _programs(settings: str, classes: int) -> Programs:
    config = from_dict(json.loads(settings))

    def start(seed: Any) -> State:
        return initial_state(config, classes, seed)

    def step(state: State, batch: Batch, constants: Constants) -> Any:
        return train_step(state, batch, constants, config)

    def steps(*lists: list[Any]) -> Any:
        stacked = (jax.tree.map(lambda *parts: jnp.stack(parts), *each) for each in lists)
        states, losses = jax.vmap(step)(*stacked)
        return [jax.tree.map(itemgetter(i), states) for i in range(len(losses))], losses

    compile_ = functools.partial(data_parallel, in_axes=(None, 0, None), donate=(0,))
    return Programs(jax.jit(start), compile_(step), compile_(steps))


def starting_state(config: Config, classes: int) -> State:
    """The state before the first step, on the host. A run that cannot fit in memory is refused."""
    start, memory = programs(config, classes).start, runtime.device_memory()
    # These are lower bounds: the state with its gradients, and a few copies of a batch's audio.
    weights = 1.5 * sum(4 * leaf.size for leaf in jax.tree.leaves(start.eval_shape(config.seed)))
    audio = 16.0 * config.train.batch_size * config.audio.segment_samples
    audio /= 1 if backend.on_cpu() else jax.device_count()
    for size, setting in ((weights, "model.widths or model.head"), (audio, "train.batch_size")):
        if size > memory:
            raise UserError(
                f"Training would need over {files.size_text(size)} of memory, and there is "
                f"{files.size_text(memory)}. Lower {setting}."
            )
    return jax.tree.map(np.array, start(config.seed))
