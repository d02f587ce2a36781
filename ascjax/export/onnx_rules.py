"""How each JAX primitive is written in ONNX. Users add to the table with `onnx_rule`."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ascjax.export import onnx_fft

Value = str | np.ndarray  # This is the name of a node's output, or a constant.

BATCH = 10_007
RULES: dict[str, Callable[..., Any]] = {}


def is_batched(size: int) -> bool:
    return size > 0 and size % BATCH == 0


def onnx_rule[F: Callable[..., Any]](*primitives: str) -> Callable[[F], F]:
    """Registers a function of `(graph, equation, *inputs)` that writes these primitives.

    It returns what `graph.add(operator, *inputs, **attributes)` gives, or a list of those for
    several results. It raises `NotImplementedError`, with a few words, for a case that it lacks.
    """

    def register(rule: F) -> F:
        RULES.update(dict.fromkeys(primitives, rule))
        return rule

    return register


def _shape(atom: Any) -> list[int]:
    """A complex tensor is a real one with a last axis of two."""
    return [*atom.aval.shape, *[2] * (atom.aval.dtype == np.complex64)]


def _number(value: float, equation: Any) -> np.ndarray:
    return np.asarray(value, equation.outvars[0].aval.dtype)


_SAME_NAME = (
    "add sub mul div neg max min exp log sqrt round floor ceil sign sin cos tan tanh erf and or not"
)
_DIRECT = {name: name.capitalize() for name in _SAME_NAME.split()} | {
    "pow": "Pow",
    "logistic": "Sigmoid",
    "eq": "Equal",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "lt": "Less",
    "le": "LessOrEqual",
    "copy": "Identity",
    "stop_gradient": "Identity",
    "name": "Identity",
}


@onnx_rule(*_DIRECT)
def _direct(graph: Any, equation: Any, *inputs: Value) -> str:
    return graph.add(_DIRECT[equation.primitive.name], *inputs)


RULES.update(
    ne=lambda g, e, x, y: g.add("Not", g.add("Equal", x, y)),
    rsqrt=lambda g, e, x: g.add("Reciprocal", g.add("Sqrt", x)),
    square=lambda g, e, x: g.add("Mul", x, x),
    erfc=lambda g, e, x: g.add("Sub", _number(1, e), g.add("Erf", x)),
    log1p=lambda g, e, x: g.add("Log", g.add("Add", x, _number(1, e))),
    expm1=lambda g, e, x: g.add("Sub", g.add("Exp", x), _number(1, e)),
    exp2=lambda g, e, x: g.add("Pow", _number(2, e), x),
    clamp=lambda g, e, low, x, high: g.add("Min", g.add("Max", x, low), high),
    is_finite=lambda g, e, x: g.add("Not", g.add("Or", g.add("IsNaN", x), g.add("IsInf", x))),
    reshape=lambda g, e, x: g.reshape(x, _shape(e.outvars[0])),
    squeeze=lambda g, e, x: g.reshape(x, _shape(e.outvars[0])),
    concatenate=lambda g, e, *parts: g.add("Concat", *parts, axis=e.params["dimension"]),
    tile=lambda g, e, x: g.add("Tile", x, g.sizes(e.params["reps"])),
    cumsum=lambda g, e, x: g.add(
        "CumSum", x, np.int64(e.params["axis"]), reverse=int(e.params["reverse"])
    ),
)


@onnx_rule("integer_pow")
def _integer_pow(graph: Any, equation: Any, x: Value) -> Value:
    power, result = equation.params["y"], x
    for _ in range(abs(power) - 1):
        result = graph.add("Mul", result, x)
    if power == 0:
        return graph.add("Pow", x, _number(0, equation))
    return graph.add("Reciprocal", result) if power < 0 else result


@onnx_rule("select_n")
def _select(graph: Any, equation: Any, which: Value, *cases: Value) -> str:
    if equation.invars[0].aval.dtype != bool:
        raise NotImplementedError("by an integer")
    return graph.add("Where", which, cases[1], cases[0])


@onnx_rule("convert_element_type")
def _convert(graph: Any, equation: Any, x: Value) -> str:
    from onnx import helper

    if (dtype := equation.outvars[0].aval.dtype).name == "bfloat16":
        raise NotImplementedError("to bfloat16")
    return graph.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))


@onnx_rule("reduce_sum", "reduce_max", "reduce_min", "reduce_prod")
def _reduce(graph: Any, equation: Any, x: Value) -> str:
    operator = equation.primitive.name.title().replace("_", "")
    return graph.add(operator, x, equation.params["axes"], keepdims=0, noop_with_empty_axes=1)


@onnx_rule("sort")
def _sort(graph: Any, equation: Any, x: Value, *others: Value) -> list[str]:
    if others:
        raise NotImplementedError("of several arrays")
    size = graph.sizes([_shape(equation.invars[0])[axis := equation.params["dimension"]]])
    values = graph.add("TopK", x, size, axis=axis, largest=0)
    graph.nodes[-1].output.append(f"{values}_indices")
    return [values]


@onnx_rule("transpose")
def _transpose(graph: Any, equation: Any, x: Value) -> Value:
    order = equation.params["permutation"]
    return graph.transpose(x, [*order, *range(len(order), len(_shape(equation.invars[0])))])


@onnx_rule("stack")
def _stack(graph: Any, equation: Any, *parts: Value) -> str:
    axis = equation.params["axis"]
    return graph.add("Concat", *(graph.add("Unsqueeze", x, [axis]) for x in parts), axis=axis)


@onnx_rule("unstack")
def _unstack(graph: Any, equation: Any, x: Value) -> list[str]:
    axis, count = equation.params["axis"], len(equation.outvars)
    return [graph.add("Gather", x, np.int64(i), axis=axis) for i in range(count)]


@onnx_rule("broadcast_in_dim")
def _broadcast(graph: Any, equation: Any, x: Value) -> Value:
    shape, axes = _shape(equation.outvars[0]), equation.params["broadcast_dimensions"]
    sizes = dict(zip(axes, _shape(equation.invars[0]), strict=True))
    aligned = [sizes.get(axis, 1) for axis in range(len(shape))]
    x = graph.reshape(x, aligned)
    growth = [1 if old == new else new for old, new in zip(aligned, shape, strict=True)]
    return x if aligned == shape else graph.add("Expand", x, graph.sizes(growth))


def _sliced(graph: Any, x: Value, shape: list[int], bounds: Any) -> Value:
    """`bounds` has a start, an end and a step for each of the leading axes."""
    cuts = [
        (a, b, axis, n) for axis, (a, b, n) in enumerate(bounds) if (a, b, n) != (0, shape[axis], 1)
    ]
    if any(is_batched(shape[axis]) for _, _, axis, _ in cuts):
        raise NotImplementedError("across the batch")
    return graph.add("Slice", x, *zip(*cuts, strict=True)) if cuts else x


@onnx_rule("slice")
def _slice(graph: Any, equation: Any, x: Value) -> Value:
    starts, ends = equation.params["start_indices"], equation.params["limit_indices"]
    bounds = zip(starts, ends, equation.params["strides"] or [1] * len(starts), strict=True)
    return _sliced(graph, x, _shape(equation.invars[0]), bounds)


@onnx_rule("dynamic_slice")
def _dynamic_slice(graph: Any, equation: Any, x: Value, *starts: Any) -> Value:
    if any(isinstance(start, str) for start in starts):
        raise NotImplementedError("at a position that depends on the audio")
    shape, sizes = _shape(equation.invars[0]), equation.params["slice_sizes"]
    firsts = np.clip(starts, 0, np.subtract(shape, sizes)).tolist()
    return _sliced(graph, x, shape, [(a, a + n, 1) for a, n in zip(firsts, sizes, strict=True)])


@onnx_rule("split")
def _split(graph: Any, equation: Any, x: Value) -> list[Value]:
    shape, axis = _shape(equation.invars[0]), equation.params["axis"]
    ends, whole = np.cumsum([0, *equation.params["sizes"]]), [(0, n, 1) for n in shape[:axis]]
    return [_sliced(graph, x, shape, [*whole, (a, b, 1)]) for a, b in itertools.pairwise(ends)]


@onnx_rule("rev")
def _reverse(graph: Any, equation: Any, x: Value) -> str:
    count = len(axes := equation.params["dimensions"])
    return graph.add("Slice", x, [-1] * count, [-(2**62)] * count, axes, [-1] * count)


@onnx_rule("pad")
def _pad(graph: Any, equation: Any, x: Value, fill: Value) -> str:
    before, after, between = zip(*equation.params["padding_config"], strict=True)
    if any(between):
        raise NotImplementedError("between elements")
    return graph.add("Pad", x, before + after, fill)


@onnx_rule("gather")
def _gather(graph: Any, equation: Any, x: Value, indices: Value) -> Value:
    """With fixed indices, JAX itself says where in an example each element comes from."""
    (rows, *rest), params = _shape(equation.invars[0]), equation.params
    out, sizes = _shape(equation.outvars[0]), params["slice_sizes"]
    if isinstance(indices, str) or not (is_batched(rows) and sizes[0] == rows):
        raise NotImplementedError("at positions that depend on the audio or the batch")
    places = np.arange(math.prod(rest), dtype=np.int32).reshape(1, *rest)
    of_one = params | {"slice_sizes": (1, *sizes[1:]), "fill_value": 0}
    axis = out.index(rows)
    places = np.asarray(equation.primitive.bind(places, indices, **of_one)).squeeze(axis)
    taken = graph.add("Gather", graph.reshape(x, [rows, math.prod(rest)]), places, axis=1)
    return graph.transpose(taken, [*range(1, axis + 1), 0, *range(axis + 1, len(out))])


@onnx_rule("fft")
def _fft(graph: Any, equation: Any, x: Value) -> Value:
    *leading, size = _shape(equation.invars[0])
    if equation.params["fft_type"].name != "RFFT" or len(equation.params["fft_lengths"]) > 1:
        raise NotImplementedError("other than a one-dimensional rfft")
    return graph.reshape(
        onnx_fft.rfft(graph, x, math.prod(leading), size), _shape(equation.outvars[0])
    )


@onnx_rule("real", "imag")
def _part(graph: Any, equation: Any, x: Value) -> str:
    return graph.add("Gather", x, np.int64(equation.primitive.name == "imag"), axis=-1)


@onnx_rule("abs")
def _abs(graph: Any, equation: Any, x: Value) -> str:
    is_complex = equation.invars[0].aval.dtype == np.complex64
    return graph.add("ReduceL2", x, [-1], keepdims=0) if is_complex else graph.add("Abs", x)


@onnx_rule("dot_general")
def _dot(graph: Any, equation: Any, *operands: Value) -> Value:
    """Both sides become stacks of matrices."""
    matrices = []
    sides = zip(operands, equation.invars, *equation.params["dimension_numbers"], strict=True)
    for side, (x, atom, summed, stacked) in enumerate(sides):
        shape = _shape(atom)
        free = [axis for axis in range(len(shape)) if axis not in (*summed, *stacked)]
        groups = (summed, free) if side else (free, summed)
        sizes = [math.prod(shape[i] for i in axes) for axes in (*zip(stacked), *groups)]
        matrices.append(
            graph.reshape(graph.transpose(x, [*stacked, *groups[0], *groups[1]]), sizes)
        )
    return graph.reshape(graph.add("MatMul", *matrices), _shape(equation.outvars[0]))


@onnx_rule("conv_general_dilated")
def _convolve(graph: Any, equation: Any, x: Value, kernel: Value) -> Value:
    params = equation.params
    if set(params["lhs_dilation"]) != {1} or params["batch_group_count"] > 1:
        raise NotImplementedError("as a transposed convolution")
    image, filters, result = params["dimension_numbers"]
    before, after = zip(*params["padding"], strict=True)
    y = graph.add(
        "Conv",
        graph.transpose(x, image),
        graph.transpose(kernel, filters),
        strides=params["window_strides"],
        dilations=params["rhs_dilation"],
        pads=before + after,
        group=params["feature_group_count"],
    )
    return graph.transpose(y, np.argsort(result))


@onnx_rule("reduce_window_max", "reduce_window_sum")
def _pool(graph: Any, equation: Any, x: Value) -> Value:
    """ONNX pools over the axes that follow a batch and channels."""
    params, shapes = equation.params, [_shape(equation.invars[0]), _shape(equation.outvars[0])]
    windows = list(
        zip(params["window_dimensions"], params["window_strides"], params["padding"], strict=True)
    )
    still = [axis for axis, window in enumerate(windows) if window == (1, 1, (0, 0))]
    still = [still[0], still[-1]] if len(still) > 2 and len(windows) < 6 else still
    moving = [axis for axis in range(len(windows)) if axis not in still]
    if (
        len(still) > 2
        or len(moving) > 3
        or {*params["base_dilation"], *params["window_dilation"]} != {1}
    ):
        raise NotImplementedError("with dilation or so many axes")
    if not moving:
        return x
    order, (sizes, strides, pads) = still + moving, zip(*(windows[i] for i in moving), strict=True)
    before, after = zip(*pads, strict=True)
    options = {"kernel_shape": sizes, "strides": strides, "pads": before + after}
    x = graph.transpose(x, order)
    if len(still) < 2:
        x = graph.reshape(x, [1] * (2 - len(still)) + [shapes[0][axis] for axis in order])
    if equation.primitive.name == "reduce_window_max":
        y = graph.add("MaxPool", x, **options)
    else:
        mean = graph.add("AveragePool", x, count_include_pad=1, **options)
        y = graph.add("Mul", mean, _number(math.prod(sizes), equation))
    if len(still) < 2:
        y = graph.reshape(y, [shapes[1][axis] for axis in order])
    return graph.transpose(y, np.argsort(order))
