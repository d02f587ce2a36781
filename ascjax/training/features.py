"""The cache of frozen features: stored segments as recorded, and in some augmented copies.

It lies beside the decoded audio, and depends on neither the seed, the labels nor the split. So each
row is computed once, for every epoch, seed and fold. A table is named after the programs that fill
it, so an edited encoder or augmentation gets a new one.
"""

import collections
import functools
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from ascjax.augment.pipeline import augmented_audio
from ascjax.components import Part
from ascjax.errors import UserError
from ascjax.frontends.long_term import band_edges
from ascjax.frontends.views import Views
from ascjax.inference.engine import Encoded, Encoder, Packer
from ascjax.machine.parallel import WHOLE
from ascjax.models import signature
from ascjax.models.network import Network, Variables
from ascjax.store import cache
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


class FeatureCache:
    """A table with a row for each copy of each stored segment, which is filled as it is read."""

    def __init__(
        self,
        examples: Examples,
        network: Network,
        variables: Variables,
        augmentations: tuple[Part, ...],
        responses: np.ndarray | None,
        copies: int,
    ) -> None:
        self._store = store = examples.store
        self._parts = tuple(part for part in augmentations if part.component.on == "audio")
        self._rate, self._responses = network.sample_rate, responses
        self._takes_response = np.ones(len(store.rows), bool)
        self._takes_response[examples.segments] = examples.takes_response | (responses is None)
        # A crop gives the copies another length, and so another program.
        self._encoder = functools.cache(lambda n: Encoder(replace(network, samples=n), variables))
        shape = 1 + copies * bool(self._parts), -(-len(store.rows) // _BLOCK), _BLOCK
        digest = hashlib.sha256(self._encoder(network.samples).digest() + repr(shape).encode())
        digest.update(self._augmented((1, 0), _augment.lower).as_text().encode())
        for part in self._parts:  # A program's text leaves out its arrays, which a user may edit.
            shown = None if part.component.is_shipped else signature.of_augmentation(network, part)
            digest.update(repr((part.items, shown)).encode())
        digest.update(self._takes_response.tobytes() + np.asarray(responses, np.float32).tobytes())
        self._path = store.folder / f"features-{digest.hexdigest()[:16]}.bin"
        shapes = vars(network.encoder_shapes()[0]).items()
        features = [*((name, np.float16, x.shape[1:]) for name, x in shapes), ("as_recorded", bool)]
        bands = len(band_edges(network.sample_rate, network.samples))
        self._record = np.dtype([("features", features), ("spectra", np.float32, (bands,))], True)
        self._shape = shape

    def examples(self, examples: Examples, copies: int) -> Examples:
        """The examples as recorded, and then `copies` of them. Those past the table's repeat."""
        stored = self._shape[0] - 1
        numbers = np.r_[0, 1 + np.arange(copies * bool(stored)) % max(1, stored)]
        rows = (self._shape[1] * _BLOCK * numbers[:, None] + examples.segments).ravel()
        repeated = examples.subset(np.tile(np.arange(len(examples.segments)), len(numbers)))
        return replace(repeated, features=self._filled(rows)["features"], feature_rows=rows)

    def encoded(self, segments: Int[np.ndarray, " n"], size: int) -> Iterator[Encoded]:
        """What the encoder gives for stored segments, in batches that are padded to one `size`."""
        table = self._filled(segments)
        for first in range(0, len(segments), size):
            rows = table[some := np.resize(segments[first : first + size], size)]
            names = set(rows.dtype["features"].names or ()) - {"as_recorded"}
            features = Views(**{name: rows["features"][name].astype(np.float32) for name in names})
            yield Encoded(features, rows["spectra"], self._store.gains[some])

    def _filled(self, rows: np.ndarray) -> np.ndarray:
        folder = self._store.folder
        with cache.writing(folder.parent, folder.parents[2]):
            table, done = _opened(self._path, self._record, self._shape)
            wanted = np.unique(rows // _BLOCK)
            if len(missing := wanted[~done.flat[wanted]]):
                files.require_space(folder, len(missing) * _BLOCK * self._record.itemsize)
                self._fill(table, [divmod(int(x), self._shape[1]) for x in missing])
                done.flat[missing] = True
                files.write(self._path.with_suffix(".done"), done.tobytes())
        return np.asarray(table).reshape(-1)

    def _segments(self, place: Place) -> np.ndarray:
        return np.minimum(place[1] * _BLOCK + np.arange(_BLOCK), len(self._store.rows) - 1)

    def _augmented(self, place: Place, run: Any = _augment) -> Any:
        some = self._segments(place)
        context = {"responses": self._responses, "takes_response": self._takes_response[some]}
        return run(self._parts, self._rate, place, self._store.audio(some), **context)

    def _fill(self, table: np.memmap, places: list[Place]) -> None:
        rows, waiting = np.asarray(table).reshape(-1), collections.deque[int]()

        def receive(encoded: Encoded) -> None:
            own = [waiting.popleft() for _ in encoded.peaks]
            _require_half_precision(encoded)
            if not copy:  # Only the originals are scored.
                rows["spectra"][own] = encoded.spectra
            for name, x in vars(encoded.features).items():
                rows["features"][name][own] = x

        with progress.bar("Computing features", _BLOCK * len(places), "segments") as advance:
            for copy, blocks in itertools.groupby(places, lambda place: place[0]):
                packer = functools.cache(lambda size: Packer(self._encoder(size)))
                for place in blocks:
                    audio, as_recorded = self._store.audio(self._segments(place)), np.array(True)
                    is_new = np.ones(_BLOCK, bool)
                    if copy:  # An example that no augmentation chose has the original's row.
                        original, table[place] = audio, table[0, place[1]]
                        audio, as_recorded = map(np.asarray, self._augmented(place))
                        is_new = (
                            is_new if audio.shape != original.shape else (audio != original).any(1)
                        )
                    table[place]["features"]["as_recorded"] = as_recorded
                    waiting.extend(np.ravel_multi_index((*place, is_new.nonzero()[0]), table.shape))
                    packer(audio.shape[1]).add((audio[is_new],), receive)
                    advance(_BLOCK)
                packer(audio.shape[1]).finish()
        table.flush()


def _require_half_precision(encoded: Encoded) -> None:
    least = _HALF.tiny if encoded.peaks.max() > 1e-8 else 0  # Silence may rightly give nearly 0.
    for name, x in vars(encoded.features).items():
        if not (peak := np.abs(x).max()) <= _HALF.max or 0 < peak < least:
            raise UserError(
                f"The frozen feature {name!r} reaches {peak:.2g}, which float16 cannot hold. Scale "
                "it, or take its logarithm."
            )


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
