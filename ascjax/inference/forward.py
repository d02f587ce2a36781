"""The function from segments to logits that prediction, evaluation and export all run."""

import functools
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from ascjax.config import Branch, Config, from_dict
from ascjax.data.loader import prefetched
from ascjax.data.segments import quantize
from ascjax.data.store import Store
from ascjax.frontends.views import views_of
from ascjax.models.layers import Mode
from ascjax.models.network import Variables, build
from ascjax.ops import backend, parallel

Outputs = tuple[Float[Array, "batch classes"], Float[Array, "batch latent"]]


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


def _identity(config: Config) -> str:
    """The settings that `forward` reads, so that seeds and folds share one compiled program."""
    parts = {name: asdict(getattr(config, name)) for name in ("audio", "features", "model")}
    return json.dumps({**parts, "train": {"precision": config.train.precision}})


def compiled_forward(
    config: Config, without: Branch | None = None
) -> Callable[[Variables, Any], Outputs]:
    return _programs(_identity(config), without)[0]


@functools.lru_cache(maxsize=32)
def _programs(identity: str, without: Branch | None) -> tuple[Any, Any]:
    """`forward` on one device, and its logits for stored segments on all devices."""
    config = from_dict(json.loads(identity))

    def predict(variables: Variables, audio: Array) -> Outputs:
        return forward(variables, audio, config, without)

    def score(variables: Variables, levels: Array, gains: Array) -> Array:
        return parallel.DEVICES.gather(predict(variables, levels * gains[:, None])[0])

    return jax.jit(predict), parallel.data_parallel(score, in_axes=(None, 0, 0))


def stored_logits(
    variables: Variables, config: Config, store: Store, segments: Int[np.ndarray, " n"]
) -> Float[np.ndarray, "n classes"]:
    """The logits of stored segments, shared out over every device and host."""
    score, devices = _programs(_identity(config), None)[1], jax.local_device_count()
    variables = parallel.replicate(variables, devices)
    size = backend.inference_batch(config.audio.segment_samples) * jax.device_count()
    batches = np.resize(segments, (-(-len(segments) // size), size))  # padding is dropped below

    def fetch(index: int) -> tuple[np.ndarray, np.ndarray]:
        mine = parallel.host_part(batches[index], devices)
        return store.read(mine), store.gains[mine]

    results: list[Any] = []
    for batch in prefetched(fetch, range(len(batches))):
        results.append(score(variables, *batch))
        if (oldest := len(results) - 1 - backend.steps_in_flight()) >= 0:
            results[oldest] = np.array(results[oldest])
    return np.concatenate(results)[: len(segments)]


def probabilities_of(
    logits: Float[np.ndarray, "n classes"], multi_label: bool, temperature: float = 1.0
) -> Float[np.ndarray, "n classes"]:
    scaled = np.asarray(logits, np.float64) / temperature
    if multi_label:
        return np.exp(-np.logaddexp(0, -scaled))
    return np.exp(scaled - np.logaddexp.reduce(scaled, axis=-1, keepdims=True))
