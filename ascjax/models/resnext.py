"""ResNeXt over stacked spectrograms (Lu, DCASE 2020 Task 1a). Layers are named as in timm."""

import functools

import flax.linen as nn
from jaxtyping import Array, Float

from ascjax.frontends.views import Views
from ascjax.models.layers import BatchNorm, Conv, Dense, Dropout, Mode, Network, Outputs
from ascjax.ops import backend
from ascjax.ops.pooling import halving_max_pool


class Bottleneck(nn.Module):
    width: int
    groups: int
    stride: int
    mode: Mode

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w in"]) -> Float[Array, "batch h2 w2 out"]:
        norm = functools.partial(BatchNorm, mode=self.mode)
        width, outputs, stride = self.width, 2 * self.width, (self.stride, self.stride)
        y = nn.relu(norm(width, name="bn1")(Conv(width, name="conv1")(x)))
        y = Conv(width, (3, 3), stride, self.groups, name="conv2")(y)
        y = nn.relu(norm(width, name="bn2")(y))
        y = norm(outputs, name="bn3")(Conv(outputs, name="conv3")(y))
        if self.stride > 1 or x.shape[-1] != outputs:
            x = Conv(outputs, stride=stride, name="downsample_0")(x)
            x = norm(outputs, name="downsample_1")(x)
        return nn.relu(x + y)


class Trunk(nn.Module):
    """The image network, from its stem to global average pooling."""

    widths: tuple[int, ...]
    depths: tuple[int, ...]
    groups: int
    mode: Mode

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w channels"]) -> Float[Array, "batch latent"]:
        stem = max(1, self.widths[0] // 2)
        x = Conv(stem, (7, 7), (2, 2), name="conv1")(x.astype(self.mode.dtype))
        x = halving_max_pool(nn.relu(BatchNorm(stem, self.mode, name="bn1")(x)))
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True), 1):
            for block in range(depth):
                stride = 2 if stage > 1 and block == 0 else 1
                name = f"layer{stage}_{block}"
                x = Bottleneck(width, self.groups, stride, self.mode, name=name)(x)
        return x.astype(backend.wide_dtype(x.dtype)).mean((1, 2))


class ResNeXt(Network):
    """An input norm, the trunk and a wider head."""

    @nn.compact
    def __call__(self, views: Views) -> Outputs:
        assert views.spectrogram is not None
        model = self.config.model
        x = BatchNorm(views.spectrogram.shape[-1], self.mode, name="input_norm")(views.spectrogram)
        x = embedding = Trunk(model.widths, model.depths, model.groups, self.mode, name="trunk")(x)
        for index, width in enumerate(model.head):
            x = nn.relu(Dense(width, name=f"dense{index}")(x))
        return Dense(self.classes, name="output")(Dropout(model.dropout, self.mode)(x)), embedding
