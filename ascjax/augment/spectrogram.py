"""Changes to spectrograms. Those that mix take a partner from anywhere in the global batch."""

from typing import Annotated

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from msgspec import Meta

from ascjax.augment import draws
from ascjax.components import augmentation
from ascjax.machine.parallel import WHOLE, Shard
from ascjax.settings import NonNegative, Positive, Probability

Spectrogram = Float[Array, "bins frames channels"]
Spectrograms = Float[Array, "batch bins frames channels"]


@augmentation("roll", on="spectrogram", switches=("shift_frames",), title="time shifting")
def roll(key: PRNGKeyArray, x: Spectrogram, *, shift_frames: NonNegative = 90.0) -> Spectrogram:
    """Rotates in time by a normally distributed number of frames, with this deviation.

    Settings:
        shift_frames: The deviation of a circular shift of the spectrogram.
    """
    frames = jnp.round(shift_frames * jax.random.normal(key, (), jnp.float32)).astype(jnp.int32)
    return jnp.roll(x, frames, axis=1)


@augmentation(
    "recolour",
    on="spectrogram",
    switches=("recolour",),
    whole_batch=True,
    title="spectral recolouring",
)
def recolour(
    key: PRNGKeyArray,
    x: Spectrograms,
    *,
    labels: Float[Array, "batch classes"],
    shard: Shard = WHOLE,
    recolour: NonNegative = 0.0,
) -> Spectrograms:
    """Adds a random multiple of how a partner's mean spectrum departs from that of its class.

    Rooms and microphones colour all classes alike, so each learns from the others what to ignore.

    Settings:
        recolour: The deviation of the multiple of another example's colour that is added.
    """
    weight_key, order_key = jax.random.split(key)
    spectra = x.mean(2).reshape(len(x), -1)
    shared_labels = jnp.matmul(labels, shard.gather(labels).T, precision="highest")
    class_sums = jnp.matmul(shared_labels, shard.gather(spectra), precision="highest")
    counts = shared_labels.sum(1, keepdims=True)  # A multi-label example may have no label.
    departures = (counts * spectra - class_sums) / jnp.maximum(counts, 1)
    draw = jax.vmap(lambda k: jax.random.normal(k, (1,), jnp.float32))
    colour = recolour * draw(shard.keys(weight_key, len(x))) * shard.partners(order_key, departures)
    return x + colour.reshape(len(x), x.shape[1], 1, x.shape[3])


@augmentation(
    "mixstyle", on="spectrogram", switches=("mixstyle",), whole_batch=True, title="Freq-MixStyle"
)
def mixstyle(
    key: PRNGKeyArray,
    x: Spectrograms,
    *,
    shard: Shard = WHOLE,
    mixstyle: Probability = 0.0,
    mixstyle_alpha: Positive = 0.3,
) -> Spectrograms:
    """Freq-MixStyle: mixes each bin's mean and deviation over time, as another device would.

    Settings:
        mixstyle: The chance of Freq-MixStyle for each batch.
        mixstyle_alpha: The parameter of the Beta distribution of its weights.
    """
    chance_key, weight_key, order_key = jax.random.split(key, 3)
    draw = jax.vmap(lambda k: draws.symmetric_beta(k, mixstyle_alpha).reshape(1, 1, 1))
    weight = draw(shard.keys(weight_key, len(x)))
    own = jax.lax.stop_gradient(
        (x.mean(2, keepdims=True), jnp.sqrt(x.var(2, keepdims=True) + 1e-6))
    )
    mean, deviation = (weight * s + (1 - weight) * shard.partners(order_key, s) for s in own)
    restyled = (x - own[0]) / own[1] * deviation + mean
    return jnp.where(jax.random.bernoulli(chance_key, float(mixstyle)), restyled, x)


@augmentation("masks", on="spectrogram", switches=("spec_masks",), title="SpecAugment")
def spec_augment(
    key: PRNGKeyArray,
    x: Spectrogram,
    *,
    spec_masks: Annotated[int, Meta(ge=0, le=1024)] = 0,
    spec_mask_bins: Probability = 0.125,
    spec_mask_frames: Probability = 0.125,
) -> Spectrogram:
    """Sets some bands, and as many stretches of time, to the mean. Each is up to a share wide.

    Settings:
        spec_masks: SpecAugment's masks on each axis.
        spec_mask_bins: The largest share of the bands in one mask.
        spec_mask_frames: The largest share of the frames in one mask.
    """

    def spans(key: PRNGKeyArray, size: int, most: float) -> Array:
        keys = jax.random.split(key, spec_masks)
        return jax.vmap(lambda k: draws.random_span(k, size, most))(keys).any(0)

    bins_key, frames_key = jax.random.split(key)
    bins = spans(bins_key, len(x), spec_mask_bins)
    frames = spans(frames_key, x.shape[1], spec_mask_frames)
    return jnp.where((bins[:, None] | frames)[..., None], x.mean((0, 1)), x)
