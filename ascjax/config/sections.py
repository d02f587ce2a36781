"""The sections of a config. Three are open, because components bring their own settings."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from ascjax.components import Component, Kind, registered
from ascjax.errors import UserError, suggestion
from ascjax.settings import Count, Fraction, NonNegative, Positive, Probability


class Section(SimpleNamespace):
    """Settings by attribute. One that has not been given reads as its component's default.

    `_assigned` names those that have been set since the config was last checked.
    """

    __slots__ = ("_assigned",)
    _kind: ClassVar[Kind]

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        object.__setattr__(self, "_assigned", frozenset(values))

    @classmethod
    def _settled(cls, values: dict[str, Any], assigned: frozenset[str] = frozenset()) -> Any:
        section = cls(**values)
        object.__setattr__(section, "_assigned", assigned)
        return section

    def __reduce__(self) -> Any:
        return self._settled, (dict(vars(self)), self._assigned)

    def _components(self) -> list[Component]:
        return list(registered(self._kind).values())

    def __getattr__(self, name: str) -> Any:
        for component in () if name.startswith("_") else self._components():
            if name in component.settings:
                return component.settings[name].default
        raise AttributeError(f"No {self._kind} of this config has the setting {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value
        object.__setattr__(self, "_assigned", self._assigned | {name})


class Features(Section):
    """The settings of the views."""

    _kind = "view"


class Augment(Section):
    """The settings of the augmentations."""

    _kind = "augmentation"

    def _components(self) -> list[Component]:
        """A name that a user's setting shares with a shipped one is the user's only while it is on.

        A stored run may depend on that. A new run is refused it; see `_shadowed`.
        """
        found = dict(registered(self._kind))
        for theirs, ours in _clashes():
            if theirs.part(vars(self)).is_on:
                found.pop(ours.name, None)
            else:
                own = found[theirs.name].settings.items()
                kept = {k: x for k, x in own if k in theirs.switches or k not in ours.settings}
                found[theirs.name] = replace(theirs, settings=kept)
        return list(found.values())

    def _shadowed(self) -> list[tuple[Component, Component]]:
        """Each user's augmentation that is on and takes a shipped one's setting, with that one."""
        return [pair for pair in _clashes() if pair[0].part(vars(self)).is_on]


def _clashes() -> list[tuple[Component, Component]]:
    every = registered("augmentation").values()
    pairs = ((x, y) for x in every if not x.is_shipped for y in every if y.is_shipped)
    return [(theirs, ours) for theirs, ours in pairs if theirs.settings.keys() & ours.settings]


class Model(Section):
    """The network's name, as `architecture`, and its settings.

    Settings:
        architecture: The network, shipped or your own. Changing it starts from that network's
            defaults.
    """

    _kind = "network"

    def __init__(self, architecture: str = "fusion", **values: Any) -> None:
        super().__init__(architecture=architecture, **values)

    def _components(self) -> list[Component]:
        networks = registered("network")
        if not (isinstance(self.architecture, str) and self.architecture in networks):
            current = [name for name, x in networks.items() if not hasattr(x.build, "retired_for")]
            raise UserError(
                f"config.model.architecture names no network: {self.architecture!r}. "
                f"{suggestion(str(self.architecture), current)} For one of your own, add "
                "--plugin=FILE.py."
            )
        return [networks[self.architecture]]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "architecture" and value != self.architecture:
            # One network's values mean nothing to another, which starts from its own defaults.
            for inherited in vars(self).keys() - self._assigned:
                del vars(self)[inherited]
        super().__setattr__(name, value)


@dataclass(slots=True)
class Train:
    """The schedule, the optimiser and the targets.

    Settings:
        epochs: How many times training passes over the data.
        min_steps: Epochs are added until there are this many steps, which suits small data.
        batch_size: The segments in a step, over all devices. An epoch drops its last partial batch,
            and fewer segments than a batch are repeated.
        optimizer: SGD with momentum, or Adam with decoupled weight decay.
        learning_rate: The peak of the one-cycle schedule. With None, a range test finds it, which
            only SGD has.
        warmup: The share of the steps that come before the peak.
        weight_decay: How strongly kernels are pulled towards zero. Biases and norms are not.
        precision: With `auto`, accelerators use mixed precision and CPUs use float32.
        label_smoothing: The share of each target that is spread over all the classes.
        multi_label: Let a clip have several labels, each with a probability of its own.
        balanced: Draw every class equally often.
        cap_outsized: Draw a file no more than 5 times as often as the upper-quartile file, and a
            class no more than 5 times as often as the median class.
        skip_silence: Leave digital silence out of training.
        validation_fraction: The share of the training clips to set aside for validation.
        keep_best: With validation clips, keep the epoch with their lowest loss, and not the last.
        calibrate: Fit a temperature on the validation clips. `compact` and `pretrained` need none.
        init_from: Where the starting weights come from. It is a run, `yamnet`, a `.safetensors`
            file or its folder, or `hf:OWNER/NAME`, with `@REVISION` to choose a commit.
        copies: How many augmented copies of each segment get frozen features, beside the original.
        copy_budget: Once the copies hold this many segments, further ones repeat them, which saves
            computing their features.
        blend_folds: The folds of the training recordings on which an ensemble's heads are weighed.
        fine_tune: Train the frozen trunk too, on audio that is augmented at every step.
        freeze: The parts of the network that keep their weights and batch statistics.
        slow: The parts of the network that learn more slowly.
        slow_factor: The share of the learning rate that the slow parts get.
        teacher: Runs to distil from, separated by commas. They hear each training clip once,
            without augmentation.
        teacher_weight: The share of the loss that is for imitating the teacher.
        teacher_temperature: How much both sides' probabilities are softened for that.
        save_dtype: With `float16`, the saved kernels take half the space. The test score is of the
            weights as saved.
        data_location: Whether the training audio stays on the devices or streams from disk. With
            `auto`, it stays if it fits.
        checkpoint_seconds: The time between checkpoints. A resumed run may change it.
    """

    epochs: Annotated[int, Meta(ge=1, le=10**7)] = 50
    min_steps: Annotated[int, Meta(ge=0, le=10**9)] = 0
    batch_size: Annotated[int, Meta(ge=2, le=65_536)] = 128
    optimizer: Literal["sgd", "adam"] = "sgd"
    learning_rate: Positive | None = None
    warmup: Fraction = 0.3
    weight_decay: NonNegative = 0.0
    precision: Literal["auto", "float32", "mixed"] = "auto"
    label_smoothing: Fraction = 0.0
    multi_label: bool = False
    balanced: bool = False
    cap_outsized: bool = False
    skip_silence: bool = True
    validation_fraction: Fraction = 0.0
    keep_best: bool = True
    calibrate: bool = False
    init_from: str | None = None
    copies: Annotated[int, Meta(ge=0, le=1024)] = 3
    copy_budget: Annotated[int, Meta(ge=1)] | None = None
    blend_folds: Annotated[int, Meta(ge=2, le=100)] = 3
    fine_tune: bool = False
    freeze: tuple[str, ...] = ()
    slow: tuple[str, ...] = ()
    slow_factor: Probability = 0.1
    teacher: str | None = None
    teacher_weight: Probability = 0.5
    teacher_temperature: Positive = 2.0
    save_dtype: Literal["float32", "float16"] = "float32"
    data_location: Literal["auto", "device", "stream"] = "auto"
    checkpoint_seconds: NonNegative = 60.0


@dataclass(slots=True)
class RangeTest:
    """The search for the peak rate that runs when `train.learning_rate` is None.

    Settings:
        sweeps: How many times the rate is swept. The peak is a tenth of the median rate at the
            lowest loss.
        steps: The steps in each sweep.
        min_rate: The rate at which a sweep starts.
        max_rate: The rate at which a sweep ends.
        chunk_size: The sweeps that are vmapped together. With None, it is as many as fit on an
            accelerator, and 1 on a CPU.
    """

    sweeps: Count = 7
    steps: Annotated[int, Meta(ge=2, le=65_536)] = 50
    min_rate: Positive = 1e-7
    max_rate: Positive = 1e2
    chunk_size: Count | None = None
