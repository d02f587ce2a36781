"""Runs a model over stored segments, shared out over every device and host."""

import functools
import json
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from ascjax.config import Config, from_dict
from ascjax.data.loader import prefetched
from ascjax.data.store import Store
from ascjax.inference.forward import essentials, forward
from ascjax.models.network import Variables
from ascjax.ops import backend, parallel


@functools.lru_cache(maxsize=8)
def _compiled(settings: str) -> Any:
    config = from_dict(json.loads(settings))

    def score(variables: Variables, levels: Array, gains: Array) -> Array:
        logits, _ = forward(variables, levels * gains[:, None], config)
        return parallel.DEVICES.gather(logits)

    return parallel.data_parallel(score, in_axes=(None, 0, 0))


def stored_logits(
    variables: Variables, config: Config, store: Store, segments: Int[np.ndarray, " n"]
) -> Float[np.ndarray, "n classes"]:
    score, devices = _compiled(essentials(config)), jax.local_device_count()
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
