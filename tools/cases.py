"""The rows of the side-by-side comparison."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from ascjax import Config, recipe

CLASSES = 10
FILES, FILE_SECONDS = 200, 10


@dataclass(frozen=True)
class Case:
    """One kind of work on `batch` items. `seconds` and `rate` change the recipe's own."""

    work: str
    recipe: str
    batch: int
    seconds: float | None = None
    rate: int | None = None

    @property
    def name(self) -> str:
        changes = f"/{self.seconds:g}s/{self.rate}Hz" if self.seconds else ""
        return f"{self.work}/{self.recipe}/{self.batch}{changes}"

    def config(self) -> Config:
        changes = {"train.batch_size": max(2, self.batch)}
        if self.seconds:
            changes |= {"audio.segment_seconds": self.seconds, "audio.sample_rate": self.rate}
        return recipe(self.recipe).override(changes)

    def audio(self) -> np.ndarray:
        config = self.config()
        length = config.crop_samples if self.work == "train" else config.audio.segment_samples
        return np.random.default_rng(0).normal(0, 0.01, (self.batch, length)).astype(np.float32)


# Nothing was tuned to the rows with their own length and rate.
CASES = [
    Case("train", "fusion", 32),
    Case("train", "fusion", 128),
    Case("train", "fusion", 20, 1.3, 44_100),
    Case("train", "resnext", 8),
    Case("train", "resnext", 32),
    Case("train", "compact", 32),
    Case("predict", "fusion", 1),
    Case("predict", "fusion", 128),
    Case("predict", "resnext", 1),
    Case("predict", "resnext", 16),
    Case("predict", "compact", 1),
    Case("predict", "compact", 128),
    Case("mel", "fusion", 1),
    Case("mel", "fusion", 128),
    Case("mel", "resnext", 8, 27.3, 22_050),
    Case("cqt", "resnext", 1),
    Case("cqt", "resnext", 32),
    Case("cqt", "resnext", 8, 3.7, 44_100),
    Case("prepare", "fusion", FILES),
]


def write_files(folder: Path) -> None:
    """Noise in the format of the TAU clips: 24-bit stereo WAV at 48 kHz."""
    rng = np.random.default_rng(0)
    for index in range(FILES):
        (place := folder / f"class{index % CLASSES}").mkdir(parents=True, exist_ok=True)
        noise = 0.01 * rng.standard_normal((FILE_SECONDS * 48_000, 2), np.float32)
        soundfile.write(place / f"{index}.wav", noise, 48_000, "PCM_24")
