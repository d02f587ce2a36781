"""The `model/` folder: safetensors and JSON. Loading unpickles nothing and runs no code."""

import functools
import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Int

from ascjax import files, format1
from ascjax.config import Config, stored
from ascjax.data.copies import NO_SKETCHES, Sketches
from ascjax.errors import UserError
from ascjax.inference.engine import Engine
from ascjax.inference.events import default_min_seconds
from ascjax.inference.familiarity import Familiar
from ascjax.models.network import Network, Variables

_WEIGHTS, _SEEN, _FAMILIAR = "weights.safetensors", "seen.safetensors", "familiar.safetensors"
_SINCE_FORMAT_4 = "clip_seconds", "hears_brief_sounds", "weights_revision"


@dataclass(frozen=True)
class SavedModel:
    """`seen` fingerprints the clips that shaped the weights, and their locations.

    A model `knows_silence` if one of its classes consists of digital silence. A loaded one names
    its `users_augmentations`, which its config lacks unless their plugin is loaded.

    `clip_seconds` is the usual length of the clips of its shortest class. A multi-label model that
    `hears_brief_sounds` gives a recording every class that one window clearly has. `sketches`
    recognise re-encoded copies of the seen clips. `weights_revision` is the commit of the Hugging
    Face weights that it started from.
    """

    config: Config
    labels: tuple[str, ...]
    variables: Variables
    seen: Int[np.ndarray, " clips"]
    devices: tuple[str, ...] = ()
    temperature: float = 1.0
    knows_silence: bool = False
    users_augmentations: tuple[str, ...] = ()
    familiar: Familiar | None = None
    clip_seconds: float | None = None
    hears_brief_sounds: bool = False
    sketches: Sketches = NO_SKETCHES
    weights_revision: str | None = None

    @property
    def min_event_seconds(self) -> float:
        return default_min_seconds(self.clip_seconds, self.config.train.multi_label)

    @property
    def network(self) -> Network:
        return self.config.network(len(self.labels))

    @functools.cached_property
    def clip_gain(self) -> float | None:
        """A panel pools the logits of a clip's windows. Other models average probabilities."""
        is_pooled = self.network.is_panel and not self.config.train.multi_label
        return float(self.variables["fitted"]["clip_gain"]) if is_pooled else None

    def engine(self, without: str | None = None) -> Engine:
        # With a branch removed, the embedding is no longer the one whose averages are known.
        return Engine(self.network, self.variables, without, None if without else self.familiar)


def save_model(model: SavedModel, folder: Path) -> None:
    """Writes `folder`, which appears only once it is whole."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)  # A killed save may have left it.
    weights = {
        name: _rounded(name, array, model.config)
        for name, array in _by_name(model.variables).items()
    }
    arrays = {_WEIGHTS: weights, _SEEN: {"fingerprints": model.seen, **model.sketches._asdict()}}
    if model.familiar:
        arrays[_FAMILIAR] = {
            k: np.asarray(x, order="C") for k, x in model.familiar._asdict().items()
        }
    contents = list(map(safetensors.numpy.save, arrays.values()))
    for name, content in zip(arrays, contents, strict=True):
        files.write(partial / name, content)
    description = {
        "format_version": stored.FORMAT_VERSION,
        "labels": model.labels,
        "sample_rate": model.config.audio.sample_rate,
        "temperature": model.temperature,
        "devices": model.devices,
        "knows_silence": model.knows_silence,
        "knows_familiar": model.familiar is not None,
        **{name: getattr(model, name) for name in _SINCE_FORMAT_4},
        "config": stored.to_stored(model.config),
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
    flat = _by_name(variables).items()
    rounded = {name: _rounded(name, x, config) for name, x in flat}
    return _widened(rounded)


def _by_name(variables: Variables) -> dict[str, Any]:
    """A slash joins the steps of a path, so one that is within a step is escaped."""
    flat = flatten_dict(variables).items()
    return {"/".join(quote(step, safe="") for step in path): x for path, x in flat}


def _rounded(name: str, array: Any, config: Config) -> np.ndarray:
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return np.asarray(array, order="C")
    # Kernels are nearly all of the size. Variances and cut-offs in Hz do not fit float16.
    dtype = config.train.save_dtype if name.endswith("/kernel") else "float32"
    return np.asarray(array, dtype, order="C")


def _widened(weights: dict[str, np.ndarray]) -> Variables:
    wide = {
        name: x.astype(np.float32) if x.dtype == np.float16 else x for name, x in weights.items()
    }
    return unflatten_dict({tuple(map(unquote, name.split("/"))): x for name, x in wide.items()})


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
        if (version := description["format_version"]) > stored.FORMAT_VERSION:
            raise UserError(f"{folder} has format version {version}. Upgrade ascjax to read it.")
        names = [_WEIGHTS, _SEEN, *[_FAMILIAR] * description.get("knows_familiar", False)]
        contents = [(folder / name).read_bytes() for name in names]
        if "checksum" in description and description["checksum"] != _checksum(
            description, contents
        ):
            raise ValueError("its files do not match their checksum")
        weights, seen, *familiar = map(safetensors.numpy.load, contents)
        description = format1.completed(description) if version == 1 else description
        settings = description["config"]
        plugins = settings.get("plugins", ())
        model = SavedModel(
            config=stored.from_stored(settings, f"The model in {folder}", to_predict=True),
            labels=tuple(description["labels"]),
            variables=_widened(weights),
            seen=seen["fingerprints"],
            devices=tuple(description["devices"]),
            temperature=description["temperature"],
            knows_silence=description["knows_silence"],
            users_augmentations=tuple(x["name"] for x in plugins if x["kind"] == "augmentation"),
            familiar=Familiar(**familiar[0]) if familiar else None,
            sketches=Sketches(seen["codes"], seen["owners"]) if version >= 4 else NO_SKETCHES,
            **{name: description[name] for name in _SINCE_FORMAT_4 if version >= 4},
        )
        if "checksum" not in description:
            _check_values(model)
        if "checksum" not in description and version == 1:
            format1.check_unzeroed(weights, settings)
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"The model in {folder} is damaged ({error}). Copy it again.") from error
    if plugins and not (_fits(model) and stored.has_same_code(model.config, settings)):
        raise UserError(
            f"The model in {folder} was trained with other code: {_code_of(plugins)} no longer "
            "computes what it did. Use the file as it was then, or train again."
        )
    return model


def _code_of(plugins: list[dict[str, Any]]) -> str:
    parts = (f"the {x['kind']} {x['name']!r}" for x in plugins if x["kind"] != "augmentation")
    return " or ".join(parts)


def _fits(model: SavedModel) -> bool:
    own, expected = _by_name(model.variables), _by_name(model.network.shapes())
    return own.keys() == expected.keys() and all(own[x].shape == expected[x].shape for x in own)


def _check_values(model: SavedModel) -> None:
    """Finds what damage it can in a model that has no checksum."""
    if not _fits(model):
        raise ValueError("its weights do not fit its labels and settings")
    for name, array in _by_name(model.variables).items():
        if not np.isfinite(array).all() or (name.endswith("/var") and (array < 0).any()):
            raise ValueError(f"{name} has impossible values")
