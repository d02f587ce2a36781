"""The one engine that runs a trained network: segments from any source, in full batches."""

import collections
import functools
import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from ascjax.data.segments import quantize
from ascjax.data.store import Store
from ascjax.frontends.colour import coarse_spectrum
from ascjax.frontends.views import Views
from ascjax.inference.familiarity import Familiar
from ascjax.machine import hosts, runtime
from ascjax.models.network import Network, Variables, parameter_count
from ascjax.tracing import staging

_LIGHT_PARAMETERS = 250_000

# Segments are float audio alone, or 16-bit PCM with its gains, which is half as much to send.
Rows = tuple[np.ndarray, ...]
Data = Any  # These are JAX's arrays on the device, and NumPy's once they are delivered.


class Results(NamedTuple):
    """A row for each segment. `spectra` are the coarse ones, and `peaks` are in any one unit.

    Only a model with a `Familiar` has `measures`. Only a panel has `summaries`, which lie side by
    side in the order of their names.
    """

    logits: Float[Data, "n classes"]
    embeddings: Float[Data, "n latent"]
    spectra: Float[Data, "n bands"]
    peaks: Float[Data, "n 1"]
    measures: Float[Data, "n measures"]
    summaries: Float[Data, "n values"]


Deliver = Callable[[Results], object]
Owners = list[tuple[int, Deliver]]  # Each takes so many of a batch's rows.


def forward(
    network: Network,
    variables: Variables,
    audio: Float[Array, "batch samples"],
    without: str | None = None,
) -> Results:
    """The results, with no measures yet. `without` names a view to remove."""
    pcm, gains = quantize(audio)
    audio, nothing = pcm * gains[:, None], jnp.zeros((len(audio), 0))
    views = Views(**vars(network.views_of(audio)) | ({without: None} if without else {}))
    summaries = network.stage(variables, views, "summaries") if network.is_panel else {}
    outputs, _ = network.apply(variables, Views(summaries=summaries) if summaries else views)
    flat = jnp.hstack([nothing, *jax.tree.leaves(summaries)])
    return Results(
        *outputs, coarse_spectrum(audio, network.sample_rate), gains[:, None], nothing, flat
    )


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _bound(network: Network, variables: Variables, without: str | None, size: int) -> Partial:
    """`forward` with these weights. Seeds, folds and epochs share its programs."""
    audio = jax.ShapeDtypeStruct((size, network.samples), np.float32)
    return staging.bind(functools.partial(forward, network, without=without), variables, audio)


@jax.jit
def _call(bound: Partial, audio: Array, gains: Array | None = None) -> Any:
    return bound(audio if gains is None else audio * gains[:, None])


@functools.cache
def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "ascjax-engine")


class Engine:
    """A network with its weights, on every local device. `sizes` are the batches that it runs."""

    def __init__(
        self,
        network: Network,
        variables: Variables,
        without: str | None = None,
        familiar: Familiar | None = None,
    ) -> None:
        precision = "float32" if network.precision == "float32" else "auto"
        network = replace(network, precision=precision, frozen=())
        is_light = network.optional("is_light", parameter_count(variables) < _LIGHT_PARAMETERS)
        self.sizes, self.familiar = runtime.inference_batches(network.samples, is_light), familiar
        self.lanes = runtime.inference_lanes()
        self._turns = itertools.cycle(self.lanes)
        # Each size is compiled, and each device gets the weights, on first use.
        bound = functools.cache(lambda size: _bound(network, variables, without, size))
        self._model = functools.cache(lambda size, device: jax.device_put(bound(size), device))

    def job(self, parts: list[Rows], size: int) -> Callable[[], Results]:
        """The work of one batch, for any thread. Rows of zeros fill what the parts leave."""
        model = self._model(size, next(self._turns))

        def run() -> Results:
            batch = (_joined(list(arrays), size) for arrays in zip(*parts, strict=True))
            results = Results(*map(np.array, _call(model, *batch)))
            if not self.familiar:
                return results
            return results._replace(measures=self.familiar.measures(*results[1:3]))

        return run

    def results_of(
        self, store: Store, segments: Int[np.ndarray, " n"], keep: Callable[[Results], np.ndarray]
    ) -> Float[np.ndarray, "n columns"]:
        """What `keep` takes from the results of stored segments.

        Every host must call it, and takes a share of the work.
        """

        def own(chosen: np.ndarray) -> np.ndarray:
            packer, results, step = Packer(self), [], max(self.sizes[0], 16)
            for first in range(0, len(chosen), step):
                some = chosen[first : first + step]
                is_pcm = runtime.sends_pcm()
                rows = (store.read(some), store.gains[some]) if is_pcm else (store.audio(some),)
                packer.add(rows, lambda x: results.append(keep(x)))
            packer.finish()
            return np.concatenate(results)

        return hosts.shared_out(own, segments)


def _joined(arrays: list[np.ndarray], size: int) -> np.ndarray:
    if missing := size - sum(map(len, arrays)):
        arrays.append(np.zeros((missing, *arrays[0].shape[1:]), arrays[0].dtype))
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]


class Packer:
    """One pass through an engine. Rows wait until they fill a batch, whichever clips they are of.

    Results are delivered in the order of the rows, in the thread that calls `add` and `finish`.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._count, self._last_size = engine, 0, engine.sizes[1]
        self._waiting: collections.deque[tuple[Rows, Deliver]] = collections.deque()
        self._running: collections.deque[tuple[Future, Owners]] = collections.deque()

    def add(self, rows: Rows, deliver: Deliver) -> None:
        """Queues rows. `deliver` gets their outputs, in several calls if they span batches."""
        self._waiting.append((rows, deliver))
        self._count += len(rows[0])
        while self._count >= self._engine.sizes[0]:
            # Padding the last batch of a long pass costs less than compiling another size.
            self._last_size = self._engine.sizes[0]
            self._launch(self._last_size)

    def finish(self) -> None:
        """Runs what is still waiting, and delivers everything."""
        size = self._last_size
        if 0 < self._count <= size and not self._running:  # A lone batch needs no other thread.
            job, owners = self._next_batch(size)
            _deliver(job(), owners)
        while self._count:
            self._launch(size)
        self._collect(leaving=0)

    def _next_batch(self, size: int) -> tuple[Callable[[], Results], Owners]:
        parts, owners, room = [], [], min(size, self._count)
        self._count -= room
        while room:
            rows, deliver = self._waiting.popleft()
            if len(rows[0]) > room:
                self._waiting.appendleft((tuple(x[room:] for x in rows), deliver))
                rows = tuple(x[:room] for x in rows)
            parts.append(rows)
            owners.append((len(rows[0]), deliver))
            room -= len(rows[0])
        return self._engine.job(parts, size), owners

    def _launch(self, size: int) -> None:
        (job, owners), lanes = self._next_batch(size), len(self._engine.lanes)
        self._running.append((_threads(lanes).submit(job), owners))
        self._collect(leaving=2 * lanes)

    def _collect(self, leaving: int) -> None:
        while len(self._running) > leaving:
            future, owners = self._running.popleft()
            _deliver(future.result(), owners)


def _deliver(results: Results, owners: Owners) -> None:
    first = 0
    for count, deliver in owners:
        deliver(Results(*(x[first : first + count] for x in results)))
        first += count
