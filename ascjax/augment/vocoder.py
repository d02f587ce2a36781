"""Changing the speed and the pitch of audio, each without the other."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ascjax.frontends.stft import inverse_stft, stft

Audio = Float[Array, " samples"]

_VOCODER_FFT, _OVERLAP, _OVERSAMPLING = 2048, 4, 4


def stretched(audio: Audio, rate: Array | float, length: int | None = None) -> Audio:
    """Plays `rate` times as fast at the same pitch, looping if the audio runs out.

    A phase vocoder. It reads only frames that lie inside the audio, because a padded first frame
    would leave its wrong phases in every frame after it.
    """
    length = length or len(audio)
    n_fft = min(_VOCODER_FFT, 2 ** int(math.log2(len(audio) / 2)))
    hop = n_fft // _OVERLAP
    spectra = stft(audio, n_fft, hop)
    magnitude = jnp.abs(spectra)
    phasor = jnp.where(magnitude > 1e-20, spectra / jnp.maximum(magnitude, 1e-20), 1)
    lead = _OVERLAP - 1  # So many frames start before the output does.
    frames = np.arange(-lead, math.ceil(length / hop), dtype=np.float32).clip(min=0)
    position = jnp.asarray(frames * rate) % (len(spectra) - 1)
    before, weight = position.astype(jnp.int32), (position % 1)[:, None]
    turns = phasor[before + 1] * phasor[before].conj()
    # Products of unit phasors advance the phase with no angle to unwrap.
    first = phasor[:1] * turns[:1].conj() ** lead
    phases = jax.lax.associative_scan(jnp.multiply, jnp.concatenate([first, turns[:-1]]))
    blended = (1 - weight) * magnitude[before] + weight * magnitude[before + 1]
    return inverse_stft(blended * phases, hop)[:length]


def transposed(audio: Audio, semitones: Array | float, most: float) -> Audio:
    """Moves the pitch by at most `most` semitones, at the same speed."""
    ratio = 2 ** (semitones / 12)
    faster = _resample(audio, ratio, math.ceil(len(audio) * 2 ** (most / 12)))
    return stretched(faster, 1 / ratio, len(audio))


def _resample(audio: Audio, ratio: Array | float, length: int) -> Float[Array, " length"]:
    """Reads the looped audio every `ratio` samples, less what would alias."""
    spectrum, size = jnp.fft.rfft(audio), _OVERSAMPLING * len(audio)
    kept = np.arange(len(spectrum), dtype=np.float32) * ratio < len(spectrum) - 1
    fine = _OVERSAMPLING * jnp.fft.irfft(jnp.where(kept, spectrum, 0), size)
    # Positions are a coarse part plus a fine one; a single float32 product would jitter.
    step = jnp.round(jnp.asarray(ratio) * _OVERSAMPLING * 1024).astype(jnp.int32)
    blocks, rest = np.divmod(np.arange(length, dtype=np.int32), 1024)
    before, weight = blocks * step + rest * step // 1024, (rest * step % 1024) / 1024
    return fine[before % size] * (1 - weight) + fine[(before + 1) % size] * weight
