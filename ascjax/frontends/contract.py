"""What every fixed front end does with its input's shape and type."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from ascjax.errors import UserError
from ascjax.machine import backend
from ascjax.ops import scheduling


def compiled[F: Callable[..., Array]](front_end: F) -> F:
    """Compiles a function of audio for each value of its keyword settings."""
    settings = inspect.getfullargspec(front_end).kwonlyargs
    jitted = jax.jit(front_end, static_argnames=settings)

    @functools.wraps(front_end)
    def call(audio: ArrayLike, **given: Any) -> Array:
        return scheduling.across_cores(functools.partial(jitted, **given), audio)

    return cast(F, call)


def require_positive(**settings: float) -> None:
    for name, value in settings.items():
        if not value > 0:
            raise UserError(f"{name} must be positive, not {value}.")


def over_clips(
    transform: Callable[[Float[Array, "batch samples"]], Float[Array, "batch frames bins"]],
    audio: Float[ArrayLike, "*clips samples"],
) -> Float[Array, "*clips bins frames"]:
    """Applies `transform` to audio with any leading axes, in float32 or wider."""
    audio = jnp.asarray(audio)
    if not jnp.issubdtype(audio.dtype, jnp.floating) or audio.ndim == 0 or audio.shape[-1] == 0:
        raise UserError(
            "Audio must be floating-point, shaped (..., samples), and not empty; "
            f"got {audio.dtype} with shape {audio.shape}."
        )
    clips = audio.astype(backend.wide_dtype(audio.dtype)).reshape(-1, audio.shape[-1])
    features = scheduling.by_example(lambda batch: transform(batch).swapaxes(1, 2), clips)
    return features.reshape(*audio.shape[:-1], *features.shape[1:])
