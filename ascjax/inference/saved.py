"""The `model/` folder: safetensors and JSON. Loading unpickles nothing and runs no code."""

import hashlib
import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Int

from ascjax import files
from ascjax.config import Config, from_stored
from ascjax.errors import UserError
from ascjax.models.network import Variables, variable_shapes

FORMAT_VERSION = 1

_ARRAY_FILES = ("weights.safetensors", "seen.safetensors")
_ZEROED_BYTES = 2048


@dataclass(frozen=True)
class SavedModel:
    """`seen` fingerprints the clips that shaped the weights, and their locations.

    A model `knows_silence` if one of its classes consists of digital silence.
    """

    config: Config
    labels: tuple[str, ...]
    variables: Variables
    seen: Int[np.ndarray, " clips"]
    devices: tuple[str, ...] = ()
    temperature: float = 1.0
    knows_silence: bool = False


def save_model(model: SavedModel, folder: Path) -> None:
    """Writes `folder`, which appears only once it is whole."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)  # left by a killed save
    weights = {
        name: np.ascontiguousarray(array, _stored_type(name, model.config))
        for name, array in flatten_dict(model.variables, sep="/").items()
    }
    contents = [safetensors.numpy.save(x) for x in (weights, {"fingerprints": model.seen})]
    for name, content in zip(_ARRAY_FILES, contents, strict=True):
        files.write(partial / name, content)
    description = {
        "format_version": FORMAT_VERSION,
        "labels": model.labels,
        "sample_rate": model.config.audio.sample_rate,
        "temperature": model.temperature,
        "devices": model.devices,
        "knows_silence": model.knows_silence,
        "config": asdict(model.config),
    }
    files.write_json(
        partial / "model.json", description | {"checksum": _checksum(description, contents)}
    )
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


def _checksum(description: dict[str, Any], contents: list[bytes]) -> str:
    """It covers the description's values and not its text, whose line endings a copy may change."""
    values = {name: value for name, value in description.items() if name != "checksum"}
    digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode())
    for content in contents:
        digest.update(content)
    return digest.hexdigest()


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
        contents = [(folder / name).read_bytes() for name in _ARRAY_FILES]
        if "checksum" in description and description["checksum"] != _checksum(
            description, contents
        ):
            raise ValueError("its files do not match their checksum")
        weights, seen = map(safetensors.numpy.load, contents)
        labels, config = tuple(description["labels"]), from_stored(description["config"])
        if "checksum" not in description:
            _check_without_checksum(weights, config, len(labels))
        # Models that predate this field show a class of silence only by its name.
        names_silence = any("silen" in label.casefold() for label in labels)
        return SavedModel(
            config=config,
            labels=labels,
            variables=_widened(weights),
            seen=seen["fingerprints"],
            devices=tuple(description["devices"]),
            temperature=description["temperature"],
            knows_silence=description.get("knows_silence", names_silence),
        )
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"The model in {folder} is damaged ({error}). Copy it again.") from error


def _check_without_checksum(weights: dict[str, np.ndarray], config: Config, classes: int) -> None:
    """Finds what damage it can in a model that was stored before there were checksums."""
    shapes = flatten_dict(variable_shapes(config, classes), sep="/")
    if {name: x.shape for name, x in shapes.items()} != {n: x.shape for n, x in weights.items()}:
        raise ValueError("its weights do not fit its labels and settings")
    for name, array in weights.items():
        if not np.isfinite(array).all() or (name.endswith("/var") and (array < 0).any()):
            raise ValueError(f"{name} has impossible values")
        # Unused rows of a layer that starts at zero, and a donor's dead filters, can truly be zero.
        starts_at_zero = config.model.architecture == "texture" and "/output/" in name
        is_dense = name.endswith("/kernel") and not (starts_at_zero or config.train.init_from)
        if is_dense and bytes(_ZEROED_BYTES) in array.tobytes():
            raise ValueError(f"part of {name} is zeroed")
