"""The cache of frozen features: stored segments as recorded, and in some augmented copies.

It lies beside the decoded audio, and depends on neither the seed, the labels nor the split. So each
row is computed once, for every epoch, seed and fold. A table is named after the programs that fill
it, so an edited encoder or augmentation gets a new one.
"""

import collections
import functools
import hashlib
import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool

from ascjax.augment.pipeline import augmented_audio
from ascjax.components import Part
from ascjax.errors import UserError
from ascjax.inference.engine import Encoded, Encoder, Packer
from ascjax.machine.parallel import WHOLE
from ascjax.models import signature
from ascjax.models.network import Network, Variables
from ascjax.store import cache
from ascjax.store.store import Store
from ascjax.system import files, progress
from ascjax.training.loader import Examples

# The augmentations' random keys go by block, so they are the same whichever segments a run needs.
_BLOCK = 16
_HALF = np.finfo(np.float16)

type Place = tuple[int, int]  # A copy's number, from 0 for the original, and a block's.


@functools.partial(jax.jit, static_argnums=(0, 1))
def _augment(parts: tuple[Part, ...], rate: int, place: Any, audio: Array, **context: Any) -> Any:
    key = jax.random.fold_in(jax.random.key(place[0]), place[1])
    return augmented_audio(key, audio, parts, sample_rate=rate, shard=WHOLE, **context)


def feature_record(network: Network) -> np.dtype:
    """The type of one segment's row."""
    features = vars(network.encoder_shapes()[0]).items()
    return np.dtype(
        [*((k, np.float16, x.shape[1:]) for k, x in features), ("as_recorded", bool)], True
    )


def with_features(
    examples: Examples,
    network: Network,
    variables: Variables,
    augmentations: tuple[Part, ...],
    copies: int,
    responses: np.ndarray | None,
) -> Examples:
    """The examples as recorded, and then each of their augmented copies, with their features."""
    store, record = examples.store, feature_record(network)
    parts = tuple(part for part in augmentations if part.component.on == "audio")
    shape = 1 + copies * bool(parts), -(-len(store.rows) // _BLOCK), _BLOCK
    takes_response = np.ones(len(store.rows), bool)
    takes_response[examples.segments] = examples.takes_response | (responses is None)
    encoder = functools.cache(lambda size: Encoder(replace(network, samples=size), variables))

    def augmented(place: Place, run: Any = _augment) -> Any:
        segments = _segments(store, place)
        context = {"responses": responses, "takes_response": takes_response[segments]}
        return run(parts, network.sample_rate, place, store.audio(segments), **context)

    digest = hashlib.sha256(encoder(network.samples).digest() + repr(shape).encode())
    digest.update(augmented((1, 0), _augment.lower).as_text().encode())
    for part in parts:  # A program's text leaves out its arrays, which a user may have edited.
        shown = None if part.component.is_shipped else signature.of_augmentation(network, part)
        digest.update(repr((part.items, shown)).encode())
    digest.update(takes_response.tobytes() + (b"" if responses is None else responses.tobytes()))
    path = store.folder / f"features-{digest.hexdigest()[:16]}.bin"
    with cache.writing(store.folder.parent, store.folder.parents[2]):
        table, done = _opened(path, record, shape)
        wanted = itertools.product(range(shape[0]), np.unique(examples.segments // _BLOCK).tolist())
        if missing := [place for place in wanted if not done[place]]:
            files.require_space(store.folder, len(missing) * _BLOCK * record.itemsize)
            _fill(table, missing, store, augmented, encoder)
            done[tuple(zip(*missing, strict=True))] = True
            files.write(path.with_suffix(".done"), done.tobytes())
    rows = (shape[1] * _BLOCK * np.arange(shape[0])[:, None] + examples.segments).ravel()
    repeated = examples.subset(np.tile(np.arange(len(examples.segments)), shape[0]))
    return replace(repeated, features=np.asarray(table).reshape(-1), feature_rows=rows)


def _segments(store: Store, place: Place) -> np.ndarray:
    return np.minimum(place[1] * _BLOCK + np.arange(_BLOCK), len(store.rows) - 1)


def _fill(
    table: np.memmap,
    places: list[Place],
    store: Store,
    augmented: Callable[[Place], Any],
    encoder: Callable[[int], Encoder],
) -> None:
    rows, waiting = table.reshape(-1), collections.deque[int]()

    def receive(encoded: Encoded) -> None:
        own = [waiting.popleft() for _ in encoded.peaks]
        has_sound = encoded.peaks.max() > 1e-8  # Silence may rightly have features of nearly 0.
        for name, x in vars(encoded.features).items():
            if not (
                (peak := np.abs(x).max()) <= _HALF.max and not 0 < peak < _HALF.tiny * has_sound
            ):
                raise UserError(
                    f"The frozen feature {name!r} reaches {peak:.2g}, which float16 cannot hold. "
                    "Scale it, or take its logarithm."
                )
            rows[name][own] = x
        advance(len(own))

    with progress.bar("Computing features", _BLOCK * len(places), "segments") as advance:
        for copy, blocks in itertools.groupby(places, lambda place: place[0]):
            packer = functools.cache(lambda size: Packer(encoder(size)))  # A crop shortens copies.
            for place in blocks:
                audio, table[place]["as_recorded"] = (
                    augmented(place) if copy else (store.audio(_segments(store, place)), True)
                )
                waiting.extend(np.ravel_multi_index((*place, range(_BLOCK)), table.shape))
                packer(audio.shape[1]).add((np.asarray(audio),), receive)
            packer(audio.shape[1]).finish()
    table.flush()


def _opened(
    path: Path, record: np.dtype, shape: tuple[int, int, int]
) -> tuple[np.memmap, Bool[np.ndarray, "copies blocks"]]:
    """The table, and which of its blocks are filled. One that was cut short starts again."""
    done, marks = np.zeros(shape[:2], bool), path.with_suffix(".done")
    sizes = [x.stat().st_size for x in (path, marks) if x.is_file()]
    if sizes == [done.size * _BLOCK * record.itemsize, done.size]:
        done.flat = np.fromfile(marks, bool)
        return np.memmap(path, record, "r+", shape=shape), done
    marks.unlink(missing_ok=True)
    return np.memmap(path, record, "w+", shape=shape), done
