"""AudioSet's own lists, over a folder of whichever clips were downloaded."""

import csv
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from ascjax.audio.decoding import find_files
from ascjax.datasets.dataset import Dataset
from ascjax.errors import UserError
from ascjax.system.progress import say
from ascjax.tasks import MULTI_LABEL

_ID_LENGTH = 11


def read(folder: Path) -> Dataset | None:
    """Matches files named `ID...` or `YID...` with the rows of `*_segments.csv`."""
    index, lists = folder / "class_labels_indices.csv", sorted(folder.glob("*_segments.csv"))
    if not (index.is_file() and lists):
        return None
    classes = {mid: name for _, mid, name in _rows(index, 3)}
    exact, prefixed = {}, {}
    for path in find_files(folder):
        name = path.rpartition("/")[2]
        exact[name[:_ID_LENGTH]] = path
        if name.startswith("Y"):
            prefixed[name[1 : 1 + _ID_LENGTH]] = path
    found, missing = {}, 0
    for listed in lists:
        split = "test" if listed.name.startswith("eval") else "train"
        for video, _, _, mids in _rows(listed, 4):
            if not (file := exact.get(video) or prefixed.get(video)):
                missing += 1
                continue
            try:
                found[file] = (file, "|".join(classes[mid] for mid in mids.split(",")), split)
            except KeyError as error:
                raise UserError(f"{listed} uses the class {error}, which {index} lacks.") from None
    if not found:
        raise UserError(f"{folder} has none of AudioSet's clips. Name each after its YouTube ID.")
    say(f"AudioSet: found {len(found):,} clips; {missing:,} listed ones are missing and left out.")
    clips = pd.DataFrame(found.values(), columns=["filename", "label", "split"], dtype=object)
    return Dataset(folder, folder, clips, MULTI_LABEL)


def _rows(path: Path, width: int) -> Iterator[list[str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        for number, row in enumerate(csv.reader(file, skipinitialspace=True), start=1):
            if not any(row) or row[0].startswith("#"):
                continue
            if len(row) != width:
                raise UserError(f"{path}, line {number}, is not as AudioSet publishes it.")
            yield row
