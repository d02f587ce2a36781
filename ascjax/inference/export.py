"""One file with the front end inside: ONNX, or StableHLO through `jax.export`."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ascjax import files, outputs
from ascjax.data.segments import Framing
from ascjax.errors import UserError
from ascjax.inference.classifier import Classifier
from ascjax.inference.engine import forward
from ascjax.machine import backend

TOLERANCE = 2e-3
_FILTER_PERIODS = 64  # The resampler rings for fewer periods of its cutoff than this.

Function = Callable[[jax.Array], dict[str, jax.Array]]
Exported = tuple[bytes, Callable[[np.ndarray], list[np.ndarray]]]


def export(
    classifier: Classifier, path: Path, convert: Callable[[bytes], bytes] | None = None
) -> float:
    """Writes `path` once it agrees with the model. Returns the largest gap in a probability.

    `convert` makes the file's content of the float ONNX model, and does its own checking. An ONNX
    file's metadata is also written beside it as JSON, since some runtimes cannot read it.
    """
    exporters: dict[str, Callable[..., Exported]] = {
        ".onnx": functools.partial(_onnx, is_plain=bool(convert)),
        ".stablehlo": _stablehlo,
    }
    if path.suffix.lower() not in exporters:
        raise UserError(f"Name the output .onnx or .stablehlo, not {path.name!r}.")
    outputs.claim_file(path, "export")
    is_onnx, beside = path.suffix.lower() == ".onnx", path.with_name(f"{path.name}.json")
    if is_onnx:
        outputs.claim_file(beside, "metadata")
    audio = classifier.members[0].config.audio
    if len({Framing.of(x.config.audio)._replace(cutoff=None) for x in classifier.members}) > 1:
        raise UserError("These models differ in sample rate or segment length. Export each alone.")
    exact = {"train.precision": "float32"}
    members = [dataclasses.replace(m, config=m.config.override(exact)) for m in classifier.members]

    def answers(segments: jax.Array) -> dict[str, jax.Array]:
        activation = jax.nn.sigmoid if classifier.multi_label else jax.nn.softmax
        results, scores = [], []
        for member in members:
            heard = _in_band(segments, Framing.of(member.config.audio))
            logits, embeddings, spectra, *_ = forward(member.network, member.variables, heard)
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
    cutoff = min(x.config.audio.cutoff or audio.sample_rate for x in members)
    probes = _probes(audio.segment_samples, 2 * cutoff / audio.sample_rate)
    reference = Classifier(members)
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
    files.write(path, convert(content) if convert else content)
    if is_onnx:
        files.write_json(beside, {name: json.loads(text) for name, text in metadata.items()})
    return gap


def _in_band(segments: jax.Array, framing: Framing) -> jax.Array:
    """What decoding does to audio above a model's cutoff, as the filter that it amounts to."""
    if not framing.cutoff:
        return segments
    reach = _FILTER_PERIODS * framing.sample_rate // framing.cutoff
    click = np.eye(1, 4 * reach + 1, 2 * reach, np.float32)[0]
    taps = framing.resampler(framing.sample_rate)(click, True)[reach : 3 * reach + 1]
    kernel = jax.numpy.asarray(taps[None, None, ::-1])
    return jax.lax.conv_general_dilated(segments[:, None], kernel, (1,), "SAME")[:, 0]


def _probes(samples: int, band: float) -> np.ndarray:
    """White noise, quiet noise that falls with frequency as scenes do, and silence.

    For a model that hears only a share of its `band`, they keep clear of the cutoff and fade in
    and out, since at those edges a filter and the resampler differ.
    """
    spectra = np.fft.rfft(np.random.default_rng(0).normal(size=(2, samples)))
    spectra[1] /= np.arange(20, 21 + samples // 2)
    spectra[:, round(0.8 * band * spectra.shape[1]) :] = 0
    noise = np.fft.irfft(spectra, samples) * (np.hanning(samples) if band < 1 else 1)
    noise *= [[0.05], [0.005]] / noise.std(1, keepdims=True)
    return np.vstack([noise, np.zeros(samples)], dtype=np.float32)


def _onnx(function: Function, samples: int, metadata: dict[str, str], is_plain: bool) -> Exported:
    """With `is_plain`, the content keeps its constants whole, as a quantiser needs them."""
    try:
        import onnxruntime

        from ascjax.tracing.onnx_constants import shrunk
        from ascjax.tracing.onnx_graph import to_onnx
    except ImportError as error:
        raise UserError(
            "ONNX export needs two more packages: pip install onnx onnxruntime"
        ) from error
    content = shrunk(plain := to_onnx(function, samples, metadata))
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return plain if is_plain else content, lambda audio: session.run(None, {"audio": audio})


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
