"""Dense layers, convolutions and batch norm, with PyTorch's defaults."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ascjax.errors import UserError
from ascjax.machine import backend
from ascjax.machine.parallel import Shard
from ascjax.ops.conv import convolve

_MOMENTUM, _EPSILON = 0.9, 1e-5


def uniform(fan_in: int) -> Initializer:
    """PyTorch's initialisation of weights and biases."""
    bound = 1 / math.sqrt(fan_in)
    return lambda key, shape, dtype=None, out_sharding=None: jax.random.uniform(
        key, shape, jnp.float32, -bound, bound
    )


def require_odd(size: tuple[int, int]) -> None:
    if len(size) != 2 or not all(length % 2 for length in size):
        raise UserError(f"ascjax's convolutions take two odd sizes, not {size}. Use nn.Conv.")


class Dense(nn.Module):
    """A dense layer that stays at full float32 precision on every backend."""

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
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w in"]) -> Float[Array, "batch h2 w2 features"]:
        require_odd(self.size)
        start = nn.initializers.variance_scaling(2, "fan_out", "normal")
        kernel = self.param(
            "kernel", start, (*self.size, x.shape[-1] // self.groups, self.features)
        )
        dtype = self.dtype or backend.wide_dtype(x.dtype)
        return convolve(x.astype(dtype), kernel.astype(dtype), self.stride)


class BatchNorm(nn.Module):
    """Batch norm over every device on `axis_name`. `with_moments` serves blocks that pool first.

    A `frozen` one uses its running statistics in training too.
    """

    features: int
    axis_name: str | None = None
    frozen: bool = False

    def setup(self) -> None:
        shape = (self.features,)
        self.scale = self.param("scale", nn.initializers.ones, shape)
        self.bias = self.param("bias", nn.initializers.zeros, shape)
        self.mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        self.var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)

    def __call__(
        self, x: Float[Array, "*batch features"], train: bool
    ) -> Float[Array, "*batch features"]:
        rows = x.astype(backend.wide_dtype(x.dtype)).reshape(-1, self.features)
        if self.frozen or not train:
            return self._normalize(x, self.mean.value, self.var.value)
        return self.with_moments(x, train, (rows.mean(0), (rows * rows).mean(0)), len(rows))

    def with_moments(
        self, x: Array, train: bool, moments: Any, count: int, offset: Array | float = 0.0
    ) -> Array:
        """Normalises `x + offset`, given the mean and mean square of `count` values like `x`."""
        if self.frozen or not train:
            return self._normalize(x, self.mean.value - offset, self.var.value)
        shard = Shard(self.axis_name)
        mean, mean_square = shard.mean(moments)
        var = jnp.maximum(mean_square - mean**2, 0)
        count *= shard.count
        unbiased = var * (count / max(count - 1, 1))
        if not self.is_initializing():
            self.mean.value = _MOMENTUM * self.mean.value + (1 - _MOMENTUM) * (mean + offset)
            self.var.value = _MOMENTUM * self.var.value + (1 - _MOMENTUM) * unbiased
        return self._normalize(x, mean, var)

    def _normalize(self, x: Array, mean: Array, var: Array) -> Array:
        gain = self.scale * jax.lax.rsqrt(var + _EPSILON)
        return (x.astype(gain.dtype) * gain + (self.bias - mean * gain)).astype(x.dtype)


def dropout(x: Array, rate: float, train: bool) -> Array:
    return nn.Dropout(rate, deterministic=not train)(x)


def hidden_layers(
    x: Float[Array, "batch in"], widths: tuple[int, ...], rate: float, train: bool
) -> Float[Array, "batch out"]:
    """Dropout, a dense layer, batch norm and leaky ReLU for each width, in the calling module."""
    for index, width in enumerate(widths):
        x = Dense(width, name=f"dense{index}")(dropout(x, rate, train))
        x = nn.leaky_relu(BatchNorm(width, name=f"norm{index}")(x, train))
    return x
