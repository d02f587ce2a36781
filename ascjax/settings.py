"""The types of settings, with their ranges, and the settings that decoding audio depends on."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1_000, 384_000

# The upper bounds are far past any use. They turn a slip into a message, and not into a hang.
Count = Annotated[int, Meta(ge=1, le=65_536)]
Width = Annotated[int, Meta(ge=1, le=16_384)]
Widths = Annotated[tuple[Width, ...], Meta(min_length=1, max_length=32)]
FftSize = Annotated[int, Meta(ge=16, le=65_536)]
Positive = Annotated[float, Meta(gt=0, le=1e6)]
NonNegative = Annotated[float, Meta(ge=0, le=1e6)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]


@dataclass(slots=True)
class Audio:
    """How recordings are cut into the segments that a model classifies.

    Settings:
        sample_rate: Every recording is resampled to this rate, in Hz.
        segment_seconds: The length of the audio that the model classifies at a time.
        max_frequency: The model hears nothing above this, in Hz. With `auto`, training sets it
            under the band of its files, if that is narrower than the model's or gives a class away.
    """

    sample_rate: Annotated[int, Meta(ge=MIN_SAMPLE_RATE, le=MAX_SAMPLE_RATE)] = 48_000
    segment_seconds: Annotated[float, Meta(ge=0.01, le=60)] = 1.0
    max_frequency: Annotated[int, Meta(ge=100, le=MAX_SAMPLE_RATE)] | Literal["auto"] | None = (
        "auto"
    )

    @property
    def cutoff(self) -> int | None:
        """`max_frequency`, if it is a number that removes anything."""
        hz = self.max_frequency
        return hz if isinstance(hz, int) and 2 * hz < self.sample_rate else None

    @property
    def segment_samples(self) -> int:
        return round(self.segment_seconds * self.sample_rate)
