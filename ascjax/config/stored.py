"""A config as JSON holds it, with the names of the users' components that it depends on."""

from collections.abc import Mapping
from typing import Any

from ascjax.components import SECTIONS, Part, registered
from ascjax.config import format1
from ascjax.config.config import Config, from_flat
from ascjax.errors import UserError, listing
from ascjax.models import signature

FORMAT_VERSION = 4


def users_parts(config: Config) -> list[Part]:
    network = config.network()
    parts = network.part, *network.views, *config.augmentations()
    return [part for part in parts if not part.component.is_shipped]


def to_stored(config: Config) -> dict[str, Any]:
    stored: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for name, value in config.flat().items():
        section, _, key = name.rpartition(".")
        (stored.setdefault(section, {}) if section else stored)[key] = value
    # A file's name is only a hint for the message. Nothing that is stored is ever run.
    plugins: list[dict[str, Any]] = [
        {"kind": x.kind, "name": x.name, "file": x.file and x.file.name, "settings": [*x.settings]}
        for x in (part.component for part in users_parts(config))
    ]
    for plugin, part in zip(plugins, users_parts(config), strict=True):
        if part.component.kind == "augmentation":
            plugin["signature"] = signature.of_augmentation(config.network(), part)
    return stored | {"plugins": plugins, "signature": signature.signature(config.network())}


def edited_augmentations(config: Config, stored: Mapping[str, Any]) -> list[str]:
    """The user's augmentations that no longer compute what they did when `stored` was written."""
    before = {x["name"]: x["signature"] for x in stored.get("plugins", ()) if "signature" in x}
    return [
        part.name
        for part in users_parts(config)
        if part.component.kind == "augmentation"
        and not signature.agree(
            signature.of_augmentation(config.network(), part), before.get(part.name)
        )
    ]


def missing_plugins(stored: Mapping[str, Any]) -> list[dict[str, Any]]:
    def is_loaded(plugin: dict[str, Any]) -> bool:
        found = registered(plugin["kind"]).get(plugin["name"])
        return found is not None and not found.is_shipped

    return [x for x in stored.get("plugins", ()) if not is_loaded(x)]


def from_stored(stored: Mapping[str, Any], source: object, to_predict: bool = False) -> Config:
    """The config that a run or a model was made with, whichever release stored it.

    `to_predict`, it can do without augmentations whose plugin is not loaded.
    """
    settings = _flat(stored)
    if (version := stored.get("format_version", 1)) > FORMAT_VERSION:
        raise UserError(f"{source} has format version {version}. Upgrade ascjax to read it.")
    missing = missing_plugins(stored)
    if needed := [x for x in missing if not (to_predict and x["kind"] == "augmentation")]:
        parts = listing(f"the {x['kind']} {x['name']!r}" for x in needed)
        names = ",".join(dict.fromkeys(x["file"] or "FILE.py" for x in needed))
        raise UserError(
            f"{source} needs {parts}, which ascjax does not ship. Add --plugin={names}, with the "
            "path to your copy, or in Python import that file first."
        )
    for plugin in missing:
        for name in plugin["settings"]:
            settings.pop(f"{SECTIONS[plugin['kind']]}.{name}", None)
    settings.setdefault("audio.max_frequency", None)  # Before format 4, no band was cut.
    return from_flat(format1.migrated(settings) if version == 1 else settings)


def has_same_code(config: Config, stored: Mapping[str, Any]) -> bool:
    """Whether the user's network and views compute what they did when `stored` was written."""
    return signature.matches(config.network(), stored.get("signature"))


def predated(stored: Mapping[str, Any], today: Config) -> dict[str, Any]:
    """The settings that a stored run goes on with, where `today` has them from newer defaults."""
    version, settings = stored.get("format_version", 1), _flat(stored)
    kept = format1.predated(settings) if version == 1 else {}
    if "train.copy_budget" not in settings:
        kept["train.copy_budget"] = None
    if version < 4 and today.audio.max_frequency == "auto":
        kept["audio.max_frequency"] = None
    if (
        version < 4 and today.train.cap_outsized
    ):  # Our own recipes, which set this, now balance too.
        kept["train.balanced"] = settings.get("train.balanced", False)
    return kept


def _flat(stored: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in stored.items():
        if isinstance(value, dict):
            settings |= {f"{name}.{key}": inner for key, inner in value.items()}
        elif name not in ("format_version", "plugins", "signature"):
            settings[name] = value
    return settings
