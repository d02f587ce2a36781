"""An ensemble of small heads on frozen features: the network of `compact` and `pretrained`.

The long-term spectrum tells scenes apart very well on the recorder that a model was trained on, and
misleads on any other. So recorder-dependent heads learn only from audio as it was recorded, and
recorder-invariant ones also from simulated recorders. The more unusual a window's long-term
spectrum is, the more the ensemble relies on the invariant heads alone.

Each head has a loss of its own. On little data that beats one network on all the features, in which
whatever fits the training clips first leaves nothing for the rest to learn.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ascjax.components import network
from ascjax.errors import UserError
from ascjax.frontends import scales, statistics
from ascjax.frontends.long_term import LOW_BAND_HZ, Gaussian, without_level
from ascjax.frontends.views import Views
from ascjax.layers import Dense
from ascjax.layers.basic import dropout
from ascjax.models.network import Outputs, Variables
from ascjax.models.stacking import TrainingSet, stacking_weights
from ascjax.settings import Fraction, Width

# New audio from the training recorder is seldom this far from the mean long-term spectrum.
_USUAL_DISTANCE, _STEEPNESS = 2.3, 8


class Head(NamedTuple):
    """One classifier, on the feature of the same name. With no `width`, it is linear."""

    name: str
    width: int | None
    input_dropout: float
    is_invariant: bool = True


@network("panel")
class HeadEnsemble(nn.Module):
    """Heads on the fine spectrum and on its texture. A subclass adds a pre-trained trunk.

    Settings:
        width: The hidden units of each head on the spectrum and its texture.
        dropout: The dropout on those units.
    """

    classes: int
    sample_rate: int
    width: Width = 32
    dropout: Fraction = 0.1

    input_views = ("spectrogram", "transients", "harmonics", "coarse_spectrum")
    head_layers = ("*_output",)
    is_light = True
    embedding_features = ("low_spectrum", "low_texture")

    @property
    def heads(self) -> list[Head]:
        return [
            Head("spectrum", self.width, 0.1, is_invariant=False),
            Head("texture", self.width, 0.1, is_invariant=False),
            Head("low_spectrum", -(-self.width // 2), 0.1),
            Head("low_texture", self.width, 0.1),
        ]

    def frozen_features(self, views: Views) -> dict[str, Array]:
        fine = views.spectrogram[..., 0]
        envelopes = statistics.envelope_statistics(views.transients[..., 0])
        edges = statistics.edge_energies(views.harmonics[..., 0])
        spectrum, movement = fine.mean(2), statistics.pooled(fine.std(2), 8, axis=1)
        return {
            "colour": without_level(views.coarse_spectrum),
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

    @nn.compact
    def __call__(self, views: Views, train: bool) -> Outputs:
        """In training, the logits have a first axis of heads, and each gets its own loss."""
        logits = self.head_logits(views, train)
        embedding = _side_by_side(*(getattr(views, name) for name in self.embedding_features))
        if train:
            # A dependent head must not learn from simulated recorders, so constants replace it.
            learns = views.as_recorded[:, None] | np.array([x.is_invariant for x in self.heads])
            constants = jax.lax.stop_gradient(logits[:, -1:])
            return jnp.where(learns[..., None], logits, constants).swapaxes(0, 1), embedding
        count, bands = len(self.heads), views.colour.shape[1]
        on_usual, on_unusual = self._fitted("blend", np.ones((2, count)) / count)
        self._fitted("clip_gain", np.ones(()))
        spectra = Gaussian(
            self._fitted("colour_mean", np.zeros(bands)),
            self._fitted("colour_whitener", np.zeros((bands, bands))),
        )
        usual = 1 / (1 + (spectra.distance(views.colour)[:, None] / _USUAL_DISTANCE) ** _STEEPNESS)
        return (logits * (usual * on_usual + (1 - usual) * on_unusual)[..., None]).sum(1), embedding

    @nn.compact
    def head_logits(self, views: Views, train: bool) -> Float[Array, "batch heads classes"]:
        # Random numbers would be most of a step's time, so all the heads share their dropout
        # masks, and the whole batch loses the same inputs.
        features = [getattr(views, head.name) for head in self.heads]
        widest, logits = max(x.shape[1] for x in features), []
        draws = jax.random.uniform(self.make_rng("dropout"), (widest,)) if train else None
        hidden_kept = dropout(jnp.ones((len(features[0]), self.width)), self.dropout, train)
        for (name, width, lost, _), x in zip(self.heads, features, strict=True):
            x -= self._fitted(f"{name}_mean", np.zeros(size := x.shape[1]))
            x *= self._fitted(f"{name}_scale", np.ones(size))
            x = x if draws is None else x * (draws[:size] >= lost) / (1 - lost)
            if width:
                x = nn.gelu(Dense(width, name=f"{name}_hidden")(x)) * hidden_kept[:, :width]
            logits.append(Dense(self.classes, starts_at_zero=True, name=f"{name}_output")(x))
        return jnp.stack(logits, axis=1)

    @nn.nowrap
    def _fitted(self, name: str, start: np.ndarray) -> Array:
        return self.variable("fitted", name, jnp.asarray, start, jnp.float32).value

    @nn.nowrap
    def prefit(self, data: TrainingSet) -> dict[str, Any]:
        """The features' means and scales, and then the stacking weights."""
        sample = data.sample()
        usual = Gaussian.fitted(sample["colour"][sample["as_recorded"]])
        fitted = {"colour_mean": usual.mean, "colour_whitener": usual.whitener}
        for name, _, _, is_invariant in self.heads:
            x = sample[name][sample["as_recorded"] | is_invariant].astype(np.float32)
            fitted[f"{name}_mean"], variances = x.mean(0), x.var(0)
            # A value that hardly varies in training must not swamp the rest when it does.
            fitted[f"{name}_scale"] = 1 / np.sqrt(variances + 0.01 * variances.mean() + 1e-6)
        held, task = data.out_of_fold(fitted, "head_logits"), data.task
        original = held.rows(held.is_original)
        changed = original if held.as_recorded.all() else held.rows(~held.as_recorded)
        invariant = np.array([head.is_invariant for head in self.heads])
        on_usual, gain = stacking_weights(original, invariant | True, task, task.is_exclusive)
        on_unusual, _ = stacking_weights(changed, invariant, task, by_clip=False)
        return fitted | {"blend": [on_usual, on_unusual], "clip_gain": gain}

    @nn.nowrap
    def pooling_gain(self, variables: Variables) -> float:
        return float(variables["fitted"]["clip_gain"])

    def check_views(self, views: Views) -> None:
        if views.spectrogram.shape[-1] > 1 or views.transients.shape[2] < 2:
            raise UserError(
                "This network needs one entry in features.kinds, and segments that are longer than "
                "features.transient_n_fft."
            )


def _side_by_side(*parts: Array) -> Float[Array, "batch size"]:
    return jnp.hstack([part.reshape(len(part), -1) for part in parts])


class PretrainedEnsemble(HeadEnsemble):
    """Two more heads, on the features "middle" and "top" that a subclass takes from its trunk."""

    width: Width = 64

    head_layers = ("*_output", "*_hidden")  # type: ignore[assignment]
    embedding_features = ("middle", "top")

    @property
    def heads(self) -> list[Head]:
        return [*super().heads, Head("middle", None, 0.5), Head("top", None, 0.5)]
