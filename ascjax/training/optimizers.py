"""SGD and Adam on a one-cycle schedule, as PyTorch's OneCycleLR defines it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from ascjax.models.adapter import is_within

Scalar = Float[Array, ""] | float


def one_cycle(step: Scalar, total: Scalar, warmup: float) -> tuple[Array, Array]:
    """The share of the peak rate, and the momentum that runs against it.

    With no warm-up it is plain cosine annealing.
    """
    xp: Any = jnp if isinstance(step, jax.Array) else np  # The host must not wait for a device.
    turn = xp.maximum(warmup * total - 1, 1) if warmup else 0
    rising = step < turn
    progress = xp.where(
        rising, step / xp.maximum(turn, 1), (step - turn) / xp.maximum(total - 1 - turn, 1)
    )
    ease = (1 - xp.cos(np.pi * progress)) / 2
    height, floor = xp.where(rising, ease, 1 - ease), xp.where(rising, 1 / 25, 1 / 250_000)
    return floor + (1 - floor) * height, 0.95 - 0.1 * height


@dataclass(frozen=True)
class Optimizer:
    """`frozen` and `slow` are patterns that name parts of the network."""

    kind: str
    warmup: float
    weight_decay: float
    frozen: tuple[str, ...] = ()
    slow: tuple[str, ...] = ()
    slow_factor: float = 1.0

    def at(self, rate: Scalar, momentum: Scalar) -> optax.GradientTransformation:
        """One step's transformation. The rate is an input, so a new schedule compiles nothing."""

        def decays(params: optax.Params) -> optax.Params:
            # Norms, biases and cut-offs do not decay.
            return jax.tree.map(lambda x: x.ndim > 1, params)

        if self.kind == "adam":
            return optax.adamw(rate, weight_decay=self.weight_decay, mask=decays)
        decay = optax.add_decayed_weights(self.weight_decay, mask=decays)
        return optax.chain(decay, optax.sgd(rate, momentum))

    def trainable(self, params: Any) -> Any:
        """The parameters, with no gradient and so no backward pass for the frozen ones."""
        return _by_part(params, self.frozen, jax.lax.stop_gradient)

    def scaled(self, changes: Any) -> Any:
        """An update, decay included, as the slow and the frozen parts take it."""
        slowed = _by_part(changes, self.slow, lambda x: self.slow_factor * x)
        return _by_part(slowed, self.frozen, jnp.zeros_like)


def _by_part(tree: Any, patterns: tuple[str, ...], change: Callable[[Array], Array]) -> Any:
    return jax.tree.map_with_path(
        lambda path, x: change(x) if is_within([step.key for step in path], patterns) else x, tree
    )
