"""A model's probabilities for a set of clips: what every metric and report is made from."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from ascjax.datasets.coverage import window_labels
from ascjax.datasets.dataset import identity_columns, label_indices, one_hot
from ascjax.inference.prediction import Prediction
from ascjax.system import files, outputs
from ascjax.tasks import MULTI_LABEL, SINGLE_LABEL, Task


@dataclass(frozen=True)
class Scores:
    """`clips` has the data set's columns and `path`. `owners` gives each segment's clip."""

    clips: pd.DataFrame
    labels: tuple[str, ...]
    clip_probabilities: Float[np.ndarray, "clips classes"]
    segment_probabilities: Float[np.ndarray, "segments classes"]
    segment_targets: Bool[np.ndarray, "segments classes"]
    owners: Int[np.ndarray, " segments"]
    task: Task = SINGLE_LABEL
    trained_devices: tuple[str, ...] = ()

    @property
    def targets(self) -> Float[np.ndarray, "clips classes"]:
        """A multi-label clip also has the labels of the spans that overlap it."""
        if not self.task.is_exclusive:
            firsts = np.flatnonzero(np.diff(self.owners, prepend=-1))
            return np.maximum.reduceat(self.segment_targets, firsts).astype(np.float32)
        return _own_targets(self.clips, self.labels, self.task)

    @property
    def predicted(self) -> list[str]:
        return [self.task.label(x, self.labels) for x in self.clip_probabilities]

    @property
    def doubts(self) -> Float[np.ndarray, " clips"]:
        return self.task.doubts(self.clip_probabilities, self.targets)

    def subset(self, keep: np.ndarray) -> "Scores":
        """The clips where the boolean `keep` is true."""
        segments = keep[self.owners]
        return replace(
            self,
            clips=self.clips[keep].reset_index(drop=True),
            clip_probabilities=self.clip_probabilities[keep],
            segment_probabilities=self.segment_probabilities[segments],
            segment_targets=self.segment_targets[segments],
            owners=(np.cumsum(keep) - 1)[self.owners[segments]],
        )


def _own_targets(clips: pd.DataFrame, labels: Sequence[str], task: Task) -> np.ndarray:
    return one_hot(label_indices(clips, labels, task), len(labels))


def scores_of(clips: pd.DataFrame, predictions: Sequence[Prediction]) -> Scores:
    """The clips gain the column `reason`, which says why the model has no answer, or is empty."""
    labels, task = predictions[0].labels, predictions[0].task
    timelines = [(x.timeline, x.timeline.non_silent) for x in predictions]
    owners = np.repeat(np.arange(len(clips)), [counted.sum() for _, counted in timelines])
    spans = np.concatenate([x.spans[counted] for x, counted in timelines])
    truth = window_labels(clips, labels, task, owners, spans)
    return Scores(
        clips=clips.assign(reason=[x.reason or "" for x in predictions]),
        labels=labels,
        clip_probabilities=np.stack([x.probabilities for x in predictions]),
        segment_probabilities=np.concatenate(
            [x.probabilities[counted] for x, counted in timelines]
        ),
        segment_targets=one_hot(truth, len(labels)) > 0,
        owners=owners,
        task=task,
    )


def concatenate(parts: Sequence[Scores]) -> Scores:
    """Joins the scores of disjoint clips under the same labels, such as the folds of one set."""
    firsts = np.cumsum([0] + [len(part.clips) for part in parts[:-1]])
    return replace(
        parts[0],
        clips=pd.concat([part.clips for part in parts], ignore_index=True),
        clip_probabilities=np.concatenate([part.clip_probabilities for part in parts]),
        segment_probabilities=np.concatenate([part.segment_probabilities for part in parts]),
        segment_targets=np.concatenate([part.segment_targets for part in parts]),
        owners=np.concatenate([p.owners + first for p, first in zip(parts, firsts, strict=True)]),
        trained_devices=(),
    )


def save_scores(scores: Scores, folder: Path) -> None:
    """Writes `predictions.csv` for people, and `scores.npz` with every segment for programs."""
    table = identity_columns(scores.clips)
    table = table.assign(label=scores.predicted, true_label=scores.clips["label"])
    rows = zip(table.to_numpy(), scores.clip_probabilities.tolist(), strict=True)
    with outputs.replacing_table(folder / "predictions.csv", "scores") as file:
        files.write_rows(file, [[*table.columns, *scores.labels]])
        files.write_rows(file, ([*names, *values] for names, values in rows))
    clips = json.dumps(scores.clips.to_dict("split"), default=str)  # An array gives its name.
    with files.replacing(folder / "scores.npz", "wb") as file:
        np.savez_compressed(
            file,
            clips=np.frombuffer(clips.encode(), np.uint8),
            **{
                name: value for name, value in vars(scores).items() if name not in ("clips", "task")
            },
            multi_label=not scores.task.is_exclusive,
        )


def load_scores(folder: Path) -> Scores:
    with np.load(folder / "scores.npz") as saved:
        table = json.loads(saved["clips"].tobytes())
        clips = pd.DataFrame(table["data"], columns=table["columns"])
        labels = tuple(saved["labels"].tolist())
        task = MULTI_LABEL if saved["multi_label"] else SINGLE_LABEL
        # Before format 4, a segment had the labels of its own clip alone.
        own = _own_targets(clips, labels, task)[saved["owners"]] > 0
        return Scores(
            clips=clips,
            labels=labels,
            clip_probabilities=saved["clip_probabilities"],
            segment_probabilities=saved["segment_probabilities"],
            segment_targets=saved.get("segment_targets", own),
            owners=saved["owners"],
            task=task,
            trained_devices=tuple(saved["trained_devices"].tolist()),
        )
