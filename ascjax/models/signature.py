"""Tells whether a user's component still computes what it did when a model or a run was stored.

Their code is not stored. Had its activation been edited since, say, the old weights would still
fit, and give wrong answers. So its outputs are kept for one fixed input and fixed weights.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ascjax.augment.pipeline import augmented_audio, augmented_views
from ascjax.components import Part
from ascjax.machine import backend
from ascjax.machine.parallel import WHOLE
from ascjax.models.network import Network

_EMBEDDING_VALUES, _EXAMPLES, _TOLERANCE = 30, 8, 2e-3


def signature(network: Network) -> list[float] | None:
    """None for a network that is wholly ascjax's own."""
    if network.is_shipped:
        return None
    return _signature(replace(network, classes=2, precision="float32", frozen=()))


def matches(network: Network, stored: Sequence[float] | None) -> bool:
    return stored is None or agree(signature(network), stored)


def agree(now: Sequence[float] | None, stored: Sequence[float] | None) -> bool:
    if now is None or stored is None:
        return True
    scale = _TOLERANCE * np.abs(np.nan_to_num(stored)).max()
    return len(now) == len(stored) and np.allclose(now, stored, 0, scale, equal_nan=True)


@functools.lru_cache(maxsize=16)
def of_augmentation(network: Network, part: Part) -> list[float]:
    """What an augmentation changes in a fixed batch, with fixed keys, when it is always applied."""
    network = replace(network, classes=2, precision="float32", frozen=())
    if part.component.has_chance:
        part = part.component.part(part.values | {part.name: 1.0})
    audio = jnp.asarray(0.05 * _noise((_EXAMPLES, network.samples)), np.float32)
    targets = np.eye(2, dtype=np.float32)[np.arange(_EXAMPLES) % 2]
    context: dict[str, Any] = {
        "sample_rate": network.sample_rate,
        "shard": WHOLE,
        "labels": targets,
    }
    context |= {"responses": None, "takes_response": np.ones(_EXAMPLES, bool), "mixes": False}
    # The raw audio shows a small change more plainly than a view of it would.
    views = () if part.component.on == "audio" else network.views

    def outputs(parts: tuple[Part, ...]) -> list[Any]:
        key = jax.random.key(0, impl="threefry2x32")
        if not views:
            return [augmented_audio(key, audio, parts, **context)[0]]
        return jax.tree.leaves(
            augmented_views(key, audio, (targets, None), views, parts, **context)
        )

    with backend.target(backend.PLAIN):
        before, after = jax.jit(lambda: (outputs(()), outputs((part,))))()
    changes = [
        np.asarray(y - x if x.shape == y.shape else y) for x, y in zip(before, after, strict=True)
    ]
    values = np.concatenate([x.ravel() for x in changes]).astype(float)
    pieces = np.array_split(values * _noise(values.shape), _EMBEDDING_VALUES)
    return [float(np.linalg.norm(values)), *(float(piece.sum()) for piece in pieces)]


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
