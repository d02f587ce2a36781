"""A user's network of stock Flax layers, for the row `step/stock/32`."""

import flax.linen as nn
from jax import Array

import ascjax
from ascjax.frontends.views import Views


@ascjax.network("stock")
class Stock(nn.Module):
    classes: int
    widths: tuple[int, ...] = (32, 64, 128)

    @nn.compact
    def __call__(self, views: Views, train: bool) -> Array:
        x = views.spectrogram
        for width in self.widths:
            x = nn.BatchNorm(use_running_average=not train)(nn.Conv(width, (3, 3))(x))
            x = nn.max_pool(nn.relu(x), (2, 2), (2, 2))
        return nn.Dense(self.classes)(x.mean((1, 2)))


def get_config() -> ascjax.Config:
    return ascjax.Config().override({"model.architecture": "stock", "features.hop_length": 512})
