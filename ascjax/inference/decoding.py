"""Decodes each clip once, and cuts it in every way that an ensemble's members need."""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

from ascjax.data import silence
from ascjax.data.clips import Clip, by_file, openers
from ascjax.data.recording import BadAudioError, Fingerprint, Recording
from ascjax.data.segments import Cutter, Segments, with_last
from ascjax.data.workers import interleaved


class Framing(NamedTuple):
    """How a model cuts audio, in samples at its own rate."""

    sample_rate: int
    length: int
    hop: int


class Piece(NamedTuple):
    """Some more of a clip, in each framing. `positions` are where the clip stands in the list.

    The last piece has the clip's `fingerprint` if it was asked for, or else an `error`.
    """

    positions: list[int]
    cuts: dict[Framing, tuple[Segments, silence.Activity]]
    is_last: bool
    fingerprint: int | None = None
    error: BadAudioError | None = None


def pieces_of(
    clips: Sequence[Clip], framings: set[Framing], known: Container[int] | None = None
) -> Iterator[Piece]:
    """Every clip's pieces, decoded on all cores. Those of different files may come in any order.

    With `known`, clips are fingerprinted, and the last piece of a clip that is known has no audio.
    """

    def of_clip(positions: list[int], start: Callable[[], Recording]) -> Iterator[Piece]:
        fingerprint = Fingerprint()
        recording = start() if known is None else fingerprint.watch(start())
        cutters = {framing: Cutter(recording.sample_rate, *framing) for framing in framings}
        for block, is_last in with_last(recording.blocks):
            value, cuts = fingerprint.value if is_last and known is not None else None, {}
            for framing, cutter in () if known and value in known else cutters.items():
                if len((cut := cutter.push(block, is_last)).audio):
                    cuts[framing] = cut, silence.activity(cut.audio, framing.sample_rate)
            yield Piece(positions, cuts, is_last, value)

    def of_file(first: int, some: list[Clip]) -> Iterator[Piece]:
        positions: dict[Clip, list[int]] = {}
        for position, clip in enumerate(some, first):
            positions.setdefault(clip, []).append(position)
        for clip, start in openers(some):
            try:
                yield from of_clip(positions[clip], start)
            except BadAudioError as error:
                yield Piece(positions[clip], {}, True, error=BadAudioError(str(error)))

    streams, first = [], 0
    for some in by_file(clips):
        streams.append(of_file(first, some))
        first += len(some)
    return interleaved(streams)
