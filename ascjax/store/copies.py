"""Finds clips that are copies of one another, after re-encoding, resampling, a gain or a trim.

A sketch is 256 bits about a quarter of a second around a segment's loudest moment. Each bit says
whether the balance of two neighbouring bands rises from one frame to the next (Haitsma and Kalker,
2002). A copy keeps most of those bits, and other audio shares half of them. The loudest moment does
not depend on where a file was cut, so the sketches of a trimmed copy line up too.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

_RATE = 8000  # Audio is first summed down to about this rate.
_FRAMES, _FRAME_SECONDS, _BANDS, _LOW_HZ, _HIGH_HZ = 9, 0.032, 33, 125, 3200
_STEPS_PER_FRAME, _SMOOTHING_STEPS = 32, 8
_LEAST_PER_CLIP, _SEGMENTS_PER_SKETCH = 6, 4
_MOST_DIFFERENT_BITS, _NEIGHBOURS = 60, 3
# One sound in common, such as a recorder's beep, does not make copies of clips this long.
_LONG_CLIP_SKETCHES = 4


class Sketches(NamedTuple):
    """`owners` numbers the clip that each code is of."""

    codes: UInt8[np.ndarray, "n 32"]
    owners: Int[np.ndarray, " n"]

    def of(self, clips: Int[np.ndarray, " m"]) -> Sketches:
        is_kept = np.isin(self.owners, clips)
        return Sketches(self.codes[is_kept], self.owners[is_kept])

    def joined(self, other: Sketches) -> Sketches:
        """The clips of `other` are numbered after these."""
        owners = np.concatenate([self.owners, other.owners + self.owners.max(initial=-1) + 1])
        return Sketches(np.concatenate([self.codes, other.codes]), owners)


NO_SKETCHES = Sketches(np.zeros((0, 32), np.uint8), np.zeros(0, np.int64))


def together(parts: Iterable[Sketches]) -> Sketches:
    """The parts as one. Their clips keep their numbers."""
    return Sketches(*map(np.concatenate, zip(NO_SKETCHES, *parts, strict=True)))


def worth_sketching(
    peaks: Float[np.ndarray, " segments"], owners: Int[np.ndarray, " segments"]
) -> Int[np.ndarray, " chosen"]:
    """The loudest few segments of each clip, since a copy has the same ones. `owners` must rise."""
    order = np.lexsort((-peaks, owners))
    ranks = np.arange(len(owners)) - np.searchsorted(owners, owners)
    most = np.maximum(_LEAST_PER_CLIP, np.bincount(owners) // _SEGMENTS_PER_SKETCH)
    return np.sort(order[ranks < most[owners]])


def sketches_of(
    read: Callable[[np.ndarray, int | None], tuple[np.ndarray, Any]],
    chosen: Int[np.ndarray, " n"],
    owners: Int[np.ndarray, " segments"],
    sample_rate: int,
) -> Sketches:
    """The chosen segments' sketches. `read` gives segments up to a length, and their gains.

    A sketch may run on into the next segment, since a trimmed copy is cut in other places. A
    segment that is very short, or is partly digital silence at its loudest, gets none.
    """
    following = np.minimum(chosen + 1, np.searchsorted(owners, owners[chosen], "right") - 1)
    parts = read(chosen, None), read(following, round(_FRAMES * _FRAME_SECONDS * sample_rate))
    count, factor, owners = len(chosen), max(1, sample_rate // _RATE), owners[chosen]
    x = np.hstack([_sums(x.astype(np.float32, copy=False), factor) * gains for x, gains in parts])
    rate = sample_rate / factor
    frame = min(round(_FRAME_SECONDS * rate), x.shape[1] // (_FRAMES + 3))
    edges = np.linspace(_LOW_HZ, min(_HIGH_HZ, 0.4 * rate), _BANDS + 1) * frame / rate
    if not count or edges[1] - edges[0] < 1:
        return NO_SKETCHES
    starts = _loudest_starts(x, frame)
    excerpts = np.lib.stride_tricks.sliding_window_view(x, _FRAMES * frame, axis=1)
    frames = excerpts[np.arange(count), starts].reshape(count, _FRAMES, frame)
    spectra = np.fft.rfft(frames * np.hanning(frame).astype(np.float32))
    bins = edges.round().astype(int)
    bands = np.add.reduceat(np.abs(spectra[..., : bins[-1]]) ** 2, bins[:-1], axis=2)
    has_sound = bands.sum(2).min(1) > 1e-9 * bands.max((1, 2))
    bits = np.diff(np.diff(np.log(bands[has_sound] + 1e-30), axis=2), axis=1) > 0
    return Sketches(np.packbits(bits.reshape(-1, 256), axis=1), owners[has_sound])


def of_one_clip(segments: Float[np.ndarray, "n samples"], sample_rate: int) -> Sketches:
    """The sketches of those of a clip's segments that are worth it."""
    owners = np.zeros(len(segments), int)
    chosen = worth_sketching(np.abs(segments).max(1, initial=0), owners)
    return sketches_of(lambda rows, end: (segments[rows, :end], 1), chosen, owners, sample_rate)


def of_clips(codes: Iterable[UInt8[np.ndarray, "n 32"]]) -> Sketches:
    """Each clip's codes in turn, as one table."""
    return together(Sketches(x, np.full(len(x), clip)) for clip, x in enumerate(codes))


def _sums(x: np.ndarray, size: int) -> np.ndarray:
    """The sums of each `size` neighbours along the rows. A product is the fastest way to them."""
    whole = x[:, : x.shape[1] // size * size]
    return whole.reshape(len(x), x.shape[1] // size, size) @ np.ones(size, x.dtype)


def _loudest_starts(x: np.ndarray, frame: int) -> Int[np.ndarray, " n"]:
    """Where the excerpt starts whose second frame has the row's highest pre-emphasised energy."""
    step = max(1, frame // _STEPS_PER_FRAME)
    energy = _sums(np.square(np.diff(x[:, frame : x.shape[1] - (_FRAMES - 2) * frame])), step)
    for _ in range(2):  # Two moving sums make a triangle, which has one clear peak.
        totals = np.cumsum(energy, axis=1, dtype=float)
        energy = totals[:, _SMOOTHING_STEPS:] - totals[:, :-_SMOOTHING_STEPS]
    return np.minimum(step * energy.argmax(1), x.shape[1] - _FRAMES * frame)


def copy_pairs(sketches: Sketches) -> Int[np.ndarray, "pairs 2"]:
    """Pairs of clips that are copies, with the lower number first. They link every set of copies.

    Codes are sorted by one stretch of their bits after another, and only neighbours are compared.
    So the time grows with the number of clips, and not with the number of pairs.
    """
    codes, owners = sketches
    words, found = np.ascontiguousarray(codes).view(np.uint64), [np.zeros((0, 2), np.int64)]
    for first in range(0, codes.shape[1], 2):
        key = codes.take(range(first, first + 4), axis=1, mode="wrap").view(">u4")[:, 0]
        order = np.argsort(key.astype(np.uint32))
        ordered = np.ascontiguousarray(words[order].T)
        for gap in range(1, 1 + _NEIGHBOURS):
            distances = np.bitwise_count(ordered[:, gap:] ^ ordered[:, :-gap]).sum(0, np.uint16)
            near = np.flatnonzero(distances <= _MOST_DIFFERENT_BITS)
            found.append(np.column_stack([order[near], order[near + gap]]))
    clips = np.sort(owners[np.unique(np.sort(np.concatenate(found)), axis=0)])
    pairs, matches = np.unique(clips[clips[:, 0] != clips[:, 1]], axis=0, return_counts=True)
    is_long = np.bincount(owners)[pairs].min(1) >= _LONG_CLIP_SKETCHES
    return pairs[matches > is_long]


def copies_among(new: Sketches, known: Sketches) -> Int[np.ndarray, " clips"]:
    """The clips of `new` that are copies of a `known` one."""
    first = known.owners.max(initial=-1) + 1
    pairs = copy_pairs(known.joined(new))
    return np.unique(pairs[(pairs[:, 0] < first) & (pairs[:, 1] >= first), 1]) - first
