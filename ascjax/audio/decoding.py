"""Finding and decoding audio files. Training and prediction both read through here."""

import contextlib
import io
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

import soundfile

from ascjax.audio import mp3, ogg, pcm
from ascjax.audio.recording import (
    BLOCK_VALUES,
    BadAudioError,
    Block,
    Header,
    InMemory,
    Recording,
    Samples,
    mixed_down,
    resampled,
)
from ascjax.audio.source import Source

_UNKNOWN_LENGTH = 2**62
_LOSSLESS = re.compile(r"(PCM|ALAC)_\d\d|FLOAT|DOUBLE")

SUFFIXES = {
    *"wav wave bwf w64 rf64 flac ogg oga opus mp3 aif aiff aifc caf au".split(),
    *"m4a m4b aac wma amr ac3 ape wv mka mp4 m4v mov mkv webm 3gp 3gpp 3g2 avi wmv mts".split(),
}


class _Stream(soundfile.SoundFile):
    def seekable(self) -> bool:
        # soundfile seeks after each read of a seekable file, which garbles MP3 at block edges.
        return False


def is_audio(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in SUFFIXES


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def find_files(folder: Path, is_wanted: Callable[[str], bool] = is_audio) -> list[str]:
    """The audio files, or other wanted ones, at any depth, as sorted relative POSIX paths."""

    def walk(place: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
        if (real := place.resolve()) in above:  # It is a link back to a parent.
            return
        for entry in os.scandir(place):
            if is_hidden(entry.name):
                continue
            if entry.is_dir():
                yield from walk(Path(entry), f"{prefix}{entry.name}/", above | {real})
            elif is_wanted(entry.name):
                yield prefix + entry.name

    return sorted(walk(folder, "", frozenset()))


def header_of(source: str | InMemory) -> Header:
    if isinstance(source, InMemory):
        shape, rate = (*source.audio.shape, 1)[:2], source.sample_rate or 0
        return Header(max(shape) / rate, rate, min(shape)) if rate else Header()
    try:
        _require_file(source)
        if (file := _open(source)) is None:
            from ascjax.audio import ffmpeg

            return ffmpeg.header_of(source)
    except BadAudioError:
        return Header()
    with file:
        seconds = file.frames / file.samplerate if file.frames < _UNKNOWN_LENGTH else 0.0
        header = Header(seconds, file.samplerate, file.channels)
        if _LOSSLESS.fullmatch(file.subtype):
            return header
        return header._replace(codec="mp3" if file.format == "MP3" else file.subtype.lower())


def from_file(path: str) -> Recording:
    return _joined(_parts(path))


def from_pipe(descriptor: int, headerless: pcm.Layout | None = None) -> Recording:
    """Audio as it arrives, until the pipe closes. `headerless` describes raw samples."""
    source = Source(io.FileIO(descriptor, closefd=False))
    if headerless and not pcm.has_header(source):
        return _joined(iter([pcm.raw(source, headerless)]))
    return _joined(pcm.parts(source))


def _joined(parts: Iterator[Recording]) -> Recording:
    """All of the audio. Parts that were joined to the first take its sample rate."""
    if (first := next(parts, None)) is None:
        raise BadAudioError("has no samples")

    def blocks() -> Iterator[Samples]:
        is_empty = True
        for part in itertools.chain([first], parts):
            for block in resampled(part, first.sample_rate):
                is_empty = False
                yield block
        if is_empty:
            raise BadAudioError("has no samples")

    return Recording(first.sample_rate, first.channels, blocks())


def _open(path: str) -> soundfile.SoundFile | None:
    """The file as libsndfile reads it, or None for a format that libsndfile does not know."""
    try:
        return _Stream(os.fsencode(path) if os.name == "posix" else path)
    except soundfile.LibsndfileError, TypeError:  # TypeError: headerless .raw
        return None


def _require_file(path: str) -> None:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path costs as much as reading a short file)
    except OSError, ValueError:
        status = None
    if status is None:
        raise BadAudioError("does not exist")
    if not stat.S_ISREG(status.st_mode):
        raise BadAudioError("is not an ordinary file; `predict` reads a pipe as the path -")
    if status.st_size == 0:
        raise BadAudioError("is empty")
    if not os.access(path, os.R_OK):
        raise BadAudioError("cannot be read; check its permissions")


def _parts(path: str) -> Iterator[Recording]:
    _require_file(path)
    with io.FileIO(path) as raw, contextlib.suppress(pcm.OtherFormatError):
        yield from pcm.parts(Source(raw))
        return
    if (file := _open(path)) is None:
        from ascjax.audio import ffmpeg  # PyAV takes a while to import.

        yield from ffmpeg.parts(path)
        return
    with file:
        if file.format == "MP3":
            yield from _mp3_parts(path, file)
        elif file.format == "OGG" and len(links := ogg.links(path)) > 1:
            for start, end in links:
                with ogg.Slice(path, start, end) as source, _opened_link(source) as link:
                    yield _recording(link, _blocks(link))
        else:
            yield _recording(file, _blocks(file))


def _opened_link(source: io.FileIO) -> soundfile.SoundFile:
    try:
        return _Stream(source)
    except soundfile.LibsndfileError:
        raise BadAudioError("holds more than its header says, and the rest is unreadable") from None


def _recording(file: soundfile.SoundFile, blocks: Iterator[Block]) -> Recording:
    def checked() -> Iterator[Block]:
        try:
            yield from blocks
        except soundfile.LibsndfileError as error:
            raise BadAudioError(f"is damaged or cut short ({error.error_string})") from None

    return mixed_down(file.samplerate, file.channels, checked())


def _blocks(file: soundfile.SoundFile) -> Iterator[Block]:
    """Reads to the true end, whatever the header says.

    libsndfile clears what a read leaves of its buffer, which would be most of a short file's time.
    So a read asks for little more than the header promises, until that has proved too little.
    """
    most, left = BLOCK_VALUES // file.channels, file.frames
    while len(block := file.read(min(most, left + 1) if left >= 0 else most, "float32", True)):
        left -= len(block)
        yield block


def _mp3_parts(path: str, header: soundfile.SoundFile) -> Iterator[Recording]:
    """libsndfile reads as far as it can. FFmpeg goes on where the rate or the channels change."""
    done, goes_on = 0, False

    def blocks() -> Iterator[Block]:
        nonlocal done, goes_on
        with io.FileIO(path) as source:
            with _Stream(source) as file:
                for block in _blocks(file):
                    done += len(block)
                    yield block
            if not mp3.may_go_on(source):
                return
        with mp3.Overstated(path) as source:
            # What follows may be no audio at all, such as a picture, so an error there is the end.
            with contextlib.suppress(soundfile.LibsndfileError), _Stream(source) as file:
                for block in _blocks(file):
                    if done < len(block):
                        yield block[max(0, done) :]
                    done -= len(block)
            goes_on = mp3.is_unread(source)

    yield _recording(header, blocks())
    if goes_on:
        from ascjax.audio import ffmpeg

        yield from itertools.islice(ffmpeg.parts(path, passes_damage=True), 1, None)
