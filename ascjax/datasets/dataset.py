"""A data set: a table of clips and their labels."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Int

from ascjax.audio.clips import Clip
from ascjax.audio.recording import InMemory
from ascjax.datasets.times import SPAN
from ascjax.errors import UserError, listing
from ascjax.tasks import SINGLE_LABEL, Task


@dataclass(frozen=True)
class Dataset:
    """Clips sorted by name. Every column is text; `filename` is relative to `root`.

    `label` is empty for unlabelled clips. `split`, where there is one, is train, validation, test
    or unused. `test_fold` is the official fold to test on when the user names none. `arrays` has
    the audio by name, for a data set that is in memory.
    """

    source: Path
    root: Path
    clips: pd.DataFrame
    task: Task = SINGLE_LABEL
    test_fold: str | None = None
    arrays: Mapping[str, InMemory] | None = None

    @property
    def name(self) -> str:
        return self.source.stem if self.source.is_file() else self.source.name

    def paths(self) -> list[str | InMemory]:
        names = self.clips["filename"]
        if self.arrays:
            return [self.arrays[name] for name in names]
        return [_on_disk(name if is_absolute(name) else f"{self.root}/{name}") for name in names]

    def require_labels(self) -> None:
        if (self.clips["label"] == "").all():
            raise UserError(
                f"{self.source} has no labels. Put each class's clips in a folder of its own, or "
                "list them in a CSV file with the header: filename,label. To classify "
                "unlabelled audio, use `ascjax predict`."
            )


def is_absolute(name: str) -> bool:
    return name.startswith("/") or name[1:3] == ":/"


def _on_disk(path: str) -> str:
    """Accents have two encodings, and a list need not use the one that the file's name does."""
    if path.isascii() or Path(path).exists():
        return path
    spellings = unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)
    return next((spelling for spelling in spellings if Path(spelling).exists()), path)


def clip_names(clips: pd.DataFrame) -> list[str]:
    """What tells each clip from the others: its file's name, and its span if it has one."""
    return list(map(str, audio_clips(clips, "filename")))


def audio_clips(clips: pd.DataFrame, column: str = "path") -> list[Clip]:
    """What to read for each row of a table."""
    if SPAN[0] not in clips:
        return list(map(Clip, clips[column]))
    rows = clips[[column, *SPAN]].itertuples(index=False)
    return [
        Clip(name, float(start), float(end)) if end else Clip(name) for name, start, end in rows
    ]


def identity_columns(clips: pd.DataFrame) -> pd.DataFrame:
    """The columns that name each clip in a file of results, as a manifest would."""
    columns = clips[["filename", *(name for name in SPAN if name in clips)]]
    return columns.rename(columns=dict(zip(SPAN, ("start", "end"), strict=True)))


def label_names(clips: pd.DataFrame, task: Task) -> tuple[str, ...]:
    """The sorted labels. Two that differ only in case are refused as a likely slip."""
    names = sorted({x for text in clips["label"].unique() for x in task.names_in(text)})
    folded = pd.Series(names, dtype=object).str.casefold()
    if clashes := [repr(names[i]) for i in np.flatnonzero(folded.duplicated(keep=False))]:
        raise UserError(
            f"The labels {listing(clashes)} differ only in letter case. Spell each class one way."
        )
    return tuple(names)


def label_indices(
    clips: pd.DataFrame, labels: Sequence[str], task: Task
) -> Int[np.ndarray, "clips most"]:
    """Each clip's labels as positions in `labels`, matched by name and padded with -1."""
    codes, texts = pd.factorize(clips["label"])
    named = [task.names_in(text) for text in texts]
    positions = {label: position for position, label in enumerate(labels)}
    if unknown := sorted({label for names in named for label in names} - set(positions)):
        raise UserError(
            f"The model has no training clips labelled {listing(map(repr, unknown))}. Its labels "
            f"are {listing(map(repr, labels))}. Rename those labels, or leave their clips out."
        )
    table = np.full((len(named), max(map(len, named), default=1)), -1, np.int32)
    for row, names in enumerate(named):
        table[row, : len(names)] = [positions[name] for name in names]
    return table[codes]


def one_hot(indices: Int[np.ndarray, "*shape most"], classes: int) -> np.ndarray:
    targets = np.zeros((*indices.shape[:-1], classes + 1), np.float32)  # The last takes the -1s.
    np.put_along_axis(targets, indices, 1, axis=-1)
    return targets[..., :classes]
