"""Translates a traced function of a batch into an ONNX graph that takes a batch of any size.

The function is traced for a batch whose size is a large prime. So a network may use `len(x)`
freely, and a dimension that this prime divides is known to grow with the batch. Whatever depends on
the weights alone is computed now.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
from jax.extend import core
from onnx import GraphProto, TensorProto, helper, numpy_helper

from ascjax.errors import UserError, listing
from ascjax.export.onnx_rules import BATCH, RULES, Value, is_batched

_OPSET, _IR_VERSION = 18, 8
_CALLS = "jit closed_call custom_jvp_call custom_vjp_call remat2 checkpoint".split()
_UNCOVERED = "Uncovered"
# The names of the nodes that may be rounded to 8 bits start with this.
LEARNED = "learned/"
# Rounding audio or a spectrogram would bury its quiet bands, so layers this thin are spared.
_THIN_CHANNELS = 2
# A complex tensor is a real one with a last axis of two, which only these rules allow for.
_ON_COMPLEX = "fft real imag abs slice reshape squeeze transpose copy".split()


class Graph:
    """The ONNX nodes so far. A rule adds to them, and never needs to remove any."""

    def __init__(self, batched_input: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self._batch = self.add("Shape", batched_input, end=1)

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node, and returns its output. Inputs that are lists become int64 constants."""
        names = []
        for value in inputs:
            if not isinstance(value, str):
                array = np.asarray(value, np.int64 if isinstance(value, list | tuple) else None)
                self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
                value = self.constants[-1].name
            names.append(value)
        self.nodes.append(helper.make_node(operator, names, [f"n{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def sizes(self, shape: Sequence[int]) -> Value | list[int]:
        """A traced shape, with the true size of the batch in it."""
        if not any(map(is_batched, shape)):
            return list(shape)
        growing = [size // BATCH if is_batched(size) else 0 for size in shape]
        fixed = [0 if is_batched(size) else size for size in shape]
        return self.add("Add", self.add("Mul", self._batch, growing), fixed)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        if sum(map(is_batched, shape)) > 1:
            return self.add("Reshape", x, self.sizes(shape))
        if isinstance(x, np.ndarray):
            return x.reshape(shape)
        return self.add("Reshape", x, [-1 if is_batched(size) else size for size in shape])

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if isinstance(x, np.ndarray):
            return x.transpose(order)
        is_same = list(order) == sorted(order)
        return x if is_same else self.add("Transpose", x, perm=[int(axis) for axis in order])

    def run(self, traced: Any, inputs: Sequence[Value]) -> list[Value]:
        jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
        known: dict[Any, Value] = dict(zip(jaxpr.invars, inputs, strict=True))
        known |= dict(zip(jaxpr.constvars, map(_constant, constants), strict=True))

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, core.Literal)
            return np.asarray(atom.val, atom.aval.dtype) if is_literal else known[atom]

        for equation in jaxpr.eqns:
            values, params = [read(atom) for atom in equation.invars], equation.params
            sizes = [size for atom in equation.outvars for size in atom.aval.shape]
            if equation.primitive.name in _CALLS:
                results: Any = self.run(params.get("jaxpr") or params["call_jaxpr"], values)
            elif any(isinstance(x, str) for x in values) or any(map(is_batched, sizes)):
                results = self._translated(equation, values)
            else:
                results = jax.tree.map(_constant, equation.primitive.bind(*values, **params))
            known.update(zip(equation.outvars, jax.tree.leaves(results), strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _translated(self, equation: Any, values: list[Value]) -> Any:
        name, atoms = equation.primitive.name, [*equation.invars, *equation.outvars]
        try:
            if name not in RULES:
                raise NotImplementedError
            if name not in _ON_COMPLEX and any(x.aval.dtype == np.complex64 for x in atoms):
                raise NotImplementedError("of complex numbers")
            first, results = len(self.nodes), RULES[name](self, equation, *values)
            for node in self.nodes[first:] if _is_learned_product(equation, values) else ():
                node.name = f"{LEARNED}{node.output[0]}" * (node.op_type in ("Conv", "MatMul"))
            return results
        except NotImplementedError as case:
            # It matters only if the result is needed, and then every such case is named at once.
            layer = "/".join(re.findall(r"[\w.]+", str(equation.source_info.name_stack))[1:])
            what = f"{name} {case}".strip() + f" (in {layer})" * bool(layer)
            names = [x for x in values if isinstance(x, str)]
            return [self.add(_UNCOVERED, *names, doc_string=what) for _ in equation.outvars]


def _is_learned_product(equation: Any, values: list[Value]) -> bool:
    """Whether it multiplies by a layer's kernel, and not as a front end or a first layer does."""
    name = equation.primitive.name
    if name not in ("dot_general", "conv_general_dilated") or isinstance(values[1], str):
        return False
    # Only Flax names its scopes with a slash between two plain words.
    is_in_layer = bool(re.search(r"\w/\w", str(equation.source_info.name_stack)))
    if "waveform/block0" in str(equation.source_info.name_stack):  # Its channels are time steps.
        return False
    if name == "conv_general_dilated":
        inputs = equation.invars[0].aval.shape[equation.params["dimension_numbers"][0][1]]
        return is_in_layer and inputs > _THIN_CHANNELS
    return is_in_layer


def _constant(x: Any) -> Any:
    """A random key, such as a recurrent cell makes for its first state, has no NumPy form."""
    is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return x if is_key else np.asarray(x)


def to_onnx(function: Callable[..., dict[str, jax.Array]], **inputs: Sequence[int]) -> GraphProto:
    """A graph from float inputs of these shapes to the function's results, all by their names.

    The first input's first axis must be `BATCH`.
    """
    given = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in inputs.items()}
    with jax.disable_jit():  # This also unrolls scans.
        traced, results = jax.make_jaxpr(function, return_shape=True)(*given.values())
    graph = Graph(next(iter(given)))
    for name, value in zip(sorted(results), graph.run(traced, list(given)), strict=True):
        graph.add("Identity", value)
        graph.nodes[-1].output[0] = name
    needed, nodes = set(results), []
    for node in reversed(graph.nodes):
        if node.output[0] in needed:
            needed.update(node.input)
            nodes.append(node)
    if uncovered := [node.doc_string for node in nodes[::-1] if node.op_type == _UNCOVERED]:
        raise UserError(
            f"The ONNX export does not cover what JAX {jax.__version__} traces parts of this model "
            f"to: {listing(dict.fromkeys(uncovered), 8)}. Export to .stablehlo instead, or add a "
            "rule with ascjax.onnx_rule."
        )

    def described(arrays: dict[str, Any]) -> Iterator[onnx.ValueInfoProto]:
        for name, x in arrays.items():
            shape = ["batch" if size == BATCH else size for size in x.shape]
            yield helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.dtype), shape
            )

    constants = [constant for constant in graph.constants if constant.name in needed]
    ends = list(described(given)), list(described(results))
    return helper.make_graph(nodes[::-1], "ascjax", *ends, constants)


def serialized(graph: GraphProto, metadata: dict[str, str]) -> bytes:
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="ascjax"
    )
    helper.set_model_props(model, metadata)
    return bytes(model.SerializeToString())


def session_of(content: bytes) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
