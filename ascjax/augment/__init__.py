"""Augmentations: pure functions of a key and some data, which run on the device.

They register in the order of these imports and of their files, and are applied in that order.
"""

from ascjax.augment.waveform import (  # noqa: I001
    crop,
    impulse_response,
    time_stretch,
    pitch_shift,
    noise,
    time_mask,
    gain,
    shift,
)
from ascjax.augment.recorder import microphone, bandwidth, codec
from ascjax.augment.spectrogram import roll, recolour, mixstyle, spec_augment
from ascjax.augment.mixing import mixup

__all__ = [
    "bandwidth",
    "codec",
    "crop",
    "gain",
    "impulse_response",
    "microphone",
    "mixstyle",
    "mixup",
    "noise",
    "pitch_shift",
    "recolour",
    "roll",
    "shift",
    "spec_augment",
    "time_mask",
    "time_stretch",
]
