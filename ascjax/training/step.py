"""One compiled step: augmentation, front end, network, loss and update."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int16

from ascjax.augment.pipeline import augmented_views
from ascjax.components import Part
from ascjax.config import Config
from ascjax.errors import UserError
from ascjax.frontends.views import Views
from ascjax.machine import backend, runtime
from ascjax.machine.parallel import DEVICES, data_parallel, replicate
from ascjax.models.network import Network, Variables
from ascjax.system import files
from ascjax.tasks import Task
from ascjax.training.optimizers import Optimizer, one_cycle

Data = Array | np.ndarray

_SWEEP_MOMENTUM = 0.9


class State(NamedTuple):
    step: Any
    variables: Variables
    optimizer: Any


class Batch(NamedTuple):
    """One device's examples. `teacher` holds softened probabilities when distilling.

    Frozen `features` take the place of `pcm`. One of them is the flag "as_recorded".
    """

    pcm: Int16[Data, "*steps batch samples"] | None
    gains: Float[Data, "*steps batch"]
    targets: Float[Data, "*steps batch classes"]
    takes_response: Bool[Data, "*steps batch"]
    teacher: Float[Data, "*steps batch classes"] | None = None
    features: dict[str, Any] | None = None


class Constants(NamedTuple):
    """What differs between seeds and folds. These are inputs, so they share a compiled step.

    So does the range test. A `sweep` from 0 up has no mixup, and its rate starts at `peak_rate`
    and is multiplied by `growth` at each step.
    """

    seed: Any
    peak_rate: Any
    total_steps: Any
    responses: Any = None  # Shaped (count, taps).
    sweep: Any = np.int32(-1)
    growth: Any = np.float32(1)


@dataclass(frozen=True)
class Loss:
    task: Task
    label_smoothing: float
    teacher_weight: float
    teacher_temperature: float

    def __call__(self, logits: Array, targets: Any, teacher: Any) -> Float[Array, ""]:
        """Where the logits have a first axis of heads, each head is scored on its own."""
        loss = self.task.loss(logits, jnp.broadcast_to(targets, logits.shape), self.label_smoothing)
        if teacher is None:
            return loss
        weight, temperature = self.teacher_weight, self.teacher_temperature
        imitation = self.task.loss(logits / temperature, jnp.broadcast_to(teacher, logits.shape))
        return (1 - weight) * loss + weight * temperature**2 * imitation


@dataclass(frozen=True)
class Learner:
    """All that a step depends on. Runs with equal learners share their compiled programs."""

    network: Network
    augmentations: tuple[Part, ...]
    loss: Loss
    optimizer: Optimizer


def learner_of(config: Config, classes: int) -> Learner:
    x = config.train
    return Learner(
        config.network(classes),
        config.augmentations(),
        Loss(config.task, x.label_smoothing, x.teacher_weight, x.teacher_temperature),
        Optimizer(x.optimizer, x.warmup, x.weight_decay, x.freeze, x.slow, x.slow_factor),
    )


def initial_state(learner: Learner, seed: Any) -> State:
    """It has the head's variables alone. An encoder's join them only if it is fine-tuned."""
    return state_of(learner, learner.network.init_head(jax.random.key(seed)))


def state_of(learner: Learner, variables: Variables) -> State:
    moments = learner.optimizer.at(0.0, 0.0).init(variables["params"])
    return State(jnp.zeros((), jnp.int32), variables, moments)


def train_step(
    learner: Learner, state: State, batch: Batch, constants: Constants
) -> tuple[State, Float[Array, ""]]:
    """The state after one batch, and the loss before it. It runs under `data_parallel`."""
    network, optimizer, trains = learner.network, learner.optimizer, constants.sweep < 0
    share, momentum = one_cycle(state.step, constants.total_steps, optimizer.warmup)
    rate = constants.peak_rate * jnp.where(trains, share, constants.growth**state.step)
    momentum = jnp.where(trains, momentum, _SWEEP_MOMENTUM)
    key = jax.random.fold_in(jax.random.key(constants.seed), 2 + constants.sweep)
    augment_key, dropout_key = jax.random.split(jax.random.fold_in(key, state.step))
    targets = batch.targets, batch.teacher
    if batch.features:
        views, run = Views.widened(batch.features), network.head
    else:
        run = network.apply  # type: ignore[assignment]
        views, targets = augmented_views(
            augment_key,
            jnp.asarray(batch.pcm) * batch.gains[:, None],
            targets,
            network.views,
            learner.augmentations,
            sample_rate=network.sample_rate,
            shard=DEVICES,
            labels=batch.targets,
            responses=constants.responses,
            takes_response=batch.takes_response,
            mixes=trains,
        )

    def loss_of(params: Any) -> tuple[Array, Any]:
        variables = {**state.variables, "params": optimizer.trainable(params)}
        (logits, _), statistics = run(variables, views, dropout_key, DEVICES)
        return learner.loss(logits, *targets), statistics

    params = state.variables["params"]
    (loss, statistics), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
    loss, grads = DEVICES.mean((loss, grads))
    changes, moments = optimizer.at(rate, momentum).update(grads, state.optimizer, params)
    variables = {**statistics, "params": optax.apply_updates(params, optimizer.scaled(changes))}
    return State(state.step + 1, variables, moments), loss


def train_steps(
    learner: Learner, state: State, batches: Batch, constants: Constants, stop: Any
) -> tuple[State, Float[Array, " steps"]]:
    """A step for each of some batches. From step `stop` on, they are padding and change nothing."""
    if len(batches.gains) == 1:
        state, loss = train_step(learner, state, jax.tree.map(lambda x: x[0], batches), constants)
        return state, loss[None]

    def one(before: State, batch: Batch) -> tuple[State, Array]:
        after, loss = train_step(learner, before, batch, constants)
        return jax.tree.map(functools.partial(jnp.where, before.step < stop), after, before), loss

    return jax.lax.scan(one, state, batches)


def sweep_steps(
    learner: Learner, states: State, batches: list[Batch], constants: Constants, stop: Any
) -> tuple[State, Float[Array, "sweeps steps"]]:
    """`train_steps` for a stack of states, each with its batches and its `constants.sweep`."""

    def one(state: State, own: Batch, sweep: Array) -> tuple[State, Array]:
        return train_steps(learner, state, own, constants._replace(sweep=sweep), stop)

    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *batches)
    return jax.vmap(one)(states, stacked, constants.sweep)


class Programs(NamedTuple):
    """`start(seed)` gives a state. The others run on every device, and donate their state."""

    start: Any
    steps: Any
    sweeps: Any


@functools.lru_cache(maxsize=4)
def programs(learner: Learner) -> Programs:
    compiled = functools.partial(data_parallel, in_axes=(None, 0, None, None), donate=(0,))
    return Programs(
        start=backend.jit_once(functools.partial(initial_state, learner)),
        steps=compiled(functools.partial(train_steps, learner)),
        sweeps=compiled(functools.partial(sweep_steps, learner)),
    )


def step_bytes(learner: Learner, state: State, batches: Batch, constants: Constants) -> int:
    """Compiles the step as training will call it, and gives the memory it needs on each device."""
    state, constants = replicate((state, constants), batches.gains.shape[0])
    lowered = programs(learner).steps.lower(state, batches, constants, np.int32(0))
    sizes = lowered.compile().memory_analysis()
    return int(sizes.temp_size_in_bytes + sizes.argument_size_in_bytes)


def starting_state(learner: Learner, seed: int, batch_size: int) -> State:
    """The state before the first step, on the host."""
    start = programs(learner).start
    require_memory(start.eval_shape(seed), learner.network, batch_size)
    return jax.tree.map(np.array, start(seed))


def require_memory(state: Any, network: Network, batch_size: int) -> None:
    """Refuses a run that cannot fit, given the shapes of its state."""
    # These are lower bounds: the state with its gradients, and a few copies of a batch's audio.
    weights = 1.5 * sum(4 * leaf.size for leaf in jax.tree.leaves(state))
    audio, memory = 16.0 * batch_size * network.samples, runtime.device_memory()
    audio /= 1 if backend.on_cpu() else jax.device_count()
    for size, setting in ((weights, "model.widths or model.head"), (audio, "train.batch_size")):
        if size > memory:
            raise UserError(
                f"Training would need over {files.size_text(size)} of memory, and there is "
                f"{files.size_text(memory)}. Lower {setting}."
            )
