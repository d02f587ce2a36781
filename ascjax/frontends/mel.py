"""The log-mel spectrogram."""

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from ascjax.errors import UserError
from ascjax.frontends import scales
from ascjax.frontends.contract import compiled, over_clips, require_positive
from ascjax.frontends.stft import stft
from ascjax.ops.banded import band_powers
from ascjax.ops.framing import reflect


def mel_filterbank(
    sample_rate: int,
    n_fft: int,
    n_mels: int,
    fmin: float = 0.0,
    fmax: float | None = None,
    htk: bool = False,
) -> Float[np.ndarray, "bins n_mels"]:
    """Triangles of unit area, as librosa makes them."""
    scales.check_mel(sample_rate, n_fft, n_mels, fmin=fmin, fmax=fmax, htk=htk)
    points = scales.mel_points(fmin, fmax or sample_rate / 2, n_mels, htk)
    low, centre, high = points[:-2], points[1:-1], points[2:]
    hz = np.fft.rfftfreq(n_fft, 1 / sample_rate)[:, None]
    triangles = np.minimum((hz - low) / (centre - low), (high - hz) / (high - centre))
    return np.maximum(triangles, 0) * 2 / (high - low)


def kaldi_filterbank(
    sample_rate: int, n_fft: int, n_mels: int, fmin: float, fmax: float
) -> Float[np.ndarray, "bins n_mels"]:
    """Triangles of unit height that are straight in HTK's mels, as in Kaldi and TensorFlow."""
    points = np.log(700 + scales.mel_points(fmin, fmax, n_mels, htk=True))
    mels = np.log(700 + np.fft.rfftfreq(n_fft, 1 / sample_rate))[:, None]
    return np.maximum(1 - np.abs(mels - points[1:-1]) / (points[1] - points[0]), 0)


@compiled
def log_mel(
    audio: Float[ArrayLike, "*clips samples"],
    *,
    sample_rate: int,
    n_fft: int = 2048,
    hop_length: int = 256,
    n_mels: int = 128,
    floor: float = 1e-12,
    fmin: float = 0.0,
    fmax: float | None = None,
    win_length: int | None = None,
    htk: bool = False,
    power: float = 2.0,
    center: bool = True,
) -> Float[Array, "*clips n_mels frames"]:
    """`log(max(abs(stft(audio)) ** power @ filterbank, floor))`, with librosa's names for settings.

    The bands run from `fmin` to `fmax`, by default the Nyquist frequency, on Slaney's scale or on
    HTK's. A Hann window of `win_length` lies in the middle of each frame of `n_fft` samples.

    With `center`, the audio is padded by reflection, and there are `1 + samples // hop_length`
    frames. Without it, there are the `1 + (samples - n_fft) // hop_length` that fit.
    """
    win_length = n_fft if win_length is None else win_length
    require_positive(sample_rate=sample_rate, n_fft=n_fft, hop_length=hop_length, n_mels=n_mels)
    require_positive(floor=floor, win_length=win_length, power=power)
    if win_length > n_fft:
        raise UserError(f"win_length must be at most n_fft, {n_fft}, not {win_length}.")
    filterbank = mel_filterbank(sample_rate, n_fft, n_mels, fmin, fmax, htk)

    def transform(clips: Array) -> Array:
        if center:
            clips = reflect(clips, n_fft // 2, n_fft - n_fft // 2)
        elif clips.shape[1] < n_fft:
            raise UserError(f"Without center, audio needs {n_fft} samples, not {clips.shape[1]}.")
        spectra = stft(clips, n_fft, hop_length, win_length)
        return jnp.log(jnp.maximum(band_powers(spectra, filterbank, power), floor))

    return over_clips(transform, audio)
