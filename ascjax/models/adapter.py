"""Makes a network's layers, Flax's own included, suit the run that they are in.

A network says nothing of devices, precision or freezing. Each layer is adjusted as it is called,
and whatever the network has set for itself, such as a layer's `dtype`, is left alone.
"""

import fnmatch
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array

from ascjax import layers
from ascjax.machine.parallel import Shard

_ENTRIES = ("__call__", "with_moments", "with_energies")  # These methods run a layer.
_OWN_CONVOLUTIONS = (
    layers.Conv,
    layers.PooledBlock,
    layers.Sinc,
    layers.SincBlock,
    layers.Gabor,
    layers.GaborBlock,
)
_STOCK_PRODUCTS = nn.Conv, nn.ConvLocal, nn.ConvTranspose, nn.Dense, nn.DenseGeneral, nn.Einsum


def is_within(path: Sequence[str], patterns: Sequence[str]) -> bool:
    """Whether a layer or a weight lies in a part that a pattern names, such as "trunk/layer1*"."""
    prefixes = ("/".join(path[:length]) for length in range(1, len(path) + 1))
    return any(fnmatch.fnmatchcase(x, pattern) for x in prefixes for pattern in patterns)


@dataclass
class Adapter:
    """An interceptor for `nn.intercept_methods`. `head_input` is what the output layer took."""

    is_mixed: bool
    shard: Shard
    frozen: tuple[str, ...]
    classes: int
    head_input: Array | None = None
    _trace: Any = field(default_factory=get_opaque_trace_state)

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if context.method_name not in _ENTRIES:
            return call(*args, **kwargs)
        x: Any = next(iter((*args, *kwargs.values())), None)
        is_output = isinstance(module, nn.Dense | layers.Dense) and module.features == self.classes
        # A value from inside a scan or a remat cannot be taken out of it.
        if is_output and get_opaque_trace_state() == self._trace:
            self.head_input = x
        if isinstance(module, nn.BatchNorm | layers.BatchNorm):
            _default(module, "axis_name", self.shard.axis_name)
            if is_within(module.path, self.frozen):
                return _frozen_norm(module, call, args, kwargs)
        elif isinstance(module, nn.Dropout):
            return self._dropout(module, call, *args, **kwargs)
        elif self.is_mixed and _takes_mixed_dtype(module):
            _default(module, "dtype", jnp.bfloat16)  # A first layer keeps its input's precision.
        elif self.is_mixed and isinstance(module, _STOCK_PRODUCTS) and module.dtype is None:
            return _mixed(module, x, functools.partial(call, *args, **kwargs))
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


def _takes_mixed_dtype(module: nn.Module) -> bool:
    return isinstance(module, _OWN_CONVOLUTIONS) or hasattr(module, "takes_mixed_dtype")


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


def _mixed(module: nn.Module, x: Array, call: Callable[[], Array]) -> Array:
    """Runs a stock layer's product in bfloat16, and gives the float32 that the network expects.

    A first layer stays in float32, because rounding audio to 8 bits buries its quiet bands. So does
    the head, which costs little.
    """
    if x.shape[-1] <= 2 or x.ndim <= 2:
        _default(module, "precision", "highest")
        return call()
    object.__setattr__(module, "dtype", jnp.bfloat16)
    result = call()
    object.__setattr__(module, "dtype", None)  # The layer may be called again.
    return result.astype(jnp.float32)
