"""Writes the tables of docs/configuration.md from the settings' own descriptions.

    python -m tools.settings_page

A description is a line under `Settings:` in the docstring of the class or function that owns it.
"""

import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from ascjax.components import SECTIONS, Component, Setting, registered
from ascjax.config import Audio, Config, Model, RangeTest, Train
from ascjax.config.values import choices_of

PAGE = Path(__file__).parents[1] / "docs/configuration.md"
MARK = "<!-- tools.settings_page writes the rest of this page. -->\n"


def _descriptions(owner: Any) -> dict[str, str]:
    found: dict[str, str] = {}
    for source in reversed(getattr(owner, "__mro__", [owner])):
        section = inspect.cleandoc(source.__doc__ or "").partition("\nSettings:\n")[2]
        rows = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
        found |= {name: " ".join(text.split()) for name, text in rows}
    return found


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_text, value)) or "empty"
    if isinstance(value, float):
        return f"{value:g}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _rows(prefix: str, settings: Mapping[str, Setting], texts: Mapping[str, str]) -> Iterator[str]:
    for name, setting in settings.items():
        choices = ", ".join(f"`{choice}`" for choice in choices_of(setting.type))
        meaning = texts[name] + f" Choose from {choices}." * bool(choices)
        yield f"| `{prefix}{name}` | {_text(setting.default)} | {meaning} |\n"


def _fields(prefix: str, owner: Any) -> Iterator[str]:
    texts = _descriptions(owner)
    settings = {
        x.name: Setting(x.type, x.default) for x in fields(owner) if x.name in texts or prefix
    }
    return _rows(prefix, settings, texts)


def _own(component: Component, shown: set[str]) -> Iterator[str]:
    texts = _descriptions(component.build)
    if component.has_chance:
        summary = component.build.__doc__.splitlines()[0]
        texts[component.name] = f"{summary} This is the chance for each example."
    settings = {name: x for name, x in component.settings.items() if name not in shown}
    shown.update(settings)
    return _rows(f"{SECTIONS[component.kind]}.", settings, texts)


def _table(title: str, rows: list[str], note: str = "") -> str:
    header = "| Setting | Default | Meaning |\n| --- | --- | --- |\n"
    return f"\n{title}\n\n" + f"{note}\n\n" * bool(note) + header + "".join(rows) if rows else ""


def generated() -> str:
    views, networks, augmentations = (
        [x for x in registered(kind).values() if x.is_shipped]
        for kind in ("view", "network", "augmentation")
    )
    choice = _rows("model.", {"architecture": Setting(str, "fusion")}, _descriptions(Model))
    shown: set[str] = set()
    parts = [_table("## The run", [*_fields("", Config), *_fields("audio.", Audio), *choice])]
    parts.append("\n## Views\n\nA view's settings apply when the network reads that view.\n")
    parts += [_table(f"### `{x.name}`", list(_own(x, shown))) for x in views]
    parts.append("\n## Networks\n")
    current = (x for x in networks if not hasattr(x.build, "retired_for"))
    parts += [_table(f"### `{x.name}`", list(_own(x, set()))) for x in current]
    rows = [row for x in augmentations for row in _own(x, set())]
    parts.append(_table("## Augmentation", rows, "These are applied in the order of the table."))
    parts.append(_table("## Training", list(_fields("train.", Train))))
    return "".join([*parts, _table("## The range test", list(_fields("range_test.", RangeTest)))])


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text("utf-8").partition(MARK)[0] + MARK + generated(), "utf-8")
