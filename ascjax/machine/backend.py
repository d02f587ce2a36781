"""Which backend a program is traced for, and the choices that follow from it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

# `with target("cuda"):` traces the accelerator path on any machine. It is part of jit's cache key.
target = jax.make_user_context(None)
# For this target, every kernel is its plain formula. Exports and MAC counts are traced for it.
PLAIN = "plain"


def on_cpu() -> bool:
    return (target.value or jax.default_backend()) == "cpu"


def is_plain() -> bool:
    return target.value == PLAIN


def compute_dtype(precision: str) -> DTypeLike:
    """The type of activations for a `train.precision` setting."""
    mixed = precision == "mixed" or (precision == "auto" and not (on_cpu() or is_plain()))
    return jnp.bfloat16 if mixed else jnp.float32


def wide_dtype(dtype: DTypeLike) -> DTypeLike:
    """The type for sums and statistics: float32, or float64 where the input is."""
    return jnp.float64 if dtype == jnp.float64 else jnp.float32


def product_precision(dtype: DTypeLike) -> str | None:
    """Keeps float32 whole. By default a GPU rounds it to 11 bits in a product, and a TPU to 8."""
    return None if dtype == jnp.bfloat16 else "highest"


def jit_once(function: Callable[..., Any]) -> Any:
    """`jax.jit` for a program that runs too briefly to repay LLVM's optimiser."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
