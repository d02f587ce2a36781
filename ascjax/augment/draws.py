"""The random draws that augmentations share."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ascjax.machine.parallel import Shard

_QUANTILES = 4096


def uniform(key: PRNGKeyArray, low: float, high: float) -> Float[Array, ""]:
    return jax.random.uniform(key, (), jnp.float32, low, high)


def chosen(key: PRNGKeyArray, chance: float, count: int, shard: Shard) -> Bool[Array, " count"]:
    """Picks each of a device's `count` examples with this chance."""
    return jax.vmap(lambda k: jax.random.bernoulli(k, float(chance)))(shard.keys(key, count))


def random_span(key: PRNGKeyArray, size: int, most: float) -> Array:
    """True on one random run of up to the share `most` of `size` positions."""
    length_key, start_key = jax.random.split(key)
    length = jax.random.randint(length_key, (), 0, int(most * size) + 1)
    position = jnp.arange(size) - jax.random.randint(start_key, (), 0, size - length + 1)
    return (position >= 0) & (position < length)


def symmetric_beta(key: PRNGKeyArray, alpha: float) -> Float[Array, ""]:
    """A draw from Beta(alpha, alpha), by a table of its quantiles.

    `jax.random.beta` rejects in a loop, and a GPU waits for the host at each turn of a loop.
    """
    from scipy.special import betaincinv  # Prediction should not wait for this import.

    table = betaincinv(alpha, alpha, (np.arange(_QUANTILES) + 0.5) / _QUANTILES)
    return jnp.asarray(table, jnp.float32)[jax.random.randint(key, (), 0, _QUANTILES)]
