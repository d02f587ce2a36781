"""Writes one file with the front end inside, once it is known to agree with the model."""

import dataclasses
import functools
import importlib.util
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ascjax.errors import UserError
from ascjax.export.functions import segment_answers
from ascjax.export.onnx_rules import BATCH
from ascjax.inference.classifier import Classifier
from ascjax.inference.model import Model
from ascjax.machine import backend
from ascjax.system import files, outputs

TOLERANCE = 2e-3

type Exported = tuple[bytes, Callable[[np.ndarray], Any]]


def require_onnx() -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise UserError("ONNX export needs two more packages. Run ./install onnx")


def export(
    classifier: Classifier,
    path: Path,
    convert: Callable[[Any], Any] | None = None,
    whole: bool = False,
) -> float:
    """Returns the largest gap between the export's probabilities and the model's.

    `convert` turns the float ONNX graph into the one to write, and does its own checking. An ONNX
    file's metadata is also written beside it as JSON, since some runtimes cannot read it.
    """
    is_onnx, beside = path.suffix.lower() == ".onnx", path.with_name(f"{path.name}.json")
    if not (is_onnx or path.suffix.lower() == ".stablehlo"):
        raise UserError(f"Name the output .onnx or .stablehlo, not {path.name!r}.")
    if (whole and convert) or ((whole or convert) and not is_onnx):
        raise UserError("--whole and --int8 need a .onnx output, and do not go together.")
    outputs.claim_file(path, "export")
    if is_onnx:
        outputs.claim_file(beside, "metadata")
    rate, length, *_ = classifier.shared_framing()
    members = list(map(_in_float32, classifier.members))
    about = {"labels": classifier.labels, "sample_rate": rate, "segment_samples": length}
    metadata = {name: json.dumps(value) for name, value in about.items()}
    band = min(2 * (x.spec.framing.cutoff or rate) / rate for x in members)
    probes = _probes(round(2.5 * length) if whole else length, band)
    with jax.default_matmul_precision("highest"):
        with backend.target(backend.PLAIN):
            exporter = functools.partial(_onnx, whole, convert) if is_onnx else _stablehlo
            content, run = exporter(members, metadata)
        expected = Classifier(members).predict_many(probes, rate)
    probabilities, *judged = run(probes)
    theirs = [x.probabilities if whole else x.timeline.probabilities[0] for x in expected]
    gap = float(np.abs(probabilities - np.stack(theirs)).max())
    if not gap <= TOLERANCE:
        raise UserError(f"The export differs from the model by {gap:.2g}, so it was not written.")
    truth = [x.label is not None if whole else x.timeline.unfamiliarity[0] for x in expected]
    if judged and not np.allclose(judged[0][:2], truth[:2], 0.05):
        raise UserError(
            "The export judges familiarity otherwise than the model, so it was not written."
        )
    files.write(path, content)
    if is_onnx:
        files.write_json(beside, about | {"shapes": _shapes(content)})
    return gap


def _in_float32(model: Model) -> Model:
    network = dataclasses.replace(model.spec.network, precision="float32")
    return dataclasses.replace(model, spec=dataclasses.replace(model.spec, network=network))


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


def _onnx(
    whole: bool, convert: Any, members: Sequence[Model], metadata: dict[str, str]
) -> Exported:
    require_onnx()
    from ascjax.export.onnx_constants import shrunk
    from ascjax.export.onnx_graph import serialized, session_of, to_onnx
    from ascjax.export.whole import whole_graph

    if whole:
        session = session_of(content := serialized(whole_graph(members), metadata))
        return content, lambda clips: map(
            np.stack, zip(*(session.run(None, {"audio": x}) for x in clips), strict=True)
        )
    shape = BATCH, members[0].spec.framing.length
    graph = to_onnx(functools.partial(segment_answers, members), audio=shape)
    session = session_of(content := serialized(shrunk(graph), metadata))
    content = serialized(convert(graph), metadata) if convert else content
    return content, lambda audio: session.run(None, {"audio": audio})


def _shapes(content: bytes) -> dict[str, list[int | str]]:
    import onnx

    graph = onnx.load_from_string(content).graph
    return {
        x.name: [axis.dim_param or axis.dim_value for axis in x.type.tensor_type.shape.dim]
        for x in (*graph.input, *graph.output)
    }


def _stablehlo(members: Sequence[Model], metadata: dict[str, str]) -> Exported:
    shape = jax.export.symbolic_shape(f"batch, {members[0].spec.framing.length}")

    # A network may call len() on its batch, which a symbolic size forbids, so vmap adds the batch.
    def of_one(segment: jax.Array) -> Any:
        first, *others = (x[0] for x in segment_answers(members, segment[None]).values())
        return (first, *others) if others else first

    exporter = jax.export.export(jax.jit(jax.vmap(of_one)), platforms=("cpu", "cuda", "tpu"))
    exported = exporter(jax.ShapeDtypeStruct(shape, np.float32))
    # The format has no field for metadata, and the labels must travel in the same file.
    content = dataclasses.replace(exported, fun_name=json.dumps(metadata)).serialize()
    return bytes(content), lambda x: jax.tree.leaves(jax.export.deserialize(content).call(x))
