"""Finds the audio in WAV and Ogg files that hold more than their first header says.

A recorder that loses power leaves a stale size in its WAV header, a size wraps at 4 GiB, and files
are joined end to end. libsndfile believes the first header, and would drop the rest in silence.
"""

import io
import mmap
import os
import re
import struct
from typing import Any, NamedTuple

# What may follow the audio: the chunks that editors append, ID3 and APE tags, or another file.
_TRAILER = re.compile(rb"LIST|id3 |ID3|bext|iXML|cue |smpl|guan|_PMX|JUNK|RIFF|APETAGEX|TAG")
_WAV_START = re.compile(rb"(?:RIFF|RF64)....WAVE", re.DOTALL)
_ID3V1_BYTES = 128
_PADDING_BYTES = 4096  # Writers pad a file to a whole disk block.
_OGG_FIRST_PAGE = b"OggS\0\x02" + bytes(8)
_HEAD_BYTES = 2**18

Bytes = bytes | mmap.mmap


class Part(NamedTuple):
    """A WAV or Ogg stream from byte `start`. For a WAV, its samples begin at `samples_at`."""

    start: int
    end: int
    samples_at: int | None = None


def hidden_parts(path: str) -> list[Part]:
    """The file's parts, or none if reading it by its first header gives all of its audio."""
    with io.FileIO(path) as file:
        head = file.read(_HEAD_BYTES)
        if head[:4] not in (b"RIFF", b"RF64", b"OggS"):
            return []
        parts_of = _ogg_links if head[:4] == b"OggS" else _wav_parts
        if len(head) < _HEAD_BYTES:  # Mapping a file costs more than reading a short one.
            return parts_of(head)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return parts_of(data)


def _ogg_links(data: Bytes) -> list[Part]:
    starts, at, follows = [], 0, -1
    while 0 <= (at := data.find(_OGG_FIRST_PAGE, at)) < len(data) - 27:
        if at != follows:  # First pages that touch belong to streams that play at the same time.
            starts.append(at)
        sizes = data[at + 27 : at + 27 + data[at + 26]]
        at = follows = at + 27 + len(sizes) + sum(sizes)
    ends = [*starts[1:], len(data)]
    return list(map(Part, starts, ends, strict=False)) if len(starts) > 1 else []


def _wav_parts(data: Bytes) -> list[Part]:
    parts, start, is_stale = [], 0, False
    while data[start : start + 4] in (b"RIFF", b"RF64") and (found := _data_chunk(data, start)):
        samples_at, stated = found
        end = _end_of_samples(data, samples_at, stated)
        parts.append(Part(start, end, samples_at))
        is_stale |= end != min(samples_at + stated, len(data))
        if not (joined := _WAV_START.search(data, end)):
            break
        start = joined.start()
    return parts if is_stale or len(parts) > 1 else []


def _chunk(data: Bytes, at: int) -> tuple[bytes, int]:
    return struct.unpack("<4sI", data[at : at + 8].ljust(8, b"\0"))


def _data_chunk(data: Bytes, start: int) -> tuple[int, int] | None:
    """Where the samples begin, and the size that the header gives them."""
    at, long_size = start + 12, None
    while (header := _chunk(data, at))[0].strip(b"\0"):
        name, size = header
        if name == b"ds64":
            long_size = int.from_bytes(data[at + 16 : at + 24], "little")
        if name == b"data":
            return at + 8, size if long_size is None else long_size
        at += 8 + size + size % 2
    return None


def id3_size(header: bytes) -> int:
    """The size that an ID3v2 tag's ten-byte header gives, at seven bits to a byte."""
    return sum(byte << 7 * place for place, byte in enumerate(reversed(header[6:10])))


def _after_chunks(data: Bytes, at: int) -> int:
    """Passes over whole chunks and ID3v2 tags, as far as the next joined file."""
    while True:
        if re.fullmatch(rb"ID3[\2-\4]\0.[\0-\x7f]{4}", tag := data[at : at + 10], re.DOTALL):
            at += 10 + id3_size(tag)
            continue
        name, size = _chunk(data, at)
        if not re.fullmatch(rb"(?!RIFF)[\w ]{4}", name) or at + 8 + size > len(data):
            return at
        at += 8 + size + size % 2


def _end_of_samples(data: Bytes, first: int, stated: int) -> int:
    for end in range(first + stated, len(data) + 1, 2**32):
        padded = end + (end - first) % 2
        is_followed = _TRAILER.match(data, end) or _TRAILER.match(data, padded)
        if is_followed or (stated and len(data) - _after_chunks(data, padded) < _PADDING_BYTES):
            return end
    # The size is stale, so the samples run on until whatever tags end the file.
    has_tag = data[-_ID3V1_BYTES:][:3] == b"TAG"
    last = len(data) - _ID3V1_BYTES * has_tag
    # Every WAV that was written to a pipe overstates its size, so that search is kept short.
    reach = 2**16 if first + stated > len(data) else 2**24
    names = [match.start() for match in _TRAILER.finditer(data, max(first, last - reach))]
    return next((at for at in names if at < last <= _after_chunks(data, at) <= last + 1), last)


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
