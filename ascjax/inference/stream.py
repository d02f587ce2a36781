"""Live audio: chunks of any size go in, and each window is answered as soon as it is complete."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ascjax.data import silence
from ascjax.data.recording import (
    MAX_CHANNELS,
    NO_SAMPLES,
    BadAudioError,
    Block,
    Samples,
    as_floats,
    mixed_down,
)
from ascjax.data.segments import Cutter, Segments
from ascjax.errors import UserError
from ascjax.inference.decoding import Framing
from ascjax.inference.engine import Engine, Packer
from ascjax.inference.prediction import Window
from ascjax.inference.saved import SavedModel
from ascjax.inference.verdict import Windows, mean_prediction, verdict


class Stream:
    """It keeps about one window of audio, however long it runs."""

    def __init__(
        self, members: Sequence[tuple[SavedModel, Engine]], framing: Framing, sample_rate: int
    ) -> None:
        self._members, self._framing, self._rate = members, framing, sample_rate
        mixed_down(sample_rate, 1, iter(()))  # This refuses a sample rate that is out of range.
        self._cutter, self._is_closed = Cutter(sample_rate, *framing), False
        self._held: collections.deque[np.ndarray] = collections.deque()
        self._mono: Any = None
        # The first window of live audio should not have to wait for the compiler.
        for _ in members[0][1].lanes:
            self._answers(Segments(np.zeros((1, framing.length), np.float32), np.array([[0.0, 1]])))

    def push(self, chunk: ArrayLike) -> list[Window]:
        """Takes `(samples,)` or `(samples, channels)`. Returns the windows that it completes."""
        if self._is_closed:
            raise UserError("The stream is closed. Start another with model.stream.")
        values = np.asarray(chunk)
        try:
            if values.ndim not in (1, 2) or values.shape[1:] > (MAX_CHANNELS,):
                raise BadAudioError(
                    f"has shape {values.shape}; give (samples,) or (samples, channels)"
                )
            if not values.size:
                return []
            # Sound cards reuse their buffers, so a chunk that is held must be a copy.
            self._held.append(as_floats(values.reshape(len(values), -1)).copy())
            return self._answers(self._cutter.push(self._next_samples(is_last=False)))
        except BadAudioError as error:
            self._is_closed = True
            raise UserError(f"The stream's audio {error}.") from None

    def close(self) -> list[Window]:
        """Ends the stream. Returns the last windows, as the end of a file would give them."""
        was_open, self._is_closed = not self._is_closed, True
        if not (was_open and (self._held or self._mono)):
            return []
        return self._answers(self._cutter.push(self._next_samples(is_last=True), is_last=True))

    def _next_samples(self, is_last: bool) -> Samples:
        held = self._held
        if self._mono is None:
            # The first block decides whether a channel is wired backwards, so it must be long.
            least = 0.5 * self._framing.length * self._rate / self._framing.sample_rate
            if not is_last and held[0].shape[1] > 1 and sum(map(len, held)) < least:
                return NO_SAMPLES
            self._mono = mixed_down(self._rate, held[0].shape[1], self._blocks())
        if any(block.shape[1] != self._mono.channels for block in held):
            raise BadAudioError(f"changed its number of channels from {self._mono.channels}")
        return next(self._mono.blocks) if held else NO_SAMPLES

    def _blocks(self) -> Iterator[Block]:
        while True:
            yield np.concatenate([self._held.popleft() for _ in range(len(self._held))])

    def _answers(self, cut: Segments) -> list[Window]:
        if not len(cut.audio):
            return []
        activities, predictions = silence.activity(cut.audio, self._framing.sample_rate), []
        # In a file that has sound, a window with a mere trace of it counts as silent too.
        activities[activities == silence.TRACE] = silence.SILENT
        for model, engine in self._members:
            windows, packer = Windows(), Packer(engine)
            windows.expect(cut.spans, activities)
            packer.add((cut.audio,), windows.receive)
            packer.finish()
            predictions.append(verdict(model, windows))
        return list(mean_prediction(predictions).windows())
