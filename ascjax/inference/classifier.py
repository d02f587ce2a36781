"""Classifies recordings of any length with one model or an ensemble."""

import collections
import contextlib
import os
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from ascjax import components
from ascjax.audio.clips import Clip
from ascjax.audio.recording import BadAudioError, InMemory
from ascjax.audio.segments import Framing
from ascjax.datasets.provenance import Provenance, combined
from ascjax.errors import UserError, listing
from ascjax.inference.audioset_model import named_model
from ascjax.inference.engine import Packer
from ascjax.inference.model import Model
from ascjax.inference.pieces import Piece, pieces_of
from ascjax.inference.prediction import Prediction
from ascjax.inference.scorer import Windows, mean_prediction
from ascjax.inference.stream import Stream
from ascjax.machine.program_cache import cache_compilations
from ascjax.system import files, progress

MAX_OVERLAP = 0.95

Audio = ArrayLike | files.PathLike


class Classifier:
    """The mean probabilities of its members, which may differ in everything but their labels."""

    def __init__(self, members: Sequence[Model], without: str | None = None) -> None:
        if not members:
            raise UserError("Give at least one model.")
        self.members, first = tuple(members), members[0].spec
        self.labels, self.task = first.labels, first.task
        for spec in (member.spec for member in members):
            if differing := set(spec.labels) ^ set(self.labels):
                raise UserError(
                    "The models of an ensemble must have the same labels, but only some have "
                    f"{listing(map(repr, sorted(differing)))}."
                )
            if spec.task is not self.task:
                raise UserError("An ensemble cannot mix multi-label and single-label models.")
            if without and without not in (can := spec.network.traits.optional_views):
                only = f"This one can go without: {listing(can)}." if can else "This one has none."
                raise UserError(
                    f"Only a model with a {without!r} branch to spare can go without it. {only}"
                )
        self._engines = [member.engine(without) for member in members]

    @property
    def provenance(self) -> Provenance:
        return combined([member.provenance for member in self.members])

    def shared_framing(self) -> Framing:
        """A stream or an export cuts its audio once, so the members must cut alike."""
        first, *others = {x.spec.framing._replace(cutoff=None) for x in self.members}
        if others:
            raise UserError("These models differ in sample rate or segment length. Use each alone.")
        return first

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

    def stream(self, sample_rate: int, *, overlap: float = 0.0) -> Stream:
        """Starts on live audio. Its windows are those of the same audio's timeline as a file."""
        self.shared_framing()
        framings = [_framing(member, overlap) for member in self.members]
        return Stream(list(zip(self.members, self._engines, framings, strict=True)), sample_rate)

    def _predict_all(self, clips: Sequence[Clip], overlap: float) -> list[Prediction]:
        """Every clip's result. The first clip that cannot be read is an error."""
        results = []
        for clip, result in zip(clips, self.predict_clips(clips, overlap), strict=True):
            if isinstance(result, BadAudioError):
                raise UserError(f"{clip} {result}.")
            results.append(result)
        return results

    def predict_clips(
        self, clips: Sequence[Clip], overlap: float = 0.0, title: str | None = "Classifying"
    ) -> Iterator[Prediction | BadAudioError]:
        """Yields each clip's result or why it has none, for callers that report every bad file."""
        return (result for _, result in self.answers(clips, overlap, title))

    def answers(
        self,
        clips: Sequence[Clip],
        overlap: float,
        title: str | None,
        known: Container[int] | None = None,
    ) -> Iterator[tuple[Any, Any]]:
        """Each clip's identity, if there are `known` fingerprints, and its result or its error.

        A clip that is known has None for a result.
        """
        framings = [_framing(member, overlap) for member in self.members]
        packers = list(map(Packer, self._engines))
        windows: dict[int, list[Windows]]
        windows = collections.defaultdict(lambda: [Windows() for _ in self.members])
        # A clip is answered once it has been decoded, its batches are back, and its turn has come.
        decoded: dict[int, tuple[Piece, list[Windows]]] = {}
        turn = 0

        def answered() -> Iterator[tuple[Any, Any]]:
            nonlocal turn
            while turn in decoded and not any(x.unanswered for x in decoded[turn][1]):
                (last, own), turn = decoded.pop(turn), turn + 1
                is_known = known and last.identity and last.identity.fingerprint in known
                advance(1)
                yield last.identity, last.error or (None if is_known else self._merged(own))

        bar = progress.bar(title, len(clips), "clips") if title and len(clips) > 1 else None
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

    def _merged(self, by_member: Sequence[Windows]) -> Prediction:
        return mean_prediction(list(map(Windows.prediction, by_member, self.members, strict=True)))


def _clip(audio: Audio, sample_rate: int | None, name: str) -> Clip:
    is_file = isinstance(audio, str | os.PathLike)
    return Clip(os.fspath(audio) if is_file else InMemory(name, audio, sample_rate))  # type: ignore[arg-type]


def _framing(member: Model, overlap: float) -> Framing:
    if not 0 <= overlap <= MAX_OVERLAP:
        raise UserError(f"The overlap must be from 0 to {MAX_OVERLAP}, not {overlap}.")
    framing = member.spec.framing
    return framing._replace(hop=max(1, round(framing.length * (1 - overlap))))


def load(
    models: files.PathLike | Sequence[files.PathLike],
    *,
    without: str | None = None,
    always_answer: bool = False,
    cache_dir: files.PathLike | None = None,
) -> Classifier:
    """Loads a run's folder, its `model/`, or "yamnet"; a list of them is an ensemble.

    `without` removes the "waveform" or the "spectrogram" branch of a fusion model. With
    `always_answer`, audio that is unlike the training audio gets a label too.
    """
    paths = [models] if isinstance(models, str | os.PathLike) else models
    components.forget_traces()
    cache_compilations(cache_root := files.cache_root(cache_dir))
    members = [named_model(path, cache_root) for path in paths]
    return Classifier([replace(x, detector=None) if always_answer else x for x in members], without)
