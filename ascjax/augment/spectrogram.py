"""Changes to one example's spectrogram."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ascjax.augment.waveform import random_span

Spectrogram = Float[Array, "bins frames channels"]


def shift(key: PRNGKeyArray, x: Spectrogram, deviation: float) -> Spectrogram:
    """Rotates in time by a normally distributed number of frames."""
    frames = jnp.round(deviation * jax.random.normal(key, (), jnp.float32)).astype(jnp.int32)
    return jnp.roll(x, frames, axis=1)


def mask(
    key: PRNGKeyArray, x: Spectrogram, count: int, most_bins: float, most_frames: float
) -> Spectrogram:
    """SpecAugment: `count` bands and `count` stretches of time are set to the mean."""

    def spans(key: PRNGKeyArray, size: int, most: float) -> Array:
        return jax.vmap(lambda k: random_span(k, size, most))(jax.random.split(key, count)).any(0)

    bins_key, frames_key = jax.random.split(key)
    hidden = spans(bins_key, len(x), most_bins)[:, None] | spans(
        frames_key, x.shape[1], most_frames
    )
    return jnp.where(hidden[..., None], x.mean((0, 1)), x)
