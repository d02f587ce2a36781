"""Turns the indices of training segments into batches for this host's devices."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from ascjax import files
from ascjax.data.dataset import one_hot
from ascjax.data.loader import prefetched
from ascjax.data.store import Store
from ascjax.ops import backend, parallel
from ascjax.progress import say
from ascjax.training.step import Batch


@dataclass(frozen=True)
class Examples:
    """Stored segments, and what is known about each."""

    store: Store
    segments: Int[np.ndarray, " n"]
    labels: Int[np.ndarray, "n most"]
    classes: int
    takes_response: Bool[np.ndarray, " n"]
    teacher: Float[np.ndarray, "n classes"] | None = None


class Feed:
    """Keeps the audio on the devices if it fits, and streams it if not. Batches are the same."""

    def __init__(self, examples: Examples, location: str, devices: int) -> None:
        self._examples, self._resident, self.devices = examples, None, devices
        size = len(examples.segments) * examples.store.levels[0].nbytes
        if location == "device" or (location == "auto" and backend.fits_on_device(size)):
            say(f"Keeping {files.size_text(size)} of audio on each device.")
            self._resident = parallel.replicate(examples.store.read(examples.segments), devices)
            # Apart from the step, which therefore never depends on the data set's size.
            self._take = parallel.data_parallel(lambda levels, rows: levels[rows], (None, 0), 0)

    def batches(self, order: Callable[[int], np.ndarray], steps: range) -> Iterator[Batch]:
        """The batch of each step. `order` gives a step's global batch as example indices."""
        examples, streams = self._examples, self._resident is None

        def fetch(step: int) -> Batch:
            rows = parallel.host_part(order(step), self.devices).astype(np.int32)
            segments = examples.segments[rows]
            return Batch(
                levels=examples.store.read(segments) if streams else rows,
                gains=examples.store.gains[segments],
                targets=one_hot(examples.labels[rows], examples.classes),
                takes_response=examples.takes_response[rows],
                teacher=None if examples.teacher is None else examples.teacher[rows],
            )

        for batch in prefetched(fetch, steps):
            yield batch if streams else batch._replace(levels=self._take(self._resident, batch[0]))
