"""Any network, shipped or a user's, with its views: what training and prediction both run."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, PRNGKeyArray

from ascjax.components import Part
from ascjax.errors import UserError, suggestion
from ascjax.frontends.views import Views, computed
from ascjax.machine import backend
from ascjax.machine.parallel import WHOLE, Shard
from ascjax.models.adapter import Adapter, is_within

Variables = dict[str, Any]  # Flax's collections, such as "params" and "batch_stats".
Weights = dict[tuple[str, ...], np.ndarray]  # The same, by path.
Outputs = tuple[Float[Array, "batch classes"], Float[Array, "batch latent"]]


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

    def optional(self, name: str, default: Any = None) -> Any:
        """One of the attributes that a network's class may add to say more about itself."""
        return getattr(self.module, name, default)

    @property
    def is_panel(self) -> bool:
        return self.optional("is_panel", False)

    def views_of(self, audio: Float[Array, "batch samples"]) -> Views:
        return Views(**{x.name: computed(x, audio, self.sample_rate) for x in self.views})

    def init(self, key: PRNGKeyArray) -> Variables:
        views = self.views_of(jnp.zeros((1, self.samples), jnp.float32))
        variables = dict(self.module.init(key, views, train=False))
        if not variables.get("params"):
            raise UserError(f"The network {self.part.name!r} has no parameters to train.")
        for path, value in flatten_dict(variables).items():
            if not hasattr(value, "dtype"):
                raise UserError(
                    f"Each of a network's variables must be one array, but {'/'.join(path)} is a "
                    f"{type(value).__name__}. What a network sows is not added to its loss."
                )
        return variables

    def shapes(self) -> Variables:
        """The variables' shapes and types, found without computing anything."""
        with backend.target(backend.PLAIN):
            return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    def apply(
        self,
        variables: Variables,
        views: Views,
        key: PRNGKeyArray | None = None,
        shard: Shard = WHOLE,
    ) -> tuple[Outputs, Variables]:
        """The outputs, and the new state. A `key`, for dropout, means that this is training."""
        result, head_input, state = self._run(variables, views, key, shard)
        if self.is_panel:  # Its logits may have an axis of experts.
            return result, state
        return self._outputs(result, head_input, views), state

    def stage(self, variables: Variables, views: Views, name: str) -> Any:
        """What a panel has computed by the stage "summaries" or "opinions"."""
        return self._run(variables, views, None, WHOLE, stage=name)[0]

    def _run(
        self, variables: Variables, views: Views, key: Any, shard: Shard, **options: Any
    ) -> tuple[Any, Any, Variables]:
        is_mixed = backend.compute_dtype(self.precision) == jnp.bfloat16
        adapter, train = Adapter(is_mixed, shard, self.frozen, self.classes), key is not None
        # A layer that asks for a stream that is not here draws from "params".
        keys: Any = None if key is None else {"dropout": key, "params": jax.random.fold_in(key, 1)}
        mutable = [name for name in variables if train and name != "params"]
        precision = jax.default_matmul_precision(None if is_mixed else "highest")
        with nn.intercept_methods(adapter), precision:
            result, state = self.module.apply(
                variables, views, train=train, rngs=keys, mutable=mutable, **options
            )
        before = flatten_dict(variables)
        after = {
            path: before[path] if is_within(path[1:], self.frozen) else x
            for path, x in flatten_dict(state).items()
        }
        return result, adapter.head_input, unflatten_dict(after)

    def _outputs(self, result: Any, head_input: Any, views: Views) -> Outputs:
        is_pair = isinstance(result, tuple) and len(result) == 2
        logits, embedding = result if is_pair else (result, head_input)
        rows = jax.tree.leaves(views)[0].shape[0]
        has_rows = getattr(embedding, "shape", ())[:1] == (rows,)
        if getattr(logits, "shape", None) != (rows, self.classes) or (is_pair and not has_rows):
            raise UserError(
                f"The network {self.part.name!r} must return logits shaped (batch, classes), here "
                f"{(rows, self.classes)}, or those and an embedding with as many rows. It returns "
                f"{jax.tree.map(jnp.shape, result)}."
            )
        embedding = embedding if has_rows else logits
        wide = backend.wide_dtype(logits.dtype)
        return logits.astype(wide), embedding.reshape(rows, -1).astype(wide)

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


def parameter_count(variables: Mapping[str, Any]) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))


@functools.lru_cache(maxsize=64)
def with_its_views(network: Network) -> Network:
    """Keeps only the views that the module reads. A trace shows which, if it does not say."""
    offered = {view.name: view for view in network.views}
    read = dict.fromkeys(network.optional("input_views", ()))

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

    if not read:
        with backend.target(backend.PLAIN):
            jax.eval_shape(lambda: network.module.init(jax.random.key(0), Watched(), train=False))
    if not read:
        raise UserError(f"The network {network.part.name!r} reads none of its views.")
    return replace(network, views=tuple(map(offer, read)))


@functools.lru_cache(maxsize=64)
def check(network: Network) -> None:
    """Lets the views, and then the network, refuse settings that cannot work at this length."""
    with backend.target(backend.PLAIN):
        audio = jax.ShapeDtypeStruct((1, network.samples), np.float32)
        views = jax.eval_shape(network.views_of, audio)
    network.optional("check_views", lambda _: None)(views)
