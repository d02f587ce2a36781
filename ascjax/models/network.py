"""Any network, shipped or a user's, as an encoder and a head.

The encoder is the network's views of the audio, followed by its `frozen_features` if it has those.
The head is its `__call__`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, PRNGKeyArray

from ascjax.components import Part
from ascjax.errors import UserError, listing, suggestion
from ascjax.frontends.views import Views, computed
from ascjax.machine import backend
from ascjax.machine.parallel import WHOLE, Shard
from ascjax.models.adapter import Adapter, is_within
from ascjax.models.stacking import TrainingSet

Variables = dict[str, Any]  # Flax's collections, such as "params" and "batch_stats".
Weights = dict[tuple[str, ...], np.ndarray]  # The same, by path.
Outputs = tuple[Float[Array, "batch classes"], Float[Array, "batch latent"]]


@dataclass(frozen=True)
class Traits:
    """The attributes that a network's class may add. docs/extending.md describes them.

    `prefit` runs before training, and returns the collection "fitted", which gets no gradients.
    A network with a `pooling_gain` has its windows' logits pooled, and not their probabilities.
    """

    input_views: tuple[str, ...] = ()
    optional_views: tuple[str, ...] = ()
    head_layers: tuple[str, ...] = ()
    is_light: bool | None = None
    retired_for: str | None = None
    check_views: Callable[[Views], None] = lambda _: None
    unused_settings: Callable[[], Mapping[str, str]] = dict
    filterbank: Callable[[Any], np.ndarray | None] = lambda _: None
    import_weights: Callable[[dict[str, np.ndarray], Weights], Weights] | None = None
    frozen_features: Callable[[Views], Mapping[str, Array]] | None = None
    prefit: Callable[[TrainingSet], Mapping[str, Any]] | None = None
    pooling_gain: Callable[[Variables], float | None] = lambda _: None


@dataclass(frozen=True)
class Network:
    """It holds no weights, and is hashable, so it is the key to its own compiled programs.

    `frozen` has the patterns of the layers whose batch statistics must stay as they are.
    """

    part: Part
    views: tuple[Part, ...]
    sample_rate: int
    samples: int
    classes: int
    precision: str = "auto"
    frozen: tuple[str, ...] = ()

    @property
    def module(self) -> nn.Module:
        min_max = any(view.values.get("min_max") for view in self.views)
        return self.part(classes=self.classes, sample_rate=self.sample_rate, min_max=min_max)

    @functools.cached_property
    def traits(self) -> Traits:
        module, names = self.module, [x.name for x in fields(Traits)]
        return Traits(**{name: getattr(module, name) for name in names if hasattr(module, name)})

    @property
    def is_shipped(self) -> bool:
        return all(part.component.is_shipped for part in (self.part, *self.views))

    @property
    def key(self) -> tuple[Any, ...]:
        """Its fields, in a form whose text is the same in every process."""
        parts = [(part.name, part.items) for part in (self.part, *self.views)]
        return parts, self.sample_rate, self.samples, self.classes, self.precision, self.frozen

    def views_of(self, audio: Float[Array, "batch samples"]) -> Views:
        return Views(**{x.name: computed(x, audio, self.sample_rate) for x in self.views})

    def encode(self, variables: Variables, views: Views) -> Views:
        """What the head reads. An encoder always runs as it does in prediction."""
        if not self.traits.frozen_features:
            return views
        with self._adapted(WHOLE):
            try:
                features: Any = self.module.apply(variables, views, method="frozen_features")
            except flax.errors.ModifyScopeVariableError as error:
                raise UserError(
                    "frozen_features may change no variable. Give its batch norms "
                    "use_running_average=True."
                ) from error
        return Views.widened(
            features | {k: x for k, x in vars(views).items() if k == "as_recorded"}
        )

    def head(
        self,
        variables: Variables,
        encoded: Views,
        key: PRNGKeyArray | None = None,
        shard: Shard = WHOLE,
    ) -> tuple[Outputs, Variables]:
        """The outputs, and the new state. A `key`, for dropout, means that this is training."""
        train = key is not None
        # A layer that asks for a stream that is not here draws from "params".
        keys: Any = None if key is None else {"dropout": key, "params": jax.random.fold_in(key, 1)}
        mutable = [name for name in variables if train and name != "params"]
        with self._adapted(shard) as adapter:
            result, state = self.module.apply(
                variables, encoded, train=train, rngs=keys, mutable=mutable
            )
        before = flatten_dict(variables)
        after = {
            path: before[path] if is_within(path[1:], self.frozen) else x
            for path, x in flatten_dict(state).items()
        }
        return self._outputs(result, adapter.head_input, encoded, train), unflatten_dict(after)

    def apply(
        self, variables: Variables, views: Views, *training: Any
    ) -> tuple[Outputs, Variables]:
        """The encoder, and then the head."""
        return self.head(variables, self.encode(variables, views), *training)

    @contextlib.contextmanager
    def _adapted(self, shard: Shard) -> Iterator[Adapter]:
        is_mixed = backend.compute_dtype(self.precision) == jnp.bfloat16
        adapter = Adapter(is_mixed, shard, self.frozen, self.classes)
        precision = jax.default_matmul_precision(None if is_mixed else "highest")
        with nn.intercept_methods(adapter), precision:
            yield adapter

    def _outputs(self, result: Any, head_input: Any, views: Views, train: bool) -> Outputs:
        is_pair = isinstance(result, tuple) and len(result) == 2
        logits, embedding = result if is_pair else (result, head_input)
        rows = jax.tree.leaves(views)[0].shape[0]
        has_rows = getattr(embedding, "shape", ())[:1] == (rows,)
        shape = getattr(logits, "shape", ())[-2 * train :]  # Training may have an axis of heads.
        if shape != (rows, self.classes) or (is_pair and not has_rows):
            raise UserError(
                f"The network {self.part.name!r} must return logits shaped (batch, classes), here "
                f"{(rows, self.classes)}, or those and an embedding with as many rows. It returns "
                f"{jax.tree.map(jnp.shape, result)}."
            )
        embedding = embedding if has_rows else logits
        wide = backend.wide_dtype(logits.dtype)
        return logits.astype(wide), embedding.reshape(rows, -1).astype(wide)

    def init_encoder(self) -> tuple[Views, Variables]:
        """One encoded example, and random weights. No seed changes them, so runs share a cache."""
        views = self.views_of(jnp.zeros((1, self.samples), jnp.float32))
        if not self.traits.frozen_features:
            return views, {}
        features, variables = self.module.init_with_output(
            jax.random.key(0), views, method="frozen_features"
        )
        if not (
            isinstance(features, Mapping) and all(x.shape[:1] == (1,) for x in features.values())
        ):
            raise UserError("frozen_features must return a dict of arrays, with a row per example.")
        return Views(**features), dict(variables)

    def init_head(self, key: PRNGKeyArray) -> Variables:
        encoded, of_encoder = self.encoder_shapes()
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), encoded)
        variables = dict(self.module.init(key, zeros, train=False))
        if not variables.get("params"):
            raise UserError(f"The network {self.part.name!r} has no parameters to train.")
        if shared := variables["params"].keys() & of_encoder.get("params", {}).keys():
            raise UserError(
                f"frozen_features and __call__ both have a layer named {listing(shared)}. Give the "
                'first a name of its own, such as name="trunk".'
            )
        for path, value in flatten_dict(variables).items():
            if not hasattr(value, "dtype"):
                raise UserError(
                    f"Each of a network's variables must be one array, but {'/'.join(path)} is a "
                    f"{type(value).__name__}. What a network sows is not added to its loss."
                )
        return variables

    def encoder_shapes(self) -> tuple[Views, Variables]:
        """The shapes and types of what `init_encoder` gives, found without computing anything."""
        return _encoder_shapes(replace(self, classes=2, precision="auto", frozen=()))

    def shapes(self) -> Variables:
        with backend.target(backend.PLAIN):
            head = jax.eval_shape(lambda: self.init_head(jax.random.key(0)))
        return merged(self.encoder_shapes()[1], head)

    def split(self, variables: Variables) -> tuple[Variables, Variables]:
        """The encoder's variables, and the head's."""
        own = flatten_dict(self.encoder_shapes()[1]) if self.traits.frozen_features else {}
        flat = flatten_dict(variables).items()
        encoder, head = ({p: x for p, x in flat if (p in own) == side} for side in (True, False))
        return unflatten_dict(encoder), unflatten_dict(head)

    def class_axes(self) -> dict[tuple[str, ...], int]:
        """The variables that have an entry for each class, and the axis that those lie along."""
        own, wider = (
            flatten_dict(x.shapes()) for x in (self, replace(self, classes=self.classes + 1))
        )
        return {
            path: axis
            for path in own.keys() & wider.keys()
            for axis, size in enumerate(own[path].shape)
            if size != wider[path].shape[axis]
        }


@functools.lru_cache(maxsize=64)
def _encoder_shapes(network: Network) -> tuple[Views, Variables]:
    with backend.target(backend.PLAIN):
        return jax.eval_shape(network.init_encoder)


def merged(*parts: Variables) -> Variables:
    return unflatten_dict({path: x for part in parts for path, x in flatten_dict(part).items()})


def parameter_count(variables: Mapping[str, Any]) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))


@functools.lru_cache(maxsize=64)
def with_its_views(network: Network) -> Network:
    """Keeps only the views that the module reads. A trace shows which, if it does not say."""
    offered = {view.name: view for view in network.views}
    read = dict.fromkeys(network.traits.input_views)

    def offer(name: str) -> Part:
        if name not in offered:
            raise UserError(
                f"The network {network.part.name!r} reads views.{name}, and there is no such view. "
                + suggestion(name, offered)
            )
        return offered[name]

    class Watched(Views):
        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):
                raise AttributeError(name)
            read[name] = None
            audio = jnp.zeros((1, network.samples), jnp.float32)
            return computed(offer(name), audio, network.sample_rate)

    entry: Any = (
        {"method": "frozen_features"} if network.traits.frozen_features else {"train": False}
    )
    if not read:
        with backend.target(backend.PLAIN):
            jax.eval_shape(lambda: network.module.init(jax.random.key(0), Watched(), **entry))
    if not read:
        raise UserError(f"The network {network.part.name!r} reads none of its views.")
    return replace(network, views=tuple(map(offer, read)))


@functools.lru_cache(maxsize=64)
def check(network: Network) -> None:
    """Lets the views, and then the network, refuse settings that cannot work at this length."""
    with backend.target(backend.PLAIN):
        audio = jax.ShapeDtypeStruct((1, network.samples), np.float32)
        views = jax.eval_shape(network.views_of, audio)
    network.traits.check_views(views)
