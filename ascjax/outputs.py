"""The one rule for writing: a command may replace its own earlier output, and nothing else.

Commands ask before they do any work. A file is known by its content, and a folder by a marker.
"""

import contextlib
import csv
import hashlib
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
    "study.csv study.png suspects.csv"
).split()
_FLOAT = r"-?\d+\.\d+|-?[\d.]+e[+-]\d+"
_DCASE = rb"\Afilename\tscene_label\t.*\n.*(?:\t(?:[01]\.\d+|[\d.]+e-\d+)){2}\n"
# Each command's output is told by a pattern that users' own files do not have.
_SIGNATURES = {
    "predict": rb'\A\[\n\{"filename": .*"probabilities": |' + _DCASE,
    "report": rb"ascjax</title>",
    "plot": rb"ascjax timeline",
    "compare": rb'\A\{\s+"clips": \d+,\s+"groups": ',
    "check": rb'\A\{\s+"clips": \d+,\s+"hours": ',
    "describe": rb'\A\{\s+"name": .*\s+"classes": \d+,\s+"parameters": ',
    "benchmark": rb'\A\{\s+"name": .*\s+"hardware": .*\s+"machine": ',
    "export": rb'(?s)\A.{4}ascjax|"segment_samples": "\d+"\}\0',
    "submit": _DCASE,
}


def claim_file(path: files.PathLike, command: str) -> None:
    """Refuses `path` unless it is new, empty, or an earlier output of `command`."""
    path = Path(path)
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not an ordinary file. Name a file to write.")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if not _is_own(data, command):
                raise UserError(
                    f"{path} would be overwritten, and is not an earlier output of this command, "
                    "or is one that you may have corrected. Name another file, or remove that one."
                )
    _require_writable(path.parent)


def _is_prediction_table(data: mmap.mmap) -> bool:
    """A table with corrected labels, or with more columns, has become a user's manifest."""
    if not re.match(
        rb"filename,(start,end,)?label,(?!true_label,|confidence\r?\n)[^\r\n]*\n.", data
    ):
        return False
    lines = (line.decode(errors="replace").replace("\r", "") for line in iter(data.readline, b""))
    header = next(rows := csv.reader(lines))
    first = header.index("label") + 1
    columns = [name for name in header[first:] if not re.fullmatch(r"embedding_\d+", name)]
    is_ranked = columns[:2] == ["class_1", "probability_1"]

    def is_as_written(row: list[str]) -> bool:
        classes, values = columns, row[first:]
        if is_ranked:
            classes, values = values[: len(columns) : 2], values[1 : len(columns) : 2]
        if len(row) != len(header) or not all(re.fullmatch(_FLOAT, x) for x in values):
            return False
        ranked = sorted(zip(classes, map(float, values), strict=False), key=lambda x: -x[1])
        likely = ";".join(name for name, probability in ranked if probability > 0.5)
        if is_ranked and ranked[-1][1] > 0.5:  # The label also has classes that are not listed.
            return row[first - 1].startswith(likely)
        return row[first - 1] in ("", likely) or dict(ranked).get(row[first - 1]) == ranked[0][1]

    return all(map(is_as_written, rows))


def sealed(text: str) -> str:
    """`text` under a comment by which `claim_file` can tell that nobody has edited it."""
    return f"# Written by ascjax ({hashlib.sha256(text.encode()).hexdigest()[:16]})\n{text}"


def _is_own(data: mmap.mmap, command: str) -> bool:
    if re.search(_SIGNATURES[command], data):
        return True
    if command == "submit" and data[:1] == b"#":
        text = data[:].decode(errors="replace")
        return text == sealed(text.partition("\n")[2])
    return command == "predict" and _is_prediction_table(data)


def claim_folder(folder: Path, job: str) -> None:
    """Marks `folder` as `job`'s, unless that would overwrite a run or anyone else's results."""
    owner = read_marker(folder / "job.json", "job", str)
    if (folder / "run.json").exists() or (folder / "model.json").exists():
        raise UserError(f"{folder} holds a run, which would be overwritten. Give another.")
    if owner is None:
        require_absent(folder, _RESULTS)
    elif owner != job and (folder / "report.html").exists():
        raise UserError(f"{folder} holds {owner}, which would be overwritten. Give another.")
    claim_file(folder / "report.html", "report")
    files.write_json(folder / "job.json", {"job": job})


def read_marker[T](path: Path, key: str, kind: type[T]) -> T | None:
    """The value in one of our marker files, or None if there is no such file."""
    if not path.exists():
        return None
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if isinstance(value := files.read_json(path)[key], kind):
            return value
    raise UserError(
        f"{path} is damaged or is not ascjax's, and would be overwritten. Give another folder."
    )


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
