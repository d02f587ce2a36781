"""Decodes each clip once, and cuts it in every way that an ensemble's members need."""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ascjax.audio import silence
from ascjax.audio.clips import Clip, by_file, openers
from ascjax.audio.recording import BadAudioError, Fingerprint, Recording
from ascjax.audio.segments import Cutter, Framing, Segments, with_last
from ascjax.store import copies
from ascjax.system.workers import interleaved


class Identity(NamedTuple):
    """What tells whether a model has learned from a clip, or from a copy of it."""

    fingerprint: int
    codes: np.ndarray


class Piece(NamedTuple):
    """Some more of a clip, in each framing. `positions` are where the clip stands in the list.

    The last piece has the clip's `identity` if it was asked for, or else an `error`.
    """

    positions: list[int]
    cuts: dict[Framing, tuple[Segments, silence.Activity]]
    is_last: bool
    identity: Identity | None = None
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
        cutters = {framing: Cutter(recording.sample_rate, framing) for framing in framings}
        sketches = []
        for block, is_last in with_last(recording.blocks):
            is_known, cuts = is_last and known and fingerprint.value in known, {}
            for framing, cutter in () if is_known else cutters.items():
                if len((cut := cutter.push(block, is_last)).audio):
                    cuts[framing] = cut, silence.activity(cut.audio, framing.sample_rate)
                    if known is not None:
                        sketches.append(copies.of_one_clip(cut.audio, framing.sample_rate))
            identity = None
            if is_last and known is not None:
                identity = Identity(fingerprint.value, copies.together(sketches).codes)
            yield Piece(positions, cuts, is_last, identity)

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
