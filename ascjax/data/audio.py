"""Finding and decoding audio files. Training and prediction both read through here."""

import contextlib
import io
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

import soundfile

from ascjax.data import containers, mp3
from ascjax.data.recording import (
    BLOCK_VALUES,
    BadAudioError,
    Block,
    Recording,
    Samples,
    mixed_down,
    resampled,
)

_UNKNOWN_LENGTH = 2**62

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


def stated_seconds(path: str) -> float:
    """The length in the header, for estimates only. It is 0 if unknown."""
    try:
        _require_file(path)
        if (file := _open(path)) is None:
            from ascjax.data import ffmpeg

            return ffmpeg.stated_seconds(path)
    except BadAudioError:
        return 0.0
    with file:
        return file.frames / file.samplerate if file.frames < _UNKNOWN_LENGTH else 0.0


def from_file(path: str) -> Recording:
    """All of a file's audio. Parts that were joined to it take the first part's sample rate."""
    parts = _parts(path)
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
    if status is None or not stat.S_ISREG(status.st_mode):
        raise BadAudioError("does not exist")
    if status.st_size == 0:
        raise BadAudioError("is empty")
    if not os.access(path, os.R_OK):
        raise BadAudioError("cannot be read; check its permissions")


def _parts(path: str) -> Iterator[Recording]:
    _require_file(path)
    if hidden := containers.hidden_parts(path):
        for part in hidden:
            with _open_part(path, part) as stream:
                yield _recording(stream, _blocks(stream))
    elif (file := _open(path)) is not None:
        with file:
            yield _recording(file, _mp3_blocks(path) if file.format == "MP3" else _blocks(file))
    else:
        from ascjax.data import ffmpeg  # PyAV takes a while to import.

        yield from ffmpeg.parts(path)


@contextlib.contextmanager
def _open_part(path: str, part: containers.Part) -> Iterator[soundfile.SoundFile]:
    try:
        with containers.Slice(path, part.start, part.end) as source, _Stream(source) as header:
            if part.samples_at is None:
                yield header
                return
            layout = header.samplerate, header.channels, header.subtype, "LITTLE", "RAW"
        # Read as raw samples, the audio can be longer than any WAV header is able to state.
        with (
            containers.Slice(path, part.samples_at, part.end) as source,
            _Stream(source, "r", *layout) as samples,
        ):
            yield samples
    except soundfile.LibsndfileError, ValueError:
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


def _mp3_blocks(path: str) -> Iterator[Block]:
    done = 0
    with io.FileIO(path) as source:
        with _Stream(source) as file:
            for block in _blocks(file):
                done += len(block)
                yield block
        if not mp3.may_go_on(source):
            return
    # What follows may be no audio at all, such as a picture, so an error there is the end.
    with (
        contextlib.suppress(soundfile.LibsndfileError),
        mp3.Overstated(path) as source,
        _Stream(source) as file,
    ):
        for block in _blocks(file):
            if done < len(block):
                yield block[max(0, done) :]
            done -= len(block)
