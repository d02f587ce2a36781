"""Frequency scales, and the settings that they admit. Plain NumPy, so configs check quickly."""

import bisect
import math

import numpy as np
from jaxtyping import Float

from ascjax.errors import UserError

# Slaney's mel scale is linear up to 1 kHz (15 mels) and logarithmic above.
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27


def htk_mel_points(low_hz: float, high_hz: float, count: int) -> Float[np.ndarray, " count"]:
    """Frequencies evenly spaced on the HTK mel scale."""
    return np.geomspace(700 + low_hz, 700 + high_hz, count) - 700


def slaney_mel_points(low_hz: float, high_hz: float, count: int) -> Float[np.ndarray, " count"]:
    """Frequencies evenly spaced on Slaney's mel scale."""

    def mels_above_knee(hz: float) -> float:
        ratio = hz / _KNEE_HZ
        return math.log(ratio) / _LOG_STEP if ratio > 1 else _KNEE_MELS * (ratio - 1)

    above_knee = np.linspace(mels_above_knee(low_hz), mels_above_knee(high_hz), count)
    return _KNEE_HZ * np.where(
        above_knee < 0, 1 + above_knee / _KNEE_MELS, np.exp(_LOG_STEP * above_knee)
    )


def mel_points(low_hz: float, high_hz: float, bands: int, htk: bool) -> Float[np.ndarray, " edges"]:
    """Band `i` rises from point `i`, peaks at the next, and ends at the one after."""
    return (htk_mel_points if htk else slaney_mel_points)(low_hz, high_hz, bands + 2)


def check_mel(
    sample_rate: int,
    n_fft: int,
    n_mels: int,
    setting: str = "n_fft",
    *,
    fmin: float = 0.0,
    fmax: float | None = None,
    htk: bool = False,
) -> None:
    """Refuses a filterbank in which some band covers no FFT bin. `setting` names `n_fft`."""
    top = sample_rate / 2 if fmax is None else fmax
    if not 0 <= fmin < top <= sample_rate / 2:
        raise UserError(
            f"fmin and fmax must rise from 0 to at most {sample_rate / 2:g} Hz, but they are "
            f"{fmin:g} and {top:g}."
        )

    def is_filled(bands: int) -> bool:
        bins = mel_points(fmin, top, bands, htk) * n_fft / sample_rate
        return bool((np.floor(bins[:-2]) + 1 < bins[2:]).all())

    if not is_filled(n_mels):
        most = bisect.bisect(range(1, n_mels), False, key=lambda bands: not is_filled(bands))
        raise UserError(
            f"{n_mels} mel bands leave some empty with {setting}={n_fft} at {sample_rate} Hz. "
            f"Use at most {most} bands, or a larger {setting}."
        )


def check_cqt(sample_rate: int, fmin: float, n_bins: int, bins_per_octave: int) -> None:
    """Refuses constant-Q bins at or past the Nyquist frequency."""
    most = max(0, math.ceil(bins_per_octave * math.log2(sample_rate / 2 / fmin)))
    if n_bins > most:
        raise UserError(
            f"{n_bins} CQT bins at {bins_per_octave} per octave from {fmin:g} Hz pass the Nyquist "
            f"frequency, {sample_rate / 2:g} Hz. Use at most {most} bins, more bins per octave, "
            "or a lower fmin."
        )
