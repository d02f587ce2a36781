"""The rows of the side-by-side comparison."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from ascjax import Config, recipe
from ascjax.inference import audioset_model

CLASSES = 10
FILE_SECONDS, FILE_RATE = 10, 48_000
SWEEPS, SWEEP_STEPS = 2, 3  # The recipe's range test has 7 sweeps of 50 steps.


class Contender(NamedTuple):
    """One side's way to do a row. Peers of one `kind` compete, and the fastest is reported.

    `run` does the work `repeats` times. If `times_itself`, it returns the seconds that count.
    """

    name: str
    kind: str
    run: Callable[[], Any]
    times_itself: bool = False
    repeats: int = 1


Contenders = Iterator[Contender]


@dataclass(frozen=True)
class Case:
    """One kind of work on `batch` items. `seconds` and `rate` change the recipe's own.

    `step` is the bare train step; `resident` and `streamed` are `ascjax train` on files. `command`
    is `ascjax predict`, start-up included. It, `evaluate` and `prepare` take `batch` files.
    `files` is prediction on `batch` files of one segment each.
    """

    work: str
    recipe: str
    batch: int
    seconds: float | None = None
    rate: int | None = None

    @property
    def name(self) -> str:
        changes = f"/{self.seconds:g}s/{self.rate}Hz" if self.seconds else ""
        return f"{self.work}/{self.recipe}/{self.batch}{changes}"

    @property
    def trains(self) -> bool:
        return self.work in ("step", "resident", "streamed", "range")

    @property
    def files(self) -> int:
        if self.work in ("resident", "streamed"):
            return 150
        return self.batch if self.work in ("command", "evaluate", "prepare", "files") else 0

    def write_files(self, folder: Path) -> None:
        """Noise as in the TAU clips, 24-bit stereo at 48 kHz, or for `files` short and mono."""
        rng, audio = np.random.default_rng(0), self.config().audio
        shape, rate, subtype = (FILE_SECONDS * FILE_RATE, 2), FILE_RATE, "PCM_24"
        if self.work == "files":
            shape, rate, subtype = (audio.segment_samples, 1), audio.sample_rate, "PCM_16"
        for index in range(self.files):
            (place := folder / str(index % CLASSES)).mkdir(parents=True, exist_ok=True)
            noise = 0.01 * rng.standard_normal(shape, np.float32)
            soundfile.write(place / f"{index}.wav", noise, rate, subtype)

    @property
    def items(self) -> int:
        """The segments or files in one run."""
        return self.batch * (SWEEPS * SWEEP_STEPS if self.work == "range" else 1)

    def config(self) -> Config:
        if self.recipe == audioset_model.NAME:
            return audioset_model.config()
        changes = {"train.batch_size": max(2, self.batch)}
        if self.seconds:
            changes |= {"audio.segment_seconds": self.seconds, "audio.sample_rate": self.rate}
        name = Path(__file__).with_name("stock.py") if self.recipe == "stock" else self.recipe
        return recipe(name).override(changes)

    def audio(self) -> np.ndarray:
        config = self.config()
        length = config.crop_samples if self.trains else config.audio.segment_samples
        return np.random.default_rng(0).normal(0, 0.01, (self.batch, length)).astype(np.float32)


# Nothing was tuned to the rows with their own length and rate.
CASES = [
    Case("predict", "compact", 320),
    Case("predict", "pretrained", 160),
    Case("predict", "yamnet", 256),
    Case("predict", "texture", 128),
    Case("predict", "fusion", 1),
    Case("predict", "fusion", 128),
    Case("predict", "fusion", 20, 1.3, 44_100),
    Case("predict", "resnext", 1),
    Case("predict", "resnext", 32),
    Case("files", "texture", 1000),
    Case("command", "fusion", 1),
    Case("command", "fusion", 40),
    Case("evaluate", "fusion", 20),
    Case("step", "fusion", 32),
    Case("step", "fusion", 128),
    Case("step", "fusion", 20, 1.3, 44_100),
    Case("resident", "fusion", 32),
    Case("streamed", "fusion", 32),
    Case("range", "fusion", 32),
    Case("step", "resnext", 8),
    Case("step", "resnext", 32),
    Case("step", "texture", 32),
    Case("step", "stock", 32),
    Case("mel", "fusion", 128),
    Case("mel", "fusion", 8, 27.3, 22_050),
    Case("cqt", "resnext", 32),
    Case("cqt", "resnext", 8, 3.7, 44_100),
    Case("prepare", "fusion", 200),
]
