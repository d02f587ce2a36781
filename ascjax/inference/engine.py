"""The one engine that runs a trained network: segments from any source, in full batches."""

import collections
import functools
import hashlib
import itertools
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
from ascjax.machine import backend, program_cache, runtime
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
    is_ours = any(x.name == "coarse_spectrum" and x.component.is_shipped for x in network.views)
    spectra = views.coarse_spectrum if is_ours else coarse_spectrum(audio, network.sample_rate)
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


for _result in (Encoded, Results):
    jax.export.register_namedtuple_serialization(_result, serialized_name=_result.__name__)


def _bound(
    stage: Callable[..., Any], network: Network, options: tuple, variables: Variables, like: Any
) -> Partial:
    """One stage for inputs `like` these, with the work on its weights already done."""
    leaves, structure = jax.tree.flatten((variables, like))
    shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
    prepare, finish = _programs(stage, network, options, structure, shapes, backend.target.value)
    return Partial(finish, prepare(variables))


@functools.lru_cache(maxsize=32)
def _programs(
    stage: Callable[..., Any],
    network: Network,
    options: tuple,
    structure: Any,
    shapes: tuple,
    target: Any,
) -> tuple[Any, Any]:
    """Seeds, folds and epochs share these. A shipped network's are also kept between processes."""
    variables, like = jax.tree.unflatten(structure, shapes)

    def traced() -> list[tuple[Any, ...]]:
        prepare, finish = staging.split(
            lambda w, x: stage(network, w, x, *options), variables, like
        )
        return [(prepare, variables), (finish, jax.eval_shape(prepare, variables), like)]

    if network.is_shipped:
        key = repr((stage.__name__, network.key, options, structure, shapes, target))
        prepare, finish = program_cache.remembered(key, 2, traced)
    else:
        prepare, finish = (function for function, *_ in traced())
    return jax.jit(prepare), finish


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
        self._turns, self.compiled_sizes = itertools.cycle(self.lanes), set[int]()
        self._traced: dict[int, list[Partial]] = {}
        self._on_devices: dict[tuple[int, Any], list[Partial]] = {}

    def job(self, parts: list[Rows], size: int) -> Callable[[], Any]:
        """The work of one batch, for any thread. Rows of zeros fill what the parts leave."""
        first, *others = self._placed(size, device := next(self._turns))

        def run() -> Any:
            batch = [_joined(list(x), size) for x in zip(*parts, strict=True)]
            with jax.default_device(device):  # An encoder may have no weights to place it by.
                x = _call(first, *batch)
            for stage in others:
                x = _call(stage, x)
            return self._delivered(jax.device_get(x))

        return run

    def compile(self) -> None:
        """Runs a full batch of silence, in the form in which stored audio comes."""
        silence = np.zeros((self.sizes[0], self._network.samples), np.float32)
        is_pcm = runtime.sends_pcm() and not self._network.traits.frozen_features
        rows = (silence.astype(np.int16), silence[:, 0]) if is_pcm else (silence,)
        self.job([rows], len(silence))()

    def digest(self) -> bytes:
        """A hash of the program, and of its results for some noise, which show its constants."""
        shape = self.sizes[0], self._network.samples
        noise = np.random.default_rng(0).normal(0, 0.05, shape).astype(np.float32)
        (stage,) = self._placed(len(noise), self.lanes[0])
        with jax.default_device(self.lanes[0]):
            digest = hashlib.sha256(_call.lower(stage, noise).as_text().encode())
            for leaf in jax.tree.leaves((stage, _call(stage, noise))):
                digest.update(np.asarray(leaf).tobytes())
        return digest.digest()

    def _placed(self, size: int, device: Any) -> list[Partial]:
        """Each size is traced, and each device gets the weights, on first use."""
        if size not in self._traced:
            self._traced[size] = self._stages(size)
        if (size, device) not in self._on_devices:
            self._on_devices[size, device] = jax.device_put(self._traced[size], device)
        return self._on_devices[size, device]

    def _stages(self, size: int) -> list[Partial]:
        network = replace(self._network, classes=2)  # Every set of labels shares the program.
        return [_bound(encode, network, (), self._variables, self._audio(size))]

    def _audio(self, size: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((size, self._network.samples), np.float32)

    def _delivered(self, encoded: Any) -> Any:
        return encoded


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
        self._options, self._detector = (without,), detector

    def classified(self, encoded: Encoded) -> Results:
        """The results for a batch of cached features."""
        _, head = self._placed(len(encoded.peaks), self.lanes[0])
        return self._delivered(jax.device_get(_call(head, encoded)))

    def _stages(self, size: int) -> list[Partial]:
        given, audio = (self._network, self._options, self._variables), self._audio(size)
        if not self._network.traits.frozen_features:
            return [_bound(forward, *given, audio)]
        (encoder,) = super()._stages(size)  # The cache of features has compiled this already.
        return [encoder, _bound(classify, *given, jax.eval_shape(encoder, audio))]

    def _delivered(self, results: Results) -> Results:
        results = Results(*map(np.array, results))  # A view would keep JAX's buffers alive.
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
        # The first batch of a size is awaited, so that one GPU compiles its program and the others
        # read that from JAX's persistent cache.
        self._collect(leaving=2 * lanes if size in self._engine.compiled_sizes else 0)
        self._engine.compiled_sizes.add(size)

    def _collect(self, leaving: int) -> None:
        while len(self._running) > leaving:
            future, owners = self._running.popleft()
            _deliver(future.result(), owners)


def _deliver(results: Any, owners: Owners) -> None:
    (leaves, structure), first = jax.tree.flatten(results), 0
    for count, deliver in owners:
        deliver(jax.tree.unflatten(structure, [x[first : first + count] for x in leaves]))
        first += count
