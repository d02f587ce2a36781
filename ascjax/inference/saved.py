"""The `model/` folder: safetensors and JSON. Loading unpickles nothing and runs no code."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from ascjax.config import Config, format1, stored
from ascjax.datasets.provenance import Provenance
from ascjax.errors import UserError
from ascjax.inference.model import Model, spec_of
from ascjax.inference.ood import OodDetector
from ascjax.models.network import Variables
from ascjax.store.copies import NO_SKETCHES, Sketches
from ascjax.system import files

_WEIGHTS, _SEEN, _FAMILIAR = "weights.safetensors", "seen.safetensors", "familiar.safetensors"
_SINCE_FORMAT_4 = "clip_seconds", "hears_brief_sounds"


def save_model(model: Model, folder: Path) -> None:
    """Writes `folder`, which appears only once it is whole."""
    spec, provenance = model.spec, model.provenance
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)  # A killed save may have left it.
    weights = {
        name: _rounded(name, array, model.config)
        for name, array in _by_name(model.variables).items()
    }
    seen = {"fingerprints": provenance.seen, **provenance.sketches._asdict()}
    arrays = {_WEIGHTS: weights, _SEEN: seen}
    if model.detector:
        arrays[_FAMILIAR] = {
            k: np.asarray(x, order="C") for k, x in model.detector._asdict().items()
        }
    contents = list(map(safetensors.numpy.save, arrays.values()))
    for name, content in zip(arrays, contents, strict=True):
        files.write(partial / name, content)
    description = {
        "format_version": stored.FORMAT_VERSION,
        "labels": spec.labels,
        "sample_rate": spec.framing.sample_rate,
        "temperature": spec.temperature,
        "devices": provenance.devices,
        "knows_silence": spec.knows_silence,
        "knows_familiar": model.detector is not None,
        **{name: getattr(spec, name) for name in _SINCE_FORMAT_4},
        "weights_revision": provenance.revision,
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


def load_model(path: files.PathLike) -> Model:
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
        config = stored.from_stored(settings, f"The model in {folder}", to_predict=True)
        learned = ["temperature", "knows_silence", *_SINCE_FORMAT_4 * (version >= 4)]
        spec = spec_of(config, tuple(description["labels"]), **{x: description[x] for x in learned})
        provenance = Provenance(
            seen["fingerprints"],
            Sketches(seen["codes"], seen["owners"]) if version >= 4 else NO_SKETCHES,
            tuple(description["devices"]),
            description.get("weights_revision"),
        )
        detector = OodDetector(**familiar[0]) if familiar else None
        augmentations = tuple(x["name"] for x in plugins if x["kind"] == "augmentation")
        model = Model(spec, _widened(weights), config, provenance, detector, augmentations)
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


def _fits(model: Model) -> bool:
    own, expected = _by_name(model.variables), _by_name(model.spec.network.shapes())
    return own.keys() == expected.keys() and all(own[x].shape == expected[x].shape for x in own)


def _check_values(model: Model) -> None:
    """Finds what damage it can in a model that has no checksum."""
    if not _fits(model):
        raise ValueError("its weights do not fit its labels and settings")
    for name, array in _by_name(model.variables).items():
        if not np.isfinite(array).all() or (name.endswith("/var") and (array < 0).any()):
            raise ValueError(f"{name} has impossible values")
