"""Reads MP3 files past the length that their header states.

libsndfile stops there. That is too soon for a variable-rate file with no header, whose length it
guesses from the first frame, and for files that were joined end to end.
"""

import io
import os
from typing import Any

from ascjax.audio.pcm import id3_size

_LONGEST = (2**24).to_bytes(4, "big")  # So many frames last over a hundred hours.
_MOST_UNREAD = 4096  # Tags of so many bytes may follow the audio.


def is_unread(file: io.FileIO) -> bool:
    """Whether more than tags follows where the decoder stopped in `file`."""
    return os.fstat(file.fileno()).st_size - file.tell() > _MOST_UNREAD


def may_go_on(file: io.FileIO) -> bool:
    return is_unread(file) or _frame_count_at(file) is None


def _frame_count_at(file: io.FileIO) -> int | None:
    """Where the first frame's Xing header gives the number of frames."""
    file.seek(0)
    tag = file.read(10)
    start = file.seek(10 + id3_size(tag) if tag.startswith(b"ID3") else 0)
    frame = file.read(64)
    found = max(frame.find(b"Xing"), frame.find(b"Info"))
    return start + found + 8 if found >= 0 else None


class Overstated(io.FileIO):
    """The same bytes, but with a frame count and a size that no decoder will reach."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._count_at = _frame_count_at(self) or -len(_LONGEST)
        self.seek(0)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        extra = 40 * os.fstat(self.fileno()).st_size if whence == os.SEEK_END else 0
        return super().seek(offset + extra, whence)  # Bit rates span a factor of 40.

    def readinto(self, buffer: Any) -> int:
        position, view = self.tell(), memoryview(buffer)
        view[:] = bytes(len(view))
        count = super().readinto(view) or 0
        for at, byte in enumerate(_LONGEST, start=self._count_at - position):
            if 0 <= at < count:
                view[at] = byte
        # The decoder looks for a tag at the very end, and gives up if it cannot read one's worth.
        is_past_end = position > os.fstat(self.fileno()).st_size
        return len(view) if is_past_end else count
