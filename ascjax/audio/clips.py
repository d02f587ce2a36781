"""A clip is a file, or a span of one. All the spans of a file come from one pass over it."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ascjax.audio.decoding import from_file
from ascjax.audio.recording import BadAudioError, InMemory, Recording, Samples, from_array
from ascjax.system import progress
from ascjax.system.cores import THREADS

# What two spans share is held in memory. If they share more than this, the file is read again.
_MOST_SHARED_SECONDS = 60
# Times are rounded when they are written, so an end may pass the file's own by this much.
_END_TOLERANCE_SECONDS = 0.1


class Clip(NamedTuple):
    """A span in seconds. With no `end`, the clip is the whole file."""

    path: str | InMemory
    start: float = 0.0
    end: float = math.inf

    def __str__(self) -> str:
        span = f" ({self.start:.10g} to {self.end:.10g} s)"
        return str(self.path) + span * (self.end < math.inf)


def each_clip[T](
    title: str, work: Callable[[Recording], T], clips: Sequence[Clip]
) -> Iterator[T | BadAudioError]:
    """Yields each clip's result, or why it has none, in order. Files are read on all cores."""
    files, read = by_file(clips), functools.partial(read_clips, work)
    with ThreadPoolExecutor(THREADS) as pool, progress.bar(title, len(files), "files") as advance:
        for results in pool.map(read, files, buffersize=2 * THREADS):
            yield from results
            advance(1)


def by_file(clips: Sequence[Clip]) -> list[list[Clip]]:
    """The runs of neighbouring clips that come from one file."""
    return [list(group) for _, group in itertools.groupby(clips, lambda clip: clip.path)]


def read_clips[T](work: Callable[[Recording], T], clips: Sequence[Clip]) -> list[T | BadAudioError]:
    """The results for some clips of one file, in memory that does not grow with the file."""
    results: dict[Clip, T | BadAudioError] = {}
    for clip, start in openers(clips):
        try:
            results[clip] = work(start())
        except BadAudioError as error:
            results[clip] = BadAudioError(str(error))  # This copy's traceback holds no audio.
    return [results[clip] for clip in clips]


def openers(clips: Sequence[Clip]) -> Iterator[tuple[Clip, Callable[[], Recording]]]:
    """Each distinct clip of one file, with the function that opens it. Read them in turn."""
    for ordered in _passes(clips):
        reader = _Reader(ordered[0].path)
        for clip, following in itertools.zip_longest(ordered, ordered[1:]):
            yield clip, functools.partial(reader.span, clip, following)


def _passes(clips: Sequence[Clip]) -> list[list[Clip]]:
    """Clips in order of their starts, in as few passes as their overlaps allow."""
    passes: list[list[Clip]] = []
    for clip in sorted(set(clips)):
        fitting = (x for x in passes if x[-1].end <= clip.start + _MOST_SHARED_SECONDS)
        if clip.end < math.inf and (found := next(fitting, None)):
            found.append(clip)
        else:
            passes.append([clip])
    return passes


class _Reader:
    """Hands out spans of a recording in order, and keeps only what the next one will need."""

    def __init__(self, source: str | InMemory) -> None:
        self._source, self._read = source, 0
        self._opened: Recording | None = None
        self._kept: collections.deque[tuple[int, Samples]] = collections.deque()
        self._error: BadAudioError | None = None

    @property
    def _recording(self) -> Recording:
        if self._opened is None:
            source = self._source
            if isinstance(source, InMemory):
                self._opened = from_array(source.audio, source.sample_rate)
            else:
                self._opened = from_file(source)
        return self._opened

    def span(self, clip: Clip, following: Clip | None) -> Recording:
        rate = self._recording.sample_rate
        keep_from = round(following.start * rate) if following else math.inf
        if clip.end == math.inf:
            return self._recording
        first, last = round(clip.start * rate), round(clip.end * rate)

        def blocks() -> Iterator[Samples]:
            for at, block in self._blocks(last, keep_from):
                if len(part := block[max(0, first - at) : max(0, last - at)]):
                    yield part
            if self._read <= first or self._read < last - _END_TOLERANCE_SECONDS * rate:
                raise BadAudioError(
                    f"runs past the end of its file, which is at {self._read / rate:.10g} s; times "
                    "are seconds from the start of the file"
                )
            if first == last:
                raise BadAudioError("is shorter than one sample")

        return Recording(rate, self._recording.channels, blocks())

    def _blocks(self, last: int, keep_from: float) -> Iterator[tuple[int, Samples]]:
        yield from list(self._kept)
        while self._kept and self._kept[0][0] + len(self._kept[0][1]) <= keep_from:
            self._kept.popleft()
        while self._read < last and (block := self._next_block()) is not None:
            at, self._read = self._read, self._read + len(block)
            if self._read > keep_from:
                self._kept.append((at, block))
            yield at, block

    def _next_block(self) -> Samples | None:
        """A damaged file gives its own reason for every span that follows the damage."""
        try:
            if self._error is None:
                return next(self._recording.blocks, None)
        except BadAudioError as error:
            self._error = error
        raise self._error
