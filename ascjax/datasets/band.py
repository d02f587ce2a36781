"""Fits the band that a model hears to its training files."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
import scipy.fft

from ascjax.audio.clips import read_clips
from ascjax.audio.recording import BadAudioError, Recording
from ascjax.datasets.dataset import audio_clips
from ascjax.datasets.formats import giveaways
from ascjax.errors import UserError, listing
from ascjax.settings import Audio
from ascjax.system.progress import say

# Each resampler and converter rolls off in its own way above this share of a file's band.
_FLAT_SHARE = 0.9
# Files at this multiple of the model's rate, or more, are searched for sound that it would miss.
_FAR_FASTER, _CLIPS_PER_CLASS, _MOST_CLIPS, _MOST_SECONDS = 1.6, 5, 100, 5
_BANDS, _FRAME = 64, 1024
# These are ratios of power: over the noise floor, and over a band's own median.
_AUDIBLE, _CALL = 4, 16


def fitted_band(settings: Audio, formats: pd.DataFrame, flags_for: Callable[[int], str]) -> Audio:
    """`settings`, with a number or None in place of an `auto` for `max_frequency`.

    `flags_for` gives the flags that would make the model work at a higher sample rate.
    """
    if settings.max_frequency != "auto" or formats.empty:
        return settings
    _require_audible(settings.sample_rate, formats, flags_for)
    highest = int(formats["sample_rate"].quantile(0.9, "higher"))  # A few stray files do not count.
    telling = [
        int(x.value)
        for x in giveaways(_lumped(formats, settings.sample_rate))
        if x.column == "sample_rate"
    ]
    if telling:
        # The class that is marked may be the one with the higher rate.
        common = formats["sample_rate"].value_counts(normalize=True)
        rate = min(*telling, int(common.index[common >= 0.1].min()))
    elif highest < _FLAT_SHARE * settings.sample_rate:
        rate = highest
    else:  # Cutting at the files' very edge leaves them as they are, and so costs no time.
        return replace(
            settings, max_frequency=highest // 2 if highest < settings.sample_rate else None
        )
    hertz = round(_FLAT_SHARE * min(rate, settings.sample_rate) / 2)
    why = "the files' rates would give a class away" if telling else "the files have no more"
    say(f"The model hears up to {hertz:,} Hz, since {why}. audio.max_frequency sets this.")
    return replace(settings, max_frequency=hertz)


def _lumped(formats: pd.DataFrame, model_rate: int) -> pd.DataFrame:
    """All rates that are well over the model's sound alike once they are resampled to it."""
    most = round(model_rate / _FLAT_SHARE)
    return formats.assign(sample_rate=formats["sample_rate"].clip(upper=most))


def _require_audible(
    model_rate: int, formats: pd.DataFrame, flags_for: Callable[[int], str]
) -> None:
    fast = formats[formats["sample_rate"] >= _FAR_FASTER * model_rate]
    fast = fast.groupby("label").head(_CLIPS_PER_CLASS).head(_MOST_CLIPS)
    results = (
        read_clips(lambda x: _lies_above(x, model_rate / 2), [x])[0] for x in audio_clips(fast)
    )
    is_above = [not isinstance(x, BadAudioError) and x for x in results]
    shares = pd.Series(is_above, fast.index, bool).groupby(fast["label"]).mean()
    if len(missed := shares.index[shares > 0.5]):
        rate = fast["sample_rate"][fast["label"].isin(missed)].min()
        raise UserError(
            f"The sound of {listing(map(repr, missed), 5)} lies above {model_rate / 2:,.0f} Hz, "
            f"which is the most that this model hears. Add {flags_for(int(rate))}. If "
            "only the lower sound matters, set --config.audio.max_frequency=None."
        )


def _lies_above(recording: Recording, hertz: float) -> bool:
    """Whether most of what stands out of the noise, or all that comes and goes, is over `hertz`."""
    samples = np.zeros(0, np.float32)
    for block in recording.blocks:
        if len(samples := np.concatenate([samples, block])) > _MOST_SECONDS * recording.sample_rate:
            break
    if len(samples) < 8 * _FRAME:
        return False
    frames = samples[: len(samples) // _FRAME * _FRAME].reshape(-1, _FRAME)
    spectra = scipy.fft.rfft(frames * np.hanning(_FRAME).astype(np.float32))[:, 1:]
    power = (np.abs(spectra) ** 2).reshape(len(frames), _BANDS, -1).sum(2) + 1e-20
    is_above = np.arange(_BANDS) * recording.sample_rate / (2 * _BANDS) >= hertz
    floor = np.median(power)
    excess = np.maximum(power - _AUDIBLE * floor, 0).sum(0)
    rises = np.quantile(power, 0.99, axis=0) / np.maximum(np.median(power, axis=0), floor)
    has_calls = rises[is_above].max() > max(_CALL, _AUDIBLE * rises[~is_above].max())
    return bool(
        has_calls or excess[is_above].sum() > max(excess[~is_above].sum(), floor * len(power))
    )
