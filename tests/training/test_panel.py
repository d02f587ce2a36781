import dataclasses
import json
import shutil

import jax
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ascjax
from ascjax.data.splits import fold_numbers
from ascjax.frontends import statistics
from ascjax.inference.export import export
from ascjax.inference.pooling import pooled_logits
from ascjax.inference.saved import load_model
from ascjax.training import blending, summaries
from tests.support import RATE, tiny, tone

CONFIG = tiny("pretrained", audio__max_frequency=None)


@pytest.fixture(scope="module")
def run(tones, tmp_path_factory):
    """A panel with a small random trunk."""
    ascjax.train(CONFIG, tones, folder := tmp_path_factory.mktemp("panel"))
    return folder


def test_a_panel_learns_and_scores_as_it_predicts_at_any_level(run, tones):
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["clip"]["accuracy"] == 1
    assert ascjax.evaluate(run, tones)["clip"] == pytest.approx(metrics["clip"], abs=1e-4)
    loud, quiet = ascjax.load(run).predict_many([tone(900), tone(900) / 100], RATE)
    assert loud.label == quiet.label == "mid"
    np.testing.assert_allclose(loud.probabilities, quiet.probabilities, atol=1e-3)


def test_trusting_experts_have_no_say_on_another_recorder(run):
    model = load_model(run)
    trusting = [expert.trusting for expert in model.network.optional("experts")]
    assert model.variables["fitted"]["blend"][0, trusting].all()
    params = model.variables["params"]
    swayed = params["spectrum_output"] | {"bias": np.array([50, 0, 0], "f")}
    other = dataclasses.replace(
        model, variables=model.variables | {"params": params | {"spectrum_output": swayed}}
    )
    muffled = np.convolve(tone(900), np.hanning(9), "same")
    usual, changed = type(ascjax.load(run))([other]).predict_many([tone(900), muffled], RATE)
    assert (usual.probabilities.argmax(), changed.probabilities.argmax()) == (0, 2)


def test_summaries_serve_another_seed_and_a_cut_file_is_made_again(
    run, tones, tmp_path, monkeypatch
):
    cache, fill, filled = tmp_path / "cache", summaries._fill, []
    monkeypatch.setattr(summaries, "_fill", lambda *given: filled.append(fill(*given)))
    weights = []
    for index, seed in enumerate((0, 1, 0)):
        if index == 2:
            next(cache.rglob("summaries-*.bin")).write_bytes(b"cut")
        ascjax.train(CONFIG.override({"seed": seed}), tones, tmp_path / str(index), cache_dir=cache)
        weights.append((tmp_path / f"{index}/model/weights.safetensors").read_bytes())
    assert len(filled) == 2
    assert (
        weights[0] == weights[2] == (run / "model/weights.safetensors").read_bytes() != weights[1]
    )


@pytest.mark.slow
def test_fine_tuning_moves_the_trunk_and_freezing_does_not(run, tones, tmp_path):
    config = tiny("pretrained", train__init_from=str(run), train__epochs=1)
    trunks = []
    for name, changes in {"frozen": {}, "tuned": {"train.fine_tune": True}}.items():
        ascjax.train(config.override(changes), tones, tmp_path / name)
        trunks.append(load_model(tmp_path / name).variables["params"]["trunk"]["layer1"]["kernel"])
    before = load_model(run).variables["params"]["trunk"]["layer1"]["kernel"]
    assert (trunks[0] == before).all() and 0 < np.abs(trunks[1] - before).max() < 0.01


@pytest.mark.parametrize("suffix", ["onnx", "stablehlo"])
def test_an_export_carries_the_score(run, suffix, tmp_path):
    model = ascjax.load(shutil.copytree(run / "model", tmp_path / "alone"))
    export(model, path := tmp_path / f"model.{suffix}")
    audio = np.stack([tone(900, 0.24, 16_000, noise=0.2), tone(5000, 0.24, 16_000)])
    if suffix == "onnx":
        probabilities, scores = onnxruntime.InferenceSession(path).run(None, {"audio": audio})
    else:
        probabilities, scores = jax.export.deserialize(path.read_bytes()).call(audio)
    expected = model.predict_many(audio, 16_000)
    np.testing.assert_allclose(probabilities, [x.probabilities for x in expected], atol=1e-3)
    np.testing.assert_allclose(scores, [x.unfamiliarity for x in expected], rtol=1e-2)


def test_the_blend_finds_the_true_weights_of_its_experts():
    rng = np.random.default_rng(0)
    opinions = rng.normal(0, 2, (4000, 3, 4))
    drawn = (0.2 * opinions[:, 0] + opinions[:, 1] + rng.gumbel(size=(4000, 4))).argmax(1)
    held = blending.HeldOut(opinions, np.eye(4)[drawn], np.arange(4000), np.ones(4000))
    weights, _ = blending.fitted_weights(held, np.ones(3, bool), False, by_clip=False)
    np.testing.assert_allclose(weights, [0.2, 1, 0], atol=0.06)


def test_louder_windows_weigh_more():
    logits, peaks = np.array([[3.0, 0], [0, 3], [1, 2]]), np.array([4.0, 1, 9])
    np.testing.assert_allclose(pooled_logits(logits, peaks, np.array([2, 1])), [[2, 1], [1, 2]])


def test_envelope_statistics_find_a_modulation_and_ignore_a_bands_level():
    frames = np.arange(256)
    x = np.stack([np.sin(2 * np.pi * 5 * frames / 256), 8.0 * (frames % 64 == 0)])[None].astype("f")
    found = statistics.envelope_statistics(x)
    assert found[0, 0, :7].argmax() == 2 and found[0, 1, 7] > 5 > abs(found[0, 0, 7])
    np.testing.assert_allclose(
        statistics.envelope_statistics(x + np.array([[3], [-7]], "f")), found, atol=1e-2
    )


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 4)), min_size=1, max_size=20))
def test_folds_keep_recordings_whole_and_spread_each_class(recordings):
    rows = [
        (f"{number}-{piece}", str(label), str(number))
        for number, (label, pieces) in enumerate(recordings)
        for piece in range(pieces)
    ]
    clips = pd.DataFrame(rows, columns=["filename", "label", "recording"])
    clips["fold"] = fold_numbers(clips, 3)
    assert (clips.groupby("recording")["fold"].nunique() == 1).all()
    for _, of_class in clips.groupby("label"):
        assert np.ptp(np.bincount(of_class["fold"], minlength=3)) <= 4
        assert of_class["fold"].nunique() == min(3, of_class["recording"].nunique())
