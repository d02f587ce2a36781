"""The `model/` folder: safetensors and JSON. Loading unpickles nothing and runs no code."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Int

from ascjax import files
from ascjax.config import Config, from_dict
from ascjax.errors import UserError
from ascjax.models.network import Variables

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SavedModel:
    """`seen` fingerprints the clips that shaped the weights, and their locations."""

    config: Config
    labels: tuple[str, ...]
    variables: Variables
    seen: Int[np.ndarray, " clips"]
    devices: tuple[str, ...] = ()
    temperature: float = 1.0


def save_model(model: SavedModel, folder: Path) -> None:
    """Writes `folder`, which appears only once it is whole."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)  # left by a killed save
    weights = {
        name: np.ascontiguousarray(array, _stored_type(name, model.config))
        for name, array in flatten_dict(model.variables, sep="/").items()
    }
    files.write(partial / "weights.safetensors", safetensors.numpy.save(weights))
    files.write(partial / "seen.safetensors", safetensors.numpy.save({"fingerprints": model.seen}))
    description = {
        "format_version": FORMAT_VERSION,
        "labels": model.labels,
        "sample_rate": model.config.audio.sample_rate,
        "temperature": model.temperature,
        "devices": model.devices,
        "config": asdict(model.config),
    }
    files.write_json(partial / "model.json", description)
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


def as_stored(variables: Variables, config: Config) -> Variables:
    """The weights as they will be after saving and loading."""
    flat = flatten_dict(variables, sep="/").items()
    rounded = {name: np.asarray(x, _stored_type(name, config)) for name, x in flat}
    return _widened(rounded)


def _stored_type(name: str, config: Config) -> str:
    # Kernels are nearly all of the size. Variances and cut-offs in Hz do not fit float16.
    return config.train.save_dtype if name.endswith("/kernel") else "float32"


def _widened(weights: dict[str, np.ndarray]) -> Variables:
    return unflatten_dict({name: np.asarray(x, np.float32) for name, x in weights.items()}, "/")


def load_model(path: files.PathLike) -> SavedModel:
    """Reads a run's folder, or the `model/` folder inside it."""
    given = Path(path).expanduser()
    folder = given if (given / "model.json").is_file() else given / "model"
    if not (folder / "model.json").is_file():
        hint = (
            "Its run has not finished; run the same train command again to resume it."
            if (given / "config.json").is_file()
            else "Give the workdir of a finished run, or its model/ folder."
        )
        raise UserError(f"There is no model in {given}. {hint}")
    try:
        description = files.read_json(folder / "model.json")
        if (version := description["format_version"]) > FORMAT_VERSION:
            raise UserError(f"{folder} has format version {version}. Upgrade ascjax to read it.")
        return SavedModel(
            config=from_dict(description["config"]),
            labels=tuple(description["labels"]),
            variables=_widened(safetensors.numpy.load_file(folder / "weights.safetensors")),
            seen=safetensors.numpy.load_file(folder / "seen.safetensors")["fingerprints"],
            devices=tuple(description["devices"]),
            temperature=description["temperature"],
        )
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"The model in {folder} is damaged ({error!r}). Copy it again.") from error
