"""Waveform and spectrogram fusion (Fedorishin et al., DCASE 2021 Task 1B)."""

import math
from typing import Annotated, Any, Literal

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from msgspec import Meta

from ascjax.components import network
from ascjax.errors import UserError
from ascjax.frontends import learnable
from ascjax.frontends.views import Views
from ascjax.layers import BatchNorm, Dense, FactorizedBilinear, GaborBlock, PooledBlock, SincBlock
from ascjax.layers.basic import dropout
from ascjax.layers.bilinear import unit_length
from ascjax.machine import backend
from ascjax.models.network import Outputs
from ascjax.settings import Fraction, Width, Widths

Branches = Annotated[tuple[Literal["waveform", "spectrogram"], ...], Meta(min_length=1)]

_TIME_BINS = 4


@network("fusion")
class Fusion(nn.Module):
    """Both branches, or either alone. A branch whose view is None contributes zeros.

    Settings:
        widths: The channels of each block, in both branches.
        head: The sizes of the hidden layers before the output.
        dropout: The dropout before each dense layer.
        branches: The branches to have.
        first_layer: The filters that first read the waveform.
        gabor_log: Take the log of the Gabor layer's energy, so that it learns at any recording
            level.
        waveform_pool: The pooling after each of the waveform's blocks.
        fusion: How the two branches are joined.
    """

    classes: int
    sample_rate: int
    min_max: bool = False
    widths: Widths = (32, 64, 128, 256)
    head: tuple[Width, ...] = (512, 256)
    dropout: Fraction = 0.3
    branches: Branches = ("waveform", "spectrogram")
    first_layer: Literal["sinc", "gabor", "plain"] = "sinc"
    gabor_log: bool = True
    waveform_pool: Annotated[int, Meta(ge=1, le=64)] = 6
    fusion: Literal["sum", "concat", "mfb"] = "sum"

    head_layers = ("dense*", "norm*", "output")

    @nn.compact
    def __call__(self, views: Views, train: bool) -> Outputs:
        latents = {}
        if "waveform" in self.branches and views.waveform is not None:
            settings = self.first_layer, self.gabor_log, self.sample_rate, self.min_max
            branch = WaveformBranch(self.widths, self.waveform_pool, *settings, name="waveform")
            latents["waveform"] = branch(views.waveform, train)
        if "spectrogram" in self.branches and views.spectrogram is not None:
            latents["spectrogram"] = SpectrogramBranch(self.widths, name="spectrogram")(
                views.spectrogram, train
            )
        absent = jnp.zeros_like(next(iter(latents.values())))
        x = embedding = self._fuse([latents.get(name, absent) for name in self.branches], train)
        for index, width in enumerate(self.head):
            x = Dense(width, name=f"dense{index}")(dropout(x, self.dropout, train))
            x = BatchNorm(width, name=f"norm{index}")(nn.leaky_relu(x), train)
        return Dense(self.classes, name="output")(dropout(x, self.dropout, train)), embedding

    @nn.nowrap
    def _fuse(self, latents: list[Array], train: bool) -> Array:
        if len(latents) == 1:
            return latents[0]
        if self.fusion == "sum":
            return latents[0] + latents[1]
        if self.fusion == "concat":
            return jnp.hstack([unit_length(latent) for latent in latents])
        return FactorizedBilinear(name="mfb")(latents[0], latents[1], train)

    @property
    def input_views(self) -> tuple[str, ...]:
        return self.branches

    @property
    def optional_views(self) -> tuple[str, ...]:
        return self.branches if len(self.branches) > 1 else ()

    def unused_settings(self) -> dict[str, str]:
        unused = {}
        if self.first_layer != "gabor":
            unused["gabor_log"] = "model.first_layer is not gabor"
        if "waveform" not in self.branches:
            names = "first_layer", "gabor_log", "waveform_pool"
            unused |= dict.fromkeys(names, "model.branches has no waveform")
        if len(self.branches) == 1:
            unused["fusion"] = "there is one branch"
        return unused

    def check_views(self, views: Views) -> None:
        blocks, pool = len(self.widths), self.waveform_pool
        if len(set(self.branches)) < len(self.branches):
            raise UserError("model.branches repeats a branch.")
        if "waveform" in self.branches and (samples := views.waveform.shape[1]) < pool**blocks:
            raise UserError(
                f"{blocks} blocks that pool by {pool} need {pool**blocks} samples, but an example "
                f"has {samples}. Lengthen audio.segment_seconds or lower model.waveform_pool."
            )
        if "spectrogram" in self.branches and min(size := views.spectrogram.shape[1:3]) < 2**blocks:
            raise UserError(
                f"{blocks} blocks need a spectrogram of at least {2**blocks} bins and frames, but "
                f"it is {size[0]} by {size[1]}. Raise features.n_bins or audio.segment_seconds."
            )

    def filterbank(self, params: Any) -> Float[np.ndarray, "taps filters"] | None:
        """The taps of a sinc or Gabor first layer, for the report. None gives the initial ones."""
        if "waveform" not in self.branches or self.first_layer == "plain":
            return None
        layer, count = params and params["waveform"]["block0"], self.widths[0]
        if self.first_layer == "sinc":
            start: Any = learnable.sinc_start(count, self.sample_rate)
            low, band = (layer["low_hz"], layer["band_hz"]) if layer else start
            return np.asarray(learnable.sinc_taps(low, band, self.sample_rate))
        start = learnable.gabor_start(count, self.sample_rate)
        centre, width = (layer["centre"], layer["width"]) if layer else start
        taps = np.asarray(learnable.gabor_taps(centre, width))
        return taps[:, :count] + 1j * taps[:, count:]


class WaveformBranch(nn.Module):
    widths: tuple[int, ...]
    pool: int
    first_layer: str
    gabor_log: bool
    sample_rate: int
    min_max: bool

    @nn.compact
    def __call__(
        self, audio: Float[Array, "batch samples"], train: bool
    ) -> Float[Array, "batch latent"]:
        # Min-max scaling leaves an offset, which would swamp the filters' outputs in bfloat16.
        first: dict[str, Any] = {"dtype": audio.dtype if self.min_max else None, "name": "block0"}
        bank, window = (self.widths[0], self.sample_rate, self.pool), (1, self.pool)
        if self.first_layer == "sinc":
            x = SincBlock(*bank, **first)(audio, train)[:, None]
        elif self.first_layer == "gabor":
            x = GaborBlock(*bank, self.gabor_log, **first)(audio, train)[:, None]
        else:
            block = PooledBlock(self.widths[0], (1, learnable.TAPS), window, **first)
            x = block(audio[:, None, :, None], train)
        for index, width in enumerate(self.widths[1:], start=1):
            x = PooledBlock(width, (1, 7), window, name=f"block{index}")(x, train)
        return _latent(x)


class SpectrogramBranch(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch bins frames channels"], train: bool
    ) -> Float[Array, "batch latent"]:
        for index, width in enumerate(self.widths):
            x = PooledBlock(width, name=f"block{index}")(x, train)
        return _latent(x)


def _latent(x: Float[Array, "batch bins frames channels"]) -> Float[Array, "batch latent"]:
    """Adaptive average pooling to four time bins, flattened channel by channel."""
    x, frames = x.astype(backend.wide_dtype(x.dtype)), x.shape[2]
    bins = [
        x[:, :, i * frames // _TIME_BINS : math.ceil((i + 1) * frames / _TIME_BINS)].mean((1, 2))
        for i in range(_TIME_BINS)
    ]
    return jnp.stack(bins, axis=-1).reshape(x.shape[0], -1)
