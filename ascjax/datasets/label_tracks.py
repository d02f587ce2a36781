"""Labels that lie beside their recording: Audacity's label tracks and Raven's selection tables."""

import functools
import itertools
import re
from pathlib import Path

import pandas as pd

from ascjax.audio.decoding import find_files, is_audio
from ascjax.datasets.csv_text import cells_of, column_names, lines_of, require
from ascjax.datasets.dataset import Dataset
from ascjax.datasets.manifest import as_clips, with_joined_labels
from ascjax.datasets.times import SPAN
from ascjax.errors import UserError, listing
from ascjax.system.files import unmarked
from ascjax.system.progress import say

# take.wav is labelled by take.txt, take.wav.txt, take_labels.txt, or as Raven or BirdNET name it.
_ENDINGS = r"[._ -]labels?|\.table\.\d+|\.birdnet\.(?:selection\.table|results)"
_TRACK_NAME = re.compile(rf"(.+?)(?:{_ENDINGS})?(?:\.selections)?\.txt", re.I)
_TIME = r'"?-?\d[\d.,:]*(?:[eE][+-]?\d+)?"?'
# Audacity writes tabs. With any other separator, it takes a word after the times to tell a track.
_AUDACITY_ROW = re.compile(
    rf"^ *{_TIME}(?: *\t *{_TIME}\s*(?:\t|$)|[ ;,]+{_TIME}[ ;,]+\"?[^\W\d])", re.M
)
_RAVEN_HEADER = re.compile(r"begin time \(s\)", re.I)
_SNIFFED_BYTES = 4096


def read(source: Path) -> Dataset | None:
    """The spans of one track, or of all in a folder. It is None if there is no track."""
    folder = source if source.is_dir() else source.parent
    if source.is_dir():
        names = find_files(folder, lambda name: is_audio(name) or name.lower().endswith(".txt"))
    elif _TRACK_NAME.fullmatch(source.name):
        names = [source.name, *(x.name for x in folder.iterdir() if is_audio(x.name))]
    else:
        return None
    recordings = [name for name in names if is_audio(name)]
    by_stem: dict[str, list[str]] = {}
    for name in recordings:
        for stem in (name, name.rpartition(".")[0]):
            by_stem.setdefault(stem.casefold(), []).append(name)
    tables = []
    tracked: set[str] = set()
    for name in names:
        track = _TRACK_NAME.fullmatch(name)
        if not (track and (owners := by_stem.get(track[1].casefold()))):
            continue
        if (table := _read_track(folder / name, owners, by_stem)) is not None:
            tables += [table] * (not table.empty)
            tracked.update(owners, table["filename"])
    if not tables:
        return None
    if source.is_dir() and (others := sorted(set(recordings) - tracked)):
        _leave_out(folder, others)
    clips = with_joined_labels(pd.concat(tables, ignore_index=True), ["filename", *SPAN])
    return Dataset(source, folder, clips)


def _leave_out(folder: Path, untracked: list[str]) -> None:
    if nested := [name for name in untracked if "/" in name]:
        raise UserError(
            f"{folder} has label tracks, but none for {listing(nested, 5)}. If its folders are the "
            "classes, remove the tracks. If not, give each of these an empty .txt of its own name."
        )
    say(f"Leaving out the recordings that have no label track: {listing(untracked, 5)}.")


def _read_track(
    path: Path, owners: list[str], by_stem: dict[str, list[str]]
) -> pd.DataFrame | None:
    """The track's clips, or None for a text file of another kind, such as a note."""
    with path.open("rb") as file:
        # Digits and tabs show in any encoding, so a track that is not UTF-8 still gets its message.
        head = file.read(_SNIFFED_BYTES).replace(b"\0", b"").decode("ascii", "ignore")
    is_raven = bool(_RAVEN_HEADER.search(head))
    if head.strip() and not (is_raven or _AUDACITY_ROW.search(head)):
        return None
    if len(owners) > 1:
        raise UserError(f"{path} could label any of {listing(owners)}. Keep one of them.")
    with lines_of(path) as lines:
        numbered = {number: line for number, line in enumerate(lines, 1) if line.strip(" \t\r\n,;")}
    table = (_raven_rows if is_raven else _audacity_rows)(numbered)
    folder = owners[0][: owners[0].rfind("/") + 1]

    def recording(named: str) -> str:
        """A Raven table is named after one recording, but its rows may name others."""
        name = folder + re.split(r"[/\\]", named)[-1]
        stems = name.casefold(), name.rpartition(".")[0].casefold()  # It may have been converted.
        found = next(filter(None, map(by_stem.get, stems)), None) if named else owners
        if not found:
            raise UserError(
                f"{path} labels {named}, which is not beside it. Put that recording there, or "
                "correct the table's column of file names."
            )
        return name if name in found else found[0]

    table["filename"] = (
        table["filename"].map(functools.cache(recording)) if "filename" in table else owners[0]
    )
    if table.empty:
        return table
    if "label" not in table:
        raise UserError(f"{path} has no column of labels. Name one Annotation, Species or Label.")
    require(path, table, table["label"] != "", "has no label")
    clips = as_clips(path, table)
    return clips[["filename", "label", *clips.columns[-2:]]]


def _cells(lines: dict[int, str], delimiter: str) -> dict[int, list[str]]:
    def split(line: str) -> list[str]:
        # Audacity and Raven have no quoting. A spreadsheet's shows by its delimiter or first cell.
        is_quoted = delimiter != "\t" or line.lstrip().startswith('"')
        return cells_of(line, delimiter) if is_quoted else line.split(delimiter)

    return {n: [unmarked(x.strip()) for x in split(line)] for n, line in lines.items()}


def _audacity_rows(lines: dict[int, str]) -> pd.DataFrame:
    text = "".join(lines.values())
    row = _AUDACITY_ROW.search(text)
    delimiter = next((x for x in "\t; ," if row and x in row[0].strip(" ")), "\t")
    delimiter = "," if delimiter == " " and row and ", " in row[0] else delimiter
    # A line that starts with a backslash gives the frequencies of the label above it.
    rows = {n: x for n, x in _cells(lines, delimiter).items() if x[0][:1] != "\\"}
    # Titles and a header may come first, but a line with a time in either place is a label's.
    timed = (n for n, cells in rows.items() if any(re.fullmatch(_TIME, x) for x in cells[:2]))
    first = next(timed, 0)
    labelled = {
        number: [*[*cells, ""][:2], delimiter.join(filter(None, cells[2:]))]
        for number, cells in rows.items()
        if number >= first
    }
    return pd.DataFrame.from_dict(labelled, "index", object, ["start", "end", "label"])


def _raven_rows(lines: dict[int, str]) -> pd.DataFrame:
    first = next(number for number, line in lines.items() if _RAVEN_HEADER.search(line))
    rows = _cells(lines, max("\t;,", key=lines[first].count))
    # Raven keeps every column that was ever added, so an empty one must not be taken for the label.
    is_filled = [
        any(cells[1:])
        for cells in itertools.zip_longest(*(x for n, x in rows.items() if n >= first))
    ]
    header = column_names([x * y for x, y in zip(rows[first], is_filled, strict=False)])
    named = {n: dict(zip(header, row, strict=False)) for n, row in rows.items() if n > first}
    return (
        pd.DataFrame.from_dict(named, "index", object).fillna("").drop(columns="", errors="ignore")
    )
