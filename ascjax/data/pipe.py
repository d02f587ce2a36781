"""Reads WAV audio from a pipe as it arrives, as ffmpeg and arecord write it."""

import os
from collections.abc import Iterator

import soundfile

from ascjax.data.recording import Block
from ascjax.errors import UserError

_BLOCK_SECONDS = 0.01
# A writer that cannot know the length states none, or about as much as the header can hold.
_UNKNOWN_FRAMES = 2**26


def from_pipe(descriptor: int) -> tuple[int, Iterator[Block]]:
    """The sample rate, and the blocks. They go on until the pipe closes, even for days."""
    if os.isatty(descriptor):
        raise UserError("`predict -` reads a pipe, as in: arecord -f cd | ascjax predict ... -")
    try:
        file = soundfile.SoundFile(os.dup(descriptor))
    except soundfile.LibsndfileError:
        raise UserError(
            "Standard input is not WAV audio. With ffmpeg, end its command with `-f wav -`."
        ) from None
    if not file.seekable() and not 0 < file.frames < _UNKNOWN_FRAMES:
        with file:
            layout = file.samplerate, file.channels, file.subtype, "LITTLE", "RAW"
        file = soundfile.SoundFile(os.dup(descriptor), "r", *layout)

    def blocks() -> Iterator[Block]:
        with file:
            while len(block := file.read(round(_BLOCK_SECONDS * file.samplerate), "float32", True)):
                yield block

    return file.samplerate, blocks()
