"""A trained model: its fixed description, its weights, and a record of where it came from."""

import functools
from dataclasses import dataclass, field
from typing import Any

from ascjax.audio.segments import Framing
from ascjax.config import Config
from ascjax.datasets.provenance import Provenance
from ascjax.inference.engine import Engine
from ascjax.inference.ood import OodDetector
from ascjax.models.network import Network, Variables
from ascjax.models.pooling import Pooling
from ascjax.tasks import SINGLE_LABEL, Task


@dataclass(frozen=True)
class ModelSpec:
    """All that inference needs besides arrays.

    A model `knows_silence` if one of its classes consists of digital silence. `clip_seconds` is the
    usual length of the clips of its shortest class. A multi-label model that `hears_brief_sounds`
    gives a recording every class that one window clearly has.
    """

    network: Network
    framing: Framing
    task: Task
    labels: tuple[str, ...]
    temperature: float = 1.0
    knows_silence: bool = False
    clip_seconds: float | None = None
    hears_brief_sounds: bool = False

    @property
    def min_event_seconds(self) -> float:
        """The decoder misses events that are barely over its minimum, so short sounds get half."""
        if self.clip_seconds is None or self.clip_seconds >= 0.9 * SINGLE_LABEL.event_seconds:
            return self.task.event_seconds
        return min(self.task.event_seconds, self.clip_seconds / 2)


def spec_of(config: Config, labels: tuple[str, ...], **learned: Any) -> ModelSpec:
    network, framing = config.network(len(labels)), Framing.of(config.audio)
    return ModelSpec(network, framing, config.task, labels, **learned)


@dataclass(frozen=True)
class Model:
    """`config` is only a record, for reports and DCASE entries. Inference never reads it.

    It lacks the `users_augmentations` unless their plugin is loaded.
    """

    spec: ModelSpec
    variables: Variables
    config: Config
    provenance: Provenance = field(default_factory=Provenance)
    detector: OodDetector | None = None
    users_augmentations: tuple[str, ...] = ()

    @functools.cached_property
    def pooling(self) -> Pooling:
        gain = self.spec.network.traits.pooling_gain(self.variables)
        return Pooling(gain if self.spec.task.is_exclusive else None, self.spec.hears_brief_sounds)

    def engine(self, without: str | None = None) -> Engine:
        # With a branch removed, the embedding is no longer the one that the detector knows.
        detector = None if without else self.detector
        return Engine(self.spec.network, self.variables, without, detector)
