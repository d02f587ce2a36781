"""Turns the indices of training segments into batches for this host's devices."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from ascjax import files
from ascjax.data.dataset import one_hot
from ascjax.data.loader import prefetched
from ascjax.data.store import Store
from ascjax.ops import parallel, runtime
from ascjax.progress import say
from ascjax.training.step import Batch


@dataclass(frozen=True)
class Examples:
    """Stored segments, and what is known about each. `files` numbers their audio files."""

    store: Store
    segments: Int[np.ndarray, " n"]
    files: Int[np.ndarray, " n"]
    labels: Int[np.ndarray, "n most"]
    classes: int
    takes_response: Bool[np.ndarray, " n"]
    teacher: Float[np.ndarray, "n classes"] | None = None


class Feed:
    """Keeps the audio on the devices if it fits, and streams it if not. Batches are the same."""

    def __init__(self, examples: Examples, location: str, devices: int) -> None:
        self.examples, self._resident, self.devices = examples, None, devices
        size = len(examples.segments) * examples.store.levels[0].nbytes
        if location == "device" or (location == "auto" and runtime.fits_on_device(size)):
            say(f"Keeping {files.size_text(size)} of audio on each device.")
            self._resident = parallel.replicate(
                self._read(np.arange(len(examples.segments))), devices
            )

    def batches(self, order: Callable[[int], np.ndarray], steps: range) -> Iterator[Batch]:
        """The batch of each step. `order` gives a step's global batch as example indices."""

        def rows_of(step: int) -> np.ndarray:
            return parallel.host_part(order(step), self.devices).astype(np.int32)

        if self._resident is None:
            return prefetched(lambda step: self._read(rows_of(step)), steps)
        return (_take(self._resident, rows_of(step)) for step in steps)

    def _read(self, rows: Int[np.ndarray, "*shape"]) -> Batch:
        examples = self.examples
        segments = examples.segments[rows]
        return Batch(
            levels=examples.store.read(segments),
            gains=examples.store.gains[segments],
            targets=one_hot(examples.labels[rows], examples.classes),
            takes_response=examples.takes_response[rows],
            teacher=None if examples.teacher is None else examples.teacher[rows],
        )


# Apart from the step, which therefore never depends on the data set's size.
_take = parallel.data_parallel(
    lambda whole, rows: jax.tree.map(lambda x: x[rows], whole), (None, 0), 0
)
