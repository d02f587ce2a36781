"""The networks in plain PyTorch: the peer for speed, and an independent check of values.

They take the same inputs as ours, except that spectrograms are precomputed and channels come
first. One-dimensional layers are two-dimensional with a height of 1, so channels-last applies.
"""

import itertools
import math
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from flax.traverse_util import flatten_dict
from torch import Tensor, nn
from torch.nn import functional

from ascjax.config import Config


def named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def block(conv: nn.Module, width: int, pool: int | tuple[int, int]) -> nn.Sequential:
    return named(conv=conv, norm=nn.BatchNorm2d(width), act=nn.LeakyReLU(), pool=nn.MaxPool2d(pool))


class Sinc(nn.Module):
    def __init__(self, filters: int, sample_rate: int) -> None:
        super().__init__()
        ends = 2595 * np.log10(1 + np.array([30, sample_rate / 2 - 100]) / 700)
        edges = torch.tensor(700 * (10 ** (np.linspace(*ends, filters + 1) / 2595) - 1)).float()
        self.low_hz, self.band_hz = nn.Parameter(edges[:-1]), nn.Parameter(edges.diff())
        self.sample_rate = sample_rate

    def forward(self, x: Tensor) -> Tensor:
        low = 50 + self.low_hz.abs()[:, None]
        high = (low + 50 + self.band_hz.abs()[:, None]).clamp(max=self.sample_rate / 2)
        like: dict[str, Any] = {"dtype": low.dtype, "device": low.device}
        angle = 2 * torch.pi * torch.arange(-125, 0, **like) / self.sample_rate
        window = 0.54 - 0.46 * torch.cos(2 * torch.pi * torch.linspace(0, 124.5, 125, **like) / 251)
        left = (torch.sin(high * angle) - torch.sin(low * angle)) / (angle * (high - low)) * window
        taps = torch.cat([left, torch.ones_like(low), left.flip(1)], dim=1)
        return functional.conv2d(x, taps[:, None, None], padding=(0, 125))


class FourBins(nn.Module):
    """Adaptive average pooling to (1, 4), in a form that ONNX can hold at any width."""

    def forward(self, x: Tensor) -> Tensor:
        frames = int(x.shape[3])
        bins = [x[..., i * frames // 4 : math.ceil((i + 1) * frames / 4)] for i in range(4)]
        return torch.stack([part.mean((2, 3)) for part in bins], dim=2).flatten(1)


class Branch(nn.Sequential):
    def __init__(self, config: Config, waveform: bool) -> None:
        super().__init__()
        inputs = 1 if waveform else len(config.features.kinds)
        for index, width in enumerate(config.model.widths):
            conv: nn.Module = nn.Conv2d(inputs, width, 3, padding=1)
            if waveform and index == 0:
                conv = Sinc(width, config.audio.sample_rate)
            elif waveform:
                conv = nn.Conv2d(inputs, width, (1, 7), padding=(0, 3))
            pool = (1, config.model.waveform_pool) if waveform else 2
            self.add_module(f"block{index}", block(conv, width, pool))
            inputs = width
        self.add_module("latent", FourBins())


class Fusion(nn.Module):
    """Sum fusion with a sinc first layer."""

    def __init__(self, config: Config, classes: int) -> None:
        super().__init__()
        self.waveform, self.spectrogram = Branch(config, True), Branch(config, False)
        self.head, inputs = nn.Sequential(), 4 * config.model.widths[-1]
        for index, width in enumerate(config.model.head):
            self.head.add_module(f"drop{index}", nn.Dropout(config.model.dropout))
            self.head.add_module(f"dense{index}", nn.Linear(inputs, width))
            self.head.add_module(f"act{index}", nn.LeakyReLU())
            self.head.add_module(f"norm{index}", nn.BatchNorm1d(width))
            inputs = width
        self.head.add_module("drop", nn.Dropout(config.model.dropout))
        self.head.add_module("output", nn.Linear(inputs, classes))

    def forward(self, audio: Tensor, spectrogram: Tensor) -> Tensor:
        return self.head(self.waveform(audio[:, None, None]) + self.spectrogram(spectrogram))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, groups: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, 1, groups=groups, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 2 * width, 1, bias=False), nn.BatchNorm2d(2 * width)
        self.downsample = nn.Sequential()
        if stride > 1 or inputs != 2 * width:
            self.downsample.append(nn.Conv2d(inputs, 2 * width, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(2 * width))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).relu_()
        return (self.bn3(self.conv3(y)) + self.downsample(x)).relu_()


def trunk(config: Config, channels: int) -> nn.Sequential:
    """ResNeXt up to its pooled features, with timm's names for its weights."""
    model, inputs = config.model, config.model.widths[0] // 2
    layers = named(
        conv1=nn.Conv2d(channels, inputs, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(inputs),
        act=nn.ReLU(inplace=True),
        pool=nn.MaxPool2d(3, 2, 1),
    )
    for stage, (width, depth) in enumerate(zip(model.widths, model.depths, strict=True), 1):
        blocks = [Bottleneck(inputs, width, model.groups, 1 if stage == 1 else 2)]
        blocks += [Bottleneck(2 * width, width, model.groups, 1) for _ in range(depth - 1)]
        layers.add_module(f"layer{stage}", nn.Sequential(*blocks))
        inputs = 2 * width
    layers.add_module("latent", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    return layers


class ResNeXt(nn.Module):
    def __init__(self, config: Config, classes: int) -> None:
        super().__init__()
        channels, (hidden,) = len(config.features.kinds), config.model.head
        self.input_norm, self.trunk = nn.BatchNorm2d(channels), trunk(config, channels)
        self.head = named(
            dense0=nn.Linear(2 * config.model.widths[-1], hidden),
            act=nn.ReLU(),
            drop=nn.Dropout(config.model.dropout),
            output=nn.Linear(hidden, classes),
        )

    def forward(self, audio: Tensor, spectrogram: Tensor) -> Tensor:
        return self.head(self.trunk(self.input_norm(spectrogram)))


def band_means(x: Tensor, most: int) -> Tensor:
    """(batch, channels, bins) to (batch, bands, channels), for a power of two of bins."""
    return x.transpose(1, 2).unflatten(1, (math.gcd(int(x.shape[2]), most), -1)).mean(2)


class Modulations(nn.Module):
    def __init__(self, widths: tuple[int, ...], pool: tuple[int, int], bands: int) -> None:
        super().__init__()
        self.pool, self.bands = pool, bands
        for index, (inputs, width) in enumerate(zip((1, *widths), widths, strict=False)):
            conv = nn.Conv2d(inputs, width, 3, padding=1)
            self.add_module(f"block{index}", named(conv=conv, norm=nn.BatchNorm2d(width)))

    def forward(self, x: Tensor) -> list[Tensor]:
        x, parts = x - x.mean(3, keepdim=True), []
        for conv, norm in self.children():
            y = functional.conv2d(x, conv.weight, padding=1)
            parts.append((band_means((y * y).mean(3), self.bands) + 1e-3).log())
            window = min(self.pool[0], int(y.shape[2])), min(self.pool[1], int(y.shape[3]))
            x = functional.leaky_relu(
                functional.max_pool2d(norm(y + conv.bias[:, None, None]), window)
            )
        means, variances = (band_means(s, 4) for s in (x.mean(3), x.var(3, correction=0)))
        return [*parts, means, (variances + 1e-3).sqrt()]


class Texture(nn.Module):
    def __init__(self, config: Config, classes: int) -> None:
        super().__init__()
        self.tones = Modulations(config.model.widths, (4, 2), 8)
        self.transients = Modulations(config.model.widths, (2, 4), 4)
        (count,) = config.network(classes).shapes()["params"]["statistics"]["bias"].shape
        self.statistics, self.drop = nn.BatchNorm1d(count), nn.Dropout(config.model.dropout)
        self.output = nn.Linear(count, classes)

    def forward(self, audio: Tensor, spectrogram: Tensor, transients: Tensor) -> Tensor:
        parts = [spectrogram.mean(3), *self.tones(spectrogram), *self.transients(transients)]
        return self.output(self.drop(self.statistics(torch.hstack([x.flatten(1) for x in parts]))))


class MobileNet(nn.Module):
    """YAMNet's trunk. It returns the mean of each layer that `numbers` names."""

    def __init__(self, shapes: dict[str, Any], numbers: tuple[int, ...]) -> None:
        super().__init__()
        self.numbers = numbers
        for number in range(1, 28):
            size, _, inputs, outputs = shapes[f"layer{number}"]["kernel"].shape
            groups, stride = outputs if number % 2 == 0 else 1, 1 + (number in (1, 4, 8, 12, 24))
            conv = nn.Conv2d(
                inputs * groups, outputs, size, stride, size // 2 * (2 - stride), 1, groups
            )
            self.add_module(f"layer{number}", conv)

    def forward(self, x: Tensor) -> list[Tensor]:
        means = []
        for number, conv in enumerate(self.children(), 1):
            x = functional.relu6(conv(functional.pad(x, (0, 1, 0, 1)) if conv.stride[0] > 1 else x))
            means += [x.mean((2, 3))] if number in self.numbers else []
        return means


class YAMNet(nn.Module):
    def __init__(self, config: Config, classes: int) -> None:
        super().__init__()
        shapes = config.network(classes).shapes()["params"]["trunk"]
        self.trunk = MobileNet(shapes, (27,))
        self.output = nn.Linear(shapes["layer27"]["bias"].size, classes)

    def forward(self, audio: Tensor, x: Tensor) -> Tensor:
        return self.output(self.trunk(x)[0])


class Ensemble(nn.Module):
    """`compact` and `pretrained` in prediction, on what `torch_views.ensemble_inputs` gives."""

    def __init__(self, config: Config, classes: int) -> None:
        super().__init__()
        network = config.network(classes)
        shapes, self.heads = network.shapes(), [head.name for head in network.module.heads]
        for name, x in shapes["fitted"].items():
            self.register_buffer(name, torch.rand(x.shape[::-1]))
        for name, x in shapes["params"].items():
            if name != "trunk":
                self.add_module(name, nn.Linear(*x["kernel"].shape))
        if "trunk" in shapes["params"]:
            self.trunk = MobileNet(shapes["params"]["trunk"], (11, 17, 23, 27))

    def forward(self, audio: Tensor, colour: Tensor, *features: Tensor) -> Tensor:
        if hasattr(self, "trunk"):
            means = self.trunk(features[-1])
            roots = [(torch.cat(pair, 1) + 1e-4).sqrt() for pair in (means[:2], means[2:])]
            features = *features[:-1], *roots
        logits = []
        for name, x in zip(self.heads, features, strict=True):
            x = (x - getattr(self, f"{name}_mean")) * getattr(self, f"{name}_scale")
            if hasattr(self, f"{name}_hidden"):
                x = functional.gelu(getattr(self, f"{name}_hidden")(x), approximate="tanh")
            logits.append(getattr(self, f"{name}_output")(x))
        distance = ((colour - self.colour_mean) @ self.colour_whitener.T).square().mean(1, True)
        usual = 1 / (1 + (distance / 2.3) ** 8)
        weights = usual * self.blend[:, 0] + (1 - usual) * self.blend[:, 1]
        return (torch.stack(logits, 1) * weights[..., None]).sum(1)


class Stock(nn.Sequential):
    """The network of tools/stock.py."""

    def __init__(self, config: Config, classes: int) -> None:
        super().__init__()
        for inputs, width in itertools.pairwise((1, *config.model.widths)):
            self.extend([nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width)])
            self.extend([nn.ReLU(inplace=True), nn.MaxPool2d(2)])
        self.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)])

    def forward(self, audio: Tensor, spectrogram: Tensor) -> Tensor:
        return super().forward(spectrogram)


def build(config: Config, classes: int) -> nn.Module:
    networks = {"fusion": Fusion, "resnext": ResNeXt, "texture": Texture, "yamnet": YAMNet}
    networks |= {"panel": Ensemble, "yamnet_panel": Ensemble, "stock": Stock}
    return networks[config.model.architecture](config, classes)


_LEAVES = {"weight": ("kernel", "scale"), "running_mean": ("mean",), "running_var": ("var",)}


def to_torch(module: nn.Module, collections: dict[str, Any]) -> dict[str, Tensor]:
    """Our variables or gradients under `module`'s names and in its layouts."""
    ours = {"_".join(path[1:]): np.array(x) for path, x in flatten_dict(collections).items()}
    state = {}
    for name in module.state_dict():
        *path, leaf = (part for part in name.split(".") if part not in ("head", "conv"))
        for key in ("_".join([*path, option]) for option in _LEAVES.get(leaf, (leaf,))):
            if key in ours:
                x = ours[key]
                state[name] = torch.tensor(x.transpose(3, 2, 0, 1) if x.ndim == 4 else x.T)
    return state
