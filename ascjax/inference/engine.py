"""The one engine that runs a trained network: segments from any source, in full batches."""

import collections
import functools
import hashlib
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from ascjax.audio.segments import quantize
from ascjax.frontends.long_term import coarse_spectrum
from ascjax.frontends.views import Views
from ascjax.inference import staging
from ascjax.inference.ood import OodDetector
from ascjax.machine import runtime
from ascjax.models.network import Network, Variables, parameter_count
from ascjax.store.store import Store

_LIGHT_PARAMETERS = 250_000

# Segments are float audio alone, or 16-bit PCM with its gains, which is half as much to send.
Rows = tuple[np.ndarray, ...]
Data = Any  # These are JAX's arrays on the device, and NumPy's once they are delivered.


class Encoded(NamedTuple):
    """For each segment: what the head reads, its long-term spectrum, and its peak in any unit."""

    features: Views
    spectra: Float[Data, "n bands"]
    peaks: Float[Data, " n"]


class Results(NamedTuple):
    """A row for each segment. Only a model with an out-of-distribution detector has `measures`."""

    logits: Float[Data, "n classes"]
    embeddings: Float[Data, "n latent"]
    spectra: Float[Data, "n bands"]
    peaks: Float[Data, " n"]
    measures: Float[Data, "n measures"]


Deliver = Callable[[Any], object]
Owners = list[tuple[int, Deliver]]  # Each takes so many of a batch's rows.


def encode(network: Network, variables: Variables, audio: Float[Array, "batch samples"]) -> Encoded:
    pcm, gains = quantize(audio)  # Training read its audio from the store, rounded like this.
    audio = pcm * gains[:, None]
    views = network.views_of(audio)
    spectra = vars(views).get("coarse_spectrum", coarse_spectrum(audio, network.sample_rate))
    return Encoded(network.encode(variables, views), spectra, gains)


def classify(
    network: Network, variables: Variables, encoded: Encoded, without: str | None = None
) -> Results:
    """The results, with no measures yet. `without` names a view to remove."""
    features = Views(**vars(encoded.features) | ({without: None} if without else {}))
    outputs, _ = network.head(variables, features)
    return Results(*outputs, encoded.spectra, encoded.peaks, encoded.spectra[:, :0])


def forward(
    network: Network,
    variables: Variables,
    audio: Float[Array, "n samples"],
    without: str | None = None,
) -> Results:
    return classify(network, variables, encode(network, variables, audio), without)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _bound(
    stage: Callable[..., Any], network: Network, options: tuple, variables: Variables, like: Any
) -> Partial:
    """One stage with these weights, for inputs `like` these. Seeds and folds share its programs."""
    return staging.bind(lambda weights, x: stage(network, weights, x, *options), variables, like)


@jax.jit
def _call(bound: Partial, x: Any, gains: Array | None = None) -> Any:
    return bound(x if gains is None else x * gains[:, None])


@functools.cache
def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "ascjax-engine")


class Encoder:
    """A network's encoder, on every local device. `sizes` are the batches that it runs.

    It is a program of its own, which the cache of features and every head share.
    """

    def __init__(self, network: Network, variables: Variables) -> None:
        precision = "float32" if network.precision == "float32" else "auto"
        self._network = replace(network, precision=precision, frozen=())
        self._variables = variables
        is_light = network.traits.is_light
        is_light = parameter_count(variables) < _LIGHT_PARAMETERS if is_light is None else is_light
        self.sizes = runtime.inference_batches(network.samples, is_light)
        self.lanes = runtime.inference_lanes()
        self._turns, self._lock = itertools.cycle(self.lanes), threading.Lock()
        self._stages: dict[Any, Partial] = {}

    def job(self, parts: list[Rows], size: int) -> Callable[[], Any]:
        """The work of one batch, for any thread. Rows of zeros fill what the parts leave."""
        device = next(self._turns)
        return lambda: self._run([_joined(list(x), size) for x in zip(*parts, strict=True)], device)

    def _run(self, batch: list[np.ndarray], device: Any) -> Any:
        return jax.tree.map(np.asarray, _call(self._encoder(len(batch[0]), device), *batch))

    def digest(self) -> bytes:
        """A hash of the program, and of its results for some noise, which show its constants."""
        shape = self.sizes[0], self._network.samples
        noise = np.random.default_rng(0).normal(0, 0.05, shape).astype(np.float32)
        bound = self._encoder(len(noise), self.lanes[0])
        digest = hashlib.sha256(_call.lower(bound, noise).as_text().encode())
        for leaf in jax.tree.leaves((bound, _call(bound, noise))):
            digest.update(np.asarray(leaf).tobytes())
        return digest.digest()

    def _encoder(self, size: int, device: Any) -> Partial:
        def bound() -> Partial:
            network = replace(self._network, classes=2)  # Every set of labels shares the program.
            audio = np.zeros((size, network.samples), np.float32)
            return _bound(encode, network, (), self._variables, audio)

        return self._once(("encoder", size, device), bound)

    def _once(self, key: tuple[str, int, Any], bound: Callable[[], Partial]) -> Partial:
        """Each size is compiled, and each device gets the weights, on first use."""
        with self._lock:
            if key not in self._stages:
                self._stages[key] = jax.device_put(bound(), key[-1])
        return self._stages[key]


class Engine(Encoder):
    """The encoder, the head, and then the out-of-distribution detector if there is one."""

    def __init__(
        self,
        network: Network,
        variables: Variables,
        without: str | None = None,
        detector: OodDetector | None = None,
    ) -> None:
        super().__init__(network, variables)
        self._without, self._detector = without, detector

    def _run(self, batch: list[np.ndarray], device: Any) -> Results:
        if self._network.traits.frozen_features:  # Their cache has compiled the encoder already.
            return self.classified(_call(self._encoder(len(batch[0]), device), *batch), device)

        def bound() -> Partial:
            audio = np.zeros(batch[0].shape, np.float32)
            return _bound(forward, self._network, (self._without,), self._variables, audio)

        return self._measured(_call(self._once(("whole", len(batch[0]), device), bound), *batch))

    def classified(self, encoded: Encoded, device: Any) -> Results:
        def bound() -> Partial:
            return _bound(classify, self._network, (self._without,), self._variables, encoded)

        head = self._once(("head", len(encoded.peaks), device), bound)
        return self._measured(_call(head, encoded))

    def _measured(self, on_device: Results) -> Results:
        results = Results(*map(np.array, on_device))
        if not self._detector:
            return results
        return results._replace(
            measures=self._detector.measures(results.embeddings, results.spectra)
        )

    def results_of(self, store: Store, segments: Int[np.ndarray, " n"]) -> Iterator[Results]:
        """The results for stored segments, some at a time."""
        packer, ready, step = Packer(self), collections.deque[Results](), max(self.sizes[0], 16)
        for some in np.split(segments, range(step, len(segments), step)):
            rows = (
                (store.read(some), store.gains[some])
                if runtime.sends_pcm()
                else (store.audio(some),)
            )
            packer.add(rows, ready.append)
            while ready:
                yield ready.popleft()
        packer.finish()
        yield from ready


def _joined(arrays: list[np.ndarray], size: int) -> np.ndarray:
    if missing := size - sum(map(len, arrays)):
        arrays.append(np.zeros((missing, *arrays[0].shape[1:]), arrays[0].dtype))
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]


class Packer:
    """One pass through an engine. Rows wait until they fill a batch, whichever clips they are of.

    Results are delivered in the order of the rows, in the thread that calls `add` and `finish`.
    """

    def __init__(self, engine: Encoder) -> None:
        self._engine, self._count, self._last_size = engine, 0, engine.sizes[1]
        self._waiting: collections.deque[tuple[Rows, Deliver]] = collections.deque()
        self._running: collections.deque[tuple[Future, Owners]] = collections.deque()

    def add(self, rows: Rows, deliver: Deliver) -> None:
        """Queues rows. `deliver` gets their outputs, in several calls if they span batches."""
        self._waiting.extend([(rows, deliver)] * bool(len(rows[0])))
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

    def _next_batch(self, size: int) -> tuple[Callable[[], Any], Owners]:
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


def _deliver(results: Any, owners: Owners) -> None:
    (leaves, structure), first = jax.tree.flatten(results), 0
    for count, deliver in owners:
        deliver(jax.tree.unflatten(structure, [x[first : first + count] for x in leaves]))
        first += count
