"""The views of a batch of audio that networks take as input, and the shipped ones."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from msgspec import Meta

from ascjax.components import Part, Values, view
from ascjax.errors import UserError, suggestion
from ascjax.frontends import scales
from ascjax.frontends.constant_q import cqt
from ascjax.frontends.long_term import coarse_spectrum
from ascjax.frontends.mel import log_mel
from ascjax.machine.backend import wide_dtype
from ascjax.settings import MAX_SAMPLE_RATE, Count, FftSize, Positive

Audio = Float[Array, "batch samples"]
Floor = Annotated[float, Meta(ge=1e-30, le=1e6)]


@jax.tree_util.register_pytree_node_class
class Views:
    """Each view as an attribute, such as `views.spectrogram`. One that was removed is None."""

    def __init__(self, **views: Any) -> None:
        vars(self).update(views)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UserError(
            f"The network reads views.{name}, but it is given only {sorted(vars(self))}. "
            f"{suggestion(name, vars(self))} List every view that it reads in its input_views. A "
            "head after frozen_features is given only what that returns."
        )

    @classmethod
    def widened(cls, features: Mapping[str, Any]) -> Views:
        """Frozen features in at least float32, from the cache or from a mixed-precision trunk."""
        return cls(
            **{
                k: x if x.dtype == bool else x.astype(wide_dtype(x.dtype))
                for k, x in features.items()
            }
        )

    def tree_flatten(self) -> tuple[list[Any], tuple[str, ...]]:
        names = tuple(sorted(vars(self)))
        return [vars(self)[name] for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], views: Iterable[Any]) -> "Views":
        return cls(**dict(zip(names, views, strict=True)))


jax.export.register_pytree_node_serialization(
    Views,
    serialized_name="Views",
    serialize_auxdata=lambda names: " ".join(names).encode(),
    deserialize_auxdata=lambda text: tuple(text.decode().split()),
)


def computed(part: Part, audio: Audio, sample_rate: int) -> Any:
    """One view of a batch. Scenes span 80 dB, so no backend may round a product in it."""
    with jax.default_matmul_precision("highest"):
        return part(audio, sample_rate=sample_rate)


def at_level(audio: Audio, rms: float | None) -> Audio:
    """Each example, less its offset from zero, scaled to this root mean square if one is given."""
    if rms is None:
        return audio
    audio = audio - audio.mean(1, keepdims=True)
    return audio * rms / jnp.sqrt((audio * audio).mean(1, keepdims=True) + 1e-14)


@view("waveform", title="raw waveform", after_augmentation=True)
def waveform(audio: Audio, *, min_max: bool = False) -> Audio:
    """The samples themselves, or with `min_max`, each example scaled to [0, 1].

    Settings:
        min_max: Scale each waveform to [0, 1], after augmentation. This erases its loudness.
    """
    if not min_max:
        return audio
    low, high = audio.min(1, keepdims=True), audio.max(1, keepdims=True)
    return (audio - low) / jnp.maximum(high - low, 1e-12)


def _unused_by_kinds(values: Values) -> dict[str, str]:
    owners = {"n_fft": "mel", "cqt_fmin": "cqt", "cqt_bins_per_octave": "cqt"}
    absent = {name: kind for name, kind in owners.items() if kind not in values["kinds"]}
    return {name: f"features.kinds has no {kind}" for name, kind in absent.items()}


@view("spectrogram", unused=_unused_by_kinds)
def spectrogram(
    audio: Audio,
    *,
    sample_rate: int,
    kinds: Annotated[tuple[Literal["mel", "cqt"], ...], Meta(min_length=1)] = ("mel",),
    n_fft: FftSize = 2048,
    hop_length: Count = 256,
    n_bins: Count = 128,
    cqt_fmin: Annotated[float, Meta(ge=1, le=MAX_SAMPLE_RATE)] = 55.0,
    cqt_bins_per_octave: Count = 16,
    floor: Floor = 1e-12,
    standardize: bool = True,
    segment_rms: Positive | None = None,
) -> Float[Array, "batch bins frames kinds"]:
    """Log power on the mel scale, the constant-Q scale or both, with a channel for each.

    Settings:
        kinds: The scales to stack as channels.
        n_fft: The samples in each frame of the mel spectrogram.
        hop_length: The samples from one frame to the next.
        n_bins: The bands of each kind.
        cqt_fmin: The CQT's lowest frequency, in Hz.
        cqt_bins_per_octave: The CQT's resolution.
        floor: The least power that any log-mel or CQT takes the logarithm of.
        standardize: Give each segment's spectrogram a mean of 0 and a deviation of 1.
        segment_rms: Scale each segment to this root mean square before the shipped log-mels.
            The model then ignores the recording's level.
    """
    shared: dict[str, Any] = {"sample_rate": sample_rate, "hop_length": hop_length}
    audio, channels = at_level(audio, segment_rms), []
    for kind in kinds:
        if kind == "mel":
            channel = log_mel(audio, n_fft=n_fft, n_mels=n_bins, floor=floor, **shared)
        else:
            scale: dict[str, Any] = {"fmin": cqt_fmin, "bins_per_octave": cqt_bins_per_octave}
            channel = jnp.log(jnp.maximum(cqt(audio, n_bins=n_bins, **scale, **shared) ** 2, floor))
        channels.append(_standardized(channel) if standardize else channel)
    return jnp.stack(channels, axis=-1)


def _standardized(x: Float[Array, "batch bins frames"]) -> Array:
    # Taking off one value first makes silence exactly zero, and not amplified rounding error.
    x = x - x[:, :1, :1]
    x = x - x.mean((1, 2), keepdims=True)
    return x / jnp.sqrt(jnp.maximum((x * x).mean((1, 2), keepdims=True), 1e-6))


@view("transients", title="log-mel energies")
def transients(
    audio: Audio,
    *,
    sample_rate: int,
    transient_n_fft: FftSize = 256,
    transient_bins: Count = 32,
    floor: Floor = 1e-12,
    segment_rms: Positive | None = None,
) -> Float[Array, "batch few_bins many_frames 1"]:
    """A log-mel that is fine in time.

    Settings:
        transient_n_fft: The samples in each frame. Frames overlap by half.
        transient_bins: The number of mel bands.
    """
    scales.check_mel(sample_rate, transient_n_fft, transient_bins, "transient_n_fft")
    audio = at_level(audio, segment_rms)
    return _half_overlapped(audio, sample_rate, transient_n_fft, transient_bins, floor)


@view("harmonics", title="log-mel energies")
def harmonics(
    audio: Audio,
    *,
    sample_rate: int,
    harmonic_n_fft: FftSize = 1024,
    harmonic_bins: Count = 128,
    floor: Floor = 1e-12,
    segment_rms: Positive | None = None,
) -> Float[Array, "batch bins frames 1"]:
    """A log-mel that resolves both the harmonics of a voice and its syllables.

    Settings:
        harmonic_n_fft: The samples in each frame. Frames overlap by half.
        harmonic_bins: The number of mel bands.
    """
    scales.check_mel(sample_rate, harmonic_n_fft, harmonic_bins, "harmonic_n_fft")
    audio = at_level(audio, segment_rms)
    return _half_overlapped(audio, sample_rate, harmonic_n_fft, harmonic_bins, floor)


def _half_overlapped(audio: Audio, sample_rate: int, n_fft: int, bins: int, floor: float) -> Array:
    sizes: Any = {"n_fft": n_fft, "hop_length": n_fft // 2, "n_mels": bins}
    return log_mel(audio, sample_rate=sample_rate, floor=floor, **sizes)[..., None]


@view("coarse_spectrum", title="band energies")
def _coarse_spectrum(audio: Audio, *, sample_rate: int) -> Float[Array, "batch bands"]:
    return coarse_spectrum(audio, sample_rate)


def titles(views: Iterable[Part]) -> list[str]:
    """What a network listens to, in the field's words."""
    words = {"mel": "log-mel energies", "cqt": "CQT"}
    found = []
    for part in views:
        is_stack = part.name == "spectrogram"
        found += [words[x] for x in part.values["kinds"]] if is_stack else [part.component.title]
    return list(dict.fromkeys(found))
