"""Makes a network's layers, Flax's own included, suit the run that they are in.

A network says nothing of devices, precision or freezing. Each layer is adjusted as it is called,
and whatever the network has set for itself, such as a layer's `dtype`, is left alone.
"""

import fnmatch
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from ascjax import layers
from ascjax.machine.parallel import Shard

_OWN_CONVOLUTIONS = (
    layers.Conv,
    layers.PooledBlock,
    layers.Sinc,
    layers.SincBlock,
    layers.Gabor,
    layers.GaborBlock,
)
_STOCK_CONVOLUTIONS = nn.Conv, nn.ConvLocal, nn.ConvTranspose
_STOCK_PRODUCTS = nn.Dense, nn.DenseGeneral, nn.Einsum


def is_within(path: Sequence[str], patterns: Sequence[str]) -> bool:
    """Whether a layer or a weight lies in a part that a pattern names, such as "trunk/layer1*"."""
    prefixes = ("/".join(path[:length]) for length in range(1, len(path) + 1))
    return any(fnmatch.fnmatchcase(x, pattern) for x in prefixes for pattern in patterns)


@dataclass
class Adapter:
    """An interceptor for `nn.intercept_methods`. `head_input` is what the last dense layer took."""

    is_mixed: bool
    shard: Shard
    frozen: tuple[str, ...]
    head_input: Array | None = None

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if context.method_name == "setup":
            return call(*args, **kwargs)
        x = next(iter((*args, *kwargs.values())), None)
        if isinstance(module, nn.Dense | layers.Dense):
            self.head_input = x
        if isinstance(module, nn.BatchNorm | layers.BatchNorm):
            _default(module, "axis_name", self.shard.axis_name)
            if is_within(module.path, self.frozen):
                return _frozen_norm(module, call, args, kwargs)
        elif isinstance(module, nn.Dropout) and context.method_name == "__call__":
            return self._dropout(module, call, *args, **kwargs)
        elif self.is_mixed:
            _mix(module, x)
        return call(*args, **kwargs)

    def _dropout(
        self,
        module: nn.Dropout,
        call: Callable[..., Array],
        inputs: Array,
        deterministic: bool | None = None,
        rng: Any = None,
    ) -> Array:
        """Gives each example a key of its own, so masks do not depend on the number of devices."""
        is_off = module.deterministic or deterministic or not module.rate
        if is_off or {0, -inputs.ndim} & set(module.broadcast_dims):
            return call(inputs, deterministic, rng)
        key = module.make_rng(module.rng_collection) if rng is None else rng
        keys = self.shard.keys(key, len(inputs))
        return jax.vmap(lambda key, x: call(x[None], deterministic, key)[0])(keys, inputs)


def _default(module: nn.Module, name: str, value: Any) -> None:
    # A bound module is a copy that lasts for one call of the network, so it is safe to change.
    if getattr(module, name) is None:
        object.__setattr__(module, name, value)


def _frozen_norm(module: nn.Module, call: Callable[..., Array], args: Any, kwargs: Any) -> Array:
    if isinstance(module, layers.BatchNorm):
        object.__setattr__(module, "frozen", True)
        return call(*args, **kwargs)
    object.__setattr__(module, "use_running_average", True)
    return call(*args[:1], **{k: x for k, x in kwargs.items() if k != "use_running_average"})


def _mix(module: nn.Module, x: Any) -> None:
    """Puts the costly products in bfloat16.

    A stock first layer stays in float32, because rounding audio to 8 bits buries its quiet bands.
    So does the head, which costs little. Our own first layers keep their input's precision anyway.
    """
    if isinstance(module, _OWN_CONVOLUTIONS):
        _default(module, "dtype", jnp.bfloat16)
    elif isinstance(module, _STOCK_CONVOLUTIONS + _STOCK_PRODUCTS):
        if x.shape[-1] > 2 and x.ndim > 2:
            _default(module, "dtype", jnp.bfloat16)
        if module.dtype != jnp.bfloat16:
            _default(module, "precision", "highest")
