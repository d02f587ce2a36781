"""The block that the fusion model and the compact recipe are built from."""

import math
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ascjax.layers.basic import BatchNorm, require_odd, uniform
from ascjax.machine import backend
from ascjax.ops import direct
from ascjax.ops.conv import Convolver
from ascjax.ops.convolver import convolver
from ascjax.ops.moments import filtered_moments
from ascjax.ops.pooling import pool, pool_with_moments

# From this many taps on one signal, its spectrum is the quicker way to a filter's statistics.
_LONG_FILTER = 64


class PooledBlock(nn.Module):
    """Convolution with an odd-sized kernel, batch norm, leaky ReLU and max pooling.

    It pools first and normalises the small result, which is exact: see `pool_with_moments`.
    `dtype` is that of its output, and its statistics span every device on `axis_name`.
    """

    features: int
    size: tuple[int, int] = (3, 3)
    pool: tuple[int, int] = (2, 2)
    dtype: DTypeLike | None = None
    axis_name: str | None = None

    def __call__(
        self, x: Float[Array, "batch h w in"], train: bool
    ) -> Float[Array, "batch h2 w2 features"]:
        return self._block(x, train, bands=0)[0]

    def with_energies(
        self, x: Float[Array, "batch h w in"], train: bool, bands: int = 1
    ) -> tuple[Float[Array, "batch h2 w2 features"], Float[Array, "batch bands features"]]:
        """The output, and the convolution's mean square in equal bands of its height."""
        return self._block(x, train, bands)

    @nn.compact
    def _block(self, x: Array, train: bool, bands: int) -> tuple[Array, Any]:
        require_odd(self.size)
        dtype = self.dtype or backend.wide_dtype(x.dtype)
        kernel, bias, layer = self._convolution(x, dtype)
        norm = BatchNorm(self.features, self.axis_name, name="norm")
        sign, energies = jnp.where(norm.scale < 0, -1, 1), None
        is_filterbank = x.shape[1] == x.shape[3] == len(kernel) == 1
        if train and not bands and is_filterbank and kernel.shape[1] >= _LONG_FILTER:
            # The full-rate output, the largest tensor of a step, is then read once and not kept.
            pooled: Array = pool(layer, x, sign, self.pool)
            moments: Any = filtered_moments(x[:, 0, :, 0], kernel[0, :, 0])
        else:
            if direct.suits(kernel):
                pooled, by_band = direct.pool_directly(
                    x, kernel, sign, self.pool, bands or 1, dtype
                )
            else:
                pooled, by_band = pool_with_moments(layer, x, sign, self.pool, bands or 1)
            moments, energies = tuple(by_band.mean((1, 2))), by_band[1]
        y = norm.with_moments(pooled, train, moments, math.prod(x.shape[:3]), bias)
        return nn.leaky_relu(y), energies

    @nn.nowrap
    def _convolution(self, x: Array, dtype: DTypeLike) -> tuple[Array, Array | float, Convolver]:
        """The kernel, the bias, and the function that applies the kernel."""
        start = uniform(math.prod(self.size) * x.shape[3])
        kernel = self.param("kernel", start, (*self.size, x.shape[3], self.features))
        bias = self.param("bias", start, (self.features,))
        return kernel, bias, convolver(kernel, dtype, x.shape[2])
