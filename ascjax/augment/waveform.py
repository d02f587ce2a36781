"""Changes to the audio of one example. All but `crop` keep its length."""

import math
from typing import Annotated

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from msgspec import Meta

from ascjax.augment import draws, vocoder
from ascjax.components import augmentation
from ascjax.machine.parallel import WHOLE, Shard
from ascjax.ops import scheduling
from ascjax.settings import NonNegative, Positive, Probability

Audio = Float[Array, " samples"]
Speed = Annotated[float, Meta(ge=0.25, le=4)]


@augmentation("crop", switches=("crop_seconds",), title="random cropping")
def crop(
    key: PRNGKeyArray, audio: Audio, *, sample_rate: int, crop_seconds: Positive | None = None
) -> Float[Array, " length"]:
    """A random stretch of this length, or all of the audio if it is no longer.

    Settings:
        crop_seconds: Train on a random crop of each segment, of this length.
    """
    length = min(round(crop_seconds * sample_rate), len(audio)) if crop_seconds else len(audio)
    start = jax.random.randint(key, (), 0, len(audio) - length + 1)
    return jax.lax.dynamic_slice_in_dim(audio, start, length)


@augmentation(
    "impulse_response",
    switches=("impulse_response", "impulse_response_dir"),
    whole_batch=True,
    title="impulse responses",
)
def impulse_response(
    key: PRNGKeyArray,
    audio: Float[Array, "batch samples"],
    *,
    responses: Float[Array, "count taps"],
    takes_response: Bool[Array, " batch"] | bool = True,
    shard: Shard = WHOLE,
    impulse_response: Probability = 0.6,
    impulse_response_dir: str | None = None,
    impulse_response_device: str | None = "a",
) -> Float[Array, "batch samples"]:
    """Convolves some examples with one of the `responses`, and cuts the tail.

    A run fills in `responses` from the folder, and `takes_response` from the device's name.

    Settings:
        impulse_response: The chance that an example is convolved with a response.
        impulse_response_dir: A folder of responses, of which the first second is used.
        impulse_response_device: If the data names devices, only this one's clips are changed. None
            means all.
    """
    size = 2 ** math.ceil(math.log2(audio.shape[1] + responses.shape[1] - 1))

    def convolved(key: PRNGKeyArray, x: Audio) -> Audio:
        response = jnp.asarray(responses)[jax.random.randint(key, (), 0, len(responses))]
        return jnp.fft.irfft(jnp.fft.rfft(x, size) * jnp.fft.rfft(response, size))[: len(x)]

    chance_key, response_key = jax.random.split(key)
    chosen = draws.chosen(chance_key, impulse_response, len(audio), shard) & takes_response
    keys = shard.keys(response_key, len(audio))
    return scheduling.where_chosen(chosen, impulse_response, convolved, keys, jnp.asarray(audio))


@augmentation("time_stretch", title="time stretching")
def time_stretch(
    key: PRNGKeyArray, audio: Audio, *, stretch_range: tuple[Speed, Speed] = (0.8, 1.25)
) -> Audio:
    """Plays at a random speed and the same pitch.

    Settings:
        stretch_range: The lowest and the highest speed.
    """
    return vocoder.stretched(audio, draws.uniform(key, *stretch_range))


@augmentation("pitch_shift", title="pitch shifting")
def pitch_shift(
    key: PRNGKeyArray, audio: Audio, *, pitch_semitones: Annotated[float, Meta(gt=0, le=24)] = 4.0
) -> Audio:
    """Moves the pitch up or down, at the same speed.

    Settings:
        pitch_semitones: The largest change of pitch.
    """
    semitones = draws.uniform(key, -pitch_semitones, pitch_semitones)
    return vocoder.transposed(audio, semitones, pitch_semitones)


@augmentation("noise", title="additive noise")
def noise(
    key: PRNGKeyArray,
    audio: Audio,
    *,
    noise_range: tuple[NonNegative, NonNegative] = (0.001, 0.015),
) -> Audio:
    """Adds Gaussian noise of a random amplitude.

    Settings:
        noise_range: The lowest and the highest amplitude of the noise.
    """
    level_key, noise_key = jax.random.split(key)
    hiss = jax.random.normal(noise_key, audio.shape, audio.dtype)
    return audio + draws.uniform(level_key, *noise_range) * hiss


@augmentation("time_mask", title="time masking")
def time_mask(key: PRNGKeyArray, audio: Audio, *, time_mask_fraction: Probability = 0.5) -> Audio:
    """Silences one random stretch.

    Settings:
        time_mask_fraction: The largest share of an example to silence.
    """
    return jnp.where(draws.random_span(key, len(audio), time_mask_fraction), 0, audio)


@augmentation("gain", switches=("gain_db",), title="random gain")
def gain(key: PRNGKeyArray, audio: Audio, *, gain_db: NonNegative = 0.0) -> Audio:
    """Changes the level by up to this much either way.

    Settings:
        gain_db: The largest random change of level, either way.
    """
    return audio * 10 ** (draws.uniform(key, -gain_db, gain_db) / 20)


@augmentation("shift", on="waveform", switches=("shift_seconds",), title="time shifting")
def shift(
    key: PRNGKeyArray, audio: Audio, *, sample_rate: int, shift_seconds: NonNegative = 0.5
) -> Audio:
    """Rotates by up to this much either way.

    Settings:
        shift_seconds: The largest circular shift of the waveform.
    """
    most = round(shift_seconds * sample_rate)
    return jnp.roll(audio, jax.random.randint(key, (), -most, most + 1))
