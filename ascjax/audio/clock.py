"""When a recording began by the clock, as its recorder states it. No time zone is ever guessed."""

import contextlib
import os
import re
from datetime import datetime, timedelta, timezone
from pathlib import Path

import soundfile

_AUDIOMOTH = re.compile(
    r"Recorded at (\d\d:\d\d:\d\d \d\d/\d\d/\d{4}) \(UTC(?:([+-])(\d+)(?::(\d\d))?)?\)"
)
# Only a name in ISO 8601 has a zone. In any other, "-0100" may number a piece.
_IN_NAME = re.compile(r"(?<!\d)((?:19|20)\d{6}(?:T\d{6}(?:Z|[+-]\d{4})|[_T$-]\d{6}))(?!\d)")
# A triggered AudioMoth leaves out the quiet stretches, so an offset in its file is no elapsed time.
_TRIGGERED = re.compile(r"(?:\d{8}_)?\d{6}T$")


def start_time(path: str) -> datetime | None:
    """The time of the first sample. It has a zone only if the recorder gives one."""
    if _TRIGGERED.search(Path(path).stem) or not Path(path).is_file():
        return None
    for read in (_audiomoth, _guano, _name, _broadcast_wave):
        # These libraries raise errors of every kind for a file that is not theirs, or is damaged.
        with contextlib.suppress(Exception):
            if found := read(path):
                return found
    return None


def stamp(start: datetime | None, seconds: float) -> str | None:
    """The time so many seconds after `start`, in ISO 8601."""
    return (start + timedelta(seconds=seconds)).isoformat("T", "milliseconds") if start else None


def _audiomoth(path: str) -> datetime | None:
    with soundfile.SoundFile(os.fsencode(path)) as file:
        if not (found := _AUDIOMOTH.search(file.comment)):
            return None
    text, sign, hours, minutes = found.groups("0")
    offset = timedelta(hours=int(hours), minutes=int(minutes))
    zone = timezone(-offset if sign == "-" else offset)
    return datetime.strptime(text, "%H:%M:%S %d/%m/%Y").replace(tzinfo=zone)


def _guano(path: str) -> datetime | None:
    from guano import GuanoFile

    return GuanoFile(path, strict=True).get("Timestamp")


def _name(path: str) -> datetime | None:
    found = _IN_NAME.search(Path(path).stem)
    return found and datetime.fromisoformat(found[1])  # It takes any separator.


def _broadcast_wave(path: str) -> datetime | None:
    """It comes last, because an editor also writes this chunk, with the time of its export."""
    from wavinfo import WavInfoReader

    chunk = WavInfoReader(path).bext
    text = f"{chunk.originator_date} {chunk.originator_time}"  # Any separator is allowed.
    return datetime(*map(int, re.findall(r"\d+", text)))  # type: ignore[arg-type]
