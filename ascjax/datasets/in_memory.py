"""Data sets that are made in Python: a DataFrame that lists files, or arrays with their labels."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ascjax.audio.recording import InMemory
from ascjax.datasets.csv_text import column_names
from ascjax.datasets.dataset import Dataset
from ascjax.datasets.manifest import as_clips, listed_dataset
from ascjax.errors import UserError, listing

_NOT_ONE_HOT = "Give each clip its label or its list of labels, and not a row of zeros and ones."


def from_arrays(
    audio: Iterable[ArrayLike], labels: Sequence[Any], sample_rate: int, **columns: Sequence[Any]
) -> Dataset:
    """A data set of clips in memory, to give as the `data` of `train`, `evaluate` or `crossval`.

    Each clip is an array as `predict` takes it. A label is a name, a number or a list of either.
    `columns` are a manifest's other columns, such as `split`, `fold` or `recording`.
    """
    clips = [np.asarray(clip) for clip in audio]
    if not clips or clips[0].ndim == 0:
        raise UserError("from_arrays takes a list of clips, or an array with a row for each clip.")
    if getattr(labels, "ndim", 1) > 1:
        raise UserError(_NOT_ONE_HOT)
    given = {"label": list(labels)} | {name: list(values) for name, values in columns.items()}
    if wrong := [f"{name} has {len(x):,}" for name, x in given.items() if len(x) != len(clips)]:
        raise UserError(f"There are {len(clips):,} clips, but {listing(wrong)}.")
    # The names sort as the clips do, and keep the default split in place when clips are appended.
    names = [f"array {index:07}" for index in range(len(clips))]
    dataset = _listed(pd.DataFrame(given, dtype=object).assign(filename=names), "arrays")
    arrays = {name: InMemory(name, x, sample_rate) for name, x in zip(names, clips, strict=True)}
    return dataclasses.replace(dataset, clips=dataset.clips.reset_index(drop=True), arrays=arrays)


def from_frame(frame: pd.DataFrame) -> Dataset:
    """A DataFrame with a manifest's columns. Its paths start from the working folder."""
    if "filename" not in column_names(list(map(str, frame.columns))):
        frame = frame.reset_index(allow_duplicates=True)  # The names may be its index.
    return _listed(frame, "DataFrame")


def _listed(frame: pd.DataFrame, name: str) -> Dataset:
    header = column_names(list(map(str, frame.columns)))
    if "filename" not in header or frame.empty:
        raise UserError(f"The {name} needs a 'filename' column, and a row for each clip.")
    if repeated := {column for column in header if header.count(column) > 1}:
        raise UserError(f"The {name} has more than one column named {listing(repeated)}.")
    texts = {column: list(map(_text, frame.iloc[:, i])) for i, column in enumerate(header)}
    if "label" in header and _is_one_hot(frame.iloc[:, header.index("label")]):
        raise UserError(_NOT_ONE_HOT)
    clips = as_clips(Path(name), pd.DataFrame(texts, dtype=object))
    return dataclasses.replace(listed_dataset(Path(name), clips), root=Path.cwd())


def _is_one_hot(labels: pd.Series) -> bool:
    """Whether every label is a row of one length, whose numbers lie from 0 to 1."""
    if not all(np.ndim(label) == 1 for label in labels) or len(set(map(len, labels))) > 1:
        return False
    rows = np.array(labels.tolist())
    return rows.shape[1] > 1 and rows.dtype.kind in "biuf" and 0 <= rows.min() <= rows.max() <= 1


def _text(value: Any) -> str:
    """A cell as a manifest would hold it."""
    if isinstance(value, list | tuple | set | np.ndarray):
        return ";".join(sorted(map(_text, value)))
    if pd.isna(value):
        return ""
    if isinstance(value, pd.Timedelta):
        return str(value.total_seconds())
    # One missing value turns a column of whole numbers into floats.
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return str(int(value) if is_whole else value).strip()
