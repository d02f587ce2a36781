"""One file with the front end inside: ONNX, or StableHLO through `jax.export`."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ascjax import files, outputs
from ascjax.errors import UserError
from ascjax.inference.classifier import Classifier
from ascjax.inference.engine import forward
from ascjax.machine import backend

TOLERANCE = 2e-3

Function = Callable[[jax.Array], dict[str, jax.Array]]
Exported = tuple[bytes, Callable[[np.ndarray], list[np.ndarray]]]


def export(
    classifier: Classifier, path: Path, convert: Callable[[bytes], bytes] | None = None
) -> float:
    """Writes `path` once it agrees with the model. Returns the largest gap in a probability.

    `convert` makes the file's content of the float ONNX model, and does its own checking.
    """
    exporters = {".onnx": _onnx, ".stablehlo": _stablehlo}
    if path.suffix.lower() not in exporters:
        raise UserError(f"Name the output .onnx or .stablehlo, not {path.name!r}.")
    outputs.claim_file(path, "export")
    audio = classifier.members[0].config.audio
    if any(member.config.audio != audio for member in classifier.members):
        raise UserError("These models differ in sample rate or segment length. Export each alone.")
    exact = {"train.precision": "float32"}
    members = [dataclasses.replace(m, config=m.config.override(exact)) for m in classifier.members]

    def answers(segments: jax.Array) -> dict[str, jax.Array]:
        activation = jax.nn.sigmoid if classifier.multi_label else jax.nn.softmax
        results, scores = [], []
        for member in members:
            logits, embeddings, spectra, *_ = forward(member.network, member.variables, segments)
            order = np.array([member.labels.index(label) for label in classifier.labels])
            results.append(activation(logits / member.temperature)[:, order])
            if familiar := member.familiar:
                ratios = familiar.ratios(familiar.measures(embeddings, spectra), results[-1].max(1))
                scores.append(ratios.max(1))
        found = {"probabilities": results} | ({"unfamiliarity": scores} if scores else {})
        return {name: sum(parts[1:], parts[0]) / len(members) for name, parts in found.items()}

    metadata = {
        "labels": json.dumps(classifier.labels),
        "sample_rate": str(audio.sample_rate),
        "segment_samples": str(audio.segment_samples),
    }
    probes, reference = _probes(audio.segment_samples), Classifier(members)
    with jax.default_matmul_precision("highest"):
        with backend.target(backend.PLAIN):
            content, run = exporters[path.suffix.lower()](answers, len(probes[0]), metadata)
        expected = [x.timeline for x in reference.predict_many(probes, audio.sample_rate)]
    probabilities, *scores = run(probes)
    gap = float(np.abs(probabilities - np.concatenate([x.probabilities for x in expected])).max())
    if scores and not np.allclose(scores[0][:2], [x.unfamiliarity[0] for x in expected[:2]], 0.05):
        raise UserError(
            "The export's unfamiliarity differs from the model's, so it was not written."
        )
    if not gap <= TOLERANCE:
        raise UserError(f"The export differs from the model by {gap:.2g}, so it was not written.")
    if path.suffix.lower() == ".onnx":
        from ascjax.tracing.onnx_constants import shrunk

        content = shrunk(convert(content) if convert else content)
    files.write(path, content)
    return gap


def _probes(samples: int) -> np.ndarray:
    """White noise, quiet noise that falls with frequency as scenes do, and silence."""
    noise = np.random.default_rng(0).normal(size=(2, samples))
    falling = np.fft.irfft(np.fft.rfft(noise[1]) / np.arange(20, 21 + samples // 2), samples)
    return np.array([0.05 * noise[0], 0.005 * falling / falling.std(), 0 * falling], np.float32)


def _onnx(function: Function, samples: int, metadata: dict[str, str]) -> Exported:
    try:
        import onnxruntime

        from ascjax.tracing.onnx_graph import to_onnx
    except ImportError as error:
        raise UserError(
            "ONNX export needs two more packages: pip install onnx onnxruntime"
        ) from error
    content = to_onnx(function, samples, metadata)
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda audio: session.run(None, {"audio": audio})


def _stablehlo(function: Function, samples: int, metadata: dict[str, str]) -> Exported:
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"batch, {samples}"), np.float32)

    # A network may call len() on its batch, which a symbolic size forbids, so vmap adds the batch.
    def of_one(segment: jax.Array) -> Any:
        first, *others = (x[0] for x in function(segment[None]).values())
        return (first, *others) if others else first

    batched = jax.jit(jax.vmap(of_one))
    exported = jax.export.export(batched, platforms=("cpu", "cuda", "tpu"))(shape)
    # The format has no field for metadata, and the labels must travel in the same file.
    content = dataclasses.replace(exported, fun_name=json.dumps(metadata)).serialize()
    return bytes(content), lambda audio: jax.tree.leaves(
        jax.export.deserialize(content).call(audio)
    )
