"""Reads lists of clips as people and spreadsheets save them. Every value stays text."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from ascjax.audio.decoding import is_audio
from ascjax.errors import UserError, listing
from ascjax.system.files import unmarked

MAX_ROWS = 5_000_000
MAX_BYTES = 1_000_000_000
_HEADER_LINES = 100
_DELIMITERS = ("\t", ";", ",", "|")

# Our name for a column, then the names that others use for it, the most specific first.
_ALIASES = {
    "filename": (
        "file_name filename_audio slice_file_name fname file_path filepath file path begin_file "
        "begin_path"
    ),
    "label": "scene_label labels category class scene event_label species annotation",
    "recording": "src_file fsid",
    "location": "identifier",
    "device": "source_label",
}
# In a table of Raven's or BirdNET's, Class is as often a grade of the recording's quality.
_RAVEN_ALIASES = _ALIASES | {"label": f"species common_name annotation {_ALIASES['label']}"}


@contextlib.contextmanager
def lines_of(path: Path) -> Iterator[Iterator[str]]:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of 1 GB for a list of clips. Split it.")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None


def read_table(path: Path, unnamed: Sequence[str]) -> pd.DataFrame:
    """The rows, indexed by line number. `unnamed` names columns that have no header."""
    with lines_of(path) as file:
        head = list(itertools.islice(file, _HEADER_LINES))
        skip, delimiter, header = _find_header(path, head, unnamed)
        return _read_rows(path, itertools.chain(head[skip:], file), skip, delimiter, header)


def column_name(text: str) -> str:
    return re.sub(r"[\s_-]+", "_", text.strip().strip("#").strip().lower())


def require(path: Path, table: pd.DataFrame, good: pd.Series, problem: str) -> None:
    """Refuses a manifest, naming the lines where `good` is false."""
    if not good.all():
        bad = table[~good]
        others = f" So do lines {listing(bad.index[1:], 10)}." if len(bad) > 1 else ""
        name = bad["filename"].iloc[0]
        raise UserError(f"{path}, line {bad.index[0]} ({name!r}), {problem}.{others}")


def cells_of(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])


def column_names(cells: Sequence[str]) -> list[str]:
    """A header's cells under our names."""
    names = [column_name(cell) for cell in cells]
    for ours, others in (_RAVEN_ALIASES if "begin_time_(s)" in names else _ALIASES).items():
        if found := next((name for name in (ours, *others.split()) if name in names), None):
            names = [ours if name == found else name for name in names]
    return names


def _find_header(path: Path, head: list[str], unnamed: Sequence[str]) -> tuple[int, str, list[str]]:
    """How many lines precede the rows, the delimiter, and the columns' names."""
    lone = None
    for number, line in enumerate(head):
        splits = [(delimiter, cells_of(line, delimiter)) for delimiter in _DELIMITERS]
        for delimiter, cells in sorted(splits, key=lambda split: -len(split[1])):
            names = column_names(cells)
            if "filename" in names and any(name not in ("filename", "") for name in names):
                return number + 1, delimiter, names
            if "filename" in names:  # It is the header of a bare list, or else a title.
                lone = number + 1, delimiter, names
                break
            if cells and is_audio(cells[0].strip()):
                if lone is None and len(cells) > len(unnamed):
                    raise UserError(f"{path} has no header. Add one, such as: filename,label,...")
                return lone or (number, delimiter, list(unnamed[: len(cells)]))
    if lone:
        return lone
    raise UserError(
        f"{path} has no header with a 'filename' column in its first {_HEADER_LINES} lines. "
        "A manifest is CSV text that starts with: filename,label"
    )


def _read_rows(
    path: Path, lines: Iterator[str], skip: int, delimiter: str, header: list[str]
) -> pd.DataFrame:
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise UserError(f"{path} has more than one column named {listing(repeated)}.")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    columns: list[list[str]] = [[] for _ in header]
    numbers: list[int] = []
    shared: dict[str, str] = {}  # This keeps one copy of each repeated value.
    where, number = header.index("filename"), skip
    try:
        for raw in reader:
            row = [unmarked(cell.strip()) for cell in raw]
            previous, number = number, skip + reader.line_num
            if not any(row):
                continue
            if any(row[len(header) :]):
                raise UserError(
                    f"{path}, line {number}, has more values than the header has columns. "
                    f"Put quotes around a value that contains {delimiter!r}."
                )
            row += [""] * (len(header) - len(row))
            if not is_audio(row[where]) and (row[0][:1] == "#" or column_names(row) == header):
                continue  # It is a comment, or the header again.
            if number > previous + 1 and any(is_audio(w) for w in re.split(r"[\s,;|]", _tail(row))):
                raise UserError(f"{path}, line {previous + 1}, opens a quote that never closes.")
            for index, (column, cell) in enumerate(zip(columns, row, strict=False)):
                column.append(cell if index == where else shared.setdefault(cell, cell))
            numbers.append(number)
            if len(numbers) > MAX_ROWS:
                raise UserError(f"{path} is over the limit of {MAX_ROWS:,} rows. Split it.")
    except csv.Error as error:
        raise UserError(f"{path}, line {number + 1}: {error}. Look for a stray quote.") from None
    named = {name: column for name, column in zip(header, columns, strict=True) if name}
    return pd.DataFrame(named, index=numbers, dtype=object)


def _tail(row: list[str]) -> str:
    """What follows the line breaks inside a row's cells: other rows, if a quote swallowed them."""
    return " ".join(" ".join(cell.splitlines()[1:]) for cell in row)
