"""The grain pipeline: steps, their examples, this host's share of those, and reading ahead."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import grain
import numpy as np
from jaxtyping import Bool, Float, Int

from ascjax.datasets.dataset import one_hot
from ascjax.machine import parallel, runtime
from ascjax.machine.sharded_rows import ShardedRows
from ascjax.store.store import Store
from ascjax.system import files
from ascjax.system.cores import THREADS
from ascjax.system.progress import say
from ascjax.training.order import Order
from ascjax.training.step import Batch


@dataclass(frozen=True)
class Examples:
    """Stored segments, and what is known about each. `files` numbers their audio files.

    Examples with frozen features are also `feature_rows` of the cached table `features`.
    """

    store: Store
    segments: Int[np.ndarray, " n"]
    files: Int[np.ndarray, " n"]
    labels: Int[np.ndarray, "n most"]
    classes: int
    takes_response: Bool[np.ndarray, " n"]
    teacher: Float[np.ndarray, "n classes"] | None = None
    features: Any = None
    feature_rows: Any = None

    def subset(self, chosen: Int[np.ndarray, " m"]) -> "Examples":
        names = "segments files labels takes_response teacher feature_rows".split()
        columns = {name: x for name in names if (x := getattr(self, name)) is not None}
        return replace(self, **{name: x[chosen] for name, x in columns.items()})

    def features_of(self, chosen: Int[np.ndarray, "*shape"]) -> dict[str, np.ndarray]:
        """It is empty for examples that are read as audio."""
        if self.features is None:
            return {}
        records = self.features[self.feature_rows[chosen]]
        return {name: records[name] for name in records.dtype.names}


class Loader:
    """Keeps the audio on the devices if it fits, and streams it if not. Batches are the same."""

    def __init__(self, examples: Examples, location: str, devices: int) -> None:
        self.examples, self._resident, self.devices = examples, None, devices
        self.steps = runtime.steps_per_dispatch(is_tiny=examples.features is not None)
        store, count = examples.store, len(examples.segments)
        size = count * store.pcm[0].nbytes
        if examples.features is not None:
            return
        if location == "device" or (location == "auto" and runtime.fits_on_devices(size, devices)):
            say(f"Keeping {files.size_text(size / devices)} of audio on each device.")
            self._resident = ShardedRows(lambda x: store.read(examples.segments[x]), count, devices)

    def batches(
        self, order: Order, first: int, total: int, period: int | None = None
    ) -> Iterator[tuple[range, Batch]]:
        """Each group of steps with its batches, which grain's threads read ahead of time."""

        def ordered(steps: range) -> tuple[range, list[np.ndarray]]:
            # A short group repeats its last batch, so that every dispatch has one shape.
            return steps, [order[min(steps.start + n, steps.stop - 1)] for n in range(self.steps)]

        def sharded(item: tuple[range, list[np.ndarray]]) -> tuple[range, np.ndarray]:
            return item[0], np.stack([parallel.host_part(x, self.devices) for x in item[1]], 1)

        # Reading resident audio is a collective, which every host must launch in the same order.
        threads = 0 if self._resident else min(8, THREADS)
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        dataset = (
            self._dispatches(first, total, period)
            .map(ordered)
            .map(sharded)
            .map(lambda x: (x[0], self._read(x[1])))
        )
        with contextlib.closing(iter(dataset.to_iter_dataset(options))) as batches:
            yield from batches

    def _dispatches(self, first: int, total: int, period: int | None) -> grain.MapDataset[range]:
        """The steps from `first` to `total`, in the groups that are launched at once.

        No group passes a multiple of `period`, where the state is about to be read.
        """
        most, period = self.steps, period or total
        per_period = -(-period // most)

        def group(index: int) -> range:
            start = index // per_period * period + index % per_period * most
            return range(
                max(start, first), min(start + most, (start // period + 1) * period, total)
            )

        begin, last = (x // period * per_period + x % period // most for x in (first, total - 1))
        return grain.MapDataset.range(begin, last + 1 if first < total else begin).map(group)

    def _read(self, rows: Int[np.ndarray, "devices steps batch"]) -> Batch:
        examples, segments, pcm = self.examples, self.examples.segments[rows], None
        if not (features := examples.features_of(rows)):
            pcm = self._resident.take(rows) if self._resident else examples.store.read(segments)
        return Batch(
            pcm=pcm,
            gains=examples.store.gains[segments],
            targets=one_hot(examples.labels[rows], examples.classes),
            takes_response=examples.takes_response[rows],
            teacher=None if examples.teacher is None else examples.teacher[rows],
            features=features or None,
        )
