"""Splits a network into what depends on its weights alone, and the rest.

Prediction then transforms kernels and folds batch norms once for a model, and not for each batch.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.tree_util import Partial


def bind(function: Callable[[Any, Any], Any], weights: Any, x: Any) -> Partial:
    """`function(weights, ·)` as a pytree whose leaves are the work on `weights`, already done.

    >>> x = jax.ShapeDtypeStruct((), jnp.float32)
    >>> bound = bind(lambda w, x: jnp.sqrt(w) * x, jnp.float32(9), x)
    >>> [leaf.item() for leaf in jax.tree.leaves(bound)], bound(jnp.float32(2)).item()
    ([3.0], 6.0)
    """
    traced, result = jax.make_jaxpr(function, return_shape=True)(weights, x)
    whole = traced.jaxpr
    x_names = whole.invars[len(jax.tree.leaves(weights)) :]
    of_weights, of_x, later = set(whole.invars) - set(x_names), set(x_names), []
    for equation in whole.eqns:
        inputs = _names(equation.invars)
        if not of_x.isdisjoint(inputs):
            of_x.update(equation.outvars)
        elif not of_weights.isdisjoint(inputs):
            of_weights.update(equation.outvars)
            continue
        later.append(equation)  # Constants too are cheaper to compile in than to pass.
    read = _names([*(atom for equation in later for atom in equation.invars), *whole.outvars])
    passed = [name for name in dict.fromkeys(read) if name in of_weights]

    def part(**changes: Any) -> Callable[..., Any]:
        jaxpr = whole.replace(debug_info=whole.debug_info.with_unknown_names(), **changes)
        return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, traced.consts))

    def finish(prepared: list[jax.Array], x: Any) -> Any:
        leaves = part(invars=[*passed, *x_names], eqns=later)(*prepared, *jax.tree.leaves(x))
        return jax.tree.unflatten(jax.tree.structure(result), leaves)

    unused = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), x)
    return Partial(finish, part(outvars=passed)(*jax.tree.leaves((weights, unused))))


def _names(atoms: list[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]
