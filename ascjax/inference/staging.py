"""Splits a network into what depends on its weights alone, and the rest.

Prediction then transforms kernels and folds batch norms once for a model, and not for each batch.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core


def split(function: Callable[[Any, Any], Any], weights: Any, x: Any) -> tuple[Callable, Callable]:
    """`prepare` and `finish`, such that `finish(prepare(weights), x)` is `function(weights, x)`.

    >>> import jax.numpy as jnp
    >>> one = jnp.float32(1)
    >>> prepare, finish = split(lambda w, x: jnp.sqrt(w) * x, one, one)
    >>> [leaf.item() for leaf in prepare(9 * one)], finish(prepare(9 * one), 2 * one).item()
    ([3.0], 6.0)
    """
    traced, result = jax.make_jaxpr(function, return_shape=True)(weights, x)
    whole = traced.jaxpr
    count = len(jax.tree.leaves(weights))
    of_weights, of_x = set(whole.invars[:count]), set(x_names := whole.invars[count:])
    earlier, later = [], []
    for equation in whole.eqns:
        inputs = _names(equation.invars)
        if not of_x.isdisjoint(inputs):
            of_x.update(equation.outvars)
            later.append(equation)
            continue
        earlier.append(equation)
        if of_weights.isdisjoint(inputs):
            later.append(equation)  # Constants are cheaper to compile in than to pass.
        else:
            of_weights.update(equation.outvars)
    read = _names([*(atom for equation in later for atom in equation.invars), *whole.outvars])
    passed = [name for name in dict.fromkeys(read) if name in of_weights]

    def part(**changes: Any) -> Callable[..., Any]:
        jaxpr = whole.replace(debug_info=whole.debug_info.with_unknown_names(), **changes)
        return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, traced.consts))

    def finish(prepared: list[jax.Array], x: Any) -> Any:
        leaves = part(invars=[*passed, *x_names], eqns=later)(*prepared, *jax.tree.leaves(x))
        return jax.tree.unflatten(jax.tree.structure(result), leaves)

    prepare = part(invars=whole.invars[:count], eqns=earlier, outvars=passed)
    return lambda weights: prepare(*jax.tree.leaves(weights)), finish


def _names(atoms: list[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]
