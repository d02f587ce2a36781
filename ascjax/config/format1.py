"""Reads what format 1 stored: its configs, its models with no checksum, and one retired network.

A format-1 config lists every setting, whether or not the run used it, and it has no version.
"""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from ascjax.components import network, registered
from ascjax.frontends.views import Views
from ascjax.layers import Dense, PooledBlock
from ascjax.layers.basic import dropout, hidden_layers
from ascjax.machine import backend
from ascjax.models.network import Outputs
from ascjax.settings import Fraction, Width, Widths

# The format gained these settings later. Until then, ascjax behaved as they say here.
_ONCE_IN_FORCE = {
    "model.gabor_log": False,
    "train.cap_outsized": False,
    "train.skip_silence": False,
}
_MODEL_SETTINGS = "branches first_layer gabor_log waveform_pool fusion depths groups".split()
_ZEROED_BYTES = 2048
# These are the centre and the spread of natural-log mel power in everyday recordings.
_LEVEL, _SPREAD = -8.0, 4.0


def predated(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a config is older than, with the values that were then in force."""
    return {name: value for name, value in _ONCE_IN_FORCE.items() if name not in settings}


def migrated(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A config's settings, by dotted name, less those that belong to other networks."""
    own = registered("network").get(settings.get("model.architecture", "fusion"))
    foreign = {f"model.{name}" for name in _MODEL_SETTINGS if own and name not in own.settings}
    whole = {**settings, **predated(settings)}
    return {name: value for name, value in whole.items() if name not in foreign}


def completed(description: dict[str, Any]) -> dict[str, Any]:
    """A `model.json` with the fields that it predates."""
    names_silence = any("silen" in label.casefold() for label in description["labels"])
    return {"knows_silence": names_silence} | description


def check_unzeroed(weights: Mapping[str, np.ndarray], config: Mapping[str, Any]) -> None:
    """Finds a stretch of zeros, as a bad copy leaves, in a model that has no checksum."""
    for name, array in weights.items():
        # Unused rows of a layer that starts at zero, and a donor's dead filters, can truly be zero.
        starts_at_zero = config["model"]["architecture"] == "texture" and "/output/" in name
        is_dense = name.endswith("/kernel") and not (starts_at_zero or config["train"]["init_from"])
        if is_dense and bytes(_ZEROED_BYTES) in array.tobytes():
            raise ValueError(f"part of {name} is zeroed")


@network("compact")
class FourBlocks(nn.Module):
    """The first `compact` recipe's network. Its models load, resume and can be fine-tuned.

    Thin pooled blocks read the log-mel, and a copy that has each band's mean taken off. The
    classifier sees each band's mean and deviation over time.
    """

    classes: int
    widths: Widths = (32, 64, 128, 256)
    head: tuple[Width, ...] = (512, 256)
    dropout: Fraction = 0.3

    input_views = ("spectrogram",)
    head_layers = ("dense*", "norm*", "output")
    retired_for = "texture"

    @nn.compact
    def __call__(self, views: Views, train: bool) -> Outputs:
        level = (views.spectrogram - _LEVEL) / _SPREAD
        x = jnp.concatenate([level, _SPREAD * (level - level.mean(2, keepdims=True))], axis=-1)
        for index, width in enumerate(self.widths):
            x = PooledBlock(width, name=f"block{index}")(x, train)
        x = x.astype(backend.wide_dtype(x.dtype))
        deviation = jnp.sqrt(x.var(2) + 1e-4)
        embedding = jnp.concatenate([x.mean(2), deviation], axis=-1).reshape(x.shape[0], -1)
        x = dropout(hidden_layers(embedding, self.head, self.dropout, train), self.dropout, train)
        return Dense(self.classes, name="output")(x), embedding
