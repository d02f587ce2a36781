"""An ONNX model whose learned layers run in 8 bits, calibrated and scored on the user's data."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto
from onnxruntime import quantization

from ascjax.datasets import splits
from ascjax.datasets.dataset import audio_clips, label_indices, one_hot
from ascjax.datasets.layouts import Data, load_dataset
from ascjax.errors import UserError
from ascjax.evaluation.metrics import hits
from ascjax.evaluation.tables import percent
from ascjax.export.onnx_constants import shrunk
from ascjax.export.onnx_graph import LEARNED, serialized, session_of
from ascjax.inference.classifier import Classifier
from ascjax.settings import Audio
from ascjax.store.store import Store, open_store
from ascjax.system.progress import say

# Rounding may cost these shares of the clips and of their windows, and may change whether this
# share of the windows counts as familiar.
MOST_LOSS, MOST_WINDOW_LOSS, MOST_REJUDGED = 0.01, 0.02, 0.03

_CALIBRATION_SEGMENTS, _BATCH = 512, 16


def quantizer(
    classifier: Classifier, data: Data, holdout: str | None, cache_root: Path
) -> Callable[[GraphProto], GraphProto]:
    """A function from a float model to its int8 form, which it refuses if that scores worse.

    It scores the test clips that the model has not seen, and calibrates on the other clips.
    """
    dataset = load_dataset(data)
    dataset.require_labels()
    clips = splits.given_split(dataset, holdout).assign(path=dataset.paths())
    rate, length, *_ = classifier.shared_framing()
    audio = Audio(rate, length / rate, None)  # The export cuts the band itself.
    store = open_store(audio_clips(clips), dataset.source, audio, cache_root)
    is_read = np.diff(store.bounds) > 0
    is_test = (clips["split"] == "test").to_numpy()
    is_seen = classifier.provenance.knows(
        clips.assign(fingerprint=store.fingerprints), store.sketches
    )
    is_scored = is_read & (is_test | ~is_test.any()) & ~is_seen
    if not is_scored.any():
        raise UserError("The model has trained on all of --data. Add clips to score the export on.")
    others = is_read & ~is_scored
    calibration, _ = store.non_silent_of(np.flatnonzero(others if others.any() else is_scored))
    calibration = np.random.default_rng(0).permutation(calibration)[:_CALIBRATION_SEGMENTS]
    segments, owners = store.non_silent_of(np.flatnonzero(is_scored))
    indices = label_indices(clips[is_scored], classifier.labels, classifier.task)
    targets = one_hot(indices, len(classifier.labels))

    def outcomes(graph: GraphProto) -> tuple[float, float, np.ndarray]:
        """The accuracy on clips and on windows, and which windows are unfamiliar."""
        session = session_of(serialized(graph, {}))
        batches = [session.run(None, x) for x in _batches(store, segments)]
        windows, *scores = map(np.concatenate, zip(*batches, strict=True))
        sums = np.add.reduceat(windows, np.flatnonzero(np.diff(owners, prepend=-1)))
        is_unfamiliar = scores[0] > 1 if scores else np.zeros(len(windows), bool)
        return hits(sums, targets).mean(), hits(windows, targets[owners]).mean(), is_unfamiliar

    def convert(graph: GraphProto) -> GraphProto:
        rounded = shrunk(_in_8_bits(graph, _batches(store, calibration)))
        before, after = outcomes(graph), outcomes(rounded)
        changes = before[0] - after[0], before[1] - after[1], np.mean(before[2] != after[2])
        scores = (
            f"{percent(after[0])} of {len(targets):,} clips and {percent(after[1])} of their "
            f"windows in int8, and {percent(before[0])} and {percent(before[1])} in float. It "
            f"differs on whether {percent(changes[2])} of the windows are familiar"
        )
        if np.greater(changes, np.add((MOST_LOSS, MOST_WINDOW_LOSS, MOST_REJUDGED), 1e-9)).any():
            raise UserError(f"The export gets {scores}. So it was not written. Drop --int8.")
        say(f"The export gets {scores}.")
        if len(targets) < 1 / MOST_LOSS:
            say(
                f"{len(targets):,} clips are too few to show a loss of under "
                f"{100 / len(targets):.0f} points. Check it on {1 / MOST_LOSS:.0f} or more."
            )
        return rounded

    return convert


def _batches(store: Store, segments: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    for some in np.split(segments, range(_BATCH, len(segments), _BATCH)):
        yield {"audio": store.audio(some)}


def _in_8_bits(graph: GraphProto, batches: Iterator[dict[str, np.ndarray]]) -> GraphProto:
    names = [node.name for node in graph.node if node.name.startswith(LEARNED)]
    if not names:
        raise UserError("This model has no layer that could run in 8 bits. Drop --int8.")
    reader: Any = SimpleNamespace(get_next=lambda: next(batches, None))
    options = {
        "OpTypesToExcludeOutputQuantization": ["MatMul"],
        "MinimumRealRange": 1e-4,
        "ActivationSymmetric": True,  # TensorRT takes no zero point but 0.
    }
    with tempfile.TemporaryDirectory() as scratch:
        source, result = Path(scratch, "float.onnx"), Path(scratch, "int8.onnx")
        source.write_bytes(serialized(graph, {}))
        logging.disable(logging.WARNING)  # It advises a step that this graph does not need.
        try:
            quantization.quantize_static(
                source,
                result,
                reader,
                nodes_to_quantize=names,
                op_types_to_quantize=["Conv", "MatMul"],
                per_channel=True,
                reduce_range=True,  # A CPU without VNNI overflows on weights of the full 8 bits.
                extra_options=options,
            )
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(result).graph
