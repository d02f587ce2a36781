"""The one rule for writing: a command may replace its own earlier output, and nothing else.

Commands ask before they do any work. A folder is known by a marker, and a file by its content. A
table of labels is what users correct, so it is known by a digest in a hidden file beside it.
"""

import contextlib
import hashlib
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from ascjax.errors import UserError, listing
from ascjax.system import files
from ascjax.system.progress import say

# What an evaluation, a cross-validation or a study may write at the top of its folder.
_RESULTS = (
    "report.html report-clips metrics.json predictions.csv scores.npz crossval.md crossval.csv "
    "study.md study.csv study.png suspects.csv"
).split()
_DCASE = rb"\Afilename\tscene_label\t.*\n.*(?:\t(?:[01]\.\d+|[\d.]+e-\d+)){2}\n"
# Each command's output is told by a pattern that users' own files do not have.
_SIGNATURES = {
    "report": rb"ascjax</title>",
    "plot": rb"ascjax timeline",
    "compare": rb'\A\{\s+"clips": \d+,\s+"groups": ',
    "check": rb'\A\{\s+"clips": \d+,\s+"hours": ',
    "describe": rb'\A\{\s+"name": .*\s+"classes": \d+,\s+"parameters": ',
    "benchmark": rb'\A\{\s+"name": .*\s+"hardware": .*\s+"machine": ',
    "export": rb'(?s)\A.{4}ascjax|"segment_samples": "\d+"\}\0',
    "metadata": rb'(?s)\A\{\s+"labels": \[.*"segment_samples": \d+,?\s+("shapes"|\})',
    "submit": _DCASE,
}


def claim_file(path: files.PathLike, command: str) -> None:
    """Refuses `path` unless it is new, empty, or an earlier output of `command`."""
    if _has_content(path := Path(path)):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if not _is_own(data, command):
                raise _taken(path)
    _require_writable(path.parent)


def claim_table(path: Path, kind: str) -> None:
    """Refuses `path` unless it is new, empty, or a table of this kind that nobody has edited."""
    if _has_content(path) and not _is_as_written(path, kind):
        raise _taken(path)
    _require_writable(path.parent)


@contextlib.contextmanager
def replacing_table(path: Path, kind: str) -> Iterator[IO[str]]:
    """Writes a table and its digest. One that was corrected meanwhile moves aside, and is kept."""
    with files.replacing(path) as file:
        yield file
        if _has_content(path) and not _is_as_written(path, kind):
            kept = path.with_stem(f"{path.stem}-kept-{files.digest(path, 'sha256')[:6]}")
            say(f"{path} may hold your corrections, so it is kept as {path.replace(kept)}.")
    files.write(_digest_of(path), _seal(path, kind))


def _digest_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def _seal(path: Path, kind: str) -> bytes:
    return f"{files.digest(path, 'sha256')} {kind}\n".encode()


def _is_as_written(path: Path, kind: str) -> bool:
    return (record := _digest_of(path)).is_file() and record.read_bytes() == _seal(path, kind)


def _has_content(path: Path) -> bool:
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not an ordinary file. Name a file to write.")
    return path.exists() and path.stat().st_size > 0


def _taken(path: Path) -> UserError:
    return UserError(
        f"{path} would be overwritten, and is not an earlier output of this command, or is one "
        "that you may have corrected. Name another file, or remove that one."
    )


def sealed(text: str) -> str:
    """`text` under a comment by which `claim_file` can tell that nobody has edited it."""
    return f"# Written by ascjax ({hashlib.sha256(text.encode()).hexdigest()[:16]})\n{text}"


def _is_own(data: mmap.mmap, command: str) -> bool:
    if re.search(_SIGNATURES[command], data):
        return True
    if command == "submit" and data[:1] == b"#":
        text = data[:].decode(errors="replace")
        return text == sealed(text.partition("\n")[2])
    return False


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
