"""Reads each clip's start and end from a table, however its maker names and writes them."""

import itertools
import re
from pathlib import Path

import numpy as np
import pandas as pd

from ascjax.datasets.csv_text import require
from ascjax.errors import UserError, listing

# The columns that hold a span once it is read: seconds as text, or nothing for a whole file.
SPAN = ["span_start", "span_end"]

_UNIT = r"(?P<unit>s|secs?|seconds|ms|msecs?|milliseconds|samples?|frames?|min|minutes|[hms:]+)"
_COLUMN = re.compile(
    r"(?:span_|segment_|time_|t_?)?(?P<role>start|begin|onset|end|stop|offset|file_offset|duration)"
    rf"(?:[_.]?(?:time|offset))?(?:_in)?[_.]?[(\[]?{_UNIT}?[)\]]?"
)
# Other names count only in pairs, such as clip_start with clip_end, and only if they hold times.
_PAIRS = "start:end start:stop begin:end onset:offset tmin:tmax from:to".split()
_NOT_TIME = re.compile("hz|freq|lat|lon|year|month|day|date|hour|km|row|line|page|id$")
_ROLES = {"begin": "start", "onset": "start", "stop": "end"}
_SECONDS_PER_UNIT = dict.fromkeys(["ms", "msec", "msecs", "milliseconds"], 1e-3) | {
    "min": 60,
    "minutes": 60,
}
_TIME = re.compile(r"-?(?:(?:(\d+):)?(\d+):)?((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)(?: ?s)?", re.I)
_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+"
_EARLIEST = -0.1  # A label that is dragged to the start of a recording may land just before it.
_OTHERWISE = "If these are not times within the file, rename the column"


def with_spans(path: Path, table: pd.DataFrame) -> pd.DataFrame:
    """`table`, with its columns of times, if it has any, replaced by `SPAN`."""
    table = _with_plain_names(table)
    named = _time_columns(path, table)
    if not ("start" in named or {"offset", "duration"} <= named.keys()):
        return table
    if len(named) == 1 and not _holds_times(table[named["start"]]):
        return table  # It is a date, say.
    if "offset" in named and "end" not in named:  # "Offset" ends an event, or starts an excerpt.
        named["end" if "start" in named else "start"] = named.pop("offset")
    if "start" not in named or not named.keys() & {"end", "duration"}:
        raise UserError(
            f"{path} has the column {listing(named.values())}, but a span needs both a start and "
            f"an end. {_OTHERWISE}."
        )
    if "end" in named:
        named.pop("duration", None)
    times = _seconds(path, table, named)
    start = times["start"]
    end = times["end"] if "end" in times else (start + times["duration"])
    if "file_offset" in times:  # Raven counts its other times through a whole series of files.
        start, end = times["file_offset"], times["file_offset"] + end - start
    elif "selection" in table and table["filename"].nunique() > 1:
        raise UserError(
            f"{path} is a Raven table of several files, whose times may run on from one file to "
            'the next. Save it again with the measurement "File Offset (s)".'
        )
    require(path, table, start.isna() == end.isna(), "needs both a start and an end, or neither")
    require(path, table, ~(start < _EARLIEST), "starts before its file does")
    start = start.clip(lower=0).abs()
    require(path, table, ~(end <= start), "must end after it starts")
    texts = (
        x.map(lambda t: f"{round(t, 6):.15g}", na_action="ignore").astype(object).fillna("")
        for x in (start, end)
    )
    return table.drop(columns=list(named.values())).assign(**dict(zip(SPAN, texts, strict=True)))


def _holds_times(values: pd.Series) -> bool:
    texts = [text.replace(",", ".") for text in values.head(1000) if text]
    return bool(texts) and all(map(_TIME.fullmatch, texts))


def _with_plain_names(table: pd.DataFrame) -> pd.DataFrame:
    if any(_COLUMN.fullmatch(name) and re.search("start|begin|onset", name) for name in table):
        return table
    for (first, last), name in itertools.product((x.split(":") for x in _PAIRS), table.columns):
        twin, suffix = name.replace(first, last), name.rpartition(first)[2]
        is_pair = twin != name and twin in table and not _NOT_TIME.search(name)
        if is_pair and _COLUMN.fullmatch(f"start{suffix}") and _holds_times(table[name]):
            return table.rename(columns={name: f"start{suffix}", twin: f"end{suffix}"})
    return table


def _time_columns(path: Path, table: pd.DataFrame) -> dict[str, str]:
    """The column for each role. One in samples or frames counts only if there is no other."""
    options: dict[str, list[str]] = {}
    for name in table.columns:
        if found := _COLUMN.fullmatch(name):
            options.setdefault(_ROLES.get(found["role"], found["role"]), []).append(name)
    chosen = {}
    for role, names in options.items():
        usable = [name for name in names if not re.search("sample|frame", name)] or names
        if len(usable) > 1 and role != "duration":
            raise UserError(f"{path} has more than one {role} column: {listing(usable)}. Keep one.")
        chosen[role] = usable[0]
    return chosen


def _seconds(path: Path, table: pd.DataFrame, named: dict[str, str]) -> dict[str, pd.Series]:
    if counted := [name for name in named.values() if re.search("sample|frame", name)]:
        raise UserError(f"{path} must give {listing(counted)} in seconds. {_OTHERWISE}.")
    every = pd.Series(pd.unique(table[list(named.values())].to_numpy().ravel()), dtype=object)
    with_comma, has_points = every[every.str.contains(",")], every.str.contains(".", regex=False)
    may_be_thousands = with_comma.str.fullmatch(rf"{_GROUPED}(?:\.\d*)?").all()
    if len(with_comma) and may_be_thousands != has_points.any():
        raise UserError(
            f"{path} has the time {with_comma.iloc[0]!r}, whose comma could mark decimals or "
            "thousands. Write every time with a decimal point and no thousands separator."
        )
    comma = "" if has_points.any() else "."
    values = {text: _parse(text.replace(",", comma)) for text in every}
    result = {}
    for role, name in named.items():
        unit = _COLUMN.fullmatch(name)["unit"]  # type: ignore[index]
        result[role] = table[name].map(values).astype(float) * _SECONDS_PER_UNIT.get(unit, 1)
        problem = f"needs seconds, or a time such as 1:02:03.5, under {name!r}. {_OTHERWISE}"
        require(path, table, np.isfinite(result[role]) | (table[name] == ""), problem)
    return result


def _parse(text: str) -> float:
    if not (found := _TIME.fullmatch(text)):
        return np.nan
    hours, minutes, seconds = (float(part or 0) for part in found.groups())
    return (3600 * hours + 60 * minutes + seconds) * (-1 if text.startswith("-") else 1)
