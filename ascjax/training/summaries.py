"""A panel's summaries of stored segments, as recorded and in some augmented copies.

They lie beside the decoded audio, and depend on neither the seed, the labels nor the split. So each
is computed once, for every epoch, seed and fold.
"""

import collections
import functools
import hashlib
import importlib.metadata
import itertools
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool

from ascjax import files, progress
from ascjax.augment.pipeline import augmented_audio
from ascjax.components import Part
from ascjax.data import cache
from ascjax.inference.engine import Engine, Packer, Results
from ascjax.machine.parallel import WHOLE
from ascjax.models.network import Network, Variables
from ascjax.training.feed import Examples

# Raise this whenever a summary or an augmentation of audio changes what it computes.
_VERSION = 1
# The augmentations' draws go by block, so they are the same whichever segments a run needs.
_BLOCK = 16


@functools.partial(jax.jit, static_argnums=(0, 1))
def _augment(parts: tuple[Part, ...], rate: int, draw: Any, audio: Array, **context: Any) -> Any:
    key = jax.random.fold_in(jax.random.key(draw[0]), draw[1])
    return augmented_audio(key, audio, parts, sample_rate=rate, shard=WHOLE, **context)


def summary_record(network: Network) -> np.dtype:
    """The type of one segment's summaries. A last field tells whether it is as recorded."""
    names = [expert.name for expert in network.optional("experts")]
    fitted = network.shapes()["fitted"]
    fields = [(x, np.float16, fitted[f"{x}_mean"].shape) for x in sorted([*names, "colour"])]
    return np.dtype([*fields, ("as_recorded", np.float16)])


def with_summaries(
    examples: Examples,
    network: Network,
    variables: Variables,
    augmentations: tuple[Part, ...],
    copies: int,
    responses: np.ndarray | None,
) -> Examples:
    """The examples as recorded, and then each of their augmented copies, with their summaries."""
    store, record = examples.store, summary_record(network)
    parts = tuple(part for part in augmentations if part.component.on == "audio")
    copies, blocks = 1 + copies * bool(parts), -(-len(store.rows) // _BLOCK)
    identity = _identity(network, variables["params"].get("trunk"), parts, record, copies)
    path, shape = store.folder / f"summaries-{identity}.bin", (copies, blocks, _BLOCK)
    # Users edit their own code and their impulse responses, so nothing made by those is kept.
    is_kept = responses is None and all(x.component.is_shipped for x in (network.part, *parts))
    with cache.writing(store.folder.parent, store.folder.parents[2]):
        table, done = _opened(path, record, shape, is_kept)
        wanted = itertools.product(range(copies), np.unique(examples.segments // _BLOCK).tolist())
        if missing := [place for place in wanted if not done[place]]:
            files.require_space(store.folder, len(missing) * _BLOCK * record.itemsize)
            _fill(table, missing, examples, network, variables, parts, responses)
            done[tuple(zip(*missing, strict=True))] = True
            if is_kept:
                files.write(path.with_suffix(".done"), done.tobytes())
    rows = (blocks * _BLOCK * np.arange(copies)[:, None] + examples.segments).ravel()
    repeated = examples.subset(np.tile(np.arange(len(examples.segments)), copies))
    return replace(repeated, summaries=np.asarray(table).reshape(-1), summary_rows=rows)


def _fill(
    table: np.memmap,
    places: list[tuple[int, int]],
    examples: Examples,
    network: Network,
    variables: Variables,
    parts: tuple[Part, ...],
    responses: np.ndarray | None,
) -> None:
    """Computes the blocks at some places, each of which is a copy's number and a block's."""
    store, values = examples.store, table.view(np.float16).reshape(*table.shape, -1)
    takes_response = np.zeros(len(store.rows), bool)
    takes_response[examples.segments] = examples.takes_response
    # The run scores its test clips with the same compiled program.
    packer = functools.cache(lambda n: Packer(Engine(replace(network, samples=n), variables)))
    rows = collections.deque[np.ndarray]()

    def receive(results: Results) -> None:
        for summaries in results.summaries:
            rows.popleft()[:-1] = summaries
        advance(len(results.summaries))

    with progress.bar("Summarising", _BLOCK * len(places), "segments") as advance:
        for copy, blocks in itertools.groupby(places, lambda place: place[0]):
            for place in blocks:
                segments = np.minimum(place[1] * _BLOCK + np.arange(_BLOCK), len(store.rows) - 1)
                audio, as_recorded = store.audio(segments), True
                if copy:
                    context = {"responses": responses, "takes_response": takes_response[segments]}
                    audio, as_recorded = _augment(
                        parts, network.sample_rate, place, audio, **context
                    )
                values[place][:, -1] = as_recorded
                rows.extend(values[place])
                packer(audio.shape[1]).add((np.asarray(audio),), receive)
            packer(audio.shape[1]).finish()  # A crop may give the next copy another length.
    table.flush()


def _identity(
    network: Network, trunk: Variables, parts: tuple[Part, ...], record: np.dtype, copies: int
) -> str:
    """The experts' own settings are left out, so that a search over them shares one file."""
    own = {k: x for k, x in network.part.values.items() if k not in ("width", "dropout")}
    settings = [(x.name, x.items) for x in (*network.views, *parts)], network.part.name, own
    machine = importlib.metadata.version("jax"), jax.default_backend(), network.precision
    digest = hashlib.sha256(repr((_VERSION, settings, machine, record, copies)).encode())
    for array in jax.tree.leaves(trunk):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def _opened(
    path: Path, record: np.dtype, shape: tuple[int, int, int], is_kept: bool
) -> tuple[np.memmap, Bool[np.ndarray, "copies blocks"]]:
    """The table, and which of its blocks are filled. One that was cut short starts again."""
    done, marks = np.zeros(shape[:2], bool), path.with_suffix(".done")
    if not is_kept:
        with tempfile.TemporaryFile(dir=path.parent) as file:
            return np.memmap(file, record, "w+", shape=shape), done
    sizes = [x.stat().st_size for x in (path, marks) if x.is_file()]
    if sizes == [done.size * _BLOCK * record.itemsize, done.size]:
        return np.memmap(path, record, "r+", shape=shape), np.fromfile(marks, bool).reshape(
            done.shape
        )
    marks.unlink(missing_ok=True)
    return np.memmap(path, record, "w+", shape=shape), done
