"""Classifies recordings of any length with one model or an ensemble."""

import collections
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from ascjax import files
from ascjax.config import Branch
from ascjax.data import segments, silence
from ascjax.data.audio import from_file
from ascjax.data.clips import Clip, each_file, read_clips
from ascjax.data.recording import BadAudioError, Recording, from_array
from ascjax.data.workers import in_parallel
from ascjax.errors import UserError, listing
from ascjax.inference.forward import bound_forward, probabilities_of
from ascjax.inference.prediction import Prediction, Timeline
from ascjax.inference.saved import SavedModel, load_model
from ascjax.ops import runtime, staging
from ascjax.ops.program_cache import cache_compilations

MAX_OVERLAP = 0.95
_IN_FLIGHT = 4


Audio = ArrayLike | files.PathLike
# What one member makes of one recording: its timeline and its embedding.
_Opinion = tuple[Timeline, np.ndarray]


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
        self, audio: Audio, sample_rate: int | None = None, *, overlap: float = 0.0
    ) -> Prediction:
        """Classifies a file, or an array of `(samples,)` or `(samples, channels)`.

        `overlap` is the share of each window that the next one repeats.
        """
        return self._predict(audio, sample_rate, overlap, "The audio")

    def predict_many(
        self, clips: Iterable[Audio], sample_rate: int | None = None, *, overlap: float = 0.0
    ) -> list[Prediction]:
        """`predict` for each of some files or arrays, or for each row of one array, in order."""
        if isinstance(clips, str | os.PathLike):
            raise UserError("predict_many takes a list of clips. For one file, use predict.")

        def one(numbered: tuple[int, Audio]) -> Prediction:
            return self._predict(numbered[1], sample_rate, overlap, f"Clip {numbered[0]}")

        return list(in_parallel("Classifying", one, list(enumerate(clips))))

    def predict_clips(
        self, clips: Sequence[Clip], overlap: float = 0.0, title: str = "Classifying"
    ) -> Iterator[Prediction | BadAudioError]:
        """Yields each clip's result or why it has none, for callers that report every bad file."""

        def of_one_file(some: list[Clip]) -> list[Prediction | BadAudioError]:
            runs = (functools.partial(self._run, i, overlap) for i in range(len(self.members)))
            by_clip: Any = zip(*(read_clips(run, some) for run in runs), strict=True)
            return [
                next((x for x in each if isinstance(x, BadAudioError)), None) or self._merge(each)
                for each in by_clip
            ]

        return each_file(title, of_one_file, clips)

    def _predict(self, audio: Audio, rate: int | None, overlap: float, name: str) -> Prediction:
        if not 0 <= overlap <= MAX_OVERLAP:
            raise UserError(f"The overlap must be from 0 to {MAX_OVERLAP}, not {overlap}.")
        try:
            if isinstance(audio, str | os.PathLike):
                start = functools.partial(from_file, name := os.fspath(audio))
            else:
                start = functools.partial(from_array, audio, rate)
            return self._merge([self._run(i, overlap, start()) for i in range(len(self.members))])
        except BadAudioError as error:
            raise UserError(f"{name} {error}.") from None

    def _merge(self, opinions: Sequence[_Opinion]) -> Prediction:
        timelines = [timeline for timeline, _ in opinions]
        finest = max(timelines, key=lambda timeline: len(timeline.spans))

        def aligned(timeline: Timeline) -> np.ndarray:
            """Where the finest member hears sound, another's window of silence has no say."""
            anywhere = segments.nearest(finest.spans, timeline.spans)
            voters = np.flatnonzero(timeline.votes)
            in_sound = voters[segments.nearest(finest.spans, timeline.spans[voters])]
            return timeline.probabilities[np.where(finest.votes, in_sound, anywhere)]

        return Prediction(
            labels=self.labels,
            probabilities=np.mean([t.probabilities[t.votes].mean(axis=0) for t in timelines], 0),
            timeline=replace(finest, probabilities=np.mean(list(map(aligned, timelines)), axis=0)),
            embedding=np.concatenate([embedding for _, embedding in opinions]),
            multi_label=self.multi_label,
            knows_silence=all(member.knows_silence for member in self.members),
        )

    def _run(self, index: int, overlap: float, recording: Recording) -> _Opinion:
        member = self.members[index]
        rate, length = member.config.audio.sample_rate, member.config.audio.segment_samples
        size, hop = runtime.inference_batch(length), max(1, round(length * (1 - overlap)))
        spans, activities, logits = [], [], []
        # Which windows vote is known only at the end, so each level of activity has its own sum.
        sums: dict[int, Any] = collections.defaultdict(float)
        pending: collections.deque[tuple[np.ndarray, Any]] = collections.deque()

        def collect(leaving: int) -> None:
            while len(pending) > leaving:
                activity, outputs = pending.popleft()
                batch_logits, embeddings = (np.array(x)[: len(activity)] for x in outputs)
                logits.append(batch_logits)
                for level in set(activity.tolist()):
                    sums[level] += embeddings[activity == level].sum(axis=0, dtype=float)

        for batch, batch_spans in segments.cut(recording, rate, length, hop, size):
            whole = batch if len(batch) == size else np.pad(batch, [(0, size - len(batch)), (0, 0)])
            outputs = staging.call(self._model(index, next(self._devices)), whole)
            for output in outputs:
                output.copy_to_host_async()
            spans.append(batch_spans)
            activities.append(silence.activity(batch, rate))
            pending.append((activities[-1], outputs))
            collect(leaving=_IN_FLIGHT)
        collect(leaving=0)
        order = [member.labels.index(label) for label in self.labels]
        scores = probabilities_of(np.concatenate(logits), self.multi_label, member.temperature)
        votes, most = silence.voters(np.concatenate(activities)), max(sums)
        silent = ~votes | (most == silence.SILENT)
        return Timeline(np.concatenate(spans), scores[:, order], silent), sums[most] / votes.sum()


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
    cache_compilations(files.cache_root(cache_dir))
    runtime.use_every_core()
    return Classifier([load_model(path) for path in paths], without)
