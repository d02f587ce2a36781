"""The function from segments to logits that prediction, evaluation and export all run."""

import functools
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from ascjax.config import Branch, Config, from_dict
from ascjax.data.segments import quantize
from ascjax.frontends.views import views_of
from ascjax.models.layers import Mode, Outputs
from ascjax.models.network import Variables, build
from ascjax.ops import backend


def forward(
    variables: Variables,
    audio: Float[Array, "batch samples"],
    config: Config,
    without: Branch | None = None,
) -> Outputs:
    """Logits and embeddings. `without` removes a branch of a fusion model."""
    levels, gains = quantize(audio)
    views = views_of(levels * gains[:, None], config)
    if without:
        views = views._replace(**{without: None})
    precision = "float32" if config.train.precision == "float32" else "auto"
    classes = len(variables["params"]["output"]["bias"])
    network = build(config, classes, Mode(dtype=backend.compute_dtype(precision)))
    outputs: Any = network.apply(variables, views)
    return outputs


def essentials(config: Config) -> str:
    """The settings that `forward` reads, as JSON, so that seeds and folds share one program."""
    parts = {name: asdict(getattr(config, name)) for name in ("audio", "features", "model")}
    return json.dumps({**parts, "train": {"precision": config.train.precision}})


def compiled_forward(
    config: Config, without: Branch | None = None
) -> Callable[[Variables, Any], Outputs]:
    return _compiled(essentials(config), without)


@functools.lru_cache(maxsize=32)
def _compiled(settings: str, without: Branch | None) -> Callable[[Variables, Any], Outputs]:
    config = from_dict(json.loads(settings))
    return jax.jit(functools.partial(forward, config=config, without=without))


def probabilities_of(
    logits: Float[np.ndarray, "n classes"], multi_label: bool, temperature: float = 1.0
) -> Float[np.ndarray, "n classes"]:
    scaled = np.asarray(logits, np.float64) / temperature
    if multi_label:
        return np.exp(-np.logaddexp(0, -scaled))
    return np.exp(scaled - np.logaddexp.reduce(scaled, axis=-1, keepdims=True))
