"""Finds Ogg files that were joined end to end, of which libsndfile reads only the first."""

import io
import mmap
import os
from typing import Any

_FIRST_PAGE = b"OggS\0\x02" + bytes(8)


def links(path: str) -> list[tuple[int, int]]:
    """The first byte and the end of each stream in an Ogg file."""
    starts, at, follows = [], 0, -1
    with io.FileIO(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        while 0 <= (at := data.find(_FIRST_PAGE, at)) < len(data) - 27:
            if at != follows:  # First pages that touch belong to streams that play together.
                starts.append(at)
            sizes = data[at + 27 : at + 27 + data[at + 26]]
            at = follows = at + 27 + len(sizes) + sum(sizes)
        return list(zip(starts, [*starts[1:], len(data)], strict=False))


class Slice(io.FileIO):
    """Some of a file's bytes, as if they were a whole file."""

    def __init__(self, path: str, start: int, end: int) -> None:
        super().__init__(path)
        self._start, self._end = start, end
        self.seek(0)

    def tell(self) -> int:
        return super().tell() - self._start

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: self._start, os.SEEK_CUR: super().tell(), os.SEEK_END: self._end}
        return super().seek(origin[whence] + offset) - self._start

    def readinto(self, buffer: Any) -> int:
        return super().readinto(memoryview(buffer)[: max(0, self._end - super().tell())]) or 0
