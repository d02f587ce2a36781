"""Turns the indices of training segments into batches for this host's devices."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from ascjax import files
from ascjax.data.dataset import one_hot
from ascjax.data.loader import prefetched
from ascjax.data.store import Store
from ascjax.machine import parallel, runtime
from ascjax.machine.sharded_rows import ShardedRows
from ascjax.progress import say
from ascjax.training.step import Batch


@dataclass(frozen=True)
class Examples:
    """Stored segments, and what is known about each. `files` numbers their audio files.

    A panel's examples are also `summary_rows` of its `summaries`, which have a field for each.
    """

    store: Store
    segments: Int[np.ndarray, " n"]
    files: Int[np.ndarray, " n"]
    labels: Int[np.ndarray, "n most"]
    classes: int
    takes_response: Bool[np.ndarray, " n"]
    teacher: Float[np.ndarray, "n classes"] | None = None
    summaries: Any = None
    summary_rows: Any = None

    def subset(self, chosen: Int[np.ndarray, " m"]) -> "Examples":
        names = "segments files labels takes_response teacher summary_rows".split()
        columns = {name: x for name in names if (x := getattr(self, name)) is not None}
        return replace(self, **{name: x[chosen] for name, x in columns.items()})

    def summaries_of(self, chosen: Int[np.ndarray, "*shape"]) -> dict[str, np.ndarray]:
        """It is empty for examples that are read as audio."""
        if self.summaries is None:
            return {}
        records = self.summaries.take(self.summary_rows[chosen])
        return {name: records[name] for name in records.dtype.names}

    @property
    def as_recorded(self) -> Bool[np.ndarray, " n"]:
        return self.summaries["as_recorded"][self.summary_rows] > 0


def dispatches(first: int, total: int, period: int | None = None) -> Iterator[range]:
    """The steps from `first` to `total`, in the groups that are launched at once.

    No group passes a multiple of `period`, where the state is about to be read.
    """
    most, period = runtime.steps_per_dispatch(), period or total
    while first < total:
        steps = range(first, min(first + most, total, (first // period + 1) * period))
        first = steps.stop
        yield steps


class Feed:
    """Keeps the audio on the devices if it fits, and streams it if not. Batches are the same."""

    def __init__(self, examples: Examples, location: str, devices: int) -> None:
        self.examples, self._resident, self.devices = examples, None, devices
        store, count = examples.store, len(examples.segments)
        size = count * store.pcm[0].nbytes
        if examples.summaries is not None:
            return
        if location == "device" or (location == "auto" and runtime.fits_on_devices(size, devices)):
            say(f"Keeping {files.size_text(size / devices)} of audio on each device.")
            self._resident = ShardedRows(lambda x: store.read(examples.segments[x]), count, devices)

    def batches(
        self, order: Callable[[int], np.ndarray], groups: Iterable[range]
    ) -> Iterator[tuple[range, Batch]]:
        """Each group of steps with its batches. `order` gives a step's examples, as indices.

        A short group repeats its last batch, so that every dispatch has one shape.
        """
        size, resident = runtime.steps_per_dispatch(), self._resident

        def fetch(steps: range) -> tuple[range, Batch]:
            padded = (min(steps.start + offset, steps.stop - 1) for offset in range(size))
            rows = np.stack([parallel.host_part(order(step), self.devices) for step in padded], 1)
            examples = self.examples
            segments = examples.segments[rows]
            pcm = None
            if not (summaries := examples.summaries_of(rows)):
                pcm = resident.take(rows) if resident else examples.store.read(segments)
            return steps, Batch(
                pcm=pcm,
                gains=examples.store.gains[segments],
                targets=one_hot(examples.labels[rows], examples.classes),
                takes_response=examples.takes_response[rows],
                teacher=None if examples.teacher is None else examples.teacher[rows],
                summaries=summaries or None,
            )

        return map(fetch, groups) if resident else prefetched(fetch, groups)
