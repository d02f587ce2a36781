"""Accuracy, log loss and mean average precision, overall and by class, device and city."""

from typing import Any

import numpy as np
from jaxtyping import Float

from ascjax.evaluation.scores import Scores

Matrix = Float[np.ndarray, "n classes"]

_SMALLEST = 1e-15


def losses(probabilities: Matrix, targets: Matrix, multi_label: bool) -> Float[np.ndarray, " n"]:
    """Each row's log loss: cross-entropy, or its mean over classes for multi-label targets."""
    if multi_label:
        of_truth = np.where(targets > 0, probabilities, 1 - probabilities)
        return -np.log(np.maximum(of_truth, _SMALLEST)).mean(axis=1)
    return -np.log(np.maximum((probabilities * targets).sum(axis=1), _SMALLEST))


def hits(probabilities: Matrix, targets: Matrix) -> Float[np.ndarray, " n"]:
    """1 where the most likely class is a true one."""
    return targets[np.arange(len(targets)), probabilities.argmax(axis=1)].astype(float)


def summarize(probabilities: Matrix, targets: Matrix, multi_label: bool) -> dict[str, float]:
    """Macro averages cover the classes that are present."""
    right, present = hits(probabilities, targets), targets.any(axis=0)
    summary = {
        "count": len(targets),
        "accuracy": float(right.mean()),
        "macro_accuracy": float(np.mean((right @ targets)[present] / targets.sum(axis=0)[present])),
        "log_loss": float(losses(probabilities, targets, multi_label).mean()),
    }
    if multi_label:
        from sklearn.metrics import average_precision_score  # a second to import

        columns = np.flatnonzero(present)
        precisions = [average_precision_score(targets[:, c], probabilities[:, c]) for c in columns]
        summary["mean_average_precision"] = float(np.mean(precisions))
    return summary


def overall(scores: Scores) -> dict[str, Any]:
    targets = scores.targets
    return {
        "segment": summarize(
            scores.segment_probabilities, targets[scores.owners], scores.multi_label
        ),
        "clip": summarize(scores.clip_probabilities, targets, scores.multi_label),
    }


def calibration_error(scores: Scores) -> float:
    """The expected gap between a clip's top probability and its accuracy, in ten equal bins."""
    confidence = scores.clip_probabilities.max(axis=1)
    gaps = hits(scores.clip_probabilities, scores.targets) - confidence
    bins = np.minimum(10 * confidence, 9).astype(int)
    return float(np.abs(np.bincount(bins, gaps)).sum() / len(gaps))


def untested_classes(scores: Scores) -> list[str]:
    """The model's classes that no scored clip has, and that no score therefore covers."""
    return [scores.labels[index] for index in np.flatnonzero(~scores.targets.any(axis=0))]


def metrics_of(scores: Scores) -> dict[str, Any]:
    """The `segment` and `clip` blocks, then the same pair for each class, device and city."""
    clips, groups = scores.clips, {}
    if not scores.multi_label:
        groups["by_class"] = clips["label"].to_numpy()
    for column in ("device", "city"):
        if column in clips:
            groups[f"by_{column}"] = clips[column].to_numpy()
    if "device" in clips and scores.trained_devices:
        seen = clips["device"].isin(scores.trained_devices)
        groups["by_device_seen"] = np.where(seen, "seen", "unseen")
    familiar = int(clips["familiar"].sum()) if "familiar" in clips else 0
    no_answer = float((clips["reason"].fillna("") != "").mean()) if "reason" in clips else 0.0
    return (
        overall(scores)
        | {"clip_calibration_error": calibration_error(scores), "no_answer": no_answer}
        | {"clips_from_training_locations": familiar, "untested_classes": untested_classes(scores)}
        | {
            name: {
                str(key): overall(scores.subset(keys == key)) for key in sorted(set(keys) - {""})
            }
            for name, keys in groups.items()
        }
    )
