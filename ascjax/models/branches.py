"""The fusion model's two convolutional branches."""

import math
from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ascjax.frontends import learnable
from ascjax.models.layers import BatchNorm, Mode, uniform
from ascjax.ops import backend
from ascjax.ops.convolver import convolver
from ascjax.ops.moments import filtered_moments
from ascjax.ops.pooling import pool, pool_with_moments

TIME_BINS = 4
_LEAST_ENERGY = 1e-14


class PooledBlock(nn.Module):
    """Convolution, batch norm, leaky ReLU and max pooling.

    It pools first and normalises the small result, which is exact: see `pool_with_moments`.
    """

    features: int
    size: tuple[int, int]
    pool: tuple[int, int]
    mode: Mode
    filters: str = "plain"
    sample_rate: int = 0
    bands: int = 1
    takes_log: bool = False

    def __call__(self, x: Float[Array, "batch h w in"]) -> Float[Array, "batch h2 w2 features"]:
        return self.with_energies(x)[0]

    @nn.compact
    def with_energies(self, x: Array) -> tuple[Array, Float[Array, "#batch bands features"]]:
        """The output, and the convolution's mean square in each band of its height."""
        kernel, bias = self._weights(x.shape[-1])
        norm = BatchNorm(self.features, self.mode, name="norm")
        layer, sign = self._response(kernel, x.shape[2]), jnp.where(norm.scale < 0, -1, 1)
        if self.takes_log:
            # Energies span many decades, and a quiet scene's would drown in batch norm's epsilon.
            energy = pool(layer, x, jnp.ones(self.features), self.pool).astype(kernel.dtype)
            y = norm(jnp.log(energy + _LEAST_ENERGY)).astype(self.mode.dtype)
            return nn.leaky_relu(y), energy.mean((1, 2))[:, None]
        if self.mode.train and self.size[1] == learnable.TAPS and self.filters != "gabor":
            # The full-rate output, the largest tensor of a step, is then read once and not kept.
            pooled = pool(layer, x, sign, self.pool)
            moments = jnp.stack(filtered_moments(x[:, 0, :, 0], kernel[0, :, 0]))[:, None, None]
        else:
            pooled, moments = pool_with_moments(layer, x, sign, self.pool, self.bands)
        mean, mean_square = moments.mean((1, 2))
        y = norm.with_moments(pooled, mean, mean_square, math.prod(x.shape[:3]), bias)
        return nn.leaky_relu(y), moments[1]

    def _weights(self, inputs: int) -> tuple[Array, Array | float]:
        if self.filters == "plain":
            start = uniform(math.prod(self.size) * inputs)
            kernel = self.param("kernel", start, (*self.size, inputs, self.features))
            return kernel, self.param("bias", start, (self.features,))

        def parameter(name: str, values: np.ndarray) -> Array:
            return self.param(name, lambda _: jnp.asarray(values, jnp.float32))

        if self.filters == "sinc":
            low, band = learnable.sinc_start(self.features, self.sample_rate)
            taps = learnable.sinc_taps(
                parameter("low_hz", low), parameter("band_hz", band), self.sample_rate
            )
        else:
            centre, width = learnable.gabor_start(self.features, self.sample_rate)
            taps = learnable.gabor_taps(parameter("centre", centre), parameter("width", width))
        return taps[None, :, None], 0.0

    def _response(self, kernel: Array, width: int) -> Callable[[Array], Array]:
        dtype = self.mode.dtype
        if self.filters == "gabor":
            real, imaginary = (convolver(k, dtype, width) for k in jnp.split(kernel, 2, axis=-1))
            return lambda x: real(x) ** 2 + imaginary(x) ** 2
        return convolver(kernel, dtype, width, self.pool[1] if self.filters == "sinc" else 0)


class WaveformBranch(nn.Module):
    widths: tuple[int, ...]
    pool: int
    first_layer: str
    gabor_log: bool
    sample_rate: int
    min_max: bool
    mode: Mode

    @nn.compact
    def __call__(self, audio: Float[Array, "batch samples"]) -> Float[Array, "batch latent"]:
        first_mode = self.mode
        if self.min_max:
            low, high = audio.min(1, keepdims=True), audio.max(1, keepdims=True)
            audio = (audio - low) / jnp.maximum(high - low, 1e-12)
            # The offset of one half would swamp the filters' outputs in bfloat16.
            first_mode = Mode(self.mode.train, audio.dtype, self.mode.shard)
        x = PooledBlock(
            self.widths[0],
            (1, learnable.TAPS),
            (1, self.pool),
            first_mode,
            self.first_layer,
            self.sample_rate,
            takes_log=self.gabor_log and self.first_layer == "gabor",
            name="block0",
        )(audio[:, None, :, None])
        for index, width in enumerate(self.widths[1:], start=1):
            x = PooledBlock(width, (1, 7), (1, self.pool), self.mode, name=f"block{index}")(x)
        return _latent(x)


class SpectrogramBranch(nn.Module):
    widths: tuple[int, ...]
    mode: Mode

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch bins frames channels"]
    ) -> Float[Array, "batch latent"]:
        for index, width in enumerate(self.widths):
            x = PooledBlock(width, (3, 3), (2, 2), self.mode, name=f"block{index}")(x)
        return _latent(x)


def _latent(x: Float[Array, "batch bins frames channels"]) -> Float[Array, "batch latent"]:
    """Adaptive average pooling to four time bins, flattened channel by channel."""
    x, frames = x.astype(backend.wide_dtype(x.dtype)), x.shape[2]
    bins = [
        x[:, :, i * frames // TIME_BINS : math.ceil((i + 1) * frames / TIME_BINS)].mean((1, 2))
        for i in range(TIME_BINS)
    ]
    return jnp.stack(bins, axis=-1).reshape(x.shape[0], -1)
