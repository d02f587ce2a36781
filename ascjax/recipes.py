"""Finds recipes and studies: Python files with a `get_config()`, by path or by shipped name."""

import os
import runpy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

from ascjax import files
from ascjax.config import Branch, Config, from_dict
from ascjax.errors import UserError, suggestion

T = TypeVar("T")

# A wheel carries the recipes inside the package; a checkout keeps them beside it.
_PACKAGE = Path(__file__).parent
SHIPPED = (_PACKAGE if (_PACKAGE / "experiments").is_dir() else _PACKAGE.parent) / "experiments"


@dataclass(frozen=True)
class Variant:
    """One row of a study: a recipe with changes, and any published accuracy and log loss."""

    name: str
    recipe: str | Config
    changes: Mapping[str, Any] = field(default_factory=dict)
    without: Branch | None = None
    published: tuple[float, float] | None = None


@dataclass(frozen=True)
class Study:
    """Variants to train with each seed. The others are compared with the first."""

    variants: Sequence[Variant]
    seeds: Sequence[int] = (0, 1, 2)
    published_on: str = ""
    name: str = "study"


def recipe(source: str | os.PathLike[str] | Config) -> Config:
    """Returns a fresh, checked config from a shipped name, a Python file or a config.

    A run's `config.json` gives the config that it was trained with.
    """
    if isinstance(source, Config):
        return source.checked()
    if (path := Path(source).expanduser()).suffix.lower() == ".json":
        try:
            settings = files.read_json(path)
            sections = {part.name: settings[part.name] for part in fields(Config)}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is not a run's config.json ({error!r}).") from error
        return from_dict(settings | sections)
    config, name = _run(source, SHIPPED, Config)
    config.name = name
    return config.checked()


def study(source: str | os.PathLike[str] | Study) -> Study:
    """Returns a study from a shipped name, a Python file or a study."""
    if isinstance(source, Study):
        return source
    found, name = _run(source, SHIPPED / "studies", Study)
    return Study(found.variants, found.seeds, found.published_on, name)


def shipped_names(folder: Path = SHIPPED) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.py"))


def _run(source: str | os.PathLike[str], folder: Path, kind: type[T]) -> tuple[T, str]:
    path, names = Path(source).expanduser(), shipped_names(folder)
    if str(source) in names:
        path = folder / f"{source}.py"
    if not path.is_file():
        raise UserError(
            f"{str(source)!r} is neither a file nor a shipped {kind.__name__.lower()}. "
            + suggestion(path.stem, names)
        )
    try:
        result = runpy.run_path(str(path))["get_config"]()
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"{path} must define a get_config() that runs, but it gave "
            f"{type(error).__name__}: {error}"
        ) from error
    if not isinstance(result, kind):
        raise UserError(
            f"get_config() in {path} returns a {type(result).__name__}, but this command "
            f"takes an ascjax.{kind.__name__}. Studies run with `ascjax study`."
        )
    return result, path.stem
