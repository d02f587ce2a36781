"""The views of a batch of audio that a config's network takes as input."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from ascjax.config import Config
from ascjax.frontends.constant_q import cqt
from ascjax.frontends.mel import log_mel


class Views(NamedTuple):
    """A view that the network does not use is None."""

    waveform: Float[Array, "batch samples"] | None
    spectrogram: Float[Array, "batch bins frames channels"] | None
    transients: Float[Array, "batch few_bins many_frames 1"] | None = None


def views_used(config: Config) -> tuple[str, ...]:
    return config.model.branches if config.model.architecture == "fusion" else ("spectrogram",)


def input_names(config: Config) -> list[str]:
    """What a config's network listens to, in the field's words."""
    kinds = [{"mel": "log-mel energies", "cqt": "CQT"}[kind] for kind in config.features.kinds]
    names = {"waveform": ["raw waveform"], "spectrogram": kinds}
    return [name for view in views_used(config) for name in names[view]]


def views_of(audio: Float[Array, "batch samples"], config: Config) -> Views:
    used = views_used(config)
    return Views(
        waveform=audio if "waveform" in used else None,
        spectrogram=_spectrogram(audio, config) if "spectrogram" in used else None,
        transients=_transients(audio, config) if config.model.architecture == "texture" else None,
    )


def _transients(audio: Array, config: Config) -> Array:
    features = config.features
    return log_mel(
        audio,
        sample_rate=config.audio.sample_rate,
        n_fft=features.transient_n_fft,
        hop_length=features.transient_n_fft // 2,
        n_mels=features.transient_bins,
        floor=features.floor,
    )[..., None]


def _spectrogram(audio: Array, config: Config) -> Array:
    features, rate = config.features, config.audio.sample_rate
    channels = []
    for kind in features.kinds:
        if kind == "mel":
            channel = log_mel(
                audio,
                sample_rate=rate,
                n_fft=features.n_fft,
                hop_length=features.hop_length,
                n_mels=features.n_bins,
                floor=features.floor,
            )
        else:
            magnitude = cqt(
                audio,
                sample_rate=rate,
                hop_length=features.hop_length,
                fmin=features.cqt_fmin,
                n_bins=features.n_bins,
                bins_per_octave=features.cqt_bins_per_octave,
            )
            channel = jnp.log(jnp.maximum(magnitude**2, features.floor))
        channels.append(_standardize(channel) if features.standardize else channel)
    return jnp.stack(channels, axis=-1)


def _standardize(x: Float[Array, "batch bins frames"]) -> Array:
    # Taking off one value first makes silence exactly zero, and not amplified rounding error.
    x = x - x[:, :1, :1]
    x = x - x.mean((1, 2), keepdims=True)
    return x / jnp.sqrt(jnp.maximum((x * x).mean((1, 2), keepdims=True), 1e-6))
