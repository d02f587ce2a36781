"""An ONNX model whose learned layers run in 8 bits, calibrated and scored on the user's data."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from ascjax.data import splits
from ascjax.data.dataset import audio_clips, label_indices, one_hot
from ascjax.data.layouts import Data, load_dataset
from ascjax.data.store import Store, open_store
from ascjax.errors import UserError
from ascjax.evaluation.metrics import hits
from ascjax.evaluation.tables import percent
from ascjax.inference.classifier import Classifier
from ascjax.progress import say

MOST_LOSS = 0.01  # This is the share of clips that rounding may cost.

_CALIBRATION_SEGMENTS, _BATCH = 512, 16


def quantizer(
    classifier: Classifier, data: Data, holdout: str | None, cache_root: Path
) -> Callable[[bytes], bytes]:
    """A function from a float model to its int8 form, which it refuses if that scores worse.

    It scores the test clips that the model has not seen, and calibrates on the other clips.
    """
    dataset = load_dataset(data)
    dataset.require_labels()
    clips = splits.given_split(dataset, holdout).assign(path=dataset.paths())
    audio = classifier.members[0].config.audio
    store = open_store(audio_clips(clips), dataset.source, audio, cache_root)
    is_read = np.diff(store.bounds) > 0
    is_test = (clips["split"] == "test").to_numpy()
    is_scored = is_read & (is_test | ~is_test.any()) & ~np.isin(store.fingerprints, classifier.seen)
    if not is_scored.any():
        raise UserError("The model has trained on all of --data. Add clips to score the export on.")
    others = is_read & ~is_scored
    calibration, _ = store.voters_of(np.flatnonzero(others if others.any() else is_scored))
    calibration = np.random.default_rng(0).permutation(calibration)[:_CALIBRATION_SEGMENTS]
    segments, owners = store.voters_of(np.flatnonzero(is_scored))
    indices = label_indices(clips[is_scored], classifier.labels, classifier.multi_label)
    targets = one_hot(indices, len(classifier.labels))

    def accuracy(content: bytes) -> float:
        import onnxruntime

        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        windows = [session.run(["probabilities"], x)[0] for x in _batches(store, segments)]
        sums = np.add.reduceat(np.concatenate(windows), np.flatnonzero(np.diff(owners, prepend=-1)))
        return float(hits(sums, targets).mean())

    def convert(content: bytes) -> bytes:
        rounded = _in_8_bits(content, _batches(store, calibration))
        before, after = accuracy(content), accuracy(rounded)
        scores = (
            f"{percent(after)} of {len(targets):,} clips in int8, and {percent(before)} in float"
        )
        if before - after > MOST_LOSS + 1e-9:
            raise UserError(f"The export gets {scores}, so it was not written. Drop --int8.")
        say(f"The export gets {scores}.")
        return rounded

    return convert


def _batches(store: Store, segments: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    for some in np.split(segments, range(_BATCH, len(segments), _BATCH)):
        yield {"audio": store.audio(some)}


def _in_8_bits(content: bytes, batches: Iterator[dict[str, np.ndarray]]) -> bytes:
    import onnx
    from onnxruntime import quantization

    from ascjax.tracing.onnx_graph import LEARNED

    model = onnx.load_from_string(content)
    names = [node.name for node in model.graph.node if node.name.startswith(LEARNED)]
    if not names:
        raise UserError("This model has no layer that could run in 8 bits. Drop --int8.")
    reader: Any = SimpleNamespace(get_next=lambda: next(batches, None))
    options = {"OpTypesToExcludeOutputQuantization": ["MatMul"], "MinimumRealRange": 1e-4}
    with tempfile.TemporaryDirectory() as scratch:
        source, result = Path(scratch, "float.onnx"), Path(scratch, "int8.onnx")
        source.write_bytes(content)
        logging.disable(logging.WARNING)  # It advises a step that this graph does not need.
        try:
            quantization.quantize_static(
                source,
                result,
                reader,
                nodes_to_quantize=names,
                op_types_to_quantize=["Conv", "MatMul"],
                per_channel=True,
                extra_options=options,
            )
        finally:
            logging.disable(logging.NOTSET)
        rounded = onnx.load(result)
    rounded.producer_name = model.producer_name
    return bytes(rounded.SerializeToString())
