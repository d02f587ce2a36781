"""Composes a config's augmentations around its front end."""

import functools
import zlib
from collections.abc import Callable
from typing import TypeVar

import jax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ascjax.augment import mixing, spectrogram, waveform
from ascjax.config import Config
from ascjax.frontends.views import Views, views_of, views_used
from ascjax.ops import backend
from ascjax.ops.parallel import Shard

T = TypeVar("T")
Change = Callable[[PRNGKeyArray, Array], Array]


def names_in_use(config: Config) -> list[str]:
    """The augmentations that `augmented_views` applies under this config, in the field's words."""
    settings, views = config.augment, views_used(config)
    on_waveform, on_spectrogram = "waveform" in views, "spectrogram" in views
    applies = {
        "random cropping": config.crop_samples < config.audio.segment_samples,
        "impulse responses": settings.impulse_response and settings.impulse_response_dir,
        "time stretching": settings.time_stretch,
        "pitch shifting": settings.pitch_shift,
        "additive noise": settings.noise,
        "time masking": settings.time_mask,
        "random gain": settings.gain_db,
        "time shifting": (on_waveform and settings.shift_seconds)
        or (on_spectrogram and settings.shift_frames),
        "spectral recolouring": on_spectrogram and settings.recolour,
        "Freq-MixStyle": on_spectrogram and settings.mixstyle,
        "SpecAugment": on_spectrogram and settings.spec_masks,
        "mixup": settings.mixup,
    }
    return [name for name, is_used in applies.items() if is_used]


def augmented_views(
    key: PRNGKeyArray,
    audio: Float[Array, "batch samples"],
    targets: T,
    config: Config,
    shard: Shard,
    responses: Float[Array, "count taps"] | None = None,
    takes_response: Bool[Array, " batch"] | bool = True,
    mixes: Bool[Array, ""] | bool = True,
) -> tuple[Views, T]:
    """The network's inputs for a training step, and `targets` (labels first) mixed to match."""
    settings, rate = config.augment, config.audio.sample_rate

    def key_for(name: str) -> PRNGKeyArray:
        # By name, so that turning one augmentation on leaves the others' draws as they were.
        return jax.random.fold_in(key, zlib.crc32(name.encode()))

    def each(name: str, change: Change, x: Array) -> Array:
        return backend.by_example(jax.vmap(change), shard.keys(key_for(name), len(x)), x)

    def some(name: str, change: Change, x: Array, allowed: Array | bool = True) -> Array:
        if not (chance := getattr(settings, name)):
            return x
        draws = shard.keys(key_for(f"{name} chance"), len(x))
        chosen = jax.vmap(lambda k: jax.random.bernoulli(k, chance))(draws) & allowed
        return backend.where_chosen(chosen, change, shard.keys(key_for(name), len(x)), x)

    def stretch(key: PRNGKeyArray, x: Array) -> Array:
        return waveform.time_stretch(x, waveform.uniform(key, *settings.stretch_range))

    def transpose(key: PRNGKeyArray, x: Array) -> Array:
        most = settings.pitch_semitones
        return waveform.pitch_shift(x, waveform.uniform(key, -most, most), most)

    bind = functools.partial
    if config.crop_samples < audio.shape[1]:
        audio = each("crop", bind(waveform.crop, length=config.crop_samples), audio)
    if responses is not None:
        reverberate = bind(waveform.reverberate, responses=responses)
        audio = some("impulse_response", reverberate, audio, takes_response)
    audio = some("time_stretch", stretch, audio)
    audio = some("pitch_shift", transpose, audio)
    audio = some("noise", bind(waveform.add_noise, amplitudes=settings.noise_range), audio)
    audio = some("time_mask", bind(waveform.mask, most=settings.time_mask_fraction), audio)
    if settings.gain_db:
        audio = each("gain", bind(waveform.gain, most_db=settings.gain_db), audio)

    wave, image, transients = views_of(audio, config)
    if wave is not None and settings.shift_seconds:
        wave = each("shift", bind(waveform.shift, most=round(settings.shift_seconds * rate)), wave)
    if image is not None:
        if settings.shift_frames:
            image = each("roll", bind(spectrogram.shift, deviation=settings.shift_frames), image)
        if settings.recolour:
            labels = jax.tree.leaves(targets)[0]
            image = mixing.recolour(key_for("recolour"), image, labels, settings.recolour, shard)
        if settings.mixstyle:
            chance, alpha = settings.mixstyle, settings.mixstyle_alpha
            image = mixing.mixstyle(key_for("mixstyle"), image, chance, alpha, shard)
        if settings.spec_masks:
            sizes = settings.spec_masks, settings.spec_mask_bins, settings.spec_mask_frames
            image = each("masks", lambda key, x: spectrogram.mask(key, x, *sizes), image)
    batch = Views(wave, image, transients), targets
    if settings.mixup:
        share = settings.mixup * mixes
        batch = mixing.mixup(key_for("mixup"), batch, share, settings.mixup_alpha, shard)
    return batch
