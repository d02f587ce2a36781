"""Stores an ONNX model's constants in fewer bytes, with no change to any value.

Nodes rebuild each one, and a runtime evaluates those once as it loads the file.
"""

import copy

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

_LEAST_SIZE = 256


def shrunk(graph: GraphProto) -> GraphProto:
    """Keeps one of each equal constant, halves those that fit float16, and drops runs of zeros."""
    graph, nodes, constants = copy.deepcopy(graph), [], []
    first_names: dict[tuple[str, tuple[int, ...], bytes], str] = {}
    renamed = {}

    def constant(name: str, array: np.ndarray) -> str:
        constants.append(numpy_helper.from_array(array, name))
        return name

    for tensor in graph.initializer:
        name, array = tensor.name, numpy_helper.to_array(tensor)
        renamed[name] = first_names.setdefault(
            (array.dtype.str, array.shape, array.tobytes()), name
        )
        if renamed[name] != name:
            continue
        is_large = array.dtype == np.float32 and array.size >= _LEAST_SIZE
        if is_large and np.count_nonzero(array) < array.size / 4:
            places = np.flatnonzero(array).astype(np.int32)
            size, shape = (np.array(x, np.int64) for x in ([array.size], array.shape))
            filled = [
                f"{name}z",
                constant(f"{name}p", places),
                constant(f"{name}v", array.flat[places]),
            ]
            nodes += [
                helper.make_node("ConstantOfShape", [constant(f"{name}n", size)], [f"{name}z"]),
                helper.make_node("ScatterElements", filled, [f"{name}f"]),
                helper.make_node("Reshape", [f"{name}f", constant(f"{name}s", shape)], [name]),
            ]
        elif is_large and np.abs(array).max() < 6e4 and (array.astype(np.float16) == array).all():
            half = constant(f"{name}h", array.astype(np.float16))
            nodes.append(helper.make_node("Cast", [half], [name], to=TensorProto.FLOAT))
        else:
            constant(name, array)
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    return helper.make_graph(
        [*nodes, *graph.node], graph.name, graph.input, graph.output, constants
    )
