"""Writes events as they arrive: CSV, JSON, Audacity's labels or a Raven selection table."""

import itertools
from collections.abc import Iterable
from typing import IO, Any

from ascjax.audio.clock import stamp
from ascjax.errors import UserError
from ascjax.inference.counts import Count
from ascjax.inference.events import Event, Found
from ascjax.inference.output import write_json
from ascjax.system.files import marked, write_rows

# These are BirdNET's columns, which the tools that read its tables expect.
_RAVEN = (
    "Selection,View,Channel,Begin Time (s),End Time (s),Low Freq (Hz),High Freq (Hz),Common Name,"
    "Species Code,Confidence,Begin Path,File Offset (s)"
).split(",")


def write_events(file: IO[str], form: str, recordings: Iterable[Found], has_times: bool) -> None:
    """CSV or JSON. `has_times` adds each event's start by the clock."""
    rows = (
        {"filename": found.name, "start": round(x.start, 4), "end": round(x.end, 4)}
        | {"label": x.label, "confidence": round(x.confidence, 4)}
        | ({"time": stamp(found.began, x.start)} if has_times else {})
        for found in recordings
        for x in found.events
    )
    _write(file, form, ["filename", *Event._fields, *["time"] * has_times], rows)


def write_counts(file: IO[str], form: str, counts: Iterable[Count]) -> None:
    rows = (x._asdict() | {"period": x.period.isoformat()} for x in counts)
    _write(file, form, list(Count._fields), rows)


def _write(file: IO[str], form: str, header: list[str], rows: Iterable[dict[str, Any]]) -> None:
    if form == "json":
        write_json(file, rows)
    else:
        write_rows(file, itertools.chain([header], (list(row.values()) for row in rows)))


def write_audacity(file: IO[str], recordings: Iterable[Found]) -> None:
    for event in (x for found in recordings for x in found.events):
        _write_line(file, [*(f"{round(x, 4):.6f}" for x in event[:2]), event.label])


def write_raven(file: IO[str], recordings: Iterable[Found], highest_hz: int) -> None:
    """Begin and end times run on from one file to the next, as in Raven. The offset does not."""
    _write_line(file, _RAVEN)
    before, numbers = 0.0, itertools.count(1)
    for found in recordings:
        for start, end, label, confidence in found.events:
            place = [round(before + start, 4), round(before + end, 4), 0.0, float(highest_hz)]
            answer = [label, label, round(confidence, 4), found.name, round(start, 4)]
            _write_line(file, [next(numbers), "Spectrogram 1", 1, *place, *answer])
        before += found.seconds


def _write_line(file: IO[str], cells: list[Any]) -> None:
    """Neither Audacity nor Raven has any quoting."""
    texts = [marked(str(cell), for_programs=True) for cell in cells]
    if broken := [text for text in texts if not set(text).isdisjoint("\t\r\n")]:
        raise UserError(f"This format cannot hold the tab or line break in {broken[0]!r}. Use CSV.")
    file.write("\t".join(texts) + "\n")
