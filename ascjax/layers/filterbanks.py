"""Learnable filterbanks over the waveform, alone and as a network's first block."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ascjax.frontends import learnable
from ascjax.layers.basic import BatchNorm
from ascjax.layers.pooled import PooledBlock
from ascjax.machine import backend
from ascjax.ops.conv import Convolver
from ascjax.ops.convolver import convolver
from ascjax.ops.pooling import pool, pool_with_moments

_LEAST_ENERGY = 1e-14


class Sinc(nn.Module):
    """SincNet's band-pass filters (Ravanelli and Bengio, 2018), which learn their two cut-offs."""

    features: int
    sample_rate: int
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(
        self, audio: Float[Array, "batch samples"]
    ) -> Float[Array, "batch samples features"]:
        kernel = _sinc_kernel(self, self.features, self.sample_rate)
        layer = convolver(kernel, self.dtype or backend.wide_dtype(audio.dtype), audio.shape[1])
        return layer(audio[:, None, :, None])[:, 0]


class Gabor(nn.Module):
    """The energy through LEAF's complex filters (Zeghidour et al., 2021)."""

    features: int
    sample_rate: int
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(
        self, audio: Float[Array, "batch samples"]
    ) -> Float[Array, "batch samples features"]:
        return _gabor_energy(self, audio)(audio[:, None, :, None])[:, 0]


class SincBlock(nn.Module):
    """`Sinc`, batch norm, leaky ReLU and max pooling, at a fraction of their cost when apart."""

    features: int
    sample_rate: int
    pool: int = 6
    dtype: DTypeLike | None = None
    axis_name: str | None = None

    @nn.compact
    def __call__(
        self, audio: Float[Array, "batch samples"], train: bool
    ) -> Float[Array, "batch frames features"]:
        sizes = (1, learnable.TAPS), (1, self.pool)
        block = _PooledSinc(self.features, *sizes, self.dtype, self.axis_name, self.sample_rate)
        nn.share_scope(self, block)
        return block(audio[:, None, :, None], train)[:, 0]


class _PooledSinc(PooledBlock):
    rate: int = 0

    @nn.nowrap
    def _convolution(self, x: Array, dtype: DTypeLike) -> tuple[Array, float, Convolver]:
        kernel = _sinc_kernel(self, self.features, self.rate)
        return kernel, 0.0, convolver(kernel, dtype, x.shape[2], mirrored_pool=self.pool[1])


class GaborBlock(nn.Module):
    """`Gabor`, max pooling, a log, batch norm and leaky ReLU.

    Energies span many decades. Without `log`, a quiet scene's drown in batch norm's epsilon.
    """

    features: int
    sample_rate: int
    pool: int = 6
    log: bool = True
    dtype: DTypeLike | None = None
    axis_name: str | None = None

    @nn.compact
    def __call__(
        self, audio: Float[Array, "batch samples"], train: bool
    ) -> Float[Array, "batch frames features"]:
        layer, x, window = _gabor_energy(self, audio), audio[:, None, :, None], (1, self.pool)
        norm = BatchNorm(self.features, self.axis_name, name="norm")
        if self.log:
            energy = pool(layer, x, jnp.ones(self.features), window)
            logs = jnp.log(energy.astype(backend.wide_dtype(energy.dtype)) + _LEAST_ENERGY)
            y = norm(logs, train).astype(energy.dtype)
        else:
            pooled, moments = pool_with_moments(layer, x, jnp.where(norm.scale < 0, -1, 1), window)
            y = norm.with_moments(pooled, train, tuple(moments.mean((1, 2))), audio.size)
        return nn.leaky_relu(y)[:, 0]


def _parameters(module: nn.Module, names: tuple[str, str], start: tuple[np.ndarray, ...]) -> list:
    return [
        module.param(name, lambda _, values=values: jnp.asarray(values, jnp.float32))
        for name, values in zip(names, start, strict=True)
    ]


def _sinc_kernel(module: nn.Module, filters: int, rate: int) -> Float[Array, "1 taps 1 filters"]:
    low, band = _parameters(module, ("low_hz", "band_hz"), learnable.sinc_start(filters, rate))
    return learnable.sinc_taps(low, band, rate)[None, :, None]


def _gabor_energy(module: Gabor | GaborBlock, audio: Array) -> Convolver:
    start = learnable.gabor_start(module.features, module.sample_rate)
    taps = learnable.gabor_taps(*_parameters(module, ("centre", "width"), start))[None, :, None]
    dtype = module.dtype or backend.wide_dtype(audio.dtype)
    real, imaginary = (convolver(k, dtype, audio.shape[1]) for k in jnp.split(taps, 2, axis=-1))
    return lambda x: real(x) ** 2 + imaginary(x) ** 2
