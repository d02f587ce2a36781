"""A panel of small experts on fixed summaries of the audio, and a blend of their opinions.

The spectrum's colour tells scenes apart very well on the recorder that a model was trained on, and
misleads on any other. So the `trusting` experts learn only from audio as it was recorded, and the
others also from simulated recorders. The panel measures how usual a segment's colour is, and moves
from a blend of all its experts to a blend of only the wary ones.

Each expert has a loss of its own. On little data that beats one network on all the summaries, in
which whatever fits the training clips first leaves nothing for the rest to learn.
"""

from collections.abc import Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ascjax import scales
from ascjax.components import network
from ascjax.errors import UserError
from ascjax.frontends import statistics
from ascjax.frontends.colour import LOW_BAND_HZ, Gaussian, colour_of
from ascjax.frontends.views import Views
from ascjax.layers import Dense
from ascjax.layers.basic import dropout
from ascjax.machine import backend
from ascjax.models.network import Outputs
from ascjax.settings import Fraction, Width

Summaries = Mapping[str, Float[Array, "batch size"]]

# New recordings from the usual recorder seldom have a colour this far from the training mean.
_TRUSTED_DISTANCE, _STEEPNESS = 2.3, 8


class Expert(NamedTuple):
    """One classifier, on the summary of the same name. With no `width`, it is linear."""

    name: str
    width: int | None
    input_dropout: float
    trusting: bool = False


@network("panel")
class Panel(nn.Module):
    """The experts on the fine spectrum and on its texture. A subclass adds a pre-trained `trunk`.

    What `training.panel` fits without gradients is in the collection "fitted".

    Settings:
        width: The hidden units of each expert on the spectrum and its texture.
        dropout: The dropout on those units.
    """

    classes: int
    sample_rate: int
    width: Width = 32
    dropout: Fraction = 0.1

    input_views = ("spectrogram", "transients", "harmonics", "coarse_spectrum")
    head_layers = ("*_output",)
    is_panel = is_light = True

    @property
    def experts(self) -> list[Expert]:
        return [
            Expert("spectrum", self.width, 0.1, trusting=True),
            Expert("texture", self.width, 0.1, trusting=True),
            Expert("low_spectrum", -(-self.width // 2), 0.1),
            Expert("low_texture", self.width, 0.1),
        ]

    @nn.nowrap
    def summarize(self, views: Views) -> dict[str, Array]:
        """What the experts read. No weight in it learns, unless a trunk is fine-tuned."""
        fine = views.spectrogram[..., 0]
        envelopes = statistics.envelope_statistics(views.transients[..., 0])
        edges = statistics.edge_energies(views.harmonics[..., 0])
        spectrum, movement = fine.mean(2), statistics.pooled(fine.std(2), 8, axis=1)
        return {
            "colour": colour_of(views.coarse_spectrum),
            "spectrum": spectrum,
            "texture": _side_by_side(envelopes, edges, movement),
            "low_spectrum": self._low(spectrum),
            "low_texture": _side_by_side(self._low(envelopes), self._low(edges)),
        }

    @nn.nowrap
    def _low(self, x: Float[Array, "batch bands *rest"]) -> Array:
        """The mel bands that saving at a lower sample rate would leave as they are."""
        tops = scales.slaney_mel_points(0, self.sample_rate / 2, x.shape[1] + 2)[2:]
        return x[:, : max(1, np.count_nonzero(tops <= LOW_BAND_HZ))]

    @nn.nowrap
    def embedding(self, summaries: Summaries) -> Float[Array, "batch latent"]:
        return _side_by_side(summaries["low_spectrum"], summaries["low_texture"])

    @nn.compact
    def __call__(self, views: Views, train: bool, stage: str = "blend") -> Outputs:
        """In training, and at the `stage` "opinions", the logits have a first axis of experts."""
        given = vars(views).get("summaries")
        summaries = jax.tree.map(_wide, given or self.summarize(views))
        if stage == "summaries":
            return summaries
        opinions = self._opinions(summaries, train)
        blend = self._fitted("blend", np.ones((2, len(opinions))) / len(opinions))
        self._fitted("clip_gain", np.ones(()))
        bands = summaries["colour"].shape[1]
        usual = Gaussian(
            self._fitted("colour_mean", np.zeros(bands)),
            self._fitted("colour_whitener", np.zeros((bands, bands))),
        )
        if train:
            # For changed audio, a trusting expert's place is taken by an opinion that cannot learn.
            stand_in = jax.lax.stop_gradient(opinions[-1])
            opinions = [
                jnp.where(views.as_recorded[:, None], x, stand_in) if expert.trusting else x
                for expert, x in zip(self.experts, opinions, strict=True)
            ]
        if train or stage == "opinions":
            return jnp.stack(opinions), self.embedding(summaries)
        trust = 1 / (1 + (usual.distance(summaries["colour"]) / _TRUSTED_DISTANCE) ** _STEEPNESS)
        weights = trust[:, None] * blend[0] + (1 - trust[:, None]) * blend[1]
        return (jnp.stack(opinions, 1) * weights[..., None]).sum(1), self.embedding(summaries)

    @nn.nowrap
    def _fitted(self, name: str, start: np.ndarray) -> Array:
        return self.variable("fitted", name, jnp.asarray, start, jnp.float32).value

    @nn.nowrap
    def _opinions(self, summaries: Summaries, train: bool) -> list[Float[Array, "batch classes"]]:
        """Drawing random numbers would be most of a step's time, so the experts share their draws.

        For the same reason, the whole batch loses the same inputs.
        """
        widest = max(summaries[expert.name].shape[1] for expert in self.experts)
        rows = len(summaries["colour"])
        lots = jax.random.uniform(self.make_rng("dropout"), (widest,)) if train else None
        hidden_kept, opinions = dropout(jnp.ones((rows, self.width)), self.dropout, train), []
        for name, width, lost, _ in self.experts:
            size = summaries[name].shape[1]
            x = summaries[name] - self._fitted(f"{name}_mean", np.zeros(size))
            x *= self._fitted(f"{name}_scale", np.ones(size))
            x = x if lots is None else x * (lots[:size] >= lost) / (1 - lost)
            if width:
                x = nn.gelu(Dense(width, name=f"{name}_hidden")(x)) * hidden_kept[:, :width]
            opinions.append(Dense(self.classes, starts_at_zero=True, name=f"{name}_output")(x))
        return opinions

    def check_views(self, views: Views) -> None:
        if views.spectrogram.shape[-1] > 1 or views.transients.shape[2] < 2:
            raise UserError(
                "A panel needs one entry in features.kinds, and segments that are longer than "
                "features.transient_n_fft."
            )


def _wide(x: Array) -> Array:
    return x.astype(backend.wide_dtype(x.dtype))


def _side_by_side(*parts: Array) -> Float[Array, "batch size"]:
    return jnp.hstack([part.reshape(len(part), -1) for part in parts])


class PretrainedPanel(Panel):
    """A panel with two more experts, on the middle and the top of a pre-trained trunk."""

    width: Width = 64

    head_layers = ("*_output", "*_hidden")  # type: ignore[assignment]
    has_trunk = True

    @property
    def experts(self) -> list[Expert]:
        return [*super().experts, Expert("middle", None, 0.5), Expert("top", None, 0.5)]

    @nn.nowrap
    def embedding(self, summaries: Summaries) -> Float[Array, "batch latent"]:
        return _side_by_side(summaries["middle"], summaries["top"])
