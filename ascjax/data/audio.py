"""Finding and decoding audio files. Training and prediction both read through here."""

import contextlib
import functools
import hashlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from jaxtyping import Float32
from numpy.typing import ArrayLike

from ascjax.config import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from ascjax.data import mp3
from ascjax.errors import UserError

MAX_CHANNELS = 64
# Floating-point files may pass full scale; far past it, they hold integers or garbage.
MAX_AMPLITUDE = 1_000.0
_BLOCK_VALUES = 2**20
_UNKNOWN_LENGTH = 2**62

DECODED = set("wav wave w64 rf64 flac ogg oga opus mp3 aif aiff aifc caf au".split())
# These count as clips, so that they get a message and are not passed over in silence.
NOT_DECODED = set("m4a m4b mp4 aac wma webm amr 3gp ac3 ape wv".split())

Samples = Float32[np.ndarray, " samples"]


class BadAudioError(UserError):
    """One recording cannot be used. The message gives the reason but not the name."""


@dataclass(frozen=True)
class Recording:
    """Mono audio, read once, a block at a time."""

    sample_rate: int
    channels: int
    blocks: Iterator[Samples]


class _Stream(soundfile.SoundFile):
    def seekable(self) -> bool:
        # soundfile seeks after each read of a seekable file, which garbles MP3 at block edges.
        return False


def suffix_of(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def is_audio(name: str) -> bool:
    return suffix_of(name) in DECODED or suffix_of(name) in NOT_DECODED


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def find_audio(folder: Path) -> list[str]:
    """The audio files at any depth under `folder`, as sorted relative POSIX paths."""

    def walk(place: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
        if (real := place.resolve()) in above:  # a link back to a parent
            return
        for entry in os.scandir(place):
            if is_hidden(entry.name):
                continue
            if entry.is_dir():
                yield from walk(Path(entry), f"{prefix}{entry.name}/", above | {real})
            elif is_audio(entry.name):
                yield prefix + entry.name

    return sorted(walk(folder, "", frozenset()))


def stated_seconds(path: str) -> float:
    """The length in the header, for estimates only. It is 0 if unknown."""
    try:
        with _open(path) as file:
            return file.frames / file.samplerate if file.frames < _UNKNOWN_LENGTH else 0.0
    except BadAudioError:
        return 0.0


def from_file(path: str) -> Recording:
    with _open(path) as header:
        rate, channels, is_mp3 = header.samplerate, header.channels, header.format == "MP3"

    def read(file: soundfile.SoundFile) -> Iterator[np.ndarray]:
        with file:
            while len(block := file.read(_BLOCK_VALUES // channels, "float32", always_2d=True)):
                yield block

    def read_mp3() -> Iterator[np.ndarray]:
        done = 0
        with io.FileIO(path) as source:
            for block in read(_Stream(source)):
                done += len(block)
                yield block
            if not mp3.may_go_on(source):
                return
        # What follows may be no audio at all, such as a picture, so an error there is the end.
        with mp3.Overstated(path) as source, contextlib.suppress(soundfile.LibsndfileError):
            for block in read(_Stream(source)):
                if done < len(block):
                    yield block[max(0, done) :]
                done -= len(block)

    def blocks() -> Iterator[np.ndarray]:
        try:
            yield from read_mp3() if is_mp3 else read(_open(path))
        except soundfile.LibsndfileError as error:
            raise BadAudioError(f"is damaged or cut short ({error.error_string})") from None

    return _recording(rate, channels, blocks())


def from_array(audio: ArrayLike, sample_rate: int) -> Recording:
    """Takes `(samples,)`, or two axes of which the shorter is the channels."""
    values = np.asarray(audio)
    if values.ndim not in (1, 2) or values.size == 0:
        raise BadAudioError(f"has shape {values.shape}; give (samples,) or (samples, channels)")
    if values.dtype in (np.int16, np.int32):
        scale = np.float32(-1 / np.iinfo(values.dtype).min)
    elif np.issubdtype(values.dtype, np.floating):
        scale = None
    else:
        raise BadAudioError(f"has type {values.dtype}; give floats in [-1, 1], int16 or int32")
    values = values.reshape(len(values), -1)
    frames = values.T if len(values) < values.shape[1] else values
    step = max(1, _BLOCK_VALUES // frames.shape[1])
    blocks = (np.asarray(frames[i : i + step], np.float32) for i in range(0, len(frames), step))
    if scale:
        blocks = (block * scale for block in blocks)
    return _recording(sample_rate, frames.shape[1], blocks)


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


def fingerprint_of(path: str) -> int:
    fingerprint = Fingerprint()
    for _ in fingerprint.watch(from_file(path)).blocks:
        pass
    return fingerprint.value


def _open(path: str) -> soundfile.SoundFile:
    if not Path(path).is_file():
        raise BadAudioError("does not exist")
    try:
        return _Stream(os.fsencode(path) if os.name == "posix" else path)
    except (soundfile.LibsndfileError, TypeError) as error:  # TypeError: headerless .raw
        if suffix_of(path) in NOT_DECODED:
            kind = suffix_of(path)
            advice = f"convert it: ffmpeg -i NAME.{kind} NAME.flac"
            raise BadAudioError(f"is {kind.upper()}, which cannot be decoded; {advice}") from None
        if Path(path).stat().st_size == 0:
            raise BadAudioError("is empty") from None
        reason = getattr(error, "error_string", error)
        raise BadAudioError(f"is not audio that can be decoded ({reason})") from None


def _recording(sample_rate: int, channels: int, blocks: Iterator[np.ndarray]) -> Recording:
    if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
        raise BadAudioError(
            f"has a sample rate of {sample_rate} Hz; resample it to between "
            f"{MIN_SAMPLE_RATE:,} and {MAX_SAMPLE_RATE:,} Hz"
        )
    if channels > MAX_CHANNELS:
        raise BadAudioError(f"has {channels} channels; mix it down to {MAX_CHANNELS} or fewer")

    def mono() -> Iterator[Samples]:
        is_empty = True
        for block in blocks:
            if not np.isfinite(peak := max(block.max(), -block.min())):
                raise BadAudioError("has NaN or infinite samples")
            if peak > MAX_AMPLITUDE:
                raise BadAudioError(f"has samples as large as {peak:.3g}; scale them to [-1, 1]")
            is_empty = False
            # Adding whole columns is ten times faster than a mean along the short axis.
            total = functools.reduce(np.add, block.T)
            yield total / np.float32(channels) if channels > 1 else total
        if is_empty:
            raise BadAudioError("has no samples")

    return Recording(sample_rate, channels, mono())
