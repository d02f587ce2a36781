"""Augmentations that mix each example with a partner from anywhere in the global batch."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ascjax.ops.parallel import Shard

T = TypeVar("T")


def mixup(key: PRNGKeyArray, tree: T, chance: float, alpha: float, shard: Shard) -> T:
    """Mixes every array in `tree` with one weight and one permutation."""
    chance_key, weight_key, order_key = jax.random.split(key, 3)
    weight = jax.random.beta(weight_key, alpha, alpha, dtype=jnp.float32)
    weight = jnp.where(jax.random.bernoulli(chance_key, chance), weight, 1)
    return jax.tree.map(lambda x: weight * x + (1 - weight) * shard.partners(order_key, x), tree)


def mixstyle(
    key: PRNGKeyArray,
    x: Float[Array, "batch bins frames channels"],
    chance: float,
    alpha: float,
    shard: Shard,
) -> Float[Array, "batch bins frames channels"]:
    """Freq-MixStyle: mixes each bin's mean and deviation over time, as another device would."""
    chance_key, weight_key, order_key = jax.random.split(key, 3)
    draw = jax.vmap(lambda k: jax.random.beta(k, alpha, alpha, (1, 1, 1), jnp.float32))
    weight = draw(shard.keys(weight_key, len(x)))
    own = jax.lax.stop_gradient(
        (x.mean(2, keepdims=True), jnp.sqrt(x.var(2, keepdims=True) + 1e-6))
    )
    mean, deviation = (weight * s + (1 - weight) * shard.partners(order_key, s) for s in own)
    restyled = (x - own[0]) / own[1] * deviation + mean
    return jnp.where(jax.random.bernoulli(chance_key, chance), restyled, x)
