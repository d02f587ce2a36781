"""Scores saved models on clips that none of them has learned from."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ascjax.audio.recording import BadAudioError
from ascjax.audio.responses import read_responses
from ascjax.datasets import splits
from ascjax.datasets.dataset import Dataset, audio_clips, label_indices
from ascjax.datasets.layouts import Data, load_dataset
from ascjax.errors import UserError
from ascjax.evaluation import robustness as trials
from ascjax.evaluation.metrics import metrics_of
from ascjax.evaluation.paired import paired_difference
from ascjax.evaluation.report import write_report
from ascjax.evaluation.scores import Scores, save_scores, scores_of
from ascjax.inference.classifier import Classifier, load
from ascjax.store.copies import of_clips
from ascjax.system import files, outputs
from ascjax.system.progress import say
from ascjax.system.workers import refuse_or_skip


class AllSeenError(UserError):
    """Every clip that could be scored is one that a model has learned from."""


def score(
    classifier: Classifier,
    dataset: Dataset,
    holdout: str | None = None,
    skip_bad_files: bool = False,
) -> tuple[Scores, int]:
    """Scores the test split, or else every clip. Also counts the seen clips left out."""
    dataset.require_labels()
    clips = splits.given_split(dataset, holdout).assign(path=dataset.paths())
    if (clips["split"] == "test").any():
        clips = clips[clips["split"] == "test"]
    label_indices(clips, classifier.labels, classifier.task)  # This refuses unknown labels.
    sources, known = audio_clips(clips), classifier.provenance
    bad, identities, predictions = {}, [], []
    answers = classifier.answers(sources, 0, "Scoring", set(known.seen.tolist()))
    for source, (identity, result) in zip(sources, answers, strict=True):
        if isinstance(result, BadAudioError):
            bad[source] = result
            continue
        identities.append(identity)
        predictions.append(result and replace(result, embedding=result.embedding[:0].copy()))
    refuse_or_skip(bad, skip_bad_files)
    if not identities:
        raise UserError(f"None of the clips to score in {dataset.source} can be read.")
    clips = clips[[source not in bad for source in sources]]
    clips = clips.assign(fingerprint=[x.fingerprint for x in identities])
    seen = known.knows(clips, of_clips(x.codes for x in identities))
    if seen.all():
        raise AllSeenError(
            f"A model has trained on each of these {len(clips):,} clips or on its copy, so scoring "
            "them would not be a test. Use other recordings, or the --holdout that it was trained "
            "with. For cross-validation models, the out-of-fold results are in their workdir."
        )
    if seen.any():
        counts = f"{seen.sum():,} clips that a model trained on, or their copies"
        say(f"Left out {counts}; scoring {(~seen).sum():,}.")
    familiar = np.concatenate([known.seen, splits.location_fingerprints(clips[seen])])
    clips = splits.with_familiarity(clips[~seen].reset_index(drop=True), familiar)
    scores = scores_of(clips, list(itertools.compress(predictions, ~seen)))
    return replace(scores, trained_devices=known.devices), int(seen.sum())


def evaluate(
    model: files.PathLike | Sequence[files.PathLike] | Classifier,
    data: Data,
    output: files.PathLike | None = None,
    *,
    holdout: str | None = None,
    without: str | None = None,
    skip_bad_files: bool = False,
    robustness: bool = False,
    microphones: files.PathLike | None = None,
) -> dict[str, Any]:
    """Returns the metrics. With `output`, also writes them there, with predictions and a report.

    With `robustness`, the clips are also scored at other levels and bandwidths, as MP3s, and
    through simulated microphones. A folder of responses, as `microphones`, adds real ones.
    """
    folder = files.local_path(output) if output else None
    classifier = model if isinstance(model, Classifier) else load(model)
    classifier = Classifier(classifier.members, without) if without else classifier
    dataset = load_dataset(data)
    responses = read_responses(microphones, trials.RATE) if microphones else None
    if folder:
        outputs.claim_folder(folder, "an evaluation")
    scores, left_out = score(classifier, dataset, holdout, skip_bad_files)
    metrics = metrics_of(scores) | {"seen_clips_left_out": left_out}
    if robustness or microphones:
        metrics["robustness"] = trials.robustness(classifier, scores, responses)
    if folder:
        save_scores(scores, folder)
        alone = classifier.members[0] if len(classifier.members) == 1 else None
        write_report(folder, f"Evaluation on {dataset.name}", scores, metrics, model=alone)
        files.write_json(folder / "metrics.json", metrics)
    return metrics


def compare(
    first: Classifier,
    second: Classifier,
    data: Data,
    holdout: str | None = None,
    skip_bad_files: bool = False,
) -> dict[str, Any]:
    """The paired difference between two models, on the test clips that neither has seen."""
    dataset = load_dataset(data)
    sides = ([score(model, dataset, holdout, skip_bad_files)[0]] for model in (first, second))
    return paired_difference(*sides)
