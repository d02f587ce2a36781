"""Translates a traced function of one example into an ONNX graph that takes any batch.

Shapes inside are static, so whatever depends on weights alone is computed now, and the rest needs
only the few primitives that our front ends and networks use.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend import core
from onnx import TensorProto, helper, numpy_helper

from ascjax.errors import UserError

_OPSET, _IR_VERSION = 18, 8
_SAME_NAME = "abs add div exp log max min mul neg round sqrt sub".split()
_DIRECT = {
    **{name: name.capitalize() for name in _SAME_NAME},
    "logistic": "Sigmoid",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "lt": "Less",
    "copy": "Identity",
    "stop_gradient": "Identity",
}
_REDUCTIONS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}

Value = str | np.ndarray  # the name of a node's output, or a constant


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node. Inputs that are lists become int64 constants."""
        names = []
        for value in inputs:
            if not isinstance(value, str):
                array = np.asarray(value, np.int64 if isinstance(value, list | tuple) else None)
                self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
                value = self.constants[-1].name
            names.append(value)
        self.nodes.append(helper.make_node(operator, names, [f"n{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def run(self, traced: Any, inputs: Sequence[Value]) -> list[Value]:
        jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
        known: dict[Any, Value] = dict(zip(jaxpr.invars, inputs, strict=True))
        known |= dict(zip(jaxpr.constvars, map(np.asarray, constants), strict=True))

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, core.Literal)
            return np.asarray(atom.val, atom.aval.dtype) if is_literal else known[atom]

        for equation in jaxpr.eqns:
            values, params = [read(atom) for atom in equation.invars], equation.params
            if inner := params.get("jaxpr") or params.get("call_jaxpr"):
                results: Any = self.run(inner, values)
            elif any(isinstance(value, str) for value in values):
                results = self._translate(equation, values)
            else:
                results = jax.tree.map(np.asarray, equation.primitive.bind(*values, **params))
            known.update(zip(equation.outvars, jax.tree.leaves(results), strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _translate(self, equation: Any, values: list[Value]) -> str | list[str]:
        name, params, add = equation.primitive.name, equation.params, self.add
        x, out = values[0], equation.outvars[0].aval
        shape = equation.invars[0].aval.shape
        if name in _DIRECT:
            return add(_DIRECT[name], *values)
        if name in _REDUCTIONS:
            return add(_REDUCTIONS[name], x, params["axes"], keepdims=0)
        match name:
            case "rsqrt":
                return add("Reciprocal", add("Sqrt", x))
            case "square" | "integer_pow" if params.get("y", 2) == 2:
                return add("Mul", x, x)
            case "select_n":
                return add("Where", x, values[2], values[1])
            case "convert_element_type":
                return add("Cast", x, to=helper.np_dtype_to_tensor_dtype(out.dtype))
            case "reshape" | "squeeze":
                return add("Reshape", x, out.shape)
            case "transpose":
                return add("Transpose", x, perm=params["permutation"])
            case "concatenate":
                return add("Concat", *values, axis=params["dimension"])
            case "stack":
                parts = [add("Unsqueeze", value, [params["axis"]]) for value in values]
                return add("Concat", *parts, axis=params["axis"])
            case "unstack":
                axis = params["axis"]
                return [add("Gather", x, np.int64(i), axis=axis) for i in range(shape[axis])]
            case "broadcast_in_dim":
                sizes = dict(zip(params["broadcast_dimensions"], shape, strict=True))
                aligned = add("Reshape", x, [sizes.get(axis, 1) for axis in range(out.ndim)])
                return add("Expand", aligned, out.shape)
            case "slice":
                bounds = params["start_indices"], params["limit_indices"]
                steps = params["strides"] or [1] * len(shape)
                return add("Slice", x, *bounds, list(range(len(shape))), steps)
            case "split":
                ends = np.cumsum([0, *params["sizes"]])
                return [add("Slice", x, [a], [b], [params["axis"]]) for a, b in pairwise(ends)]
            case "rev":
                axes = params["dimensions"]
                count = len(axes)
                return add("Slice", x, [-1] * count, [-(2**62)] * count, axes, [-1] * count)
            case "pad" if not any(gap for _, _, gap in params["padding_config"]):
                before, after, _ = zip(*params["padding_config"], strict=True)
                return add("Pad", x, before + after, values[1])
            case "gather":  # with constant indices: let JAX say where each element comes from
                places = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
                places = np.asarray(equation.primitive.bind(places, values[1], **params))
                return add("Gather", add("Reshape", x, [-1]), places)
            case "fft":  # a complex tensor is a real one with a last axis of two
                signals = add("Reshape", x, [-1, shape[-1], 1])
                return add("Reshape", add("DFT", signals, axis=1, onesided=1), [*out.shape, 2])
            case "real" | "imag":
                return add("Gather", x, np.int64(name == "imag"), axis=len(shape))
            case "dot_general" if params["dimension_numbers"] == (
                ((len(shape) - 1,), (0,)),
                ((), ()),
            ):
                return add("MatMul", *values)
            case "conv_general_dilated":
                image, kernel, result = params["dimension_numbers"]
                before, after = zip(*params["padding"], strict=True)
                y = add(
                    "Conv",
                    add("Transpose", x, perm=image),
                    np.transpose(values[1], kernel),
                    strides=params["window_strides"],
                    pads=before + after,
                    group=params["feature_group_count"],
                )
                return add("Transpose", y, perm=np.argsort(result).tolist())
        raise UserError(
            f"JAX {jax.__version__} traces this model to {name!r}, which the ONNX export does not "
            "cover. Export to .stablehlo instead."
        )


def to_onnx(
    function: Callable[[jax.Array], jax.Array], samples: int, metadata: dict[str, str]
) -> bytes:
    """An ONNX model from `audio` (batch, samples) to `probabilities` (batch, classes)."""
    traced = jax.make_jaxpr(lambda x: function(x[None])[0])(np.zeros(samples, np.float32))
    graph, (classes,) = _Graph(), traced.out_avals[0].shape
    (result,) = graph.run(traced, ["example"])
    needed, nodes = {result}, []
    for node in reversed(graph.nodes):  # drops what only training reads, such as pooling's index
        if node.output[0] in needed:
            needed.update(node.input)
            nodes.append(node)

    def port(name: Any, *shape: int | str) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]

    constants = [constant for constant in graph.constants if constant.name in needed]
    ports = port("example", samples), port(result, classes)
    body = helper.make_graph(nodes[::-1], "example", *ports, constants)
    scan = helper.make_node("Scan", ["audio"], ["probabilities"], body=body, num_scan_inputs=1)
    ports = port("audio", "batch", samples), port("probabilities", "batch", classes)
    model = helper.make_model(
        helper.make_graph([scan], "ascjax", *ports),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="ascjax",
    )
    helper.set_model_props(model, metadata)
    return bytes(model.SerializeToString())
