"""The ensemble of heads, on sounds that are hard enough for a broken part to show."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st

import ascjax
from ascjax.datasets.layouts import load_dataset
from ascjax.datasets.provenance import Provenance
from ascjax.datasets.splits import fold_numbers
from ascjax.export.writing import export
from ascjax.frontends import statistics
from ascjax.inference.classifier import Classifier
from ascjax.inference.engine import encode
from ascjax.inference.saved import load_model
from ascjax.models.pooling import Pooling
from ascjax.models.stacking import OutOfFold, stacking_weights
from ascjax.tasks import MULTI_LABEL, SINGLE_LABEL
from ascjax.training.examples import training_examples
from ascjax.training.features import FeatureCache
from ascjax.training.prepare import prepare
from tests.support import RATE, random_model, tiny, tone

CONFIG = tiny("pretrained", audio__max_frequency=None)
HARD = tiny("compact", train__min_steps=300, train__copies=3, train__learning_rate=0.01)


def hard_sound(label, seed, hump_hz=None):
    """Noise whose class shows faintly in its rhythm, and in a hump that a microphone can fake."""
    rng = np.random.default_rng([label, seed])
    hz = hump_hz or (700, 1000)[label] * rng.lognormal(0, 0.15)
    noise = rng.normal(size=(2, 5760))
    hump = scipy.signal.lfilter(*scipy.signal.iirpeak(hz, 2, fs=RATE), noise[1])
    beat = np.sin(2 * np.pi * (9, 26)[label] * np.arange(5760) / RATE + rng.uniform(0, 6))
    return (0.02 * (noise[0] + 2 * hump) * (1 + rng.uniform(0, 0.35) * beat)).astype("f")


def hard_run(config, folder):
    clips = [hard_sound(n % 2, n) for n in range(120)]
    ascjax.train(config, ascjax.from_arrays(clips, [0, 1] * 60, RATE), folder)
    return load_model(folder)


def log_loss(model, clips):
    results = Classifier([model]).predict_many(clips, RATE)
    return -np.mean([np.log(x.probabilities[n % 2]) for n, x in enumerate(results)])


def with_fitted(model, **values):
    fitted = model.variables["fitted"] | {k: np.asarray(x, "f") for k, x in values.items()}
    return dataclasses.replace(model, variables=model.variables | {"fitted": fitted})


@pytest.fixture(scope="module")
def hard(tmp_path_factory):
    return hard_run(HARD, tmp_path_factory.mktemp("hard"))


def test_the_fitted_weights_are_calibrated_and_beat_equal_ones(hard):
    new = [hard_sound(n % 2, 1000 + n) for n in range(600)]
    ours, weights = log_loss(hard, new), hard.variables["fitted"]["blend"]
    assert 0.1 < ours < 0.45
    for wrong in (3 * weights, weights / 3):
        assert ours < log_loss(with_fitted(hard, blend=wrong), new) - 0.03
    assert ours < log_loss(with_fitted(hard, blend=np.full((2, 4), 0.25), clip_gain=1), new) - 0.01


def test_simulated_microphones_help_on_a_microphone_that_fakes_a_class(hard, tmp_path):
    plain = hard_run(HARD.override({"augment.microphone": 0, "augment.bandwidth": 0}), tmp_path)
    microphone = scipy.signal.butter(2, 1500, "high", fs=RATE)
    new = [scipy.signal.lfilter(*microphone, hard_sound(n % 2, 1000 + n)) for n in range(200)]
    assert log_loss(hard, new) < min(0.69, 0.8 * log_loss(plain, new))


@pytest.fixture(scope="module")
def run(tones, tmp_path_factory):
    """An ensemble with a small random trunk."""
    ascjax.train(CONFIG, tones, folder := tmp_path_factory.mktemp("ensemble"))
    return folder


def test_it_learns_and_scores_as_it_predicts_at_any_level(run, tones):
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["clip"]["accuracy"] == 1
    assert ascjax.evaluate(run, tones)["clip"] == pytest.approx(metrics["clip"], abs=2e-3)
    loud, quiet = ascjax.load(run).predict_many([tone(900), tone(900) / 100], RATE)
    assert loud.label == quiet.label == "mid"
    np.testing.assert_allclose(loud.probabilities, quiet.probabilities, atol=1e-3)


def test_recorder_dependent_heads_have_no_say_on_another_recorder(run):
    model = load_model(run)
    assert model.variables["fitted"]["blend"][0, :2].all()
    params = model.variables["params"]
    swayed = params["spectrum_output"] | {"bias": np.array([50, 0, 0], "f")}
    other = dataclasses.replace(
        model, variables=model.variables | {"params": params | {"spectrum_output": swayed}}
    )
    muffled = np.convolve(tone(900), np.hanning(9), "same")
    usual, changed = Classifier([other]).predict_many([tone(900), muffled], RATE)
    assert (usual.probabilities.argmax(), changed.probabilities.argmax()) == (0, 2)


def test_features_serve_another_seed_and_a_cut_file_is_made_again(
    run, tones, tmp_path, monkeypatch
):
    cache, fill, filled = tmp_path / "cache", FeatureCache._fill, []
    monkeypatch.setattr(FeatureCache, "_fill", lambda *given: filled.append(fill(*given)))
    weights, counts = [], []
    for index, seed in enumerate((0, 1, 0)):
        if index == 2:
            next(cache.rglob("features-*.bin")).write_bytes(b"cut")
        ascjax.train(CONFIG.override({"seed": seed}), tones, tmp_path / str(index), cache_dir=cache)
        weights.append((tmp_path / f"{index}/model/weights.safetensors").read_bytes())
        counts.append(len(filled))
    assert counts[0] == counts[1] == counts[2] / 2
    assert (
        weights[0] == weights[2] == (run / "model/weights.safetensors").read_bytes() != weights[1]
    )


def test_the_cache_has_each_copys_own_features_and_repeats_them_past_its_budget(tones, tmp_path):
    config = tiny("compact", train__copies=3)
    data = prepare(load_dataset(tones), config, None, Provenance(), tmp_path, False)
    examples, model = training_examples(data, config, None), random_model(config)
    network, parts = model.spec.network, config.augmentations()
    cache = FeatureCache(examples, network, model.variables, parts, None, copies=2)
    copied = cache.examples(examples, 3)
    rows = copied.features_of(np.arange(len(copied.segments)).reshape(4, -1))
    original, first, second, third = rows["spectrum"]
    expected = encode(network, model.variables, data.store.audio(examples.segments))
    np.testing.assert_allclose(original, expected.features.spectrum, atol=0.02)
    assert (first == third).all() and (first != second).any()
    assert (first == original)[rows["as_recorded"][1]].all() and (first != original).mean() > 0.3
    assert 0.1 < rows["as_recorded"][1].mean() < 0.5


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
def test_an_export_carries_the_score_and_marks_silence(run, suffix, tmp_path):
    model = ascjax.load(shutil.copytree(run / "model", tmp_path / "alone"))
    export(model, path := tmp_path / f"model.{suffix}")
    audio = np.stack(
        [tone(900, 0.24, 16_000, noise=0.2), tone(5000, 0.24, 16_000), np.zeros(3840, "f")]
    )
    if suffix == "onnx":
        probabilities, scores = onnxruntime.InferenceSession(path).run(None, {"audio": audio})
    else:
        probabilities, scores = jax.export.deserialize(path.read_bytes()).call(audio)
    expected = model.predict_many(audio, 16_000)
    np.testing.assert_allclose(probabilities, [x.probabilities for x in expected], atol=1e-3)
    np.testing.assert_allclose(scores, [*(x.unfamiliarity for x in expected[:2]), 2], rtol=1e-2)


def test_a_whole_export_gives_predicts_answer_at_any_length(hard, tmp_path):
    model = Classifier([hard, with_fitted(hard, clip_gain=3)])
    export(model, tmp_path / "model.onnx", whole=True)
    session, long = onnxruntime.InferenceSession(tmp_path / "model.onnx"), hard_sound(1, 999)
    long = np.concatenate([long, 9 * hard_sound(0, 998), np.zeros(9000, "f"), long / 5])
    clips = [long[:n] for n in (1, 500, 1500, 1920, 2112, 2113, 3840, 9000, 20_000, 26_000)]
    clips += [np.zeros(5000, "f"), tone(3000, noise=0)]
    expected = model.predict_many(clips, RATE)
    assert {x.reason for x in expected} == {None, "silent", "unfamiliar"}
    for clip, result in zip(clips, expected, strict=True):
        probabilities, answered = session.run(None, {"audio": clip})
        assert answered == (result.label is not None)
        np.testing.assert_allclose(probabilities, result.probabilities, atol=2e-3)
    assert not session.run(None, {"audio": np.r_[long, np.float32("nan"), long]})[1]
    shapes = json.loads((tmp_path / "model.onnx.json").read_text())["shapes"]
    assert shapes == {"audio": ["samples"], "probabilities": [2], "answered": []}


def test_stacking_finds_the_true_weights_of_its_heads():
    rng, ones = np.random.default_rng(0), np.ones(4000)
    logits = rng.normal(0, 2, (4000, 3, 4))
    drawn = (0.2 * logits[:, 0] + logits[:, 1] + rng.gumbel(size=(4000, 4))).argmax(1)
    held = OutOfFold(logits, np.eye(4)[drawn], np.arange(4000), ones, ones, ones)
    weights, _ = stacking_weights(held, np.ones(3, bool), SINGLE_LABEL, by_clip=False)
    np.testing.assert_allclose(weights, [0.2, 1, 0], atol=0.06)


def test_pooling_weighs_loudness_or_keeps_a_clear_peak():
    logits, peaks = np.array([[3.0, 0], [0, 3], [9, -9]]), np.array([4.0, 1, 9])
    windows = logits, peaks, np.array([True, True, False])
    pooled = Pooling(gain=3)(SINGLE_LABEL, *windows)
    assert np.log(pooled[0] / pooled[1]) == pytest.approx((2 - 1) * (3 + (1 - 3) / 2))
    sure = 1 / (1 + np.exp(-3))
    np.testing.assert_allclose(Pooling()(MULTI_LABEL, *windows), (sure + 0.5) / 2)
    np.testing.assert_allclose(Pooling(keeps_peaks=True)(MULTI_LABEL, *windows), sure)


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
