"""Finds recipes and studies: Python files with a `get_config()`, by path or by shipped name."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ascjax.components import run_file
from ascjax.errors import UserError, suggestion
from ascjax.system import files

if TYPE_CHECKING:  # A config brings JAX with it, and `--help` lists the recipes.
    from ascjax.config import Config

# A wheel carries the recipes inside the package; a checkout keeps them beside it.
_PACKAGE = Path(__file__).parent
SHIPPED = (_PACKAGE if (_PACKAGE / "experiments").is_dir() else _PACKAGE.parent) / "experiments"


@dataclass(frozen=True)
class Variant:
    """One row of a study: a recipe with changes, and any published accuracy and log loss."""

    name: str
    recipe: "str | Config"
    changes: Mapping[str, Any] = field(default_factory=dict)
    without: str | None = None
    published: tuple[float, float] | None = None


@dataclass(frozen=True)
class Study:
    """Variants to train with each seed. The others are compared with the first."""

    variants: Sequence[Variant]
    seeds: Sequence[int] = (0, 1, 2)
    published_on: str = ""
    name: str = "study"


def recipe(source: "str | os.PathLike[str] | Config") -> "Config":
    """Returns a fresh, checked config from a shipped name, a Python file or a config.

    A run's `config.json` gives the config that it was trained with.
    """
    from ascjax.config import Config
    from ascjax.config.stored import from_stored

    if isinstance(source, Config):
        return source.checked()
    if (path := Path(source).expanduser()).suffix.lower() == ".json":
        try:
            settings = files.read_json(path)
            if not {"audio", "model", "train"} <= settings.keys():
                raise KeyError("train")
        except (OSError, ValueError, KeyError, AttributeError) as error:
            raise UserError(f"{path} is not a run's config.json ({error!r}).") from error
        return from_stored(settings, path).checked()
    config, name = _run(source, SHIPPED, Config)
    config.name = name
    with _blaming(path, "must define a network that runs"):
        return config.checked()


def study(
    source: "str | os.PathLike[str] | Study | Config",
    vary: Mapping[str, Sequence[Any]] | None = None,
) -> Study:
    """Returns a study from a shipped name, a Python file or a study, or makes one of a recipe.

    `vary` gives one setting of that recipe, and its values.
    """
    from ascjax.config import Config

    found: Any = source
    if isinstance(source, str | os.PathLike) and not str(source).lower().endswith(".json"):
        is_recipe = str(source) in shipped_names()
        found, name = _run(source, SHIPPED if is_recipe else SHIPPED / "studies", (Study, Config))
        found = replace(found, name=name)
    if isinstance(found, Study):
        if vary:
            raise UserError(f"{found.name} has its own variants. --vary goes with a recipe.")
        return found
    config = recipe(found)
    if not vary:
        return Study([Variant(config.name, config)], name=f"{config.name}-seeds")
    (setting, values), *others = vary.items()
    if others or setting == "seed":
        raise UserError("A study varies one setting, and its seeds are set by --seeds.")
    variants = [Variant(f"{setting}={value}", config, {setting: value}) for value in values]
    return Study(variants, name=f"{config.name}-{setting}")


def load_plugin(source: files.PathLike) -> None:
    """Runs a file, so that the components that it defines are registered."""
    if not (path := Path(source).expanduser()).is_file():
        raise UserError(f"The plugin {str(source)!r} is not a file. Give the path to a .py file.")
    with _blaming(path, "must be a Python file that runs"):
        _names_in(path)


def _names_in(path: Path) -> dict[str, Any]:
    """A user's file may import the modules beside it, as it could if it were run as a script."""
    folder = path.resolve().parent
    if not (folder.is_relative_to(SHIPPED.resolve()) or str(folder) in sys.path):
        sys.path.append(str(folder))
    return run_file(path)


@contextlib.contextmanager
def _blaming(path: Path, duty: str) -> Iterator[None]:
    """Turns an error in a user's file into one message that has the line's number."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename) == path.resolve()]
        where = f"line {lines[-1]}" if lines else "it"
        raise UserError(
            f"{path} {duty}, but {where} gave {type(error).__name__}: {error}"
        ) from error


def shipped_names(folder: Path = SHIPPED) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.py"))


def _run(source: str | os.PathLike[str], folder: Path, kind: Any) -> tuple[Any, str]:
    """What a file's get_config() returns, which must be of this type or types, and its name."""
    path, names = Path(source).expanduser(), shipped_names(folder)
    wanted = (kind[0] if isinstance(kind, tuple) else kind).__name__
    if str(source) in names:
        path = folder / f"{source}.py"
    if not path.is_file():
        raise UserError(
            f"{str(source)!r} is neither a file nor a shipped {wanted.lower()}. "
            + suggestion(path.stem, names)
        )
    with _blaming(path, "must define a get_config() that runs"):
        result = _names_in(path)["get_config"]()
    if not isinstance(result, kind):
        raise UserError(
            f"get_config() in {path} returns a {type(result).__name__}, but this command "
            f"takes an ascjax.{wanted}. Studies run with `ascjax study`."
        )
    return result, path.stem
