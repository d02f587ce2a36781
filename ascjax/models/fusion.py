"""Waveform and spectrogram fusion (Fedorishin et al., DCASE 2021 Task 1B)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ascjax.frontends.views import Views
from ascjax.models.branches import SpectrogramBranch, WaveformBranch
from ascjax.models.layers import BatchNorm, Dense, Dropout, Mode, Network, Outputs

_MFB_FACTORS, _MFB_DROPOUT = 3, 0.1


class Fusion(Network):
    """Both branches, or either alone. A branch whose view is None contributes zeros."""

    @nn.compact
    def __call__(self, views: Views) -> Outputs:
        model, latents = self.config.model, {}
        if views.waveform is not None:
            latents["waveform"] = WaveformBranch(
                model.widths,
                model.waveform_pool,
                model.first_layer,
                model.gabor_log,
                self.config.audio.sample_rate,
                self.config.features.min_max,
                self.mode,
                name="waveform",
            )(views.waveform)
        if views.spectrogram is not None:
            branch = SpectrogramBranch(model.widths, self.mode, name="spectrogram")
            latents["spectrogram"] = branch(views.spectrogram)
        absent = jnp.zeros_like(next(iter(latents.values())))
        x = embedding = self._fuse([latents.get(name, absent) for name in model.branches])
        for index, width in enumerate(model.head):
            x = Dense(width, name=f"dense{index}")(Dropout(model.dropout, self.mode)(x))
            x = BatchNorm(width, self.mode, name=f"norm{index}")(nn.leaky_relu(x))
        return Dense(self.classes, name="output")(Dropout(model.dropout, self.mode)(x)), embedding

    def _fuse(self, latents: list[Array]) -> Array:
        if len(latents) == 1:
            return latents[0]
        if self.config.model.fusion == "sum":
            return latents[0] + latents[1]
        if self.config.model.fusion == "concat":
            return jnp.hstack([_unit_length(latent) for latent in latents])
        return FactorizedBilinear(self.mode, name="mfb")(*latents)


class FactorizedBilinear(nn.Module):
    """Multi-modal factorised bilinear pooling (Yu et al., 2017)."""

    mode: Mode

    @nn.compact
    def __call__(
        self, a: Float[Array, "batch latent"], b: Float[Array, "batch latent"]
    ) -> Float[Array, "batch latent"]:
        width = _MFB_FACTORS * a.shape[-1]
        product = Dense(width, name="first")(a) * Dense(width, name="second")(b)
        pooled = Dropout(_MFB_DROPOUT, self.mode)(product).reshape(*a.shape, _MFB_FACTORS).sum(-1)
        # The signed square root, in a form whose gradient is finite at zero.
        return _unit_length(pooled * jax.lax.rsqrt(jnp.maximum(jnp.abs(pooled), 1e-12)))


def _unit_length(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.maximum((x * x).sum(-1, keepdims=True), 1e-12))
