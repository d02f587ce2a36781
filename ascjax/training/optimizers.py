"""SGD and Adam on a one-cycle schedule, as PyTorch's OneCycleLR defines it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from ascjax.config import Train

Scalar = Float[Array, ""] | float


def one_cycle(step: Scalar, total: Scalar, warmup: float) -> tuple[Array, Array]:
    """The share of the peak rate, and the momentum that runs against it.

    With no warm-up it is plain cosine annealing.
    """
    xp: Any = jnp if isinstance(step, jax.Array) else np  # the host must not wait for a device
    turn = xp.maximum(warmup * total - 1, 1) if warmup else 0
    rising = step < turn
    progress = xp.where(
        rising, step / xp.maximum(turn, 1), (step - turn) / xp.maximum(total - 1 - turn, 1)
    )
    ease = (1 - xp.cos(np.pi * progress)) / 2
    height, floor = xp.where(rising, ease, 1 - ease), xp.where(rising, 1 / 25, 1 / 250_000)
    return floor + (1 - floor) * height, 0.95 - 0.1 * height


def optimizer(settings: Train, rate: Scalar, momentum: Scalar) -> optax.GradientTransformation:
    """One step's optimiser. The rate is an input, so a new schedule compiles nothing."""

    def decays(params: optax.Params) -> optax.Params:
        return jax.tree.map(lambda x: x.ndim > 1, params)  # not norms, biases or cut-offs

    if settings.optimizer == "adam":
        return optax.adamw(rate, weight_decay=settings.weight_decay, mask=decays)
    decay = optax.add_decayed_weights(settings.weight_decay, mask=decays)
    return optax.chain(decay, optax.sgd(rate, momentum))
