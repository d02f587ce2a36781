import csv
import json
import shutil

import numpy as np
import pytest
import yaml

import ascjax
from ascjax import Study, UserError, Variant, recipes
from ascjax.evaluation.scores import load_scores
from ascjax.inference.saved import load_model
from ascjax.training import transfer
from ascjax.training.step import Constants, programs
from ascjax.workflows.benchmark import CLASSES, random_batch
from tests.support import (
    PITCHES,
    SMALL,
    SMALL_RESNEXT,
    cli,
    flags,
    small_changes,
    tiny,
    tone,
    write,
    write_classes,
    write_dcase,
)


def rows_of(path, delimiter=","):
    return list(csv.DictReader(path.read_text().splitlines(), delimiter=delimiter))


@pytest.mark.parametrize("name", recipes.shipped_names())
def test_every_recipe_takes_a_step(name):
    config = tiny(name)
    compiled, constants = (
        programs(config, CLASSES),
        Constants(np.int32(0), np.float32(0.1), np.int32(9)),
    )
    start = ascjax.training.checkpoints.on_host(compiled.start(0))
    state, loss = compiled.step(start, random_batch(config, 2), constants)
    assert 0 < loss < 5
    assert (
        state.variables["params"]["output"]["bias"] != start.variables["params"]["output"]["bias"]
    ).all()


@pytest.mark.parametrize("name", recipes.shipped_names(recipes.SHIPPED / "studies"))
def test_every_study_runs(name, tones, tmp_path, monkeypatch):
    monkeypatch.setattr("ascjax.training.run.write_report", lambda *_, **__: None)  # for speed
    changes = small_changes(name) | {"train.epochs": 1}
    rows = ascjax.run_study(name, tones, tmp_path, changes=changes, seeds=[0])
    published = [variant.published[0] for variant in recipes.study(name).variants]
    assert [
        float(row["published_accuracy"]) for row in rows_of(tmp_path / "study.csv")
    ] == published
    assert all(0 < row["segment_log_loss"] < 20 for row in rows)
    assert len({row["segment_log_loss"] for row in rows}) > 1


def test_a_study_gives_the_spread_over_seeds_and_skips_finished_runs(tones, tmp_path, capsys):
    study = Study(
        [Variant("whole", "fusion"), Variant("half", "fusion", without="waveform")], [0, 1]
    )
    rows = ascjax.run_study(study, tones, tmp_path, changes=SMALL)
    runs = sorted(tmp_path.glob("*/*/metrics.json"))
    losses = [json.loads(run.read_text())["segment"]["log_loss"] for run in runs]
    assert len(runs) == 2 and losses[0] != losses[1]
    assert rows[0]["segment_log_loss_sd"] == pytest.approx(np.std(losses, ddof=1))
    capsys.readouterr()
    assert ascjax.run_study(study, tones, tmp_path, changes=SMALL) == rows
    assert "Epoch" not in capsys.readouterr().err


def test_evaluation_leaves_out_seen_clips_and_matches_labels_by_name(trained, tones, tmp_path):
    metrics = ascjax.evaluate(trained, shutil.copytree(tones, tmp_path / "renamed"))
    assert (metrics["clip"]["count"], metrics["seen_clips_left_out"]) == (6, 24)
    fewer = write_classes(tmp_path / "fewer", clips=3, seed=5, pitches={"mid": 900})
    assert ascjax.evaluate(trained, fewer)["clip"]["macro_accuracy"] == 1
    write(fewer / "bus/1.wav", tone(100))
    with pytest.raises(UserError, match="labelled 'bus'"):
        ascjax.evaluate(trained, fewer)
    with pytest.raises(UserError, match="would be overwritten"):
        ascjax.evaluate(trained, tones, output=trained)


def write_audioset(folder):
    classes = [f'{i},/m/{i},"{name}, pitched"' for i, name in enumerate(PITCHES)]
    for name, numbers in {"balanced_train": range(24), "eval": range(24, 36)}.items():
        rows = ["# YTID, start_seconds, end_seconds, positive_labels", 'missing0000, 0, 9, "/m/0"']
        for number in numbers:
            chosen = sorted({number % 3, number // 3 % 3})
            sound = sum(tone(list(PITCHES.values())[i], seed=[number, i]) for i in chosen)
            write(folder / f"Y{number:011}.wav", sound)
            rows.append(f'{number:011}, 0.0, 10.0, "{",".join(f"/m/{i}" for i in chosen)}"')
        (folder / f"{name}_segments.csv").write_text("\n".join(rows))
    (folder / "class_labels_indices.csv").write_text(
        "\n".join(["index,mid,display_name", *classes])
    )
    return folder


def test_from_pretraining_to_a_submission(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data = write_dcase(tmp_path / "dev")
    pretraining = tiny("resnext_audioset", train__epochs=12)
    metrics = ascjax.train(pretraining, write_audioset(tmp_path / "audioset"), "pre")
    assert metrics["clip"]["mean_average_precision"] > 0.8

    write(tmp_path / "responses/mic.wav", np.array([0.5, 0.2, -0.1]))
    tuning = {"train.init_from": "pre", "augment.impulse_response_dir": "responses"}
    options = "--config=resnext", f"--data={data}", *flags(SMALL_RESNEXT | tuning)
    assert cli(*options, "--workdir=single") == 0
    assert cli("crossval", *options, "--by=city", "--workdir=cities") == 0
    assert [row["city"] for row in rows_of(tmp_path / "cities/crossval.csv")] == ["lyon", "milan"]
    assert load_scores(tmp_path / "cities").clips["filename"].nunique() == 48
    assert set(load_model("pre").seen) < set(load_model("single").seen)
    assert cli("crossval", *options, "--by=device", "--workdir=cities") == 1
    assert "a cross-validation by city" in capsys.readouterr().err
    assert ascjax.evaluate("single", data)["clips_from_training_locations"] == 0
    write(data / "audio/low-lyon-100-2-c.wav", tone(300, seed=9))  # a training location
    (data / "more.csv").write_text("filename,label\naudio/low-lyon-100-2-c.wav,low")
    assert ascjax.evaluate("single", data / "more.csv")["clips_from_training_locations"] == 1

    everyone = "--model=single,cities/lyon,cities/milan"
    assert cli("evaluate", everyone, f"--data={data}") == 1
    assert "would not be a test" in capsys.readouterr().err

    for number in range(2):
        write(tmp_path / f"eval/audio/{number}.wav", tone(300, seed=number))
    for label, model in (("one", "--model=single"), ("all", everyone)):
        assert cli("submit", model, "--data=eval", f"--label={label}", f"--development={data}") == 0
        rows = rows_of(tmp_path / label / f"{label}.output.csv", "\t")
        assert list(rows[0]) == ["filename", "scene_label", "high", "low", "mid"]
        assert [row["filename"] for row in rows] == ["0.wav", "1.wav"]
    one, every = (
        yaml.safe_load((tmp_path / x / f"{x}.meta.yaml").read_text()) for x in ("one", "all")
    )
    results = one["results"]["development_dataset"]
    own = json.loads((tmp_path / "single/metrics.json").read_text())
    assert results["overall"]["logloss"] == pytest.approx(own["clip"]["log_loss"], abs=1e-3)
    assert set(results["device_wise"]) == {"a", "s1"}
    assert every["results"]["development_dataset"] is None


def test_fine_tuning_takes_everything_but_the_head(trained):
    donor, fresh = transfer.load_donor(str(trained), 1), programs(tiny(), 5).start(1).variables
    params = transfer.transplant(fresh, donor)["params"]
    path = "params", "spectrogram", "block0", "kernel"
    np.testing.assert_array_equal(params["spectrogram"]["block0"]["kernel"], donor.weights[path])
    np.testing.assert_array_equal(params["dense0"]["kernel"], fresh["params"]["dense0"]["kernel"])
    with pytest.raises(UserError, match="does not fit"):
        transfer.transplant(programs(tiny("resnext"), 5).start(0).variables, donor)
