"""A data set: a table of clips, with what their file names say about them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Int

from ascjax.errors import UserError, listing

_CITIES = (
    "amsterdam|barcelona|helsinki|lisbon|london|lyon|madrid|milan|paris|prague|stockholm|vienna"
)
# File names that carry metadata. A pattern counts only if it is common in the set.
_COMMON = 0.1
_NAME_PATTERNS = (
    # TAU: scene-city-location-segment[-second]-device, or with a known city and no device.
    r"[a-z_]+-(?P<location>(?P<city>[a-z_]+)-\d+)-\d+(?:-\d)?-(?P<device>[a-z]\d*)",
    rf"[a-z_]+-(?P<location>(?P<city>{_CITIES})-\d+)-\d+(?:-\d)?",
    r"(?P<recording>[ab]\d{3})_\d+_\d+",  # TUT 2016 and 2017
    r"(?P<fold>[1-5])-(?P<recording>\d+)-[a-z](?:-\d+)?",  # ESC
    r"(?P<recording>\d+)-\d-\d+-\d+",  # UrbanSound8K
)


@dataclass(frozen=True)
class Dataset:
    """Clips sorted by name. Every column is text; `filename` is relative to `root`.

    `label` is empty for unlabelled clips. `split`, where there is one, is train, validation, test
    or unused. `test_fold` is the official fold to test on when the user names none.
    """

    source: Path
    root: Path
    clips: pd.DataFrame
    multi_label: bool = False
    test_fold: str | None = None

    @property
    def name(self) -> str:
        return self.source.stem if self.source.is_file() else self.source.name

    def paths(self, clips: pd.DataFrame | None = None) -> list[str]:
        names = (self.clips if clips is None else clips)["filename"]
        return [_on_disk(name if _is_absolute(name) else f"{self.root}/{name}") for name in names]

    def require_labels(self) -> None:
        if (self.clips["label"] == "").all():
            raise UserError(
                f"{self.source} has no labels. Put each class's clips in a folder of its own, or "
                "list them in a CSV file with the header: filename,label. To classify "
                "unlabelled audio, use `ascjax predict`."
            )


def _is_absolute(name: str) -> bool:
    return name.startswith("/") or name[1:3] == ":/"


def _on_disk(path: str) -> str:
    """Accents have two encodings, and a list need not use the one that the file's name does."""
    if path.isascii() or Path(path).exists():
        return path
    spellings = unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)
    return next((spelling for spelling in spellings if Path(spelling).exists()), path)


def with_name_metadata(clips: pd.DataFrame) -> pd.DataFrame:
    """Adds the city, location, device, recording or fold, where names give them and lists don't."""
    sample = clips["filename"].iloc[:: 1 + len(clips) // 1000]
    for pattern in _NAME_PATTERNS:
        fits = re.compile(rf"^(?:.*/)?{pattern}\.\w+$", re.IGNORECASE)
        if np.mean([bool(fits.match(name)) for name in sample]) >= _COMMON:
            found = clips["filename"].str.extract(fits).fillna("").map(str.lower)
            listed = clips.reindex(columns=found.columns, fill_value="")
            clips = clips.assign(**listed.where(listed != "", found))
    return clips


def split_labels(text: str, multi_label: bool) -> list[str]:
    if not multi_label:
        return [text]
    return [label for part in re.split("[|;]", text) if (label := part.strip())]


def label_names(clips: pd.DataFrame, multi_label: bool) -> tuple[str, ...]:
    """The sorted labels. Two that differ only in case are refused as a likely slip."""
    names = sorted({x for text in clips["label"].unique() for x in split_labels(text, multi_label)})
    folded = pd.Series(names, dtype=object).str.casefold()
    if clashes := [repr(names[i]) for i in np.flatnonzero(folded.duplicated(keep=False))]:
        raise UserError(
            f"The labels {listing(clashes)} differ only in letter case. Spell each class one way."
        )
    return tuple(names)


def label_indices(
    clips: pd.DataFrame, labels: Sequence[str], multi_label: bool
) -> Int[np.ndarray, "clips most"]:
    """Each clip's labels as positions in `labels`, matched by name and padded with -1."""
    codes, texts = pd.factorize(clips["label"])
    named = [split_labels(text, multi_label) for text in texts]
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
    targets = np.zeros((*indices.shape[:-1], classes + 1), np.float32)  # the last takes the -1s
    np.put_along_axis(targets, indices, 1, axis=-1)
    return targets[..., :classes]
