"""Writing results so that a reader never meets half a file, and where the cache lives."""

import contextlib
import csv
import errno
import hashlib
import json
import math
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import platformdirs

from ascjax.errors import UserError

PathLike = str | os.PathLike[str]

# File names that are not UTF-8 are written back as the bytes that they were.
_TEXT = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""}
_SPARE_BYTES = 2**20
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def local_path(given: PathLike) -> Path:
    """Refuses an address such as gs://bucket/run, which would become a local folder named `gs:`."""
    path = Path(given).expanduser()
    if re.match(r"[a-z][a-z\d+.-]+:/", path.as_posix(), re.IGNORECASE):
        raise UserError(
            f"{given} is an address, and ascjax writes only to a file system. Give a local folder, "
            "or one where the bucket is mounted."
        )
    return path


def cache_root(cache_dir: PathLike | None = None) -> Path:
    """The folder for decoded audio and compiled programs."""
    chosen = cache_dir or os.environ.get("ASCJAX_CACHE_DIR")
    return local_path(chosen or platformdirs.user_cache_dir("ascjax")).absolute()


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
    """Writes CSV rows in which no text can act as a spreadsheet formula."""

    def cell(value: Any) -> Any:
        if isinstance(value, float) and math.isnan(value):
            return ""
        return marked(value, for_programs) if isinstance(value, str) else value

    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(map(cell, x) for x in rows)


def marked(text: str, for_programs: bool = False) -> str:
    """Puts an apostrophe before text that a spreadsheet would run, or that looks marked already.

    A program needs names such as -0abc.wav as they are. So `for_programs`, text is marked only if
    it could call a function or reach outside its sheet.
    """
    if not text.lstrip("'").startswith(_FORMULA_STARTS):
        return text
    is_number = text[1:].replace(".", "", 1).isdigit()
    is_inert = for_programs and text[0] != "'" and set(text).isdisjoint("=(|!")
    return text if is_number or is_inert else "'" + text


def unmarked(text: str) -> str:
    return text[1:] if text[:1] == "'" and text.lstrip("'").startswith(_FORMULA_STARTS) else text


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
