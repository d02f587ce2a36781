"""Turns the rows of a manifest into clips: one spelling for each value, and no clip twice."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from ascjax.datasets.csv_text import column_names, read_table, require
from ascjax.datasets.dataset import Dataset
from ascjax.datasets.times import SPAN, with_spans
from ascjax.errors import UserError

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "validate", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "evaluation", "evaluate", "eval"], "test"),
    "unused": "unused",
}
_NESTED = ("probabilities", "embedding")  # `predict` writes these beside each label.
_CASELESS = ("location", "recording", "device", "city")


def read_manifest(path: Path, unnamed: Sequence[str] = ("filename", "label")) -> pd.DataFrame:
    """A manifest's clips, indexed by line number. `unnamed` names columns that have no header."""
    table = _json_table(path) if path.suffix.lower() == ".json" else read_table(path, unnamed)
    if table.empty:
        raise UserError(f"{path} lists no clips.")
    # UrbanSound8K's times say where each file was cut from, and not what to take from it.
    is_cut_already = "salience" in table and "classid" in table
    return as_clips(path, table, has_spans=not is_cut_already)


def _json_table(path: Path) -> pd.DataFrame:
    """A list of objects, as `predict --events` writes. Each counts as one line."""
    try:
        rows = msgspec.json.decode(path.read_text("utf-8-sig"), type=list[dict[str, Any]])
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise UserError(
            f"{path} must be a list of objects with a filename and a label, in UTF-8: {error}."
        ) from None
    texts = [
        {key: "" if x is None else str(x).strip() for key, x in row.items() if key not in _NESTED}
        for row in rows
    ]
    if any(isinstance(x, list | dict) for row in rows for k, x in row.items() if k not in _NESTED):
        raise UserError(f'{path} has a list or an object as a value. Join labels as "dog;rain".')
    table = pd.DataFrame(texts, range(1, len(rows) + 1), dtype=object).fillna("")
    table.columns = column_names(list(table.columns))
    if rows and "filename" not in table:
        raise UserError(f"The objects in {path} have no filename.")
    return table


def as_clips(path: Path, table: pd.DataFrame, has_spans: bool = True) -> pd.DataFrame:
    require(path, table, table["filename"] != "", "has no file name")
    table["filename"] = table["filename"].str.replace("\\", "/").str.removeprefix("./")
    if "label" in table:
        table["label"] = table["label"].map({x: tidy_label(x) for x in table["label"].unique()})
    table = with_spans(path, table) if has_spans else table
    identity = ["filename", *table.columns.intersection(SPAN)]
    for name in table.columns.difference(identity):
        table[name] = _one_spelling(table[name], name in _CASELESS)
    if not (is_repeated := table.duplicated(identity, keep=False)).any():
        return table
    # Raven repeats each selection for every view and channel, with other measurements.
    is_raven = "selection" in table and len(identity) > 1
    free = table.columns.difference(identity) if is_raven else ["label", "confidence"]
    distinct = table[is_repeated].drop(columns=free, errors="ignore").drop_duplicates()
    what = "a span" if len(identity) > 1 else "a file"
    problem = f"lists {what} that another line lists with other values"
    require(path, distinct, ~distinct.duplicated(identity, keep=False), problem)
    return with_joined_labels(table, identity)


def with_joined_labels(table: pd.DataFrame, identity: list[str]) -> pd.DataFrame:
    """One row for each clip, with the labels of all of its rows."""
    if "label" in table and (is_repeated := table.duplicated(identity, keep=False)).any():
        labels = table[is_repeated].groupby(identity)["label"]
        joined = labels.transform(lambda texts: ";".join(sorted(set(texts) - {""})))
        table = table.assign(label=table["label"].mask(is_repeated, joined))
    return table.drop_duplicates(identity)


def listed_dataset(path: Path, clips: pd.DataFrame) -> Dataset:
    """The data set of a user's own list, whose labels and splits are checked."""
    if "label" in clips and (clips["label"] != "").any():
        require(path, clips, clips["label"] != "", "has no label")
    if "split" in clips:
        splits = clips["split"].str.lower().map(SPLITS)
        require(path, clips, splits.notna(), "needs a split of train, validation, test or unused")
        clips = clips.assign(split=splits)[splits != "unused"]
        if clips.empty:
            raise UserError(f"{path} marks every clip as unused.")
    return Dataset(path, path.parent, clips)


def tidy_label(label: str) -> str:
    """One spelling for spaces, and for accents, which macOS and Windows encode differently."""
    return unicodedata.normalize("NFC", label.strip().replace("\xa0", " "))


def _one_spelling(values: pd.Series, is_caseless: bool) -> pd.Series:
    """Joins `1.0` with `1`, as a spreadsheet may save either. A value with no twin is kept."""
    spellings: dict[str, list[str]] = {}
    for text in values.unique():
        whole, mark, zeros = text.replace(",", ".").partition(".")
        key = whole if mark and whole.isdigit() and not zeros.strip("0") else text
        spellings.setdefault(key.casefold() if is_caseless else key, []).append(text)
    twins = {x: min(texts) for texts in spellings.values() if len(texts) > 1 for x in texts}
    return values.map(lambda text: twins.get(text, text)) if twins else values
