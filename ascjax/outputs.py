"""The one rule for writing: a command may replace its own earlier output, and nothing else.

Commands ask before they do any work. A file is known by its content, and a folder by a marker.
"""

import csv
import mmap
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ascjax import files
from ascjax.errors import UserError, listing

# What an evaluation, a cross-validation or a study may write at the top of its folder.
_RESULTS = (
    "report.html metrics.json predictions.csv scores.npz crossval.md crossval.csv study.md "
    "study.csv study.png"
).split()
_DCASE = rb"\Afilename\tscene_label\t.*\n.*(?:\t(?:[01]\.\d+|[\d.]+e-\d+)){2}\n"
# Each command's output is told by a pattern that users' own files do not have.
_SIGNATURES = {
    "predict": rb'\A\[\n\{"filename": .*"probabilities": |' + _DCASE,
    "plot": rb"ascjax timeline",
    "compare": rb'\A\{\s+"clips": \d+,\s+"groups": ',
    "check": rb'\A\{\s+"clips": \d+,\s+"hours": ',
    "describe": rb'\A\{\s+"name": .*\s+"classes": \d+,\s+"parameters": ',
    "benchmark": rb'\A\{\s+"name": .*\s+"hardware": .*\s+"machine": ',
    "export": rb'(?s)\A.{4}ascjax|"segment_samples": "\d+"\}\0',
    # An entry whose authors have been filled in holds the user's work.
    "submit": rb"\Asubmission:\n(?:  .*\n){3}  authors: \[\]\n|" + _DCASE,
}


def claim_file(path: files.PathLike, command: str) -> None:
    """Refuses `path` unless it is new, empty, or an earlier output of `command`."""
    path = Path(path)
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not an ordinary file. Name a file to write.")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            is_own = re.search(_SIGNATURES[command], data) is not None
            if not (is_own or (command == "predict" and _is_prediction_table(data))):
                raise UserError(
                    f"{path} would be overwritten, and is not an earlier output of this command. "
                    "Name another file, or remove that one."
                )
    _require_writable(path.parent)


def _is_prediction_table(data: mmap.mmap) -> bool:
    """A manifest starts with the same columns, but has no column named after its row's label."""
    if not re.match(rb"filename,(start,end,)?label,(?!true_label,)[^\r\n]*\n.", data):
        return False
    lines = (data.readline().decode(errors="replace") for _ in range(2))
    header, row = (next(csv.reader([line.replace("\r", "")])) for line in lines)
    cells = dict(zip(header, row, strict=False))
    classes = header[header.index("label") + 1 :]
    chosen = cells.get("label", "?")
    names = [chosen] if chosen in classes else list(filter(None, chosen.split(";")))
    is_numeric = all(re.fullmatch(r"[\d.e-]+", cells.get(name, "")) for name in classes)
    return is_numeric and set(names) <= set(classes)


def claim_folder(folder: Path, job: str) -> None:
    """Marks `folder` as `job`'s, unless that would overwrite a run or anyone else's results."""
    owner = read_marker(folder / "job.json", "job")
    if (folder / "run.json").exists() or (folder / "model.json").exists():
        raise UserError(f"{folder} holds a run, which would be overwritten. Give another.")
    if owner is None:
        require_absent(folder, _RESULTS)
    elif owner != job and (folder / "report.html").exists():
        raise UserError(f"{folder} holds {owner}, which would be overwritten. Give another.")
    files.write_json(folder / "job.json", {"job": job})


def read_marker(path: Path, key: str) -> object:
    """The value in one of our marker files, or None if there is no such file."""
    if not path.exists():
        return None
    try:
        return files.read_json(path)[key]
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(
            f"{path} is damaged or is not ascjax's, and would be overwritten. Give another folder."
        ) from None


def require_absent(folder: Path, names: Iterable[str]) -> None:
    """For a folder that has no marker: whatever it holds under these names is someone else's."""
    if taken := [name for name in names if (folder / name).exists()]:
        raise UserError(
            f"{folder} holds {listing(taken)}, which ascjax did not write for this job and which "
            "would be overwritten. Give another folder."
        )


def _require_writable(folder: Path) -> None:
    existing = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise UserError(f"{existing} is not a folder that can be written to. Name another place.")
