"""The registry of networks, views and augmentations. Shipped ones register as users' own do.

A component is a class or a function. Its parameters that have a plain default are its settings.
A parameter with one of the names in `CONTEXT` is filled in by ascjax.
"""

import contextlib
import functools
import hashlib
import importlib
import inspect
import sys
import typing
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ascjax.errors import UserError, listing
from ascjax.settings import Probability
from ascjax.system import files

Kind = Literal["network", "view", "augmentation"]
Values = Mapping[str, Any]

# The section of a config that holds the settings of each kind of component.
SECTIONS: dict[Kind, str] = {"network": "model", "view": "features", "augmentation": "augment"}
CONTEXT = {
    "network": ("classes", "sample_rate", "min_max"),
    "view": ("sample_rate",),
    "augmentation": ("sample_rate", "shard", "labels", "responses", "takes_response", "mixes"),
}
_SHIPPED = ("frontends.views", "augment", "models", "config.format1")
_RECORDERS = ("impulse_response", "microphone", "bandwidth", "codec")
# Users could take these names before ascjax did, and their stored models must still open.
_YIELDED = (
    *_RECORDERS[1:],
    *"panel yamnet yamnet_panel ast_panel harmonics coarse_spectrum yamnet_mel ast_mel".split(),
)
_OPERANDS = {"network": 0, "view": 1, "augmentation": 2}  # The audio, and before it the key.


class Setting(NamedTuple):
    type: Any
    default: Any


@dataclass(frozen=True, eq=False)
class Component:
    """`build` is the class or function, and `needs` names the context that it takes.

    The other fields are described where they are set, in `view` and `augmentation`.
    """

    kind: Kind
    name: str
    build: Any
    settings: Mapping[str, Setting]
    needs: tuple[str, ...]
    file: Path | None
    title: str = ""
    unused: Callable[[Values], Mapping[str, str]] = field(default=lambda _: {})
    after_augmentation: bool = False
    on: str = "audio"
    switches: tuple[str, ...] = ()
    has_chance: bool = False
    whole_batch: bool = False

    @property
    def is_shipped(self) -> bool:
        """A user's wrapper takes the module's name of the function that it wraps."""
        is_wrapper = hasattr(self.build, "__wrapped__")
        return str(self.build.__module__).startswith("ascjax.") and not is_wrapper

    @property
    def is_recorder(self) -> bool:
        """Whether it is an augmentation that makes audio sound as if from another recorder."""
        return self.is_shipped and self.kind == "augmentation" and self.name in _RECORDERS

    def part(self, values: Values) -> "Part":
        """This component with its own settings, picked from a section's `values`."""
        own = ((name, values.get(name, x.default)) for name, x in self.settings.items())
        return Part(self, tuple(own))


@dataclass(frozen=True)
class Part:
    """A component and the values of its settings. It is hashable, so it can key a cache."""

    component: Component
    items: tuple[tuple[str, Any], ...]

    @property
    def name(self) -> str:
        return self.component.name

    @property
    def values(self) -> dict[str, Any]:
        return dict(self.items)

    @property
    def is_on(self) -> bool:
        return all(self.values[name] for name in self.component.switches)

    def __call__(self, *operands: Any, **context: Any) -> Any:
        component, values = self.component, self.values
        if component.has_chance:
            del values[component.name]
        given = {name: context[name] for name in component.needs if name in context}
        return component.build(*operands, **values, **given)


_registry: dict[Kind, dict[str, Component]] = {kind: {} for kind in SECTIONS}


def network[F: Callable[..., Any]](name: str) -> Callable[[F], F]:
    """Registers a Flax module as the network that `model.architecture=name` chooses.

    It is called with `(views, train)`, and returns logits or `(logits, embedding)`.
    """
    _checked_name(name)
    return lambda module: _register("network", name, module)


def view[F: Callable[..., Any]](
    name: str,
    *,
    title: str = "",
    unused: Callable[[Values], Mapping[str, str]] = lambda _: {},
    after_augmentation: bool = False,
) -> Callable[[F], F]:
    """Registers a function of a batch of audio, whose result a network reads as `views.name`.

    `title` is what a DCASE entry calls it. `unused` maps its settings to those among them that have
    no effect, each with the reason. With `after_augmentation`, the view's own augmentations and
    mixup change its input, and not its result.
    """
    options: Any = {
        "title": title or name,
        "unused": unused,
        "after_augmentation": after_augmentation,
    }
    return functools.partial(_register, "view", _checked_name(name), **options)


def augmentation[F: Callable[..., Any]](
    name: str,
    *,
    on: str = "audio",
    switches: tuple[str, ...] = (),
    whole_batch: bool = False,
    title: str = "",
) -> Callable[[F], F]:
    """Registers a function of a random key and one example, which returns the changed example.

    `on` is "audio", a view's name, or "all" for the pair of every view and the targets. The setting
    `augment.name` is its chance for each example, and starts at 0. If it names some of its own
    settings as `switches`, it has no such chance, and is always applied while all of those are set.
    With `whole_batch`, it takes a device's whole batch.
    """
    if on == "all" and not (switches and whole_batch):
        raise UserError(
            f'The augmentation {name!r} is on "all", so it needs switches and whole_batch.'
        )
    options: dict[str, Any] = {"on": on, "whole_batch": whole_batch, "title": title or name}
    options |= {"switches": switches or (name,), "has_chance": not switches}
    return functools.partial(_register, "augmentation", _checked_name(name), **options)


def _checked_name(name: str) -> str:
    if not (isinstance(name, str) and name.isidentifier()):
        raise UserError(
            'A component needs a name of letters, digits and _, as in @ascjax.network("tiny"), '
            f"but it was given {name!r}."
        )
    return name


def _register[F: Callable[..., Any]](kind: Kind, name: str, build: F, **options: Any) -> F:
    module: Any = build
    if kind == "network" and not hasattr(module, "init_with_output"):
        raise UserError(f"The network {name!r} must be a subclass of flax.linen.Module.")
    if kind == "network" and "train" not in _parameters(module.__call__):
        raise UserError(f"The network {name!r} needs the method __call__(self, views, train).")
    for entry in ("__call__", "frozen_features") if kind == "network" else ():
        if method := getattr(module, entry, None):
            # Flax reads these signatures, and would fail on a name that only a type checker sees.
            method.__signature__ = inspect.signature(method, annotation_format=Format.FORWARDREF)
    settings, needs = _signature(kind, name, build)
    if options.get("has_chance"):
        settings = {name: Setting(Probability, 0.0)} | settings
    file = getattr(sys.modules.get(build.__module__), "__file__", None)
    new = Component(kind, name, build, settings, needs, file and Path(file).resolve(), **options)
    if not (new.whole_batch or {"labels", "takes_response"}.isdisjoint(needs)):
        raise UserError(
            f"The augmentation {name!r} reads a batch's labels, so it needs whole_batch."
        )
    if missing := set(new.switches) - set(settings):
        raise UserError(f"The augmentation {name!r} has no setting {listing(missing)} to switch.")
    if new.switches and not new.is_shipped and new.part({}).is_on:
        raise UserError(
            f"The augmentation {name!r} would change every run that imports it. Give "
            f"{new.switches[0]} a default of 0 or None, and turn it on in a recipe."
        )
    # The shipped components come first, so that a name of theirs is never taken.
    for old in list((_registry[kind] if new.is_shipped else registered(kind)).values()):
        # Two views may share a setting that they declare alike, as the log-mels do their floor.
        shared = {
            x
            for x in settings.keys() & old.settings.keys()
            if kind == "augmentation" or (kind == "view" and settings[x] != old.settings[x])
        }
        if old.is_shipped and old.name in _YIELDED and (old.name == name or shared):
            # Two augmentations that share only a setting both stay, and each config picks one.
            if old.name == name or kind != "augmentation":
                del _registry[kind][old.name]
            continue
        if old.name == name and old.file != new.file:
            owner = "ascjax" if old.is_shipped else old.file or "this program"
            raise UserError(f"The {kind} {name!r} is already defined by {owner}. Rename one.")
        if old.name != name and shared:
            raise UserError(
                f"The {kind}s {name!r} and {old.name!r} both have the setting "
                f"{SECTIONS[kind]}.{min(shared)}. Rename it, for instance to {name}_{min(shared)}."
            )
    _registry[kind][name] = new
    return build


def _signature(kind: Kind, name: str, build: Any) -> tuple[dict[str, Setting], tuple[str, ...]]:
    """A component's settings, and the context that it needs."""
    settings, needs = {}, []
    for parameter in list(_parameters(build).values())[_OPERANDS[kind] :]:
        default = parameter.default
        if parameter.name in CONTEXT[kind]:
            needs.append(parameter.name)
        elif default is parameter.empty:
            raise UserError(
                f"Give {parameter.name!r} a default in the {kind} {name!r}, which makes it a "
                f"setting. Without one, it must be one of: {listing(CONTEXT[kind])}."
            )
        elif _is_plain(default) and not (kind == "network" and parameter.name in _RESERVED):
            hint = _evaluated(parameter, build)
            hint = _type_of(default) if hint in _VAGUE else hint
            settings[parameter.name] = Setting(hint, default)
    return settings, tuple(needs)


# These annotations say less than a default does.
_VAGUE = (inspect.Parameter.empty, Any, tuple, list, typing.Tuple, typing.Sequence, Sequence)  # noqa: UP006
_RESERVED = ("name", "parent", "architecture")  # Flax owns the first two.


def _is_plain(value: Any) -> bool:
    """Whether JSON can hold it. Other defaults, such as an activation function, stay fixed."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def _type_of(default: Any) -> Any:
    if isinstance(default, tuple):
        return tuple.__class_getitem__((_type_of(default[0]) if default else Any, ...))
    return Any if default is None else type(default)


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    """An annotation may name a type that is imported only for a type checker."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def _evaluated(parameter: inspect.Parameter, build: Any) -> Any:
    """A parameter's type, or `Any` if it names what is not there.

    `from __future__ import annotations` leaves text, whose names may be those of a base's module.
    """
    holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
    for owner in getattr(build, "__mro__", [build]):
        scope = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        with contextlib.suppress(NameError):
            return typing.get_type_hints(holder, scope, {}, include_extras=True)["value"]
    return Any


def registered(kind: Kind) -> Mapping[str, Component]:
    """The components of one kind, in the order of their registration."""
    for module in _SHIPPED:
        importlib.import_module(f"ascjax.{module}")
    return _registry[kind]


def forget_traces() -> None:
    """Has users' components traced afresh, since in a notebook what they call may have changed.

    Compiled programs are found by their components' identities, so copies find none.
    """
    for found in _registry.values():
        found |= {name: replace(x) for name, x in found.items() if not x.is_shipped}


def run_file(path: files.PathLike) -> dict[str, Any]:
    """Runs a recipe or a plugin as a module, and returns the names that it defines."""
    path = Path(path).expanduser().resolve()
    name = f"_ascjax_file_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    module = sys.modules[name] = type(sys)(name)  # Dataclasses look their module up by name.
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return vars(module)
