"""Augmentations that mix each example with a partner from anywhere in the global batch."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.special import betaincinv

from ascjax.ops.parallel import Shard

T = TypeVar("T")

_QUANTILES = 4096


def symmetric_beta(key: PRNGKeyArray, alpha: float) -> Float[Array, ""]:
    """A draw from Beta(alpha, alpha), by a table of its quantiles.

    `jax.random.beta` rejects in a loop, and a GPU waits for the host at each turn of a loop.
    """
    table = betaincinv(alpha, alpha, (np.arange(_QUANTILES) + 0.5) / _QUANTILES)
    return jnp.asarray(table, jnp.float32)[jax.random.randint(key, (), 0, _QUANTILES)]


def mixup(key: PRNGKeyArray, tree: T, chance: Array | float, alpha: float, shard: Shard) -> T:
    """Mixes every array in `tree` with one weight and one permutation."""
    chance_key, weight_key, order_key = jax.random.split(key, 3)
    weight = symmetric_beta(weight_key, alpha)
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
    draw = jax.vmap(lambda k: symmetric_beta(k, alpha).reshape(1, 1, 1))
    weight = draw(shard.keys(weight_key, len(x)))
    own = jax.lax.stop_gradient(
        (x.mean(2, keepdims=True), jnp.sqrt(x.var(2, keepdims=True) + 1e-6))
    )
    mean, deviation = (weight * s + (1 - weight) * shard.partners(order_key, s) for s in own)
    restyled = (x - own[0]) / own[1] * deviation + mean
    return jnp.where(jax.random.bernoulli(chance_key, chance), restyled, x)


def recolour(
    key: PRNGKeyArray,
    x: Float[Array, "batch bins frames channels"],
    targets: Float[Array, "batch classes"],
    strength: float,
    shard: Shard,
) -> Float[Array, "batch bins frames channels"]:
    """Adds a random multiple of how a partner's mean spectrum departs from that of its class.

    Rooms and microphones colour all classes alike, so each learns from the others what to ignore.
    """
    weight_key, order_key = jax.random.split(key)
    spectra = x.mean(2).reshape(len(x), -1)
    shared_labels = jnp.matmul(targets, shard.gather(targets).T, precision="highest")
    class_sums = jnp.matmul(shared_labels, shard.gather(spectra), precision="highest")
    counts = shared_labels.sum(1, keepdims=True)  # A multi-label example may have no label.
    departures = (counts * spectra - class_sums) / jnp.maximum(counts, 1)
    weights = jax.vmap(lambda k: jax.random.normal(k, (1,), jnp.float32))(
        shard.keys(weight_key, len(x))
    )
    colour = strength * weights * shard.partners(order_key, departures)
    return x + colour.reshape(len(x), x.shape[1], 1, x.shape[3])
