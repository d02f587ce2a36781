"""A model's probabilities for a set of clips: what every metric and report is made from."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from ascjax import files
from ascjax.data.dataset import identity_columns, label_indices, one_hot
from ascjax.inference.prediction import Prediction, label_of


@dataclass(frozen=True)
class Scores:
    """`clips` has the data set's columns and `path`. `owners` gives each segment's clip."""

    clips: pd.DataFrame
    labels: tuple[str, ...]
    clip_probabilities: Float[np.ndarray, "clips classes"]
    segment_probabilities: Float[np.ndarray, "segments classes"]
    owners: Int[np.ndarray, " segments"]
    multi_label: bool = False
    trained_devices: tuple[str, ...] = ()

    @property
    def targets(self) -> Float[np.ndarray, "clips classes"]:
        return one_hot(label_indices(self.clips, self.labels, self.multi_label), len(self.labels))

    @property
    def predicted(self) -> list[str]:
        return [label_of(x, self.labels, self.multi_label) or "" for x in self.clip_probabilities]

    def subset(self, keep: np.ndarray) -> "Scores":
        """The clips where the boolean `keep` is true."""
        segments = keep[self.owners]
        return replace(
            self,
            clips=self.clips[keep].reset_index(drop=True),
            clip_probabilities=self.clip_probabilities[keep],
            segment_probabilities=self.segment_probabilities[segments],
            owners=(np.cumsum(keep) - 1)[self.owners[segments]],
        )


def scores_of(clips: pd.DataFrame, predictions: Sequence[Prediction]) -> Scores:
    """The clips gain the column `reason`, which says why the model has no answer, or is empty."""
    by_segment = [x.timeline.probabilities[x.timeline.votes] for x in predictions]
    return Scores(
        clips=clips.assign(reason=[x.reason or "" for x in predictions]),
        labels=predictions[0].labels,
        clip_probabilities=np.stack([x.probabilities for x in predictions]),
        segment_probabilities=np.concatenate(by_segment),
        owners=np.repeat(np.arange(len(clips)), list(map(len, by_segment))),
        multi_label=predictions[0].multi_label,
    )


def concatenate(parts: Sequence[Scores]) -> Scores:
    """Joins the scores of disjoint clips under the same labels, such as the folds of one set."""
    firsts = np.cumsum([0] + [len(part.clips) for part in parts[:-1]])
    return replace(
        parts[0],
        clips=pd.concat([part.clips for part in parts], ignore_index=True),
        clip_probabilities=np.concatenate([part.clip_probabilities for part in parts]),
        segment_probabilities=np.concatenate([part.segment_probabilities for part in parts]),
        owners=np.concatenate([p.owners + first for p, first in zip(parts, firsts, strict=True)]),
        trained_devices=(),
    )


def save_scores(scores: Scores, folder: Path) -> None:
    """Writes `predictions.csv` for people, and `scores.npz` with every segment for programs."""
    table = identity_columns(scores.clips)
    table = table.assign(label=scores.predicted, true_label=scores.clips["label"])
    rows = zip(table.to_numpy(), scores.clip_probabilities.tolist(), strict=True)
    with files.replacing(folder / "predictions.csv") as file:
        files.write_rows(file, [[*table.columns, *scores.labels]])
        files.write_rows(file, ([*names, *values] for names, values in rows))
    clips = json.dumps(scores.clips.to_dict("split"), default=str)  # An array gives its name.
    with files.replacing(folder / "scores.npz", "wb") as file:
        np.savez_compressed(
            file,
            clips=np.frombuffer(clips.encode(), np.uint8),
            **{name: value for name, value in vars(scores).items() if name != "clips"},
        )


def load_scores(folder: Path) -> Scores:
    with np.load(folder / "scores.npz") as saved:
        table = json.loads(saved["clips"].tobytes())
        return Scores(
            clips=pd.DataFrame(table["data"], columns=table["columns"]),
            labels=tuple(saved["labels"].tolist()),
            clip_probabilities=saved["clip_probabilities"],
            segment_probabilities=saved["segment_probabilities"],
            owners=saved["owners"],
            multi_label=bool(saved["multi_label"]),
            trained_devices=tuple(saved["trained_devices"].tolist()),
        )
