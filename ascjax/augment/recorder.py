"""What another recorder does to one example's audio: its microphone, bandwidth and codec."""

import math
from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from msgspec import Meta

from ascjax.augment import draws
from ascjax.augment.waveform import Audio
from ascjax.components import augmentation
from ascjax.frontends.stft import inverse_stft, stft
from ascjax.ops import scheduling
from ascjax.ops.banded import power_of
from ascjax.settings import MAX_SAMPLE_RATE, NonNegative

Hertz = Annotated[float, Meta(ge=1, le=MAX_SAMPLE_RATE)]

_LOWEST_HZ = 10.0
_RIPPLE_POINTS_PER_OCTAVE, _STEPS_PER_OCTAVE = (0.5, 1.5, 4.0), 96
_CODEC_FRAME_SECONDS, _CODEC_BAND_BINS = 0.024, 8


def _filtered(audio: Audio, sample_rate: int, gains: Callable[[np.ndarray], Array]) -> Audio:
    """Applies a real gain to each frequency, which the function `gains` gives for those in Hz.

    The audio is first continued to a power of two, with no jump in its value or its slope.
    """
    size = 2 ** math.ceil(math.log2(len(audio)))
    before = (size - len(audio)) // 2
    padded = jnp.pad(audio, (before, size - len(audio) - before), "reflect", reflect_type="odd")
    hz = np.maximum(np.fft.rfftfreq(size, 1 / sample_rate), _LOWEST_HZ).astype(np.float32)
    return jnp.fft.irfft(jnp.fft.rfft(padded) * gains(hz))[before : before + len(audio)]


def _log_uniform(key: PRNGKeyArray, low: float, high: float) -> Float[Array, ""]:
    return jnp.exp(draws.uniform(key, math.log(low), math.log(high)))


@augmentation("microphone", title="simulated microphones")
def microphone(
    key: PRNGKeyArray, audio: Audio, *, sample_rate: int, microphone_db: NonNegative = 3.0
) -> Audio:
    """Colours the audio as a random microphone would, and keeps its level.

    The response falls away below 10 to 300 Hz and above 4 to 24 kHz. In between it has broad and
    narrow ripples, each with a deviation of about `microphone_db`.

    Settings:
        microphone_db: The depth of the ripples in the response.
    """
    low_key, high_key, slope_key, *ripple_keys = jax.random.split(key, 6)

    def response(octaves: np.ndarray) -> Array:
        orders = jax.random.uniform(slope_key, (2,), jnp.float32, 1, np.array([3.0, 8.0], "f"))
        low, high = _log_uniform(low_key, 10, 300), _log_uniform(high_key, 4_000, 24_000)
        hz = _LOWEST_HZ * 2**octaves
        # These are the logarithms of two Butterworth filters' gains.
        total = -jax.nn.softplus(2 * orders[:, None] * jnp.log(jnp.stack([low / hz, hz / high])))
        total = total.sum(0) / 2
        for ripple_key, density in zip(ripple_keys, _RIPPLE_POINTS_PER_OCTAVE, strict=True):
            places = np.arange(density * octaves[-1] + 1)
            weights = np.maximum(1 - np.abs(density * octaves[:, None] - places), 0).astype("f")
            ripple = weights @ jax.random.normal(ripple_key, places.shape, jnp.float32)
            total += ripple * microphone_db * math.log(10) / 20 / max(1, density) ** 0.5
        return jnp.exp(total)

    def gains(hz: np.ndarray) -> Array:
        """The response is smooth, so it is computed at far fewer points than there are bins."""
        steps = np.round(_STEPS_PER_OCTAVE * np.log2(hz / _LOWEST_HZ)).astype(np.int32)
        octaves = np.arange(steps[-1] + 1, dtype=np.float32) / _STEPS_PER_OCTAVE
        return scheduling.unfused(lambda: response(octaves))[steps]

    changed = _filtered(audio, sample_rate, gains)
    return changed * jnp.sqrt(jnp.sum(audio**2) / (jnp.sum(changed**2) + 1e-30))


@augmentation("bandwidth", title="band limiting")
def bandwidth(
    key: PRNGKeyArray,
    audio: Audio,
    *,
    sample_rate: int,
    bandwidth_range: tuple[Hertz, Hertz] = (3_500.0, 16_000.0),
) -> Audio:
    """Removes everything above a random frequency, as saving at a lower sample rate does.

    Settings:
        bandwidth_range: The lowest and the highest edge, in Hz.
    """
    edge = _log_uniform(key, *bandwidth_range)
    return _filtered(audio, sample_rate, lambda hz: jnp.clip(20 * (1 - hz / edge), 0, 1) ** 2)


@augmentation("codec", title="simulated codecs")
def codec(key: PRNGKeyArray, audio: Audio, *, sample_rate: int) -> Audio:
    """Rounds the short-time spectrum in steps that follow each band's level, as MP3 does.

    Weak bins become holes, and strong ones gain noise.
    """
    n_fft = 2 ** max(5, round(math.log2(_CODEC_FRAME_SECONDS * sample_rate)))
    hop = n_fft // 4
    padded = jnp.pad(audio, (n_fft - hop, n_fft - hop + -len(audio) % hop), mode="reflect")
    spectra = stft(padded, n_fft, hop)
    bands = spectra[:, :-1].reshape(len(spectra), -1, _CODEC_BAND_BINS)
    step = draws.uniform(key, 0.5, 2) * jnp.sqrt(power_of(bands).mean(2, keepdims=True) + 1e-30)
    rounded = step * jax.lax.complex(jnp.round(bands.real / step), jnp.round(bands.imag / step))
    spectra = jnp.pad(rounded.reshape(len(spectra), -1), [(0, 0), (0, 1)])
    return inverse_stft(spectra, hop)[: len(audio)]
