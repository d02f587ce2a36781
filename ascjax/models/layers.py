"""Layers that every network shares, with PyTorch's defaults."""

import math
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ascjax.config import Config
from ascjax.ops import backend
from ascjax.ops.conv import convolve
from ascjax.ops.parallel import WHOLE, Shard

_MOMENTUM, _EPSILON = 0.9, 1e-5


@dataclass(frozen=True)
class Mode:
    """How a network runs: training or not, the type of its activations, and on which shard."""

    train: bool = False
    dtype: DTypeLike = jnp.float32
    shard: Shard = WHOLE


Outputs = tuple[Float[Array, "batch classes"], Float[Array, "batch latent"]]


class Network(nn.Module):
    """A whole classifier, which maps `Views` to logits and an embedding."""

    config: Config
    classes: int
    mode: Mode


def uniform(fan_in: int) -> Initializer:
    """PyTorch's initialisation of weights and biases."""
    bound = 1 / math.sqrt(fan_in)
    return lambda key, shape, dtype=None, out_sharding=None: jax.random.uniform(
        key, shape, jnp.float32, -bound, bound
    )


class Dense(nn.Module):
    features: int
    starts_at_zero: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "batch in"]) -> Float[Array, "batch features"]:
        start = nn.initializers.zeros if self.starts_at_zero else uniform(x.shape[-1])
        kernel = self.param("kernel", start, (x.shape[-1], self.features))
        bias = self.param("bias", start, (self.features,))
        return jnp.matmul(x, kernel, precision="highest") + bias


class Conv(nn.Module):
    """A convolution with no bias, initialised He-normal by fan-out."""

    features: int
    size: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    groups: int = 1

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w in"]) -> Float[Array, "batch h2 w2 features"]:
        start = nn.initializers.variance_scaling(2, "fan_out", "normal")
        kernel = self.param(
            "kernel", start, (*self.size, x.shape[-1] // self.groups, self.features)
        )
        return convolve(x, kernel.astype(x.dtype), self.stride)


class BatchNorm(nn.Module):
    """Batch norm over the global batch. `with_moments` serves blocks that pool first."""

    features: int
    mode: Mode

    def setup(self) -> None:
        shape = (self.features,)
        self.scale = self.param("scale", nn.initializers.ones, shape)
        self.bias = self.param("bias", nn.initializers.zeros, shape)
        self.mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        self.var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)

    def __call__(self, x: Float[Array, "*batch features"]) -> Float[Array, "*batch features"]:
        rows = x.astype(backend.wide_dtype(x.dtype)).reshape(-1, self.features)
        if not self.mode.train:
            return self._normalize(x, self.mean.value, self.var.value)
        return self.with_moments(x, rows.mean(0), (rows * rows).mean(0), len(rows))

    def with_moments(
        self, x: Array, mean: Array, mean_square: Array, count: int, offset: Array | float = 0.0
    ) -> Array:
        """Normalises `x + offset`, given the moments of the `count` values that `x` came from."""
        if not self.mode.train:
            return self._normalize(x, self.mean.value - offset, self.var.value)
        mean, mean_square = self.mode.shard.mean((mean, mean_square))
        var = jnp.maximum(mean_square - mean**2, 0)
        count *= self.mode.shard.count
        unbiased = var * (count / max(count - 1, 1))
        self.mean.value = _MOMENTUM * self.mean.value + (1 - _MOMENTUM) * (mean + offset)
        self.var.value = _MOMENTUM * self.var.value + (1 - _MOMENTUM) * unbiased
        return self._normalize(x, mean, var)

    def _normalize(self, x: Array, mean: Array, var: Array) -> Array:
        gain = self.scale * jax.lax.rsqrt(var + _EPSILON)
        return (x.astype(gain.dtype) * gain + (self.bias - mean * gain)).astype(x.dtype)


class Dropout(nn.Module):
    """Dropout whose masks do not depend on the number of devices."""

    rate: float
    mode: Mode

    @nn.compact
    def __call__(self, x: Float[Array, "batch features"]) -> Float[Array, "batch features"]:
        if not (self.mode.train and self.rate):
            return x
        keys = self.mode.shard.keys(self.make_rng("dropout"), len(x))
        keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - self.rate, x.shape[1:]))(keys)
        return jnp.where(keep, x / (1 - self.rate), 0)
