"""Fine-tuning: starting from an ascjax model's weights, or from a file that a network imports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from ascjax.config import Train
from ascjax.datasets.provenance import Provenance
from ascjax.errors import UserError, listing, suggestion
from ascjax.inference.audioset_model import named_model
from ascjax.machine import backend
from ascjax.models.adapter import is_within
from ascjax.models.network import Network, Variables, Weights, merged
from ascjax.system.progress import say

HUB_PREFIX = "hf:"
# The commits that the shipped recipes were run with, so that a new upload cannot change them.
_PINNED = {"timm/resnext50_32x4d.a1h_in1k": "cc736cb0940158d05966023116d90fca4c38dae3"}


@dataclass(frozen=True)
class Donor:
    """Weights to start from, with their classes and the clips and devices that they have seen.

    Weights that are not from ascjax are `foreign`, and keep the names that their file gives them.
    """

    source: str
    weights: Weights = field(default_factory=dict)
    foreign: dict[str, np.ndarray] | None = None
    labels: tuple[str, ...] = ()
    provenance: Provenance = field(default_factory=Provenance)


def load_donor(source: str, cache_root: Path, revision: str | None = None) -> Donor:
    """Reads a run, `yamnet`, a `.safetensors` file or its folder, or `hf:OWNER/NAME[@REVISION]`.

    `revision` is the commit that a run began with, if it is being resumed.
    """
    if source.startswith(HUB_PREFIX):
        repository, _, named = source.removeprefix(HUB_PREFIX).partition("@")
        path = download(repository, revision or named or _PINNED.get(repository))
        # The hub keeps each file in a folder that is named after its commit.
        return Donor(
            source, foreign=_tensors(path), provenance=Provenance(revision=path.parent.name)
        )
    if source.endswith(".safetensors"):
        return Donor(source, foreign=_tensors(Path(source).expanduser()))
    if (path := Path(source, "model.safetensors").expanduser()).is_file():
        return Donor(source, foreign=_tensors(path))
    model = named_model(source, cache_root)
    return Donor(source, flatten_dict(model.variables), None, model.spec.labels, model.provenance)


def download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "model.safetensors", revision=revision))
    except Exception as error:  # The hub's errors share no base class across its versions.
        raise UserError(
            f"Could not download {repository} from Hugging Face ({type(error).__name__}). Fetch "
            "its model.safetensors elsewhere, and give the file as --config.train.init_from."
        ) from error


def _tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is not a readable safetensors file: {error}.") from error


def starting_variables(
    network: Network, head: Variables, labels: Sequence[str], donor: Donor | None
) -> Variables:
    """A new head with its encoder, and in them whatever the donor has to give."""
    shapes = network.encoder_shapes()[1]
    if shapes and not donor:
        return merged(jax.device_get(backend.jit_once(lambda: network.init_encoder()[1])()), head)
    # Drawing millions of weights that a donor's will replace would only waste seconds.
    blank = merged(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes), head)
    return transplant(network, blank, labels, donor) if donor else blank


def transplant(
    network: Network, variables: Variables, labels: Sequence[str], donor: Donor
) -> Variables:
    """Takes the donor's weights. The head is new, unless the donor knows some of these classes.

    It then keeps its hidden layers too, and the rows of those classes, matched by name.
    """
    fresh, given, axes = flatten_dict(variables), donor.weights, network.class_axes()
    if donor.foreign is not None:
        if not (importer := network.traits.import_weights):
            raise UserError(
                f"The {network.part.name} network has no import_weights to read {donor.source} "
                "with. Give train.init_from a run's folder."
            )
        try:
            given = importer(donor.foreign, fresh)
        except KeyError as error:
            name = str(error.args[0])
            raise UserError(
                f"{donor.source} has no {name!r}. {suggestion(name, donor.foreign)}"
            ) from error
    head = {p for p in fresh if p in axes or is_within(p[1:], network.traits.head_layers)}
    head |= {path for path in fresh if path[0] == "fitted"}
    if donor.foreign is not None and network.traits.frozen_features:  # Its head is optional.
        head |= flatten_dict(network.split(variables)[1]).keys() - given.keys()

    def shape_for_donor(path: tuple[str, ...]) -> tuple[int, ...]:
        shape = list(fresh[path].shape)
        if path in axes:
            shape[axes[path]] = len(donor.labels)
        return tuple(shape)

    misfits = [p for p in fresh if p not in given or given[p].shape != shape_for_donor(p)]
    for path in (path for path in misfits if path not in head):
        found = f"{given[path].shape}, not {fresh[path].shape}" if path in given else "missing"
        fix = "Fine-tune with the recipe and the model settings that it was trained with."
        fix = "Check the model's settings, and its import_weights." if donor.foreign else fix
        raise UserError(f"{donor.source} does not fit: {'/'.join(path)} is {found}. {fix}")
    known = [] if misfits else [label for label in labels if label in donor.labels]
    rows = [[names.index(label) for label in known] for names in (labels, donor.labels)]
    weights = {path: np.array(x) for path, x in fresh.items()}
    for path in weights if known else weights.keys() - head:
        if path in axes:
            new, old = (np.moveaxis(x[path], axes[path], 0) for x in (weights, given))
            new[rows[0]] = old[rows[1]]
        else:
            weights[path][...] = given[path]
    if known:
        say(f"Keeping the head's rows for {len(known):,} classes that {donor.source} knows.")
    return unflatten_dict(weights)


def check_parts(network: Network, settings: Train) -> None:
    """Refuses a part to freeze or slow that the network lacks, and freezing all of it."""
    if not (settings.freeze or settings.slow):
        return
    paths = list(flatten_dict(network.shapes()["params"]))
    for pattern in (*settings.freeze, *settings.slow):
        if not any(is_within(path, [pattern]) for path in paths):
            parts = listing(dict.fromkeys(path[0] for path in paths))
            raise UserError(
                f"The network has no part {pattern!r} to freeze or slow. Its parts are {parts}; "
                "`ascjax describe` lists those inside them."
            )
    if all(is_within(path, settings.freeze) for path in paths):
        raise UserError("train.freeze names every part of the network, so nothing would learn.")
