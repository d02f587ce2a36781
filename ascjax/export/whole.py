"""An ONNX graph for a whole recording: it cuts windows, loops over them, and scores the clip."""

import functools
from collections.abc import Sequence

import jax
from onnx import GraphProto, compose, numpy_helper, parser

from ascjax.audio.segments import MIN_REMAINDER
from ascjax.errors import UserError
from ascjax.export.functions import band_filter, recording_answer, rows_of
from ascjax.export.onnx_constants import shrunk
from ascjax.export.onnx_graph import to_onnx
from ascjax.export.onnx_rules import BATCH
from ascjax.inference.model import Model

# This is the rule of `segments.Cutter`. The last window ends where the recording does, and the
# modulus loops a recording that is shorter than one. The loop keeps the memory flat.
_FRAME = """
ascjax (float[samples] audio) => (float[{classes}] probabilities, bool answered)
<int64 zero = {{0}}, int64 one = {{1}}, int64 length = {{{length}}}, float rate = {{{rate}}},
 int64 spare = {{{spare}}}, int64[1] first = {{0}}, int64[1] flat = {{-1}},
 int64[3] signal = {{1, 1, -1}}>
{{
    total = Size(audio)
    unfiltered = Reshape(audio, signal)
    filtered = Conv<auto_pad = "SAME_UPPER">(unfiltered, taps)
    heard = Reshape(filtered, flat)
    beyond = Sub(total, length)
    last_start = Max(beyond, zero)
    rounded_up = Add(last_start, spare)
    count = Div(rounded_up, length)
    offsets = Range(zero, length, one)
    score_rows = Loop(count, "") <body = window (int64 index, bool goes_on) => (bool again, row) {{
        again = Identity(goes_on)
        regular = Mul(index, length)
        start = Min(regular, last_start)
        places = Add(start, offsets)
        looped = Mod(places, total)
        window = Gather(heard, looped)
        window_audio = Unsqueeze(window, first)
        row = Squeeze(window_rows, first)
    }}>
    total_samples = Cast<to = 1>(total)
    score_seconds = Div(total_samples, rate)
    probabilities = Identity(score_probabilities)
    answered = Identity(score_answered)
}}
"""


def whole_graph(members: Sequence[Model]) -> GraphProto:
    framing, *others = {member.spec.framing for member in members}
    if others:
        raise UserError("These models hear different bands. Export each alone, or without --whole.")

    def rows(audio: jax.Array) -> dict[str, jax.Array]:
        return {"rows": rows_of(members, [audio] * len(members))}

    window = shrunk(to_onnx(rows, audio=(BATCH, framing.length)))
    columns = window.output[0].type.tensor_type.shape.dim[1].dim_value
    scorer = to_onnx(
        functools.partial(recording_answer, members), rows=(BATCH, columns), seconds=()
    )
    graph = parser.parse_graph(
        _FRAME.format(
            classes=len(members[0].spec.labels),
            length=framing.length,
            rate=float(framing.sample_rate),
            spare=2 * framing.length - 1 - int(MIN_REMAINDER * framing.length),
        )
    )
    graph.initializer.append(numpy_helper.from_array(band_filter(framing)[None, None], "taps"))
    (loop,) = (node for node in graph.node if node.op_type == "Loop")
    _splice(loop.attribute[0].g, compose.add_prefix_graph(window, "window_"), before=1)
    _splice(graph, compose.add_prefix_graph(scorer, "score_"), before=2)
    return graph


def _splice(graph: GraphProto, part: GraphProto, before: int) -> None:
    """Puts a part's nodes before the graph's last few, which read its results."""
    nodes = [*graph.node[:-before], *part.node, *graph.node[-before:]]
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.initializer.extend(part.initializer)
