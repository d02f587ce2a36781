"""Mixup, which changes every view and the targets alike."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray

from ascjax.augment import draws
from ascjax.components import augmentation
from ascjax.machine.parallel import WHOLE, Shard
from ascjax.settings import Positive, Probability


@augmentation("mixup", on="all", switches=("mixup",), whole_batch=True)
def mixup[T](
    key: PRNGKeyArray,
    batch: T,
    *,
    shard: Shard = WHOLE,
    mixes: Bool[Array, ""] | bool = True,
    mixup: Probability = 0.5,
    mixup_alpha: Positive = 0.2,
) -> T:
    """Mixes every array in `batch` with one weight and one permutation of the global batch.

    Settings:
        mixup: The chance of mixup for each batch.
        mixup_alpha: The parameter of the Beta distribution of its weight.
    """
    chance_key, weight_key, order_key = jax.random.split(key, 3)
    weight = draws.symmetric_beta(weight_key, mixup_alpha)
    weight = jnp.where(jax.random.bernoulli(chance_key, float(mixup) * mixes), weight, 1)
    return jax.tree.map(lambda x: weight * x + (1 - weight) * shard.partners(order_key, x), batch)
