"""Ranks clips by how strongly a model that never learned from them doubts their labels."""

from pathlib import Path

import numpy as np
from jaxtyping import Float

from ascjax import files
from ascjax.data.dataset import identity_columns
from ascjax.evaluation.scores import Scores


def doubts(scores: Scores) -> Float[np.ndarray, " clips"]:
    """From 0 to 1. Over 0.5, the model prefers another label to the given one.

    A clip that is merely hard spreads its probability, and so stays near 0.5. A mislabelled one
    gives nearly all of it to a single other class.
    """
    values, is_given = scores.clip_probabilities, scores.targets > 0
    if scores.multi_label:
        return np.abs(values - is_given).max(axis=1)
    return (1 + (values * ~is_given).max(axis=1) - (values * is_given).max(axis=1)) / 2


def save_suspects(scores: Scores, path: Path) -> None:
    table = identity_columns(scores.clips).assign(
        label=scores.clips["label"], suggested=scores.predicted, doubt=doubts(scores).round(4)
    )
    table = table.sort_values("doubt", ascending=False, kind="stable")
    with files.replacing(path) as file:
        files.write_rows(file, [table.columns, *table.to_numpy()])
