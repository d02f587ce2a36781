"""Writing results so that a reader never meets half a file, and where the cache lives."""

import contextlib
import csv
import errno
import hashlib
import json
import math
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import platformdirs

PathLike = str | os.PathLike[str]

# File names that are not UTF-8 are written back as the bytes that they were.
_TEXT = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""}
_SPARE_BYTES = 2**20


def cache_root(cache_dir: PathLike | None = None) -> Path:
    """The folder for decoded audio and compiled programs."""
    chosen = cache_dir or os.environ.get("ASCJAX_CACHE_DIR")
    return Path(chosen or platformdirs.user_cache_dir("ascjax")).expanduser().absolute()


@contextlib.contextmanager
def replacing(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """Opens a file that takes the place of `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    text: dict[str, Any] = {} if "b" in mode else _TEXT
    try:
        with partial.open(mode, **text) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, content: str | bytes) -> None:
    with replacing(path, "w" if isinstance(content, str) else "wb") as file:
        file.write(content)


def write_json(path: Path, value: Any) -> None:
    write(path, json.dumps(value, indent=2) + "\n")


def digest(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_rows(
    file: IO[str], rows: Iterable[Sequence[Any]], delimiter: str = ",", for_programs: bool = False
) -> None:
    """Writes CSV rows in which no text can act as a spreadsheet formula.

    A program needs names such as -0abc.wav as they are. So `for_programs`, text is marked only if
    it could call a function or reach outside its sheet.
    """

    def cell(value: Any) -> Any:
        if isinstance(value, float) and math.isnan(value):
            return ""
        if not (isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))):
            return value
        is_number = value[1:].replace(".", "", 1).isdigit()
        is_inert = for_programs and set(value).isdisjoint("=(|!")
        return value if is_number or is_inert else "'" + value

    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(map(cell, x) for x in rows)


def require_space(folder: Path, size: float) -> None:
    """Fails as a write would, for writers whose own failures come from background threads."""
    if shutil.disk_usage(folder).free < size + _SPARE_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
