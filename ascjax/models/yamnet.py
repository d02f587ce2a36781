"""YAMNet, Google's MobileNet for AudioSet's 521 classes: its front end, layers and weights."""

import zipfile
from pathlib import Path
from typing import Annotated, Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from msgspec import Meta

from ascjax.components import network, view
from ascjax.errors import UserError
from ascjax.frontends.contract import over_clips
from ascjax.frontends.mel import kaldi_filterbank
from ascjax.frontends.stft import hann
from ascjax.frontends.views import Audio, Views, at_level
from ascjax.layers import Dense
from ascjax.machine import backend
from ascjax.models.ensemble import PretrainedEnsemble
from ascjax.models.network import Outputs, Weights
from ascjax.ops.banded import band_powers
from ascjax.ops.blockwise import channels_last
from ascjax.ops.depthwise import depthwise_convolve
from ascjax.ops.framing import pad_last, whole_frames
from ascjax.settings import Positive

Multiplier = Annotated[float, Meta(gt=0, le=4)]

SAMPLE_RATE, PATCH_SECONDS = 16_000, 0.975
# These are the stride and the width of each pair of a depthwise and a pointwise convolution.
_PAIRS = (
    *((1, 64), (2, 128), (1, 128), (2, 256), (1, 256), (2, 512)),
    *((1, 512),) * 5,
    *((2, 1024), (1, 1024)),
)
_LAYERS = 1 + 2 * len(_PAIRS)
_TOTAL_STRIDE = 32
_OUTPUT_TENSOR = 116


@view("yamnet_mel", title="log-mel energies")
def yamnet_mel(
    audio: Audio, *, sample_rate: int, segment_rms: Positive | None = None
) -> Float[Array, "batch frames 64 1"]:
    """YAMNet's input: log magnitudes in 64 bands up to 7.5 kHz, in 25 ms frames, 10 ms apart.

    The frames last as long at any sample rate, so nothing needs resampling. Scenes are so quiet
    that they sink under the log's offset, unless a segment is first scaled to `segment_rms`.
    """
    length, hop, n_fft = (round(x * sample_rate) for x in (0.025, 0.010, 0.032))
    if sample_rate < SAMPLE_RATE or audio.shape[1] < length:
        raise UserError(
            f"YAMNet needs an audio.sample_rate of {SAMPLE_RATE:,} Hz or more, and segments of 25 "
            f"ms or more, not {audio.shape[1]:,} samples at {sample_rate:,} Hz."
        )
    filterbank = kaldi_filterbank(sample_rate, n_fft, 64, 125, 7500) * SAMPLE_RATE / sample_rate

    def transform(clips: Array) -> Array:
        frames = whole_frames(clips, length, hop) * hann(length).astype(clips.dtype)
        spectra = jnp.fft.rfft(pad_last(frames, 0, n_fft - length))
        return jnp.log(band_powers(spectra, filterbank, 1) + 0.001)

    x = over_clips(transform, at_level(audio, segment_rms)).mT
    # A few frames past a multiple of the network's stride would get a last row of mostly padding.
    return x[:, : x.shape[1] // _TOTAL_STRIDE * _TOTAL_STRIDE or None, :, None]


class Layer(nn.Module):
    """A convolution with its batch norm folded in, and ReLU6. Without `features`, depthwise."""

    features: int | None
    size: int
    stride: int
    dtype: Any = None

    takes_mixed_dtype = True

    @nn.compact
    def __call__(self, x: Float[Array, "batch h w in"]) -> Float[Array, "batch h2 w2 out"]:
        channels = (x.shape[-1], self.features) if self.features else (1, x.shape[-1])
        kernel = self.param("kernel", nn.initializers.he_normal(), (*[self.size] * 2, *channels))
        bias = self.param("bias", nn.initializers.zeros, channels[1:])
        x, kernel, bias = (a.astype(self.dtype or x.dtype) for a in (x, kernel, bias))
        precision = backend.product_precision(x.dtype)
        if not self.features:
            y = depthwise_convolve(x, kernel, self.stride)
        elif self.size == 1:
            y = jnp.matmul(x.reshape(-1, x.shape[-1]), kernel[0, 0], precision=precision)
            y = y.reshape(*x.shape[:3], -1)
        else:
            y = channels_last(x, kernel, (self.stride,) * 2, "SAME", precision=precision)
        return jnp.clip(y + bias, 0, 6)


class Trunk(nn.Module):
    """The 27 convolutions. It returns each one's output, by its number from 1."""

    width_multiplier: float = 1.0

    @nn.compact
    def __call__(self, x: Float[Array, "batch frames 64 1"]) -> dict[int, Array]:
        def scaled(width: int) -> int:
            return max(1, round(self.width_multiplier * width))

        outputs = {1: (x := Layer(scaled(32), 3, 2, x.dtype, name="layer1")(x))}
        for stride, width in _PAIRS:
            for shape in ((None, 3, stride), (scaled(width), 1, 1)):
                number = len(outputs) + 1
                x = outputs[number] = Layer(*shape, name=f"layer{number}")(x)
        return outputs


@network("yamnet")
class YAMNet(nn.Module):
    """The network as Google published it: the trunk, a mean and a dense layer.

    Settings:
        width_multiplier: Scales every layer's channels. Google's weights need 1.
    """

    classes: int
    width_multiplier: Multiplier = 1.0

    input_views = ("yamnet_mel",)
    head_layers = ("output",)
    is_light = True

    @nn.compact
    def __call__(self, views: Views, train: bool) -> Outputs:
        embedding = _mean(Trunk(self.width_multiplier, name="trunk")(views.yamnet_mel)[_LAYERS])
        return Dense(self.classes, name="output")(embedding), embedding


@network("yamnet_panel")
class YAMNetEnsemble(PretrainedEnsemble):
    """Scenes differ most in YAMNet's middle layers, and single sounds in its last ones.

    Settings:
        width_multiplier: Scales the channels of YAMNet's layers. Google's weights need 1.
    """

    width_multiplier: Multiplier = 1.0

    input_views = (*PretrainedEnsemble.input_views, "yamnet_mel")  # type: ignore[assignment]

    @nn.compact
    def frozen_features(self, views: Views) -> dict[str, Array]:
        layers = Trunk(self.width_multiplier, name="trunk")(views.yamnet_mel)
        # Roots even out the ReLUs' long tails. The offset keeps their gradient finite.
        middle, top = (
            jnp.sqrt(jnp.hstack([_mean(layers[number]) for number in numbers]) + 1e-4)
            for numbers in ((11, 17), (23, 27))
        )
        return super().frozen_features(views) | {"middle": middle, "top": top}


def _mean(x: Float[Array, "batch h w channels"]) -> Float[Array, "batch channels"]:
    return x.astype(backend.wide_dtype(x.dtype)).mean((1, 2))


def read_tflite(path: Path) -> tuple[Weights, tuple[str, ...]]:
    """The weights and the labels in Google's file. Its names repeat, so tensors go by number."""
    import tflite

    model = tflite.Model.GetRootAs(path.read_bytes())

    def tensor(index: int) -> np.ndarray:
        found = model.Subgraphs(0).Tensors(index)
        whole = np.int8 if found.Type() == tflite.TensorType.INT8 else np.int32
        values = model.Buffers(found.Buffer()).DataAsNumpy().view(whole)
        values, scales = values.reshape(found.ShapeAsNumpy()), found.Quantization()
        # With the axis of the output channels last, a kernel is in Flax's layout.
        values = np.moveaxis(values, scales.QuantizedDimension(), -1)
        return (values * scales.ScaleAsNumpy()).astype(np.float32)

    places = {("trunk", f"layer{n}"): 30 + 3 * n for n in range(1, _LAYERS + 1)}
    weights = {}
    for layer, index in (places | {("output",): _OUTPUT_TENSOR}).items():
        kernel = tensor(index)
        is_depthwise = kernel.shape[:3] == (1, 3, 3)
        weights["params", *layer, "kernel"] = kernel[0, :, :, None] if is_depthwise else kernel
        weights["params", *layer, "bias"] = tensor(index + 1)
    with zipfile.ZipFile(path) as archive:
        return weights, tuple(archive.read("yamnet_label_list.txt").decode().splitlines())
