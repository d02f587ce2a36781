"""Turns channels into mono, by a rule that needs no later audio and so suits a live stream."""

import functools

import numpy as np
from jaxtyping import Float32

# Two microphones on one scene never disagree this much, unless one of them is wired backwards.
_INVERTED_CORRELATION = -0.7
# The channels are compared once in each stretch, on so many samples. A stretch counts for this
# share of the one after it, so that a cable that is changed is noticed within seconds.
_STRETCH_SECONDS, _COMPARED_SAMPLES, _MEMORY = 0.5, 400, 0.9


class Mixer:
    """Averages channels, after turning over any that oppose the first one that has sound.

    The stretches before a sample decide its polarity. The first stretch with sound has none before
    it, so it is held back until it is whole and decides for itself. How the audio is divided into
    blocks changes nothing.
    """

    def __init__(self, sample_rate: int, channels: int) -> None:
        self._length = round(_STRETCH_SECONDS * sample_rate)
        self._stretch: list[np.ndarray] = []
        self._missing, self._covariance = self._length, np.zeros((channels, channels))
        self._inverted: np.ndarray | None = None

    def push(
        self, block: Float32[np.ndarray, "samples channels"], is_last: bool = False
    ) -> Float32[np.ndarray, " mono"]:
        if block.shape[1] == 1:
            return block[:, 0]
        mixed, first = [block[:0, 0]], 0
        while first < len(block) or (is_last and self._stretch):
            piece = block[first : first + self._missing]
            first, self._missing = first + len(piece), self._missing - len(piece)
            self._stretch.append(piece)
            if not (is_held := self._inverted is None):
                mixed.append(self._mixed(piece))
            if not self._missing or (is_last and first == len(block)):
                whole = np.concatenate(self._stretch) if self._stretch[1:] else piece
                self._stretch, self._missing = [], self._length
                self._compare(whole)
                mixed += [self._mixed(whole)] if is_held else []
        return np.concatenate(mixed)

    def _compare(self, stretch: np.ndarray) -> None:
        sample = stretch[:: len(stretch) // _COMPARED_SAMPLES | 1].T.astype(float, order="C")
        sample -= sample.sum(axis=1, keepdims=True) / sample.shape[1]
        self._covariance = _MEMORY * self._covariance + sample @ sample.T
        norms = np.sqrt(self._covariance.diagonal())
        if norms[first := (norms > 0).argmax()]:
            self._inverted = self._covariance[first] < _INVERTED_CORRELATION * norms[first] * norms

    def _mixed(self, block: np.ndarray) -> np.ndarray:
        if self._inverted is not None and self._inverted.any():
            block = np.where(self._inverted, -block, block)
        # Adding whole columns is ten times faster than a mean along the short axis.
        return functools.reduce(np.add, block.T) / np.float32(block.shape[1])
