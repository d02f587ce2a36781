"""ResNeXt over stacked spectrograms (Lu, DCASE 2020 Task 1a). Layers are named as in timm."""

import re
from typing import Annotated

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float
from msgspec import Meta

from ascjax.components import network
from ascjax.errors import UserError
from ascjax.frontends.views import Views
from ascjax.layers import BatchNorm, Conv, Dense
from ascjax.layers.basic import dropout
from ascjax.machine import backend
from ascjax.models.network import Outputs, Weights
from ascjax.ops.halving import halving_max_pool
from ascjax.settings import Count, Fraction, Width, Widths

_TIMM_LEAVES = {
    "weight": ("params", "scale"),
    "bias": ("params", "bias"),
    "running_mean": ("batch_stats", "mean"),
    "running_var": ("batch_stats", "var"),
}


@network("resnext")
class ResNeXt(nn.Module):
    """An input norm, the trunk and a wider head.

    Settings:
        widths: The inner channels of each stage.
        head: The sizes of the hidden layers before the output.
        dropout: The dropout before the output.
        depths: The blocks in each stage.
        groups: The groups of each 3×3 convolution.
    """

    classes: int
    widths: Widths = (128, 256, 512, 1024)
    head: tuple[Width, ...] = (512,)
    dropout: Fraction = 0.3
    depths: tuple[Annotated[int, Meta(ge=1, le=256)], ...] = (3, 4, 6, 3)
    groups: Count = 32

    input_views = ("spectrogram",)
    head_layers = ("dense*", "output")

    @nn.compact
    def __call__(self, views: Views, train: bool) -> Outputs:
        x = BatchNorm(views.spectrogram.shape[-1], name="input_norm")(views.spectrogram, train)
        x = embedding = Trunk(self.widths, self.depths, self.groups, name="trunk")(x, train)
        for index, width in enumerate(self.head):
            x = nn.relu(Dense(width, name=f"dense{index}")(x))
        return Dense(self.classes, name="output")(dropout(x, self.dropout, train)), embedding

    def check_views(self, views: Views) -> None:
        if len(self.depths) != len(self.widths):
            raise UserError("model.depths needs one entry per model.widths.")
        if any(width % self.groups for width in self.widths):
            raise UserError(
                f"Each of model.widths must be a multiple of model.groups, {self.groups}."
            )

    def import_weights(self, tensors: dict[str, np.ndarray], fresh: Weights) -> Weights:
        """A timm ResNeXt as the trunk, with its stem refitted to our number of channels."""
        weights = {path: x for path, x in fresh.items() if path[1] == "input_norm"}
        channels = fresh["params", "trunk", "conv1", "kernel"].shape[2]
        for name, tensor in tensors.items():
            module, _, leaf = name.rpartition(".")
            collection, leaf = _TIMM_LEAVES.get(leaf, ("unused", leaf))
            if module == "conv1" and tensor.shape[1] != channels:
                tensor = np.repeat(tensor.sum(axis=1, keepdims=True) / channels, channels, axis=1)
            if tensor.ndim == 4:
                leaf, tensor = "kernel", tensor.transpose(2, 3, 1, 0)
            layers = re.sub(r"\.(\d)", r"_\1", module).split(".")  # layer1.0.bn1 is layer1_0/bn1.
            weights[collection, "trunk", *layers, leaf] = tensor
        return weights


class Trunk(nn.Module):
    """The image network, from its stem to global average pooling."""

    widths: tuple[int, ...]
    depths: tuple[int, ...]
    groups: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch h w channels"], train: bool
    ) -> Float[Array, "batch latent"]:
        stem = max(1, self.widths[0] // 2)
        x = Conv(stem, (7, 7), (2, 2), name="conv1")(x)
        x = halving_max_pool(nn.relu(BatchNorm(stem, name="bn1")(x, train)))
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True), 1):
            for block in range(depth):
                stride = 2 if stage > 1 and block == 0 else 1
                x = Bottleneck(width, self.groups, stride, name=f"layer{stage}_{block}")(x, train)
        return x.astype(backend.wide_dtype(x.dtype)).mean((1, 2))


class Bottleneck(nn.Module):
    width: int
    groups: int
    stride: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch h w in"], train: bool
    ) -> Float[Array, "batch h2 w2 out"]:
        def norm(y: Array, name: str) -> Array:
            return BatchNorm(y.shape[-1], name=name)(y, train)

        width, outputs, stride = self.width, 2 * self.width, (self.stride, self.stride)
        y = nn.relu(norm(Conv(width, name="conv1")(x), "bn1"))
        y = nn.relu(norm(Conv(width, (3, 3), stride, self.groups, name="conv2")(y), "bn2"))
        y = norm(Conv(outputs, name="conv3")(y), "bn3")
        if self.stride > 1 or x.shape[-1] != outputs:
            x = norm(Conv(outputs, stride=stride, name="downsample_0")(x), "downsample_1")
        return nn.relu(x + y)
