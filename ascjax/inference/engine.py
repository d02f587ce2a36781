"""The one engine that runs a trained network: segments from any source, in full batches."""

import collections
import functools
import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from ascjax.data.segments import quantize
from ascjax.data.store import Store
from ascjax.frontends.views import Views
from ascjax.machine import hosts, runtime
from ascjax.models.network import Network, Outputs, Variables, parameter_count
from ascjax.tracing import staging

# Segments are float audio alone, or 16-bit PCM with its gains, which is half as much to send.
Rows = tuple[np.ndarray, ...]
Deliver = Callable[[Float[np.ndarray, "n classes"], Float[np.ndarray, "n latent"]], object]
Owners = list[tuple[int, Deliver]]  # Each takes so many of a batch's rows.


def forward(
    network: Network,
    variables: Variables,
    audio: Float[Array, "batch samples"],
    without: str | None = None,
) -> Outputs:
    """Logits and embeddings. `without` names a view to remove."""
    pcm, gains = quantize(audio)
    views = vars(network.views_of(pcm * gains[:, None])) | ({without: None} if without else {})
    return network.apply(variables, Views(**views))[0]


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

    def __init__(self, network: Network, variables: Variables, without: str | None = None) -> None:
        precision = "float32" if network.precision == "float32" else "auto"
        network = replace(network, precision=precision, frozen=())
        self.sizes = runtime.inference_batches(network.samples, parameter_count(variables))
        self.lanes = runtime.inference_lanes()
        self._turns = itertools.cycle(self.lanes)
        # Each size is compiled, and each device gets the weights, on first use.
        bound = functools.cache(lambda size: _bound(network, variables, without, size))
        self._model = functools.cache(lambda size, device: jax.device_put(bound(size), device))

    def job(self, parts: list[Rows], size: int) -> Callable[[], list[np.ndarray]]:
        """The work of one batch, for any thread. Rows of zeros fill what the parts leave."""
        model = self._model(size, next(self._turns))

        def run() -> list[np.ndarray]:
            batch = (_joined(list(arrays), size) for arrays in zip(*parts, strict=True))
            return [np.array(x) for x in _call(model, *batch)]

        return run

    def logits_of(
        self, store: Store, segments: Int[np.ndarray, " n"]
    ) -> Float[np.ndarray, "n classes"]:
        """The logits of stored segments. Every host must call it, and takes a share of the work."""

        def own(chosen: np.ndarray) -> np.ndarray:
            packer, results, step = Packer(self), [], max(self.sizes[0], 16)
            for first in range(0, len(chosen), step):
                some = chosen[first : first + step]
                packer.add((store.read(some), store.gains[some]), lambda x, _: results.append(x))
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
        self._engine, self._count = engine, 0
        self._waiting: collections.deque[tuple[Rows, Deliver]] = collections.deque()
        self._running: collections.deque[tuple[Future, Owners]] = collections.deque()

    def add(self, rows: Rows, deliver: Deliver) -> None:
        """Queues rows. `deliver` gets their outputs, in several calls if they span batches."""
        self._waiting.append((rows, deliver))
        self._count += len(rows[0])
        while self._count >= self._engine.sizes[0]:
            self._launch(self._engine.sizes[0])

    def finish(self) -> None:
        """Runs what is still waiting, and delivers everything."""
        size = self._engine.sizes[1]
        if 0 < self._count <= size and not self._running:  # A lone batch needs no other thread.
            job, owners = self._next_batch(size)
            _deliver(job(), owners)
        while self._count:
            self._launch(size)
        self._collect(leaving=0)

    def _next_batch(self, size: int) -> tuple[Callable[[], list[np.ndarray]], Owners]:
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


def _deliver(outputs: list[np.ndarray], owners: Owners) -> None:
    (logits, embeddings), first = outputs, 0
    for count, deliver in owners:
        deliver(logits[first : first + count], embeddings[first : first + count])
        first += count


def probabilities_of(
    logits: Float[np.ndarray, "n classes"], multi_label: bool, temperature: float = 1.0
) -> Float[np.ndarray, "n classes"]:
    scaled = np.asarray(logits, np.float64) / temperature
    if multi_label:
        return np.exp(-np.logaddexp(0, -scaled))
    return np.exp(scaled - np.logaddexp.reduce(scaled, axis=-1, keepdims=True))
