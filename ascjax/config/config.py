"""A whole config: its settings by dotted name, its components, and its checks."""

import copy
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from typing import Annotated, Any, NoReturn

from msgspec import Meta

from ascjax.components import SECTIONS, Component, Part, Setting, registered
from ascjax.config.sections import Augment, Features, Model, RangeTest, Section, Train
from ascjax.config.values import converted
from ascjax.errors import UserError, listing, suggestion
from ascjax.models import network as networks
from ascjax.models.network import Network
from ascjax.settings import Audio
from ascjax.tasks import MULTI_LABEL, SINGLE_LABEL, Task


@dataclass(slots=True)
class Config:
    """A recipe. With no changes, it is the fusion report's.

    Settings:
        name: Names the run's default folder. A recipe takes the name of its file.
        seed: Seeds the starting weights, the order of the examples and their augmentation.
    """

    name: str = "custom"
    seed: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    audio: Audio = field(default_factory=Audio)
    features: Features = field(default_factory=Features)
    model: Model = field(default_factory=Model)
    augment: Augment = field(default_factory=Augment)
    train: Train = field(default_factory=Train)
    range_test: RangeTest = field(default_factory=RangeTest)

    @property
    def crop_samples(self) -> int:
        """The length of a training example, which is never more than a segment."""
        seconds = min(self.augment.crop_seconds or float("inf"), self.audio.segment_seconds)
        return round(seconds * self.audio.sample_rate)

    @property
    def task(self) -> Task:
        return MULTI_LABEL if self.train.multi_label else SINGLE_LABEL

    @property
    def caches_features(self) -> bool:
        """Whether the steps read frozen features, which are computed once, and not the audio."""
        return bool(self.network().traits.frozen_features) and not self.train.fine_tune

    def network(self, classes: int = 2) -> Network:
        """The network and the views that it reads, each with its own settings."""
        (component,) = self.model._components()
        views = tuple(view.part(vars(self.features)) for view in registered("view").values())
        size = self.audio.sample_rate, self.audio.segment_samples
        found = networks.with_its_views(Network(component.part(vars(self.model)), views, *size, 2))
        train = self.train
        return replace(found, classes=classes, precision=train.precision, frozen=train.freeze)

    def augmentations(self) -> tuple[Part, ...]:
        """The augmentations that change something, in the order of their registration."""
        is_cropped = self.crop_samples < self.audio.segment_samples
        parts = [x for x in _fitting_augmentations(self) if not _comes_too_late(x, self)]
        return tuple(x for x in parts if x.is_on and (x.name != "crop" or is_cropped))

    def flat(self) -> dict[str, Any]:
        """The settings of this run, by dotted name."""
        return _given(self.checked())

    def effective(self) -> dict[str, Any]:
        """`flat`, less the settings that have no effect beside the others."""
        idle = _in_use(checked := self.checked())[1]
        return {name: value for name, value in _given(checked).items() if name not in idle}

    def defaults(self) -> dict[str, Any]:
        """The default of every setting that goes with this config's network."""
        return {name: setting.default for name, setting in _declared(self).items()}

    def override(self, changes: Mapping[str, Any]) -> "Config":
        """A checked copy with `changes`, such as `{"train.epochs": 5}`. Values may be text."""
        config, unused = _resolved(self, changes)
        for name, reason in unused.items():
            raise UserError(f"config.{name} would have no effect, because {reason}.")
        _check(config)
        return config

    def unused(self, changes: Mapping[str, Any]) -> dict[str, str]:
        """Those of `changes` that this run would ignore, each with the reason."""
        return _resolved(self, changes)[1]

    def checked(self) -> "Config":
        """A copy whose types, ranges and combinations are known to be good."""
        return self.override({})


def from_flat(settings: Mapping[str, Any]) -> Config:
    """A config from stored settings, whose names and types are checked, but not how they fit."""
    config = _built(settings)
    if foreign := settings.keys() - _declared(config).keys():
        _refuse(min(foreign), config)
    return _resolved(config, {})[0]


def _given(config: Config) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in (x.name for x in fields(config)):
        value: Any = getattr(config, name)
        if isinstance(value, Section) or is_dataclass(value):
            inner = vars(value) if isinstance(value, Section) else asdict(value)  # type: ignore[arg-type]
            settings |= {f"{name}.{key}": x for key, x in inner.items()}
        else:
            settings[name] = value
    return settings


def _built(settings: Mapping[str, Any]) -> Config:
    config = Config()
    for name, value in settings.items():
        _assign(config, name, value)
    for name in SECTIONS.values():
        section = getattr(config, name)
        setattr(config, name, section._settled(vars(section)))
    return config


def _assign(config: Config, name: str, value: Any) -> None:
    section, _, key = name.partition(".")
    if name not in _CLOSED and not (section in SECTIONS.values() and key.isidentifier()):
        _refuse(name, config)
    setattr(getattr(config, section) if key else config, key or section, value)


def _closed(owner: Any, prefix: str = "") -> dict[str, Setting]:
    """The settings that belong to no component."""
    settings: dict[str, Any] = {}
    for x in fields(owner):
        if is_dataclass(x.type):
            settings |= _closed(x.type, f"{x.name}.")
        elif x.name not in SECTIONS.values():
            settings[prefix + x.name] = Setting(x.type, x.default)
    return settings


_CLOSED = _closed(Config)


def _settings_of(components: Iterable[Component]) -> dict[str, Setting]:
    return {f"{SECTIONS[x.kind]}.{name}": s for x in components for name, s in x.settings.items()}


def _declared(config: Config) -> dict[str, Setting]:
    """Every setting that goes with this config's network."""
    sections = config.model, config.features, config.augment
    own = _settings_of(x for section in sections for x in section._components())
    return _CLOSED | {"model.architecture": Setting(str, "fusion")} | own


def _refuse(name: str, config: Config) -> NoReturn:
    raise UserError(f"The config has no field {name!r}. {suggestion(name, _declared(config))}")


def _resolved(base: Config, changes: Mapping[str, Any]) -> tuple[Config, dict[str, str]]:
    """The config with every setting that its run has, and the changes that would do nothing."""
    draft = copy.deepcopy(base)
    for name, value in changes.items():
        _assign(draft, name, value)
    sections = {name: getattr(draft, name) for name in SECTIONS.values()}
    changed = {*changes, *(f"{s}.{name}" for s, x in sections.items() for name in x._assigned)}
    given, declared, unused = _given(draft), _declared(draft), {}
    for name in sorted(given.keys() - declared.keys()):
        if name not in _settings_of(registered("network").values()):
            _refuse(name, draft)
        own = listing(draft.model._components()[0].settings) or "no others"
        unused[name] = f"the {draft.model.architecture} network has no such setting; it has {own}"
    values = {
        name: converted(name, given.get(name, x.default), x, name in changed)
        for name, x in declared.items()
    }
    kept, idle = _in_use(_built(values))
    switches = {f"augment.{n}" for x in registered("augmentation").values() for n in x.switches}
    for name in sorted(changed & idle.keys()):
        # Stating a default, or turning off what is not on, gets the user what they asked for.
        if values[name] != declared[name].default and (values[name] or name not in switches):
            unused[name] = idle[name]
    return _built({name: value for name, value in values.items() if name in kept}), unused


def _fitting_augmentations(config: Config) -> list[Part]:
    """The augmentations, on or off, that have something to act on."""
    stages = {"audio", "all", *(view.name for view in config.network().views)}
    parts = [x.part(vars(config.augment)) for x in config.augment._components()]
    for part in parts:
        if part.is_on and part.component.on not in {*stages, *registered("view")}:
            raise UserError(
                f"The augmentation {part.name!r} is on {part.component.on!r}, which is no view. "
                + suggestion(part.component.on, ["audio", *registered("view")])
            )
    return [part for part in parts if part.component.on in stages]


def _comes_too_late(part: Part, config: Config) -> bool:
    return part.component.on != "audio" and config.caches_features


def _in_use(config: Config) -> tuple[set[str], dict[str, str]]:
    """The settings that the config keeps, and the reason why each idle one has no effect."""
    network, fitting, train = config.network(), _fitting_augmentations(config), config.train
    traits = network.traits
    # A user's augmentation that is off is left out, so that the run does not depend on its file.
    parts = [
        network.part,
        *network.views,
        *(x for x in fitting if x.is_on or x.component.is_shipped),
    ]
    kept = {*_CLOSED, "model.architecture", *_settings_of(part.component for part in parts)}
    reads = f"the network reads only {listing(f'views.{view.name}' for view in network.views)}"
    idle = dict.fromkeys(_declared(config).keys() - kept, reads)
    idle |= {f"model.{k}": why for k, why in traits.unused_settings().items()}
    for view in network.views:
        idle |= {f"features.{k}": why for k, why in view.component.unused(view.values).items()}
    for part in fitting:
        for switch in (name for name in part.component.switches if not part.values[name]):
            reason = f"augment.{switch} is {part.values[switch]}"
            idle |= {f"augment.{name}": reason for name in part.values if name != switch}
        if _comes_too_late(part, config):
            reason = "frozen features are computed once, so only the audio can be augmented"
            idle |= {f"augment.{name}": reason for name in part.values}
    for prefix, is_idle, reason in (
        ("train.copies", not traits.frozen_features, "the network has no frozen features"),
        ("train.copy_budget", not traits.frozen_features, "the network has no frozen features"),
        ("train.blend_folds", not traits.prefit, "the network is no ensemble of heads"),
        (
            "train.fine_tune",
            train.fine_tune and not network.encoder_shapes()[1],
            "no trunk is frozen",
        ),
        ("range_test.", train.learning_rate, "train.learning_rate is set"),
        ("train.teacher_", not train.teacher, "there is no train.teacher"),
        ("train.slow_", not train.slow, "train.slow names no part"),
    ):
        idle |= {name: reason for name in _CLOSED if is_idle and name.startswith(prefix)}
    return kept, idle


def _check(config: Config) -> None:
    networks.check(replace(config.network(), samples=config.crop_samples))
    if config.network().traits.prefit and not config.train.learning_rate:
        raise UserError("An ensemble of heads has no range test. Set train.learning_rate.")
    if not (config.train.learning_rate or config.train.optimizer == "sgd"):
        raise UserError("The range test is for SGD. With Adam, set train.learning_rate.")
    for component in (x.component for x in config.augmentations() if config.caches_features):
        if not component.is_shipped and {"labels", "shard"} & set(component.needs):
            raise UserError(
                f"The augmentation {component.name!r} reads other examples, but frozen features "
                "are cached before there is a split. Set train.fine_tune, or turn it off."
            )
    search = config.range_test
    for name, (low, high) in {
        "augment.stretch_range": config.augment.stretch_range,
        "augment.noise_range": config.augment.noise_range,
        "range_test.min_rate and max_rate": (search.min_rate, search.max_rate),
    }.items():
        if low > high:
            raise UserError(f"{name} must run from low to high, not {json.dumps([low, high])}.")
