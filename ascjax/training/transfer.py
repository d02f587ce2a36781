"""Starting from other weights: an ascjax model, or timm's ImageNet ResNeXt."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from ascjax.errors import UserError
from ascjax.inference.saved import load_model
from ascjax.models.network import Variables

HUB_PREFIX = "hf:"
_TIMM_LEAVES = {
    "bias": ("params", "bias"),
    "running_mean": ("batch_stats", "mean"),
    "running_var": ("batch_stats", "var"),
}
_HEAD_LAYERS = ("dense", "norm", "output")

Weights = dict[tuple[str, ...], np.ndarray]


@dataclass(frozen=True)
class Donor:
    """Weights to start from, with the clips and the devices that they have seen."""

    source: str
    weights: Weights
    seen: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    devices: tuple[str, ...] = ()


def load_donor(source: str, channels: int) -> Donor:
    """Reads a run's folder, a timm `.safetensors` file, or `hf:OWNER/NAME` from Hugging Face."""
    if source.startswith(HUB_PREFIX):
        return Donor(source, timm_weights(download(source.removeprefix(HUB_PREFIX)), channels))
    if source.endswith(".safetensors"):
        return Donor(source, timm_weights(Path(source).expanduser(), channels))
    model = load_model(source)
    return Donor(source, flatten_dict(model.variables), model.seen, model.devices)


def download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the hub's errors share no base class across its versions
        raise UserError(
            f"Could not download {repository} from Hugging Face ({type(error).__name__}). Fetch "
            "its model.safetensors elsewhere, and give the file as --config.train.init_from."
        ) from error


def timm_weights(path: Path, channels: int) -> Weights:
    """A timm ResNeXt under our trunk's names, with its stem refitted to `channels` inputs."""
    try:
        tensors = safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is not a readable safetensors file: {error}.") from error
    weights = {}
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if module == "conv1" and tensor.shape[1] != channels:
            tensor = np.repeat(tensor.sum(axis=1, keepdims=True) / channels, channels, axis=1)
        if tensor.ndim == 4:
            collection, leaf, tensor = "params", "kernel", tensor.transpose(2, 3, 1, 0)
        else:
            collection, leaf = _TIMM_LEAVES.get(
                leaf, ("params", "scale" if leaf == "weight" else "")
            )
        layers = re.sub(r"\.(\d)", r"_\1", module).split(".")  # layer1.0.bn1 is layer1_0/bn1
        weights[collection, "trunk", *layers, leaf] = tensor.astype(np.float32)
    return weights


def transplant(variables: Variables, donor: Donor) -> Variables:
    """Takes every layer but the head from `donor`. timm has no input norm, so that may be new."""
    weights = flatten_dict(variables)
    for path, fresh in weights.items():
        given = donor.weights.get(path)
        if path[1].startswith(_HEAD_LAYERS) or (given is None and path[1] == "input_norm"):
            continue
        if given is None or given.shape != fresh.shape:
            found = "missing" if given is None else f"{given.shape}, not {fresh.shape}"
            raise UserError(
                f"{donor.source} does not fit this recipe: {'/'.join(path[1:])} is {found}. "
                "Fine-tune with the recipe and the model settings that it was trained with."
            )
        weights[path] = given
    return unflatten_dict(weights)
