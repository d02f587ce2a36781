import json
import shutil

import numpy as np
import pandas as pd
import pytest
import soxr

import ascjax
from ascjax import UserError
from ascjax.evaluation.metrics import calibration_error
from ascjax.evaluation.scores import Scores
from tests.support import PITCHES, RATE, cli, tone, write

NOISE = np.random.default_rng(0).normal(0, 0.1, 4 * RATE).astype("f")


def test_new_recordings_of_the_training_kind_get_their_labels(trained):
    wanted = [(label, hz * (1 + n / 100)) for label, hz in PITCHES.items() for n in range(10)]
    results = ascjax.load(trained).predict_many([tone(hz, seed=7) for _, hz in wanted], RATE)
    assert np.mean([x.label == label for x, (label, _) in zip(results, wanted, strict=True)]) > 0.9


@pytest.mark.parametrize(
    ("audio", "rate", "cause"),
    [
        (NOISE, RATE, "white noise"),
        (tone(1500, noise=0), RATE, "pure tone"),
        (soxr.resample(tone(300), RATE, 3000), 3000, "lower bandwidth, of about 1.5 kHz"),
        (tone(300) / 300, RATE, "much quieter"),
        (tone(300, 0.05), RATE, "too short"),
    ],
)
def test_other_audio_gets_no_label_but_a_cause(trained, audio, rate, cause):
    result = ascjax.load(trained).predict(audio, rate)
    assert (result.label, result.reason) == (None, "unfamiliar") and cause in result.cause
    assert next(result.windows()).reason == "unfamiliar"
    forced = ascjax.load(trained, always_answer=True).predict(audio, rate)
    assert forced.label and (forced.probabilities == result.probabilities).all()


def test_predict_says_how_many_files_and_why(trained, tmp_path, capsys):
    for name, audio in {"a": NOISE, "b": NOISE[::-1], "c": tone(300), "d": 0 * NOISE}.items():
        write(tmp_path / f"{name}.wav", audio)
    assert cli("predict", f"--model={trained},{trained}", "--format=json", tmp_path) == 0
    shown = capsys.readouterr()
    assert [x["reason"] for x in json.loads(shown.out)] == ["unfamiliar"] * 2 + [None, "silent"]
    assert "No label for 2 files" in shown.err and "For 2, it is like white noise" in shown.err


def test_what_a_model_keeps_is_small_and_covered_by_its_checksum(trained, tmp_path):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    content = (folder / "familiar.safetensors").read_bytes()
    assert len(content) < 10_000
    (folder / "familiar.safetensors").write_bytes(content[:-9] + bytes([1] * 9))
    with pytest.raises(UserError, match="damaged"):
        ascjax.load(folder)


def test_robustness_is_scored_for_each_change(trained, tones, tmp_path):
    write(tmp_path / "microphones/flat.wav", np.eye(1, 50, 20)[0])
    metrics = ascjax.evaluate(
        trained, tones, tmp_path / "out", microphones=tmp_path / "microphones"
    )
    trials = metrics["robustness"]
    assert trials["As recorded"]["accuracy"] == metrics["clip"]["accuracy"]
    assert trials["Given microphones"]["accuracy"] == metrics["clip"]["accuracy"]
    assert trials["As recorded"]["no_answer"] == metrics["no_answer"] < 0.5
    assert trials["20 dB louder"] | {"accuracy": 0} == {
        "count": 5,
        "accuracy": 0,
        "wrong_label": 0,
        "no_answer": 1,
    }
    for folder in (trained, tmp_path / "out"):
        assert "MP3 at 48 kbit/s" in (folder / "report.html").read_text()


def test_calibration_error_is_the_mean_gap_within_bins():
    top = np.array([0.95, 0.95, 0.65, 0.65])
    both, clips = np.c_[top, 1 - top], pd.DataFrame({"label": ["a", "a", "a", "b"]})
    scores = Scores(
        clips,
        ("a", "b"),
        both,
        both,
        np.eye(2, dtype=bool)[clips["label"].map("ab".index)],
        np.arange(4),
    )
    assert calibration_error(scores) == pytest.approx((0.05 + 0.15) / 2)
