"""Counts the multiply-accumulates of a traced program's convolutions and matrix products."""

import math
from collections.abc import Iterator
from typing import Any

from jax.extend import core


def products(jaxpr: Any, scope: str = "", repeats: int = 1) -> Iterator[tuple[str, int]]:
    """Each product's stack of named scopes, and its MACs. A scan's body counts for each turn."""
    for equation in jaxpr.eqns:
        here, params = f"{scope}/{equation.source_info.name_stack}", equation.params
        if macs := _macs(equation):
            yield here, repeats * macs
        turns = params["length"] if equation.primitive.name == "scan" else 1
        for inner in core.jaxprs_in_params(params):
            yield from products(inner, here, repeats * turns)


def _macs(equation: Any) -> int:
    params = equation.params
    if equation.primitive.name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        terms = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        return terms * equation.outvars[0].aval.size
    if equation.primitive.name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        terms = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        # A transposed convolution spreads its input out with zeros, which take no work.
        return terms * equation.outvars[0].aval.size // math.prod(params["lhs_dilation"])
    return 0
