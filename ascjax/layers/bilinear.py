"""Fusing two embeddings by their pairwise products."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ascjax.layers.basic import Dense, dropout


class FactorizedBilinear(nn.Module):
    """Multi-modal factorised bilinear pooling, or MFB (Yu et al., 2017)."""

    factors: int = 3
    dropout: float = 0.1

    @nn.compact
    def __call__(
        self, a: Float[Array, "batch latent"], b: Float[Array, "batch other"], train: bool
    ) -> Float[Array, "batch latent"]:
        width = self.factors * a.shape[-1]
        product = Dense(width, name="first")(a) * Dense(width, name="second")(b)
        pooled = dropout(product, self.dropout, train).reshape(*a.shape, self.factors).sum(-1)
        # This is the signed square root, in a form whose gradient is finite at zero.
        return unit_length(pooled * jax.lax.rsqrt(jnp.maximum(jnp.abs(pooled), 1e-12)))


def unit_length(x: Float[Array, "*batch n"]) -> Float[Array, "*batch n"]:
    return x * jax.lax.rsqrt(jnp.maximum((x * x).sum(-1, keepdims=True), 1e-12))
