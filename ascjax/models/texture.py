"""Our own network, within DCASE's low-complexity limits of 128 kB and 30 million MACs a second."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from ascjax.components import network
from ascjax.frontends.views import Views
from ascjax.layers import BatchNorm, Dense, PooledBlock
from ascjax.layers.basic import dropout, hidden_layers
from ascjax.machine import backend
from ascjax.models.network import Outputs
from ascjax.settings import Fraction, Width, Widths
from ascjax.system.cores import largest_divisor

_LAST_BANDS = 4


@network("texture")
class Texture(nn.Module):
    """A classifier on statistics over time, from a view fine in frequency and one fine in time.

    A few hundred clips cannot teach a deep network much. So the spectrum's mean, and the energy of
    every layer, go straight to the classifier, and the convolutions only refine what they measure.

    Settings:
        widths: The channels of each block, over both views.
        head: The sizes of the hidden layers before the output.
        dropout: The dropout before each dense layer.
    """

    classes: int
    widths: Widths = (8, 16, 32)
    head: tuple[Width, ...] = ()
    dropout: Fraction = 0.2

    input_views = ("spectrogram", "transients")
    head_layers = ("dense*", "norm*", "output")

    @nn.compact
    def __call__(self, views: Views, train: bool) -> Outputs:
        parts = [
            views.spectrogram.mean(2),
            *Modulations(self.widths, (4, 2), 8, name="tones")(views.spectrogram, train),
            *Modulations(self.widths, (2, 4), 4, name="transients")(views.transients, train),
        ]
        x = jnp.hstack([part.reshape(part.shape[0], -1) for part in parts])
        embedding = BatchNorm(x.shape[1], name="statistics")(x, train)
        x = dropout(hidden_layers(embedding, self.head, self.dropout, train), self.dropout, train)
        # Random starting weights on so many inputs would outlast a short schedule, as noise.
        return Dense(self.classes, starts_at_zero=True, name="output")(x), embedding


class Modulations(nn.Module):
    """How a spectrogram moves about its mean: each block's log energy, then the last's output."""

    widths: tuple[int, ...]
    pool: tuple[int, int]
    bands: int

    @nn.compact
    def __call__(self, x: Float[Array, "batch bins frames channels"], train: bool) -> list[Array]:
        x, parts = x - x.mean(2, keepdims=True), []
        for index, width in enumerate(self.widths):
            pool = min(self.pool[0], x.shape[1]), min(self.pool[1], x.shape[2])
            bands = largest_divisor(x.shape[1], self.bands)
            block = PooledBlock(width, (3, 3), pool, name=f"block{index}")
            x, energies = block.with_energies(x, train, bands)
            parts.append(jnp.log(energies + 1e-3))
        x = x.astype(backend.wide_dtype(x.dtype))
        means, variances = (_band_means(s) for s in (x.mean(2), x.var(2)))
        return [*parts, means, jnp.sqrt(variances + 1e-3)]


def _band_means(x: Float[Array, "batch bins channels"]) -> Float[Array, "batch bands channels"]:
    bands = largest_divisor(x.shape[1], _LAST_BANDS)
    return x.reshape(x.shape[0], bands, -1, x.shape[2]).mean(2)
