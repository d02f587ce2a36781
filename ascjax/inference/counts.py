"""Counts events by the hour or the day, beside how much of each period was recorded."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from ascjax.inference.events import Found

PERIODS = {"hour": timedelta(hours=1), "day": timedelta(days=1)}


class Count(NamedTuple):
    """`period` is when the hour or the day begins, by the recorder's own clock."""

    period: datetime
    label: str
    events: int
    minutes_recorded: float


def counts_of(recordings: Iterable[Found], labels: Sequence[str], unit: str) -> Iterator[Count]:
    """A row for each class in each period that has audio. An event counts where it starts."""
    minutes: dict[datetime, float] = collections.defaultdict(float)
    events, length = collections.Counter[tuple[datetime, str]](), PERIODS[unit]
    for found in recordings:
        assert found.began, "Only a recording with a clock can be counted."
        end, period = found.began + timedelta(seconds=found.seconds), _floor(found.began, unit)
        while period < end:
            recorded = min(end, period + length) - max(found.began, period)
            minutes[period] += recorded.total_seconds() / 60
            period += length
        for event in found.events:
            events[_floor(found.began + timedelta(seconds=event.start), unit), event.label] += 1
    # Times with a zone cannot be compared with those that have none.
    for period in sorted(minutes, key=lambda x: x.replace(tzinfo=None)):
        for label in labels:
            yield Count(period, label, events[period, label], round(minutes[period], 3))


def _floor(time: datetime, unit: str) -> datetime:
    return time.replace(hour=time.hour * (unit == "hour"), minute=0, second=0, microsecond=0)
