"""Live audio: chunks of any size go in, and each window is answered as soon as it is complete."""

import collections
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ascjax.audio import silence
from ascjax.audio.recording import MAX_CHANNELS, BadAudioError, Block, Samples, as_floats, mixer
from ascjax.audio.segments import Cutter, Framing, Segments
from ascjax.errors import UserError
from ascjax.inference.engine import Engine, Packer
from ascjax.inference.model import Model
from ascjax.inference.prediction import Prediction, Window
from ascjax.inference.scorer import Windows, mean_prediction


class Stream:
    """It keeps about one window of audio, however long it runs."""

    def __init__(self, members: Sequence[tuple[Model, Engine, Framing]], sample_rate: int) -> None:
        mixer(sample_rate, 1)  # This refuses a sample rate that is out of range.
        self._members, self._rate, self._is_closed = members, sample_rate, False
        self._cutters = {framing: Cutter(sample_rate, framing) for _, _, framing in members}
        # Members that hear different bands finish a window at slightly different moments.
        self._waiting = {framing: collections.deque[Segments]() for framing in self._cutters}
        self._mix: Callable[[Block, bool], Samples] | None = None
        self._channels = 0
        # The first window of live audio should not have to wait for the compiler.
        for model, engine, framing in members:
            blank = Segments(np.zeros((1, framing.length), np.float32), np.array([[0.0, 1]]))
            for _ in engine.lanes:
                _prediction(model, engine, [blank])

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
            # Sound cards reuse their buffers, and some of this chunk may be held, so it is copied.
            block = as_floats(values.reshape(len(values), -1)).copy()
            if self._mix is None:
                self._mix, self._channels = mixer(self._rate, block.shape[1]), block.shape[1]
            return self._answers(self._mix(block, False), is_last=False)
        except BadAudioError as error:
            self._is_closed = True
            raise UserError(f"The stream's audio {error}.") from None

    def close(self) -> list[Window]:
        """Ends the stream. Returns the last windows, as the end of a file would give them."""
        was_open, self._is_closed = not self._is_closed, True
        if not (was_open and self._mix):
            return []
        return self._answers(self._mix(np.zeros((0, self._channels), np.float32), True), True)

    def _answers(self, samples: Samples, is_last: bool) -> list[Window]:
        for framing, cutter in self._cutters.items():
            audio, spans = cutter.push(samples, is_last)
            self._waiting[framing].extend(
                map(Segments, audio[:, None], spans[:, None], strict=True)
            )
        if not (count := min(map(len, self._waiting.values()))):
            return []
        ready = {key: [x.popleft() for _ in range(count)] for key, x in self._waiting.items()}
        answers = [_prediction(model, engine, ready[key]) for model, engine, key in self._members]
        return list(mean_prediction(answers).windows())


def _prediction(model: Model, engine: Engine, segments: list[Segments]) -> Prediction:
    windows, packer = Windows(), Packer(engine)
    for audio, spans in segments:
        windows.expect(spans, silence.activity(audio, model.spec.framing.sample_rate))
        packer.add((audio,), windows.receive)
    packer.finish()
    return windows.prediction(model)
