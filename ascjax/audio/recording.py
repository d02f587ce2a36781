"""A recording as a stream of mono blocks, and the rules that every source of audio goes through."""

import hashlib
import itertools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import soxr
from jaxtyping import Float32
from numpy.typing import ArrayLike

from ascjax.audio.downmix import Mixer
from ascjax.errors import UserError
from ascjax.settings import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE

MAX_CHANNELS = 64
# Floating-point files may pass full scale; far past it, they hold integers or garbage.
MAX_AMPLITUDE = 1_000.0
BLOCK_VALUES = 2**20
_TAIL_PERIODS = 128  # A resampler rings for fewer periods of the lowest rate than this.
# With more rows than 7.1 surround has channels, an array is far likelier to be a batch of clips.
_MAX_LEADING_CHANNELS = 8

Samples = Float32[np.ndarray, " samples"]
Block = Float32[np.ndarray, "samples channels"]

NO_SAMPLES = np.zeros(0, np.float32)


class BadAudioError(UserError):
    """One recording cannot be used. The message gives the reason but not the name."""


@dataclass(frozen=True)
class Recording:
    """Mono audio, read once, a block at a time."""

    sample_rate: int
    channels: int
    blocks: Iterator[Samples]


class Header(NamedTuple):
    """What a file says of itself, which is good for estimates only. What is unknown is 0."""

    seconds: float = 0.0
    sample_rate: int = 0
    channels: int = 0
    codec: str = "lossless"


@dataclass(frozen=True, eq=False)
class InMemory:
    """An array that stands where a file's path would. `name` is what messages call it."""

    name: str
    audio: Any
    sample_rate: int | None

    def __str__(self) -> str:
        return self.name


def from_array(audio: ArrayLike, sample_rate: int | None) -> Recording:
    """Takes `(samples,)`, `(samples, channels)`, or `(channels, samples)` up to eight channels."""
    first = audio[0] if isinstance(audio, list | tuple) and audio else 0
    if isinstance(first, str | os.PathLike) or np.size(first) > MAX_CHANNELS:
        raise BadAudioError("is a list of clips; classify those with predict_many")
    if sample_rate is None:
        raise BadAudioError("is an array, and needs its sample rate as the second argument")
    values = np.asarray(audio)
    if values.ndim not in (1, 2) or values.size == 0:
        raise BadAudioError(
            f"has shape {values.shape}; give (samples,) or (samples, channels), or classify "
            "several clips with predict_many"
        )
    values = values.reshape(len(values), -1)
    if _MAX_LEADING_CHANNELS < len(values) < values.shape[1]:
        raise BadAudioError(
            f"has shape {values.shape}, like {len(values)} clips; classify those with "
            "predict_many, or transpose it if they are one recording's channels"
        )
    frames = values.T if len(values) < values.shape[1] else values
    step = max(1, BLOCK_VALUES // frames.shape[1])
    blocks = (as_floats(frames[i : i + step]) for i in range(0, len(frames), step))
    return mixed_down(sample_rate, frames.shape[1], blocks)


def as_floats(values: np.ndarray) -> Block:
    if values.dtype in (np.int16, np.int32):
        return values.astype(np.float32) / -np.float32(np.iinfo(values.dtype).min)
    if not np.issubdtype(values.dtype, np.floating):
        raise BadAudioError(f"has type {values.dtype}; give floats in [-1, 1], int16 or int32")
    return np.asarray(values, np.float32)


def mixer(sample_rate: int, channels: int) -> Callable[[Block, bool], Samples]:
    """A function of the next block, and of whether it is the last, that checks it and mixes it."""
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        raise BadAudioError(
            f"has a sample rate of {sample_rate} Hz; resample it to between "
            f"{MIN_SAMPLE_RATE:,} and {MAX_SAMPLE_RATE:,} Hz"
        )
    if channels > MAX_CHANNELS:
        raise BadAudioError(f"has {channels} channels; mix it down to {MAX_CHANNELS} or fewer")
    mix = Mixer(sample_rate, channels).push

    def checked(block: Block, is_last: bool) -> Samples:
        if block.shape[1] != channels:
            raise BadAudioError(f"changed its number of channels from {channels}")
        if not np.isfinite(peak := max(block.max(initial=0), -block.min(initial=0))):
            raise BadAudioError("has NaN or infinite samples")
        if peak > MAX_AMPLITUDE:
            raise BadAudioError(f"has samples as large as {peak:.3g}; scale them to [-1, 1]")
        return mix(block, is_last)

    return checked


def mixed_down(sample_rate: int, channels: int, blocks: Iterator[Block]) -> Recording:
    mix = mixer(sample_rate, channels)

    def mono() -> Iterator[Samples]:
        yield from (samples for block in blocks if len(samples := mix(block, False)))
        if channels > 1 and len(rest := mix(np.zeros((0, channels), np.float32), True)):
            yield rest

    return Recording(sample_rate, channels, mono())


def resampler(*rates: int) -> Callable[[Samples, bool], Samples]:
    """Converts from the first rate to the last, by way of any others.

    It is a function of the next block, and of whether that is the last.
    """
    steps = [soxr.ResampleStream(a, b, 1) for a, b in itertools.pairwise(rates) if a != b]
    # Each step would cut off its ringing at the ends, so a chain gets silence around the audio. It
    # lasts a whole number of samples at every rate.
    beat = math.gcd(*rates)
    beats = math.ceil(_TAIL_PERIODS * beat / min(rates)) * (len(steps) > 1)
    silence = lead = beats * rates[0] // beat
    spare, owed = beats * rates[-1] // beat, 0.0

    def resample(block: Samples, is_last: bool) -> Samples:
        nonlocal lead, spare, owed
        owed += len(block) * rates[-1] / rates[0]
        block, lead = np.pad(block, (lead, silence * is_last)) if silence else block, 0
        for step in steps:
            block = step.resample_chunk(block, is_last)
        if silence:
            block, spare = block[spare:][: round(owed)], max(0, spare - len(block))
        owed -= len(block)
        return block

    return resample


def resampled(recording: Recording, sample_rate: int) -> Iterator[Samples]:
    resample = resampler(recording.sample_rate, sample_rate)
    for block in recording.blocks:
        yield resample(block, False)
    if len(rest := resample(NO_SAMPLES, True)):
        yield rest


class Fingerprint:
    """64 bits that identify a recording's samples, whatever its name or lossless container."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def watch(self, recording: Recording) -> Recording:
        """The same recording, which updates this fingerprint as it is read."""

        def blocks() -> Iterator[Samples]:
            for block in recording.blocks:
                self._hash.update((block + 0).data)  # Adding zero turns -0.0 into 0.0.
                yield block

        return Recording(recording.sample_rate, recording.channels, blocks())

    @property
    def value(self) -> int:
        return int.from_bytes(self._hash.digest()[:8], "little", signed=True)
