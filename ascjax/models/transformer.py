"""The Audio Spectrogram Transformer (Gong, Chung and Glass, 2021), as `transformers` stores it."""

import math
import re
from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from msgspec import Meta

from ascjax.components import network, view
from ascjax.errors import UserError
from ascjax.frontends.contract import over_clips
from ascjax.frontends.mel import kaldi_filterbank
from ascjax.frontends.views import Audio, Views, at_level
from ascjax.models.ensemble import PretrainedEnsemble
from ascjax.models.network import Weights
from ascjax.ops.banded import band_powers
from ascjax.ops.framing import pad_last, whole_frames
from ascjax.settings import Count, Positive, Width

_RATE, _FRAME, _HOP, _N_FFT, _MELS = 16_000, 400, 160, 512, 128
_PATCH, _STRIDE = 16, 10
# It was trained on 1,024 frames, which give this many rows and columns of patches.
_GRID = (12, 101)
# These are the mean and the deviation of AudioSet's log-mel, as the authors give them.
_MEAN, _DEVIATION = -4.2677393, 4.5689974
# `transformers` has named these tensors in two ways, and checkpoints of both kinds are about.
_RENAMED = {
    r"^embeddings\.(patch_embeddings\.)?": "",
    r"^(?:encoder\.layer|layers)\.(\d+)": r"layer\1",
    r"attention\.attention\.": "",
    r"attention\.q_proj": "query",
    r"attention\.k_proj": "key",
    r"attention\.v_proj": "value",
    r"attention\.(output\.dense|o_proj)": "attended",
    r"mlp\.fc1": "intermediate",
    r"mlp\.fc2": "output",
    r"(intermediate|output)\.dense": r"\1",
}


@view("ast_mel", title="log-mel energies")
def ast_mel(
    audio: Audio, *, sample_rate: int, segment_rms: Positive | None = None
) -> Float[Array, "batch 128 frames"]:
    """Kaldi's filterbank features, standardised as for AudioSet."""
    if sample_rate != _RATE or audio.shape[1] < _FRAME + (_PATCH - 1) * _HOP:
        raise UserError(
            f"AST needs an audio.sample_rate of {_RATE:,} Hz, and segments of 0.175 s or more, not "
            f"{audio.shape[1]:,} samples at {sample_rate:,} Hz."
        )
    filterbank = kaldi_filterbank(_RATE, _N_FFT, _MELS, 20, _RATE / 2)

    def transform(clips: Array) -> Array:
        frames = whole_frames(clips, _FRAME, _HOP)
        frames = frames - frames.mean(2, keepdims=True)
        frames = frames - 0.97 * jnp.concatenate([frames[..., :1], frames[..., :-1]], axis=2)
        frames = pad_last(frames * np.hanning(_FRAME).astype(frames.dtype), 0, _N_FFT - _FRAME)
        power = band_powers(jnp.fft.rfft(frames), filterbank)
        return jnp.log(jnp.maximum(power, np.finfo(np.float32).eps))

    return (over_clips(transform, at_level(audio, segment_rms)) - _MEAN) / (2 * _DEVIATION)


def _norm(x: Array, name: str) -> Array:
    return nn.LayerNorm(1e-12, use_fast_variance=False, name=name)(x)


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens width"]) -> Array:
        y, width = _norm(x, "layernorm_before"), x.shape[2]
        query, key, value = (
            nn.Dense(width, name=name)(y).reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        # Flax's attention leaves its result transposed, in a way that a GPU cannot always compile.
        weights = nn.softmax(query @ key.mT / math.sqrt(width // self.heads))
        x += nn.Dense(width, name="attended")((weights @ value).swapaxes(1, 2).reshape(x.shape))
        y = nn.Dense(4 * width, name="intermediate")(_norm(x, "layernorm_after"))
        return x + nn.Dense(width, name="output")(nn.gelu(y, approximate=False))


class Trunk(nn.Module):
    """It returns the mean token halfway up, and the mean of the two class tokens at the top."""

    width: int
    depth: int
    heads: int

    @nn.compact
    def __call__(self, x: Float[Array, "batch 128 frames"]) -> tuple[Array, Array]:
        def learned(name: str, count: int) -> Array:
            return self.param(name, nn.initializers.normal(0.02), (1, count, self.width))

        patches = nn.Conv(self.width, (_PATCH,) * 2, _STRIDE, "VALID", name="projection")
        x = patches(x[..., None])
        positions = learned("position_embeddings", 2 + _GRID[0] * _GRID[1])
        x += _fitted_to(positions[0, 2:].reshape(*_GRID, -1), x.shape[2])
        tokens = jnp.hstack([learned("cls_token", 1), learned("distillation_token", 1)])
        tokens = jnp.broadcast_to(tokens + positions[:, :2], (len(x), 2, self.width))
        outputs = [jnp.hstack([tokens, x.reshape(len(x), -1, self.width)])]
        for index in range(self.depth):
            outputs.append(Block(self.heads, name=f"layer{index}")(outputs[-1]))
        return outputs[self.depth // 2].mean(1), _norm(outputs[-1][:, :2], "layernorm").mean(1)


def _fitted_to(positions: Float[Array, "rows columns width"], columns: int) -> Array:
    """As the authors do, a shorter segment takes the middle, and a longer one stretches them."""
    rows, known, width = positions.shape
    if columns > known:
        return jax.image.resize(positions, (rows, columns, width), "linear")
    first = known // 2 - columns // 2
    return positions[:, first : first + columns]


@network("ast_panel")
class ASTEnsemble(PretrainedEnsemble):
    """The defaults are the sizes of the published model.

    Settings:
        trunk_width: The size of the transformer's tokens.
        trunk_depth: The transformer's layers.
        trunk_heads: The attention heads in each layer. A checkpoint's shapes do not show them.
    """

    trunk_width: Width = 768
    trunk_depth: Annotated[int, Meta(ge=1, le=256)] = 12
    trunk_heads: Count = 12

    input_views = (*PretrainedEnsemble.input_views, "ast_mel")  # type: ignore[assignment]
    is_light = False

    @nn.compact
    def frozen_features(self, views: Views) -> dict[str, Array]:
        trunk = Trunk(self.trunk_width, self.trunk_depth, self.trunk_heads, name="trunk")
        middle, top = trunk(views.ast_mel)
        return super().frozen_features(views) | {"middle": middle, "top": top}

    def check_views(self, views: Views) -> None:
        super().check_views(views)
        if self.trunk_width % self.trunk_heads:
            raise UserError("model.trunk_width must be a multiple of model.trunk_heads.")

    def import_weights(self, tensors: dict[str, np.ndarray], fresh: Weights) -> Weights:
        """A checkpoint of `ASTForAudioClassification` or `ASTModel` as the trunk."""
        weights = {}
        for name, tensor in tensors.items():
            name = name.removeprefix("audio_spectrogram_transformer.")
            for pattern, ours in _RENAMED.items():
                name = re.sub(pattern, ours, name)
            *layers, leaf = name.split(".")
            if leaf == "weight":
                leaf = "scale" if tensor.ndim == 1 else "kernel"
                tensor = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
            weights["params", "trunk", *layers, leaf] = tensor
        if ("params", "trunk", f"layer{self.trunk_depth}", "key", "kernel") in weights:
            raise UserError(
                f"The checkpoint has over {self.trunk_depth} layers. Raise model.trunk_depth."
            )
        return weights
