"""Composes a run's augmentations around its views."""

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ascjax.augment import draws
from ascjax.components import Part
from ascjax.errors import UserError
from ascjax.frontends.views import Views, computed
from ascjax.machine.parallel import Shard
from ascjax.ops import scheduling


def augmented_views[T](
    key: PRNGKeyArray,
    audio: Float[Array, "batch samples"],
    targets: T,
    views: Sequence[Part],
    augmentations: Sequence[Part],
    *,
    sample_rate: int,
    shard: Shard,
    **context: Any,
) -> tuple[Views, T]:
    """The network's inputs for a training step, and `targets` mixed to match.

    The audio is augmented first, then each view, and last all the views and the targets at once.
    """
    context |= {"sample_rate": sample_rate, "shard": shard}

    def augmented(x: Any, stage: str) -> Any:
        for part in augmentations:
            if part.component.on == stage:
                x = _applied(part, key, x, context)
        return x

    (audio, as_recorded), inputs = augmented_audio(key, audio, augmentations, **context), {}
    late = [part for part in views if part.component.after_augmentation]
    for part in views:
        x = audio if part in late else computed(part, audio, sample_rate)
        inputs[part.name] = augmented(x, part.name)
    inputs, targets = augmented((inputs, targets), "all")
    inputs |= {part.name: computed(part, inputs[part.name], sample_rate) for part in late}
    return Views(**{"as_recorded": as_recorded} | inputs), targets


def augmented_audio(
    key: PRNGKeyArray,
    audio: Float[Array, "batch samples"],
    augmentations: Sequence[Part],
    **context: Any,
) -> tuple[Float[Array, "batch length"], Bool[Array, " batch"]]:
    """The audio after its own augmentations, and which examples still sound of their recorder."""
    as_recorded = jnp.ones(len(audio), bool)
    for part in augmentations:
        if part.component.on == "audio":
            before, audio = audio, _applied(part, key, audio, context)
            if part.component.is_recorder:
                as_recorded &= (audio == before).all(1)
    return audio, as_recorded


def _applied(part: Part, key: PRNGKeyArray, x: Any, context: dict[str, Any]) -> Any:
    def key_for(name: str) -> PRNGKeyArray:
        # Keys go by name, so that turning one augmentation on leaves the others' draws alone.
        return jax.random.fold_in(key, zlib.crc32(name.encode()))

    component, shard = part.component, context["shard"]
    change = functools.partial(part, **context)
    if not component.has_chance:
        if component.whole_batch:
            return change(key_for(part.name), x)
        return scheduling.by_example(jax.vmap(change), shard.keys(key_for(part.name), len(x)), x)

    def in_place(key: PRNGKeyArray, x: Array) -> Array:
        if jnp.shape(changed := change(key, x)) != x.shape:
            raise UserError(
                f"The augmentation {part.name!r} turns the shape {x.shape} into "
                f"{jnp.shape(changed)}. One that has a chance must keep the shape."
            )
        return changed.astype(x.dtype)

    chance = part.values[part.name]
    chosen = draws.chosen(key_for(f"{part.name} chance"), chance, len(x), shard)
    if component.whole_batch:
        chosen = jnp.expand_dims(chosen, range(1, x.ndim))
        return jnp.where(chosen, in_place(key_for(part.name), x), x)
    return scheduling.where_chosen(
        chosen, chance, in_place, shard.keys(key_for(part.name), len(x)), x
    )
