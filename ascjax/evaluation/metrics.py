"""Accuracy, log loss and mean average precision, overall and by class, device and city."""

from typing import Any

import numpy as np
from jaxtyping import Float

from ascjax.datasets.splits import group_ids
from ascjax.evaluation.scores import Scores
from ascjax.evaluation.tables import MIN_GROUPS
from ascjax.tasks import Matrix, Task

_RESAMPLES = 4000


def hits(probabilities: Matrix, targets: Matrix) -> Float[np.ndarray, " n"]:
    """1 where the most likely class is a true one."""
    return targets[np.arange(len(targets)), probabilities.argmax(axis=1)].astype(float)


def summarize(probabilities: Matrix, targets: Matrix, task: Task) -> dict[str, float]:
    """Macro averages cover the classes that are present."""
    right, present = hits(probabilities, targets), targets.any(axis=0)
    summary = {
        "count": len(targets),
        "accuracy": float(right.mean()),
        "macro_accuracy": float(np.mean((right @ targets)[present] / targets.sum(axis=0)[present])),
        "log_loss": float(task.log_losses(probabilities, targets).mean()),
    }
    return summary | task.extra_metrics(probabilities, targets)


def _rows(scores: Scores, level: str) -> tuple[Matrix, Matrix]:
    """The probabilities and the targets of each "segment", or of each "clip"."""
    if level == "segment":
        return scores.segment_probabilities, scores.segment_targets.astype(np.float32)
    return scores.clip_probabilities, scores.targets


def overall(scores: Scores) -> dict[str, Any]:
    return {x: summarize(*_rows(scores, x), scores.task) for x in ("segment", "clip")}


def calibration_error(scores: Scores) -> float:
    """The expected gap between a clip's top probability and its accuracy, in ten equal bins."""
    confidence = scores.clip_probabilities.max(axis=1)
    gaps = hits(scores.clip_probabilities, scores.targets) - confidence
    bins = np.minimum(10 * confidence, 9).astype(int)
    return float(np.abs(np.bincount(bins, gaps)).sum() / len(gaps))


def class_scores(scores: Scores) -> dict[str, dict[str, float]]:
    """Precision, recall and F1 over clips, for each class that is present or predicted."""
    given, targets = scores.task.decisions(scores.clip_probabilities), scores.targets > 0
    right, predicted, present = (given & targets).sum(0), given.sum(0), targets.sum(0)
    return {
        scores.labels[index]: {
            "count": int(present[index]),
            "precision": float(right[index] / max(predicted[index], 1)),
            "recall": float(right[index] / max(present[index], 1)),
            "f1": float(2 * right[index] / (predicted[index] + present[index])),
        }
        for index in np.flatnonzero(predicted + present)
    }


def resampled(scores: Scores, level: str, groups: np.ndarray) -> Float[np.ndarray, "2 resamples"]:
    """Accuracy and log loss on the clips as they are, and then on bootstrap draws of their groups.

    The draws are the same for any scores with as many groups, so that two models can be paired.
    """
    owners = scores.owners if level == "segment" else np.arange(len(scores.clips))
    probabilities, targets = _rows(scores, level)
    values = hits(probabilities, targets), scores.task.log_losses(probabilities, targets)
    sums = np.array([np.bincount(groups[owners], x) for x in (*values, np.ones(len(owners)))])
    rng, count = np.random.default_rng(0), sums.shape[1]
    draws = (rng.multinomial(count, np.full(count, 1 / count)) for _ in range(_RESAMPLES))
    totals = np.array([sums.sum(axis=1), *(sums @ weights for weights in draws)]).T
    return totals[:2] / totals[2]


def intervals(scores: Scores) -> dict[str, dict[str, list[float]]] | None:
    """95 % intervals over the choice of test recordings. There are none if those are too few."""
    groups = group_ids(scores.clips)
    if groups.max() + 1 < MIN_GROUPS:
        return None
    found = {}
    for level in ("segment", "clip"):
        ends = np.quantile(resampled(scores, level, groups)[:, 1:], [0.025, 0.975], axis=1)
        # Resampling cannot show mistakes that the test happens to lack. This is their exact bound.
        surest = 0.025 ** (1 / (groups.max() + 1))
        ends[:, 0] = min(ends[0, 0], surest), max(ends[1, 0], 1 - surest)
        found[level] = dict(zip(("accuracy", "log_loss"), ends.T.tolist(), strict=True))
    return found


def untested_classes(scores: Scores) -> list[str]:
    """The model's classes that no scored clip has, and that no score therefore covers."""
    return [scores.labels[index] for index in np.flatnonzero(~scores.targets.any(axis=0))]


def metrics_of(scores: Scores) -> dict[str, Any]:
    """The `segment` and `clip` blocks, then the same pair for each class, device and city."""
    clips, groups = scores.clips, {}
    if scores.task.is_exclusive:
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
        | {"intervals": intervals(scores), "class_scores": class_scores(scores)}
        | {"clip_calibration_error": calibration_error(scores), "no_answer": no_answer}
        | {"clips_from_training_locations": familiar, "untested_classes": untested_classes(scores)}
        | {
            name: {
                str(key): overall(scores.subset(keys == key)) for key in sorted(set(keys) - {""})
            }
            for name, keys in groups.items()
        }
    )
