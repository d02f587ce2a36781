"""Labels that lie beside their recording: Audacity's label tracks and Raven's selection tables."""

import csv
import re
from pathlib import Path

import pandas as pd

from ascjax.data.audio import find_files, is_audio
from ascjax.data.csv_text import column_names, lines_of, require
from ascjax.data.dataset import Dataset
from ascjax.data.manifest import as_clips
from ascjax.errors import UserError, listing
from ascjax.progress import say

# take.wav is labelled by take.txt, take.wav.txt, take_labels.txt or take.Table.1.selections.txt.
_TRACK_NAME = re.compile(r"(.+?)(?:[._ -]labels?|\.table\.\d+)?(?:\.selections)?\.txt", re.I)
_AUDACITY_ROW = re.compile(r"^\W*\d[\d.,:]*[\t ]+\d[\d.,:]*(?:[\t ]|\r?$)", re.M)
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
    tables, tracked = [], set()
    for name in names:
        track = _TRACK_NAME.fullmatch(name)
        if not (track and (owners := by_stem.get(track[1].casefold()))):
            continue
        if (table := _read_track(folder / name, owners)) is not None:
            tables += [table] * (not table.empty)
            tracked.update(owners)
    if not tables:
        return None
    if source.is_dir() and (others := sorted(set(recordings) - tracked)):
        _leave_out(folder, others)
    clips = pd.concat(tables, ignore_index=True).drop_duplicates()
    if (repeated := clips.duplicated(list(clips.columns.drop("label")))).any():
        raise UserError(
            f"Two tracks give one span of {listing(clips['filename'][repeated])} different labels."
        )
    return Dataset(source, folder, clips)


def _leave_out(folder: Path, untracked: list[str]) -> None:
    if nested := [name for name in untracked if "/" in name]:
        raise UserError(
            f"{folder} has label tracks, but none for {listing(nested, 5)}. If its folders are the "
            "classes, remove the tracks. If not, give each of these an empty .txt of its own name."
        )
    say(f"Leaving out the recordings that have no label track: {listing(untracked, 5)}.")


def _read_track(path: Path, owners: list[str]) -> pd.DataFrame | None:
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
    table = (_raven_rows if is_raven else _audacity_rows)(numbered).assign(filename=owners[0])
    if table.empty:
        return table
    if "label" not in table:
        raise UserError(f"{path} has no column of labels. Name one Annotation, Species or Label.")
    require(path, table, table["label"] != "", "has no label")
    clips = as_clips(path, table)
    return clips[["filename", "label", *clips.columns[-2:]]]


def _audacity_rows(lines: dict[int, str]) -> pd.DataFrame:
    # A line that starts with a backslash gives the frequencies of the label above it.
    rows = {
        number: [cell.strip().strip('"') for cell in [*line.split(None, 2), "", ""][:3]]
        for number, line in lines.items()
        if not line.lstrip().startswith(("\\", "#"))
    }
    numbers = [number for number, row in rows.items() if row[0][:1].isdigit()]
    rows = {number: row for number, row in rows.items() if number >= min(numbers, default=0)}
    return pd.DataFrame.from_dict(rows, "index", object, ["start", "end", "label"])


def _raven_rows(lines: dict[int, str]) -> pd.DataFrame:
    first = next(number for number, line in lines.items() if _RAVEN_HEADER.search(line))
    delimiter = max("\t;,", key=lines[first].count)
    rows = {
        number: [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
        for number, line in lines.items()
        if number >= first
    }
    header = column_names(rows.pop(first))
    cells = {number: dict(zip(header, row, strict=False)) for number, row in rows.items()}
    return pd.DataFrame.from_dict(cells, "index", object).fillna("")
