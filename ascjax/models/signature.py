"""Tells whether a user's network or view still computes what it did when a model was stored.

Their code is not stored. Had its activation been edited since, say, the old weights would still
fit, and give wrong answers. So its outputs are kept for one fixed input and fixed weights.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ascjax.machine import backend
from ascjax.models.network import Network

_EMBEDDING_VALUES, _TOLERANCE = 30, 2e-3


def signature(network: Network) -> list[float] | None:
    """None for a network that is wholly ascjax's own."""
    if all(part.component.is_shipped for part in (network.part, *network.views)):
        return None
    return _signature(replace(network, classes=2, precision="float32", frozen=()))


def matches(network: Network, stored: Sequence[float] | None) -> bool:
    if stored is None or (now := signature(network)) is None:
        return True
    scale = _TOLERANCE * np.abs(np.nan_to_num(stored)).max()
    return len(now) == len(stored) and np.allclose(now, stored, 0, scale, equal_nan=True)


@functools.lru_cache(maxsize=16)
def _signature(network: Network) -> list[float]:
    def weights(path: Any, like: Any) -> np.ndarray:
        """Values of both signs, so that activations see both, at sizes that layers pass on."""
        name, values = path[-1].key, _noise(like.shape)
        if "var" in name or "scale" in name:
            values = 1 + values / 2
        elif name not in ("bias", "mean"):
            values = 2 * values / math.prod(like.shape[:-1]) ** 0.5
        return values.astype(like.dtype)

    audio = 0.05 * _noise((1, network.samples)).astype(np.float32)
    run = jax.jit(lambda variables, x: network.apply(variables, network.views_of(x))[0])
    with backend.target(backend.PLAIN):
        logits, embedding = map(
            np.ravel, run(jax.tree.map_with_path(weights, network.shapes()), audio)
        )
    parts = np.array_split(embedding, min(len(embedding), _EMBEDDING_VALUES))
    return [*logits.tolist(), *(float(part.mean()) for part in parts)]


def _noise(shape: tuple[int, ...]) -> np.ndarray:
    """Values from -1 to 1 by integer arithmetic, which no release of any library will change."""
    state = np.arange(1, 1 + math.prod(shape), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    return (state / 2**63 - 1).reshape(shape)
