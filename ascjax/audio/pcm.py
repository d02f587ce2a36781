"""Reads uncompressed WAV and AIFF audio to its true end, from a file or a pipe.

A recorder that loses power leaves a stale size in its header, a size wraps at 4 GiB, a program that
writes to a pipe cannot know the size, and files are joined end to end. libsndfile and FFmpeg either
believe the header, or play tags and later headers as noise. So the samples are found here, and
libsndfile is asked only how they are encoded.
"""

import functools
import io
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import soundfile

from ascjax.audio.recording import BLOCK_VALUES, BadAudioError, Block, Recording, mixed_down
from ascjax.audio.source import Source

type Order = Literal["little", "big"]

_WIDTHS = {"PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}
_WIDTHS |= dict.fromkeys(["PCM_U8", "PCM_S8", "ULAW", "ALAW"], 1)
_HEADER = re.compile(rb"(?:RIFF|RF64)....WAVE|FORM....AIF[FC]", re.DOTALL)
# What may follow the samples: the chunks that editors append, ID3 and APE tags, or another file.
_NAMES = b"LIST|id3 |ID3|bext|iXML|cue |smpl|guan|_PMX|JUNK|MARK|ANNO|APETAGEX|TAG|RIFF|RF64|FORM"
_TRAILER = re.compile(_NAMES)
# A name may also be cut off by the end of what has arrived.
_PREFIXES = {name[:length] for name in _NAMES.split(b"|") for length in range(1, len(name))}
_POSSIBLE_TRAILER = re.compile(_NAMES + b"".join(b"|" + x + rb"\Z" for x in sorted(_PREFIXES)))
_CHUNK_NAME = rb"[\w ()]{4}"
_ID3V1_BYTES = 128
_PADDING_BYTES = 4096  # Writers pad a file to a whole disk block.
# These limit the tags that are looked for, before and after the size that the header states.
_SHORT_TAGS_BYTES, _LONG_TAGS_BYTES = 2**16, 2**24


class Layout(NamedTuple):
    """How samples are encoded. `subtype` is libsndfile's name."""

    sample_rate: int
    channels: int
    subtype: str = "PCM_16"
    order: Order = "little"


class OtherFormatError(BadAudioError):
    """The source is not uncompressed WAV or AIFF. Another decoder may know it."""


def has_header(source: Source) -> bool:
    return bool(_HEADER.match(source.peek(0, 12)))


def parts(source: Source) -> Iterator[Recording]:
    """A recording for each of the files that are joined in `source`. Read them in turn."""
    layout, stated = _header(source)
    if not layout and not _hides_audio(source, stated):
        raise OtherFormatError("is not uncompressed WAV or AIFF")
    while layout:
        yield decoded(_sample_bytes(source, layout, stated), layout)
        if not _finds_header(source):
            return
        layout, stated = _header(source)
    raise BadAudioError("holds more than its header says, and the rest is unreadable")


def _hides_audio(source: Source, stated: int | None) -> bool:
    """Whether a compressed file goes on past its stated size, where another decoder would stop."""
    if stated is None or source.is_pipe or source.bytes_left - stated < _PADDING_BYTES:
        return False
    following = source.sample(stated + stated % 2, 12)
    return bool(_HEADER.match(following)) or not re.match(_CHUNK_NAME + b"|ID3", following)


def raw(source: Source, layout: Layout) -> Recording:
    """Samples that have no header."""
    chunks = iter(lambda: source.take(len(source.arrived(_block_bytes(layout)))), b"")
    return decoded(chunks, layout)


def decoded(chunks: Iterator[bytes], layout: Layout) -> Recording:
    def blocks() -> Iterator[Block]:
        rest, frame = b"", _WIDTHS[layout.subtype] * layout.channels
        for chunk in chunks:
            data = rest + chunk
            whole = len(data) - len(data) % frame
            rest = data[whole:]
            if whole:
                yield _floats(data[:whole], layout).reshape(-1, layout.channels)

    return mixed_down(layout.sample_rate, layout.channels, blocks())


def _block_bytes(layout: Layout) -> int:
    return _WIDTHS[layout.subtype] * layout.channels * (BLOCK_VALUES // layout.channels)


def _floats(data: bytes, layout: Layout) -> np.ndarray:
    """The values that libsndfile would give, to the bit."""
    width, mark = _WIDTHS[layout.subtype], "<" if layout.order == "little" else ">"
    if width == 1:
        return _byte_values(layout.subtype)[np.frombuffer(data, np.uint8)]
    if layout.subtype in ("FLOAT", "DOUBLE"):
        return np.frombuffer(data, f"{mark}f{width}").astype(np.float32)
    if width == 3:
        # Each sample is read as 32 bits with a neighbour's byte at its low end, which is dropped.
        padded = b"\0" + data if layout.order == "little" else data + b"\0"
        whole = np.ndarray(len(data) // 3, f"{mark}i4", padded, strides=3) >> 8
    else:
        whole = np.frombuffer(data, f"{mark}i{width}")
    return np.multiply(whole, 2.0 ** (1 - 8 * width), dtype=np.float32)


@functools.cache
def _byte_values(subtype: str) -> np.ndarray:
    layout = {"samplerate": 1, "channels": 1, "subtype": subtype, "format": "RAW"}
    return soundfile.read(io.BytesIO(bytes(range(256))), dtype="float32", **layout)[0]


def _header(source: Source) -> tuple[Layout | None, Any]:
    """Takes a header. Returns the layout of the samples that follow, and their stated size."""
    if not _HEADER.match(start := source.take(12)):
        return None, None
    order: Order = "big" if start.startswith(b"FORM") else "little"
    description, long_size = b"", 0
    while len(chunk := source.take(8)) == 8:
        name, size = chunk[:4], int.from_bytes(chunk[4:], order)
        if name in (b"data", b"SSND"):
            if name == b"SSND":  # AIFF's samples follow eight bytes and an offset that those give.
                offset = int.from_bytes(source.take(8)[:4], order)
                size -= 8 + len(source.take(min(offset, _LONG_TAGS_BYTES)))
            return _layout(start[8:], description, order), long_size or max(0, size)
        if size > _LONG_TAGS_BYTES or not name.strip(b"\0"):
            break
        body = source.take(size + size % 2)
        if name == b"ds64":
            long_size = int.from_bytes(body[8:16], order)
        elif name in (b"fmt ", b"COMM"):
            description = chunk + body
    return None, None


@functools.lru_cache(maxsize=64)
def _layout(kind: bytes, description: bytes, order: Order) -> Layout | None:
    """What libsndfile makes of a file that has only this description and a little silence."""
    magic, name = (b"RIFF", b"data") if kind == b"WAVE" else (b"FORM", b"SSND")
    body = kind + description + name + (1024).to_bytes(4, order) + bytes(1024)
    try:
        info = soundfile.SoundFile(io.BytesIO(magic + len(body).to_bytes(4, order) + body))
    except soundfile.LibsndfileError:
        return None
    with info:
        order = "little" if info.endian == "LITTLE" else order
        frame = _WIDTHS.get(info.subtype, 0) * info.channels
        # `arecord -f S24_LE` pads each sample to four bytes, which only the frame's size shows.
        is_plain = frame and (kind != b"WAVE" or frame == int.from_bytes(description[20:22], order))
        return Layout(info.samplerate, info.channels, info.subtype, order) if is_plain else None


def _sample_bytes(source: Source, layout: Layout, stated: int) -> Iterator[bytes]:
    """The samples end at the stated size if that looks like an end, and otherwise at any tags."""
    left, tag_bytes = stated, _SHORT_TAGS_BYTES
    while left or not _ends_here(source, layout.order, stated):
        if not left:  # The size is stale. It is right again in 4 GiB if it has wrapped.
            left, tag_bytes = 2**32, _LONG_TAGS_BYTES
        if not (data := source.arrived(min(left, _block_bytes(layout)))):
            return
        starts = _possible_ends(source, data, left, tag_bytes)
        end = next((at for at in starts if _is_end(source, at, layout.order, tag_bytes)), None)
        yield source.take(len(data) if end is None else end)
        if end is not None:
            return
        left -= len(data)


def _possible_ends(source: Source, data: bytes, left: int, tag_bytes: int) -> Iterator[int]:
    """Where in `data` the samples may stop. A file's known size spares most of the search."""
    first = 0
    if not source.is_pipe:
        if 0 <= source.bytes_left - left <= 1 or _TRAILER.search(source.sample(left, 9)):
            return  # The stated size is right.
        first = max(0, min(source.bytes_left - tag_bytes, len(data) - 12))
        joins = (data.find(kind, 8, first + 12) for kind in (b"WAVE", b"AIF"))
        yield from sorted(at - 8 for at in joins if at >= 0)
    yield from (found.start() for found in _POSSIBLE_TRAILER.finditer(data, first))


def _is_end(source: Source, at: int, order: Order, tag_bytes: int) -> bool:
    """Whether nothing but whole tags lies between `at` and the next header, or the very end."""
    if not _TRAILER.match(source.peek(at, 8)):
        return False
    end = _after_tags(source, at, order, at + tag_bytes)
    following = source.peek(end, _ID3V1_BYTES + 12)
    if following.startswith(b"TAG") and len(following) >= _ID3V1_BYTES:
        return not (rest := following[_ID3V1_BYTES:]) or bool(_HEADER.match(rest))
    return not following or bool(_HEADER.match(following))


def _ends_here(source: Source, order: Order, stated: int) -> bool:
    if any(_TRAILER.match(source.peek(at, 8)) for at in (0, stated % 2)):
        return True
    end = _after_tags(source, stated % 2, order, _LONG_TAGS_BYTES)
    padding = source.peek(end, _PADDING_BYTES)
    is_padding = len(padding) < min(stated, _PADDING_BYTES)  # It is never most of a file.
    return is_padding or (stated > 0 and bool(_HEADER.search(padding)))


def id3_size(header: bytes) -> int:
    """The size that an ID3v2 tag's ten-byte header gives, at seven bits to a byte."""
    return sum(byte << 7 * place for place, byte in enumerate(reversed(header[6:10])))


def _after_tags(source: Source, at: int, order: Order, limit: int) -> int:
    """Passes over whole chunks and ID3v2 tags, as far as the next joined file or `limit`."""
    while True:
        start = source.peek(at, 12)
        if re.match(rb"ID3[\2-\4]\0.[\0-\x7f]{4}", start, re.DOTALL):
            size, padding = 10 + id3_size(start), 0
        elif re.match(_CHUNK_NAME + b"....", start, re.DOTALL) and not _HEADER.match(start):
            size = 8 + int.from_bytes(start[4:8], order)
            padding = size % 2
        else:
            break
        if at + size > limit or not source.peek(at + size - 1, 1):
            break
        at += size + padding
    return at


def _finds_header(source: Source) -> bool:
    """Passes over whatever lies before the next joined file."""
    while len(data := source.peek(0, _PADDING_BYTES)) >= 12:
        found = _HEADER.search(data)
        source.take(found.start() if found else len(data) - 11)
        if found:
            return True
    return False
