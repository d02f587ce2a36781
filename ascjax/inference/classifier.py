"""Classifies recordings of any length with one model or an ensemble."""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from ascjax import files
from ascjax.config import Branch
from ascjax.data import audio as recordings
from ascjax.data import segments
from ascjax.errors import UserError, listing
from ascjax.inference.forward import bound_forward, probabilities_of
from ascjax.inference.saved import SavedModel, load_model
from ascjax.ops import runtime, staging

MAX_OVERLAP = 0.95
_IN_FLIGHT = 4


@dataclass(frozen=True)
class Timeline:
    """Probabilities window by window. Each span is a start and an end in seconds."""

    spans: Float[np.ndarray, "windows 2"]
    probabilities: Float[np.ndarray, "windows classes"]

    def smoothed(self, seconds: float) -> "Timeline":
        """Averages each window with those whose centres are within half of `seconds`."""
        centres, reach = self.spans.mean(axis=1), seconds / 2 + 1e-6
        first, last = np.searchsorted(centres, [centres - reach, centres + reach])
        sums = np.pad(np.cumsum(self.probabilities, axis=0), [(1, 0), (0, 0)])
        return Timeline(self.spans, (sums[last] - sums[first]) / (last - first)[:, None])


@dataclass(frozen=True)
class Prediction:
    """One recording's result. `probabilities` follows `labels`, and is the mean over windows."""

    labels: tuple[str, ...]
    probabilities: Float[np.ndarray, " classes"]
    timeline: Timeline
    embedding: Float[np.ndarray, " latent"]

    @property
    def label(self) -> str:
        return self.labels[int(self.probabilities.argmax())]


class Classifier:
    """The mean probabilities of its members, which may differ in everything but their labels."""

    def __init__(self, members: Sequence[SavedModel], without: Branch | None = None) -> None:
        if not members:
            raise UserError("Give at least one model.")
        self.members, self.labels = tuple(members), members[0].labels
        self.multi_label = members[0].config.train.multi_label
        for member in members:
            if differing := set(member.labels) ^ set(self.labels):
                raise UserError(
                    "The models of an ensemble must have the same labels, but only some have "
                    f"{listing(map(repr, sorted(differing)))}."
                )
            if member.config.train.multi_label != self.multi_label:
                raise UserError("An ensemble cannot mix multi-label and single-label models.")
            model = member.config.model
            if without and (model.architecture != "fusion" or len(model.branches) < 2):
                raise UserError(f"Only a model with two branches can go without its {without}.")
        # Batches go to the devices in turn, each of which gets the weights on first use.
        self._devices = itertools.cycle(jax.local_devices())
        bound = functools.cache(
            lambda i: bound_forward(members[i].variables, members[i].config, without)
        )
        self._model = functools.cache(lambda i, device: jax.device_put(bound(i), device))

    @property
    def seen(self) -> np.ndarray:
        """The fingerprints of the clips that any member learned from."""
        return np.concatenate([member.seen for member in self.members])

    def predict(
        self,
        audio: ArrayLike | files.PathLike,
        sample_rate: int | None = None,
        *,
        overlap: float = 0.0,
    ) -> Prediction:
        """Classifies a file, or an array of `(samples,)` or `(samples, channels)`.

        `overlap` is the share of each window that the next one repeats.
        """
        if not 0 <= overlap <= MAX_OVERLAP:
            raise UserError(f"The overlap must be from 0 to {MAX_OVERLAP}, not {overlap}.")
        name = os.fspath(audio) if isinstance(audio, str | os.PathLike) else None
        try:
            if name is not None:
                return self.predict_file(name, overlap)
            if sample_rate is None:
                raise UserError("An array needs its sample rate: predict(audio, sample_rate).")
            values = np.asarray(audio)
            return self._predict(lambda: recordings.from_array(values, sample_rate), overlap)
        except recordings.BadAudioError as error:
            raise UserError(f"{name or 'The audio'} {error}.") from None

    def predict_file(self, path: str, overlap: float = 0.0) -> Prediction:
        """As `predict`, but a bad file raises `BadAudioError`, for callers that collect them."""
        return self._predict(lambda: recordings.from_file(path), overlap)

    def _predict(self, start: Callable[[], recordings.Recording], overlap: float) -> Prediction:
        results = [self._run(index, start(), overlap) for index in range(len(self.members))]
        timelines = [timeline for timeline, _ in results]
        spans = max((timeline.spans for timeline in timelines), key=len)
        aligned = [t.probabilities[segments.nearest(spans, t.spans)] for t in timelines]
        return Prediction(
            labels=self.labels,
            probabilities=np.mean([t.probabilities.mean(axis=0) for t in timelines], axis=0),
            timeline=Timeline(spans, np.mean(aligned, axis=0)),
            embedding=np.concatenate([embedding for _, embedding in results]),
        )

    def _run(
        self, index: int, recording: recordings.Recording, overlap: float
    ) -> tuple[Timeline, np.ndarray]:
        member = self.members[index]
        length = member.config.audio.segment_samples
        size, hop = runtime.inference_batch(length), max(1, round(length * (1 - overlap)))
        spans, logits, embedding = [], [], np.zeros(())
        pending: collections.deque[tuple[int, tuple[jax.Array, jax.Array]]] = collections.deque()

        def collect(leaving: int) -> None:
            nonlocal embedding
            while len(pending) > leaving:
                count, outputs = pending.popleft()
                logits.append(np.array(outputs[0])[:count])
                embedding = embedding + np.asarray(outputs[1])[:count].sum(axis=0, dtype=float)

        rate = member.config.audio.sample_rate
        for batch, batch_spans in segments.cut(recording, rate, length, hop, size):
            spans.append(batch_spans)
            if len(batch) < size:
                batch = np.pad(batch, [(0, size - len(batch)), (0, 0)])
            outputs = staging.call(self._model(index, next(self._devices)), batch)
            for output in outputs:
                output.copy_to_host_async()
            pending.append((len(batch_spans), outputs))
            collect(leaving=_IN_FLIGHT)
        collect(leaving=0)
        order = [member.labels.index(label) for label in self.labels]
        scores = probabilities_of(np.concatenate(logits), self.multi_label, member.temperature)
        return Timeline(np.concatenate(spans), scores[:, order]), embedding / len(scores)


def load(
    models: files.PathLike | Sequence[files.PathLike],
    *,
    without: Branch | None = None,
    cache_dir: files.PathLike | None = None,
) -> Classifier:
    """Loads a run's folder or its `model/`; a list of them is an ensemble.

    `without` removes the "waveform" or the "spectrogram" branch of a fusion model.
    """
    paths = [models] if isinstance(models, str | os.PathLike) else models
    runtime.cache_compilations(files.cache_root(cache_dir))
    runtime.use_every_core()
    return Classifier([load_model(path) for path in paths], without)
