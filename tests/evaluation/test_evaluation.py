import csv
import dataclasses

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as reference

from ascjax.evaluation import tables
from ascjax.evaluation.metrics import metrics_of, summarize
from ascjax.evaluation.paired import paired_difference
from ascjax.evaluation.report import write_report
from ascjax.evaluation.scores import Scores, load_scores, save_scores
from ascjax.evaluation.tables import Table
from ascjax.tasks import MULTI_LABEL, SINGLE_LABEL
from tests.support import random_model, tiny, tone, write


def scores_of(right, labels=("a", "b"), **columns):
    """Clips of the first class, each of two segments, right or wrong as given."""
    names = [f"{i}.wav" for i in range(len(right))]
    clips = pd.DataFrame({"filename": names, "label": labels[0]} | columns)
    segments = np.where(np.repeat(right, 2)[:, None], [0.9, 0.1], [0.2, 0.8])
    owners = np.arange(len(right)).repeat(2)
    means = pd.DataFrame(segments).groupby(owners).mean().to_numpy()
    targets = (clips["label"].to_numpy()[:, None] == np.array(labels))[owners]
    return Scores(clips, labels, means, segments, targets, owners)


def test_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    probabilities, truth = (
        rng.dirichlet(np.ones(4), 200),
        rng.choice(4, 200, p=[0.6, 0.2, 0.1, 0.1]),
    )
    assert summarize(probabilities, np.eye(4)[truth], SINGLE_LABEL) == pytest.approx(
        {
            "count": 200,
            "accuracy": reference.accuracy_score(truth, probabilities.argmax(1)),
            "macro_accuracy": reference.balanced_accuracy_score(truth, probabilities.argmax(1)),
            "log_loss": reference.log_loss(truth, probabilities),
        }
    )


def test_mean_average_precision_leaves_out_absent_classes():
    probabilities = np.array([[0.9, 0.1, 0.5], [0.8, 0.7, 0.5], [0.1, 0.2, 0.5]])
    targets = np.array([[1.0, 0, 0], [0, 1, 0], [1, 0, 0]])
    result = summarize(probabilities, targets, MULTI_LABEL)["mean_average_precision"]
    assert result == pytest.approx(((1 + 2 / 3) / 2 + 1) / 2)


def test_seen_and_unseen_devices_are_apart():
    scores = scores_of([True, True, False, True], device=["a", "b", "s1", "s1"])
    metrics = metrics_of(dataclasses.replace(scores, trained_devices=("a", "b")))
    groups = metrics["by_device_seen"]
    assert (groups["seen"]["clip"]["accuracy"], groups["unseen"]["clip"]["accuracy"]) == (1, 0.5)


def test_the_interval_resamples_locations_and_not_clips():
    def interval(locations):
        first = scores_of([True] * 50 + [False] * 50, location=locations)
        result = paired_difference([first], [scores_of([True] * 100, location=locations)])
        assert result["clip"]["accuracy"]["difference"] == 0.5
        return result["clip"]["accuracy"]["interval"]

    assert interval([str(i) for i in range(100)]) == pytest.approx([0.4, 0.6], abs=0.015)
    assert interval([str(i // 10) for i in range(100)]) == pytest.approx([0.2, 0.8])
    assert interval([str(i // 12) for i in range(100)]) is None


def test_every_table_names_an_untested_class_and_a_missing_interval():
    scores = scores_of([True, False], ("a", "owl"))
    metrics = metrics_of(scores)
    paired = tables.paired_table(paired_difference([scores], [scores]), "x", "y")
    for table in (tables.overall_table(metrics), *tables.group_tables(metrics), paired):
        assert "not in these scores: owl" in table.note
    assert paired.rows[0][-1] == "none" and "the data has 2" in paired.note


def test_users_text_stays_text(tmp_path):
    labels, path = ("<script>x</script>", "=SUM(1) $\\frac$"), write(tmp_path / "a.wav", tone(440))
    scores = scores_of([False], labels, filename=['"><img src=x>'], path=str(path))
    write_report(tmp_path, "<i>run", scores, metrics_of(scores))
    page = (tmp_path / "report.html").read_text()
    assert not any(raw in page for raw in ("<script>", "<img src=x", "<i>", "http"))
    assert "&lt;script&gt;" in page and 'src="report-clips/01.mp3"' in page
    save_scores(scores, tmp_path)
    rows = list(csv.reader((tmp_path / "predictions.csv").read_text().splitlines()))
    assert rows[1][1] == "'" + labels[1] and load_scores(tmp_path).labels == labels
    assert r"| a\|\<b\> |" in Table("", ["x"], [["a|<b>"]]).markdown()


def test_a_report_alone_gives_away_no_audio_and_no_folder(tmp_path):
    path = str(write(tmp_path / "home/someone/a.wav", tone(440)))
    scores = scores_of([False], filename=[path], path=path)
    model = random_model(tiny("texture", train__init_from=f"{tmp_path}/home/someone/run"), "ab")
    write_report(tmp_path, "run", scores, metrics_of(scores), model)
    page = (tmp_path / "report.html").read_text()
    assert "a.wav" in page and "someone" not in page and "data:audio" not in page
    assert (tmp_path / "report-clips/01.mp3").is_file()
