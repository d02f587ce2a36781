"""A real FFT as two matrix products, which runs several times faster than ONNX Runtime's own DFT.

With `n = b + columns * a` and `k = i + rows * j`, the transform is a DFT over `a` that gives `i`,
and then for each `i` a sum over `b` that gives `j`. The matrices are built by nodes of the graph,
which a runtime evaluates once as it loads, so they add nothing to the file.
"""

import math
from typing import Any

import numpy as np

from ascjax.system.cores import largest_divisor


def _turns(graph: Any, left: np.ndarray, right: np.ndarray, quarters: Any, size: int) -> str:
    """The cosine of `left * right` parts in `size` of a turn, plus some quarter turns."""
    parts = graph.add("Mod", graph.add("Mul", left, right), np.int64(size))
    parts = graph.add("Add", graph.add("Mul", parts, np.int64(4)), np.int64(size) * quarters)
    angles = graph.add("Mul", graph.add("Cast", parts, to=1), np.float32(math.pi / 2 / size))
    return str(graph.add("Cos", angles))


def rfft(graph: Any, x: Any, frames: int, size: int) -> str:
    """The spectra of `frames` rows of `size` samples, with a last axis for the two parts."""
    columns = largest_divisor(size, math.isqrt(size))
    rows, kept = size // columns, columns // 2 + 1
    a, b, j, part = (np.arange(n, dtype=np.int64) for n in (rows, columns, kept, 2))
    # The real part of exp(-iθ) is cos θ, and its imaginary part is that a quarter turn later.
    first = graph.reshape(_turns(graph, a[:, None, None], a, part[:, None], rows), [2 * rows, rows])
    halfway = graph.add("MatMul", first, graph.reshape(x, [frames, rows, columns]))
    halfway = graph.transpose(graph.reshape(halfway, [frames, rows, 2 * columns]), [1, 0, 2])
    # The axes of the second matrix are i, the input's part, b, j and the output's part.
    k = graph.add("Add", a.reshape(-1, 1, 1, 1, 1), rows * j[:, None])
    quarters = part - part.reshape(2, 1, 1, 1)
    second = _turns(graph, b[:, None, None], k, quarters, size)
    spectra = graph.add("MatMul", halfway, graph.reshape(second, [rows, 2 * columns, 2 * kept]))
    spectra = graph.transpose(graph.reshape(spectra, [rows, frames, kept, 2]), [1, 2, 0, 3])
    spectra = graph.reshape(spectra, [frames, kept * rows, 2])
    return str(graph.add("Slice", spectra, [0], [size // 2 + 1], [1]))
