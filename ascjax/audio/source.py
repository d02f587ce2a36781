"""Bytes that are read once and in order, so that a file and a pipe can share one reader."""

import io
import os
import stat
from typing import IO


class Source:
    """A file or a pipe in which a reader can look ahead. Only `peek` waits for a pipe to fill."""

    def __init__(self, file: io.FileIO | IO[bytes]) -> None:
        self._file, self._ahead, self._has_ended = file, b"", False
        status = os.fstat(file.fileno())
        self.is_pipe = not stat.S_ISREG(status.st_mode)
        self.bytes_left = status.st_size  # It means nothing for a pipe.

    def arrived(self, most: int) -> bytes:
        """Up to `most` of the next bytes, without taking them. It is empty only at the end."""
        self._ahead = self._ahead or self._read(most)
        return self._ahead[:most]

    def peek(self, at: int, count: int) -> bytes:
        """`count` bytes from `at` bytes ahead, or fewer if the source ends first."""
        parts, missing = [self._ahead], at + count - len(self._ahead)
        while missing > 0 and (more := self._read(missing)):
            parts.append(more)
            missing -= len(more)
        self._ahead = b"".join(filter(None, parts))
        return self._ahead[at : at + count]

    def sample(self, at: int, count: int) -> bytes:
        """`peek` for a file, without reading what lies between."""
        position = self._file.tell()
        self._file.seek(position - len(self._ahead) + at)
        data = self._file.read(count)
        self._file.seek(position)
        return data

    def take(self, count: int) -> bytes:
        data = self.peek(0, count)
        self._ahead, self.bytes_left = self._ahead[count:], self.bytes_left - len(data)
        return data

    def _read(self, most: int) -> bytes:
        data = b"" if self._has_ended else self._file.read(most)
        self._has_ended = not data
        return data
