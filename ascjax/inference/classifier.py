"""Classifies recordings of any length with one model or an ensemble."""

import collections
import contextlib
import os
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ascjax import components, files, progress
from ascjax.data import segments, silence
from ascjax.data.clips import Clip
from ascjax.data.recording import BadAudioError, InMemory
from ascjax.errors import UserError, listing
from ascjax.inference.decoding import Framing, Piece, pieces_of
from ascjax.inference.engine import Engine, Packer, probabilities_of
from ascjax.inference.prediction import Prediction, Timeline
from ascjax.inference.saved import SavedModel, load_model
from ascjax.machine.program_cache import cache_compilations

MAX_OVERLAP = 0.95

Audio = ArrayLike | files.PathLike


@dataclass
class _Windows:
    """One member's windows of one clip, and its outputs for them as they arrive."""

    spans: list[np.ndarray] = field(default_factory=list)
    activities: list[np.ndarray] = field(default_factory=list)
    logits: list[np.ndarray] = field(default_factory=list)
    unanswered: collections.deque[int] = field(default_factory=collections.deque)
    # Which windows count is known only at the end, so each level of activity has its own sum.
    embedding_sums: dict[int, Any] = field(default_factory=dict)

    def expect(self, spans: np.ndarray, activities: silence.Activity) -> None:
        self.spans.append(spans)
        self.activities.append(activities)
        self.unanswered.extend(activities.tolist())

    def receive(self, logits: np.ndarray, embeddings: np.ndarray) -> None:
        self.logits.append(logits)
        for embedding in embeddings.astype(float):
            level = self.unanswered.popleft()
            self.embedding_sums[level] = self.embedding_sums.get(level, 0) + embedding


class Classifier:
    """The mean probabilities of its members, which may differ in everything but their labels."""

    def __init__(self, members: Sequence[SavedModel], without: str | None = None) -> None:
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
            if without and without not in (can := member.network.optional("optional_views", ())):
                only = f"This one can go without: {listing(can)}." if can else "This one has none."
                raise UserError(
                    f"Only a model with a {without!r} branch to spare can go without it. {only}"
                )
        self._engines = [Engine(x.network, x.variables, without) for x in members]
        self._orders = [np.array([x.labels.index(name) for name in self.labels]) for x in members]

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
        return self._predict_all([_clip(audio, sample_rate, "The audio")], overlap)[0]

    def predict_many(
        self, clips: Iterable[Audio], sample_rate: int | None = None, *, overlap: float = 0.0
    ) -> list[Prediction]:
        """`predict` for each of some files or arrays, or for each row of one array, in order."""
        if isinstance(clips, str | os.PathLike):
            raise UserError("predict_many takes a list of clips. For one file, use predict.")
        named = [_clip(x, sample_rate, f"Clip {index}") for index, x in enumerate(clips)]
        return self._predict_all(named, overlap)

    def _predict_all(self, clips: Sequence[Clip], overlap: float) -> list[Prediction]:
        """Every clip's result. The first clip that cannot be read is an error."""
        results = []
        for clip, result in zip(clips, self.predict_clips(clips, overlap), strict=True):
            if isinstance(result, BadAudioError):
                raise UserError(f"{clip} {result}.")
            results.append(result)
        return results

    def predict_clips(
        self, clips: Sequence[Clip], overlap: float = 0.0, title: str = "Classifying"
    ) -> Iterator[Prediction | BadAudioError]:
        """Yields each clip's result or why it has none, for callers that report every bad file."""
        return (result for _, result in self.answers(clips, overlap, title))

    def answers(
        self, clips: Sequence[Clip], overlap: float, title: str, known: Container[int] | None = None
    ) -> Iterator[tuple[Any, Any]]:
        """Each clip's fingerprint, if there is a set of `known` ones, and its result or its error.

        A clip that is known has None for a result.
        """
        if not 0 <= overlap <= MAX_OVERLAP:
            raise UserError(f"The overlap must be from 0 to {MAX_OVERLAP}, not {overlap}.")
        framings = [_framing(member, overlap) for member in self.members]
        packers = list(map(Packer, self._engines))
        windows: dict[int, list[_Windows]]
        windows = collections.defaultdict(lambda: [_Windows() for _ in self.members])
        # A clip is answered once it has been decoded, its batches are back, and its turn has come.
        decoded: dict[int, tuple[Piece, list[_Windows]]] = {}
        turn = 0

        def answered() -> Iterator[tuple[Any, Any]]:
            nonlocal turn
            while turn in decoded and not any(x.unanswered for x in decoded[turn][1]):
                (last, own), turn = decoded.pop(turn), turn + 1
                is_known = known is not None and last.fingerprint in known
                advance(1)
                yield last.fingerprint, last.error or (None if is_known else self._merged(own))

        bar = progress.bar(title, len(clips), "clips") if len(clips) > 1 else None
        with bar or contextlib.nullcontext(lambda _: None) as advance:
            for piece in pieces_of(clips, set(framings), known):
                own = windows[piece.positions[0]]
                for framing, packer, member in zip(framings, packers, own, strict=True):
                    if framing in piece.cuts:
                        cut, activities = piece.cuts[framing]
                        member.expect(cut.spans, activities)
                        packer.add((cut.audio,), member.receive)
                if piece.is_last:
                    last = piece._replace(cuts={}), windows.pop(piece.positions[0])
                    decoded.update(dict.fromkeys(piece.positions, last))
                yield from answered()
            for packer in packers:
                packer.finish()
            yield from answered()

    def _merged(self, by_member: Sequence[_Windows]) -> Prediction:
        timelines, means, embeddings = [], [], []
        for member, order, windows in zip(self.members, self._orders, by_member, strict=True):
            logits, most = np.concatenate(windows.logits)[:, order], max(windows.embedding_sums)
            scores = probabilities_of(logits, self.multi_label, member.temperature)
            votes = np.concatenate(windows.activities) == most
            silent = ~votes | (most == silence.SILENT)
            timelines.append(Timeline(np.concatenate(windows.spans), scores, silent))
            means.append(scores[votes].mean(axis=0))
            embeddings.append(windows.embedding_sums[most] / np.count_nonzero(votes))
        return Prediction(
            labels=self.labels,
            probabilities=sum(means[1:], means[0]) / len(means),
            timeline=_mean_timeline(timelines),
            embedding=np.concatenate(embeddings),
            multi_label=self.multi_label,
            knows_silence=all(member.knows_silence for member in self.members),
        )


def _clip(audio: Audio, sample_rate: int | None, name: str) -> Clip:
    is_file = isinstance(audio, str | os.PathLike)
    return Clip(os.fspath(audio) if is_file else InMemory(name, audio, sample_rate))  # type: ignore[arg-type]


def _framing(member: SavedModel, overlap: float) -> Framing:
    length = member.config.audio.segment_samples
    return Framing(member.config.audio.sample_rate, length, max(1, round(length * (1 - overlap))))


def _mean_timeline(timelines: Sequence[Timeline]) -> Timeline:
    """The members' mean, on the windows of the finest."""
    if len(timelines) == 1:
        return timelines[0]
    finest = max(timelines, key=lambda timeline: len(timeline.spans))

    def aligned(timeline: Timeline) -> np.ndarray:
        """Where the finest member hears sound, another's window of silence has no say."""
        anywhere = segments.nearest(finest.spans, timeline.spans)
        voters = np.flatnonzero(timeline.votes)
        in_sound = voters[segments.nearest(finest.spans, timeline.spans[voters])]
        return timeline.probabilities[np.where(finest.votes, in_sound, anywhere)]

    return replace(finest, probabilities=np.mean(list(map(aligned, timelines)), axis=0))


def load(
    models: files.PathLike | Sequence[files.PathLike],
    *,
    without: str | None = None,
    cache_dir: files.PathLike | None = None,
) -> Classifier:
    """Loads a run's folder or its `model/`; a list of them is an ensemble.

    `without` removes the "waveform" or the "spectrogram" branch of a fusion model.
    """
    paths = [models] if isinstance(models, str | os.PathLike) else models
    components.forget_traces()
    cache_compilations(files.cache_root(cache_dir))
    return Classifier([load_model(path) for path in paths], without)
