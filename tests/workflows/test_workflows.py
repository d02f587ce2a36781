import csv
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
import yaml

import ascjax
from ascjax import Study, UserError, Variant, recipes
from ascjax.evaluation.scores import load_scores
from ascjax.export import int8
from ascjax.frontends.views import titles
from ascjax.inference.saved import load_model
from ascjax.system import outputs
from ascjax.training import transfer
from ascjax.training.step import learner_of, programs
from ascjax.workflows.benchmark import CLASSES, random_batch
from tests.support import (
    CONSTANTS,
    PITCHES,
    TESTS,
    cli,
    flags,
    small,
    tiny,
    tone,
    write,
    write_classes,
    write_dcase,
)


def rows_of(path, delimiter=","):
    return list(csv.DictReader(path.read_text().splitlines(), delimiter=delimiter))


@pytest.mark.parametrize("name", recipes.shipped_names())
def test_every_recipe_traces_to_a_step_that_keeps_its_state(name):
    """Compiling is the slow part, and other tests train each architecture."""
    config = tiny(name)
    compiled = programs(learner_of(config, CLASSES))
    start = jax.eval_shape(compiled.start, 0)
    state, loss = jax.eval_shape(compiled.steps, start, random_batch(config, 2), CONSTANTS, 1)
    assert loss.shape == (1,) and jax.tree.map(np.shape, state) == jax.tree.map(np.shape, start)


@pytest.mark.parametrize("name", recipes.shipped_names(recipes.SHIPPED / "studies"))
def test_every_study_has_valid_variants_that_differ(name):
    variants = recipes.study(name).variants
    configs = [recipes.recipe(x.recipe).override({**x.changes, "name": ""}) for x in variants]
    assert len({(repr(c), x.without) for c, x in zip(configs, variants, strict=True)}) == len(
        configs
    )
    assert all(0.3 < variant.published[0] < 0.8 for variant in variants)


@pytest.mark.slow
def test_a_shipped_study_runs_and_its_validation_scores_lead(tones, tmp_path):
    changes = small("fusion") | {"train.epochs": 1, "train.validation_fraction": 0.2}
    rows = ascjax.run_study("table7", tones, tmp_path, changes=changes, seeds=[0])
    published = [variant.published[0] for variant in recipes.study("table7").variants]
    assert [float(x["published_accuracy"]) for x in rows_of(tmp_path / "study.csv")] == published
    assert len({row["segment_log_loss"] for row in rows}) == len(rows)
    runs = [json.loads(x.read_text()) for x in tmp_path.glob("*/*/metrics.json")]
    losses = {run["validation"]["segment"]["log_loss"] for run in runs}
    shown = [row["validation_segment_log_loss"] for row in rows]
    assert shown.count(None) == 2 and len(losses.intersection(shown)) == 2
    assert rows[1]["gain_low"] is None and "There is no interval" in rows[1]["caveats"]
    for name in ("study.md", "report.html"):
        page = (tmp_path / name).read_text()
        assert page.index("Validation results") < page.index("Test results")


@pytest.mark.slow
def test_a_study_gives_the_spread_over_seeds_and_skips_finished_runs(tones, tmp_path, capsys):
    study = Study(
        [Variant("whole", "fusion"), Variant("half", "fusion", without="waveform")], [0, 1]
    )
    rows = ascjax.run_study(study, tones, tmp_path, changes=small("fusion"))
    runs = sorted(tmp_path.glob("*/*/metrics.json"))
    losses = [json.loads(run.read_text())["segment"]["log_loss"] for run in runs]
    assert len(runs) == 2 and losses[0] != losses[1]
    assert rows[0]["segment_log_loss_sd"] == pytest.approx(np.std(losses, ddof=1))
    capsys.readouterr()
    assert ascjax.run_study(study, tones, tmp_path, changes=small("fusion")) == rows
    assert "Epoch" not in capsys.readouterr().err


def test_a_study_that_an_earlier_release_began_keeps_its_split(tones, tmp_path):
    old = Path(__file__).parents[1] / "fixtures/format1/unfinished"
    shutil.copytree(old, tmp_path / "whole/seed0")
    study = Study([Variant("whole", ascjax.recipe(old / "config.json"))], [0, 1])
    ascjax.run_study(study, tones, tmp_path)
    assert (tmp_path / "whole/seed1/split.csv").read_text() == (old / "split.csv").read_text()


def test_evaluation_leaves_out_seen_clips_and_matches_labels_by_name(trained, tones, tmp_path):
    metrics = ascjax.evaluate(trained, shutil.copytree(tones, tmp_path / "renamed"))
    assert (metrics["clip"]["count"], metrics["seen_clips_left_out"]) == (TESTS, 30 - TESTS)
    fewer = write_classes(tmp_path / "fewer", clips=3, seed=5, pitches={"mid": 900})
    assert ascjax.evaluate(trained, fewer)["clip"]["macro_accuracy"] == 1
    write(fewer / "bus/1.wav", tone(100))
    with pytest.raises(UserError, match="labelled 'bus'"):
        ascjax.evaluate(trained, fewer)
    with pytest.raises(UserError, match="would be overwritten"):
        ascjax.evaluate(trained, tones, output=trained)


def test_evaluating_a_loaded_model_without_a_branch(trained, tones):
    halved = ascjax.evaluate(trained, tones, without="waveform")
    assert ascjax.evaluate(ascjax.load(trained), tones, without="waveform") == halved
    assert halved["segment"]["log_loss"] != ascjax.evaluate(trained, tones)["segment"]["log_loss"]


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


@pytest.mark.slow
def test_from_pretraining_to_a_submission(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data = write_dcase(tmp_path / "dev")
    pretraining = tiny("resnext_audioset", train__epochs=12)
    metrics = ascjax.train(pretraining, write_audioset(tmp_path / "audioset"), "pre")
    assert metrics["clip"]["mean_average_precision"] > 0.8

    write(tmp_path / "responses/mic.wav", np.array([0.5, 0.2, -0.1]))
    tuning = {"train.init_from": "pre", "augment.impulse_response_dir": "responses"}
    options = "--config=resnext", f"--data={data}", *flags(small("resnext", tuning))
    assert cli(*options, "--workdir=single") == 0
    assert cli("crossval", *options, "--by=city", "--workdir=cities") == 0
    assert [row["city"] for row in rows_of(tmp_path / "cities/crossval.csv")] == ["lyon", "milan"]
    assert load_scores(tmp_path / "cities").clips["filename"].nunique() == 48
    assert set(load_model("pre").provenance.seen) < set(load_model("single").provenance.seen)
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
    labels = "Ito_Lab_task1a_1", "Ito_Lab_task1b_4"
    for label in ("one", "Ito_Lab_task1a_5", "Ito_Big_Lab_task1a_1"):
        assert cli("submit", everyone, "--data=eval", f"--label={label}") == 1
    for label, model in zip(labels, ("--model=single", everyone), strict=True):
        assert cli("submit", model, "--data=eval", f"--label={label}", f"--development={data}") == 0
        outputs.claim_file(meta := tmp_path / label / f"{label}.meta.yaml", "submit")
        meta.write_text(meta.read_text().replace("source_code: null", "source_code: mine"))
        assert cli("submit", model, "--data=eval", f"--label={label}") == 1
        rows = rows_of(tmp_path / label / f"{label}.output.csv", "\t")
        assert list(rows[0]) == ["filename", "scene_label", "high", "low", "mid"]
        assert [row["filename"] for row in rows] == ["0.wav", "1.wav"]
    one, every = (yaml.safe_load((tmp_path / x / f"{x}.meta.yaml").read_text()) for x in labels)
    results = one["results"]["development_dataset"]
    own = json.loads((tmp_path / "single/metrics.json").read_text())
    assert results["overall"]["logloss"] == pytest.approx(own["clip"]["log_loss"], abs=1e-3)
    assert set(results["device_wise"]) == {"a", "s1"}
    assert every["results"]["development_dataset"] == {"overall": {}, "class_wise": {}}
    # These are the fields that the official validators of 2020 and 2021 require.
    common = (
        "input_sampling_rate acoustic_features data_augmentation machine_learning_method "
        "ensemble_method_subsystem_count decision_making external_data_usage "
    )
    of_1b = "input_channels audio_embeddings visual_embeddings modality_combination"
    for system, more in ((one["system"], "embeddings"), (every["system"], of_1b)):
        assert set(system) == {"description", "complexity", "external_datasets", "source_code"}
        assert set(system["description"]) == set((common + more).split())
        assert [set(x) for x in system["external_datasets"]] == [
            {"name", "url", "total_audio_length"}
        ] * 2
    assert every["system"]["complexity"]["total_parameters_visual"] == 0


def test_an_entry_names_what_a_system_really_uses():
    texture, waveform = ascjax.recipe("texture"), ascjax.recipe("waveform")
    expected = ["random cropping", "random gain", "spectral recolouring", "Freq-MixStyle"]
    assert [part.component.title for part in texture.augmentations()] == expected
    assert titles(texture.network().views) == ["log-mel energies"]
    assert titles(waveform.network().views) == ["raw waveform"]


@pytest.mark.slow
def test_fine_tuning_with_a_new_class_tests_the_old_ones_too(trained, tones, tmp_path):
    data = write_classes(shutil.copytree(tones, tmp_path / "data"), pitches={"added": 1500})
    metrics = ascjax.train(
        tiny(train__init_from=str(trained), train__epochs=1), data, tmp_path / "run"
    )
    assert set(metrics["by_class"]) == {"added", *PITCHES} and not metrics["untested_classes"]
    old_tests = set(load_scores(trained).clips["filename"])
    assert old_tests < set(load_scores(tmp_path / "run").clips["filename"])


def test_fine_tuning_keeps_the_head_only_for_classes_that_the_donor_knows(trained, tmp_path):
    def started(config, labels):
        learner = learner_of(config, len(labels))
        fresh = programs(learner).start(1).variables
        return fresh["params"], transfer.transplant(learner.network, fresh, labels, donor)["params"]

    donor, old = (
        transfer.load_donor(str(trained), tmp_path),
        load_model(trained).variables["params"],
    )
    fresh, params = started(tiny(), "abcd")
    np.testing.assert_equal(params["spectrogram"], old["spectrogram"])
    np.testing.assert_array_equal(params["dense0"]["kernel"], fresh["dense0"]["kernel"])
    fresh, params = started(tiny(), ["added", "mid", "high", "other"])
    np.testing.assert_equal(params["dense0"], old["dense0"])
    for name in ("kernel", "bias"):
        rows = params["output"][name]
        np.testing.assert_array_equal(rows[..., [1, 2]], old["output"][name][..., [2, 0]])
        np.testing.assert_array_equal(rows[..., ::3], fresh["output"][name][..., ::3])
    with pytest.raises(UserError, match="does not fit"):
        started(tiny("resnext"), "abc")


def test_a_studys_shared_change_must_affect_some_variant(tones, tmp_path):
    with pytest.raises(UserError, match="n_fft would affect no variant"):
        ascjax.run_study("table3", tones, tmp_path, changes={"features.n_fft": 512})


def test_folds_are_made_for_a_plain_folder_and_a_wrong_label_comes_first(tones, tmp_path):
    data = shutil.copytree(tones, tmp_path / "data")
    (data / "low/3.wav").rename(data / "high/planted.wav")
    metrics = ascjax.crossval(tiny(), data, workdir=tmp_path / "out", folds=2)
    assert [fold["clip"]["count"] for fold in metrics["folds"].values()] == [15, 15]
    first, *rest = rows_of(tmp_path / "out/suspects.csv")
    assert (first["filename"], first["suggested"], len(rest)) == ("high/planted.wav", "low", 29)
    assert "high/planted.wav" in (tmp_path / "out/report.html").read_text()
    assert metrics["class_scores"]["low"] == {
        "count": 9,
        "precision": 0.9,
        "recall": 1,
        "f1": 18 / 19,
    }
    low, high = metrics["intervals"]["clip"]["accuracy"]
    assert low == pytest.approx(0.025 ** (1 / 30)) and high == 1
    with pytest.raises(ascjax.UserError, match="either --folds"):
        ascjax.crossval(tiny(), data)


def test_a_recipe_is_a_study_of_its_seeds_or_of_one_setting(tones, tmp_path):
    assert [x.name for x in recipes.study("compact").variants] == ["compact"]
    options = "--vary=train.epochs=1,2", "--seeds=0", f"--data={tones}", f"--workdir={tmp_path}"
    assert cli("study", "--config=fusion", *flags(small("fusion")), *options) == 0
    page = (tmp_path / "report.html").read_text()
    for epochs in (1, 2):
        assert f'href="./train.epochs%3D{epochs}/seed0/report.html"' in page
        history = (tmp_path / f"train.epochs={epochs}/seed0/history.jsonl").read_text()
        assert len(history.splitlines()) == epochs


def test_an_int8_export_is_scored_before_it_is_written(
    trained, tones, tmp_path, monkeypatch, capsys
):
    command = "export", f"--model={trained}", "--int8", f"--data={tones}"
    assert cli(*command, f"--output={tmp_path}/a.onnx") == 0
    said, constants = capsys.readouterr().err, onnx.load(tmp_path / "a.onnx").graph.initializer
    assert "100.0 % of 5 clips" in said and "5 clips are too few" in said
    assert onnx.TensorProto.INT8 in {x.data_type for x in constants}
    zero_points = [onnx.numpy_helper.to_array(x) for x in constants if "zero_point" in x.name]
    assert zero_points and not any(x.any() for x in zero_points)
    audio = np.stack([tone(hz, 0.24) for hz in PITCHES.values()])
    found = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, {"audio": audio})[0]
    assert found.argmax(1).tolist() == [0, 1, 2]
    outputs.claim_file(tmp_path / "a.onnx", "export")
    monkeypatch.setattr(int8, "MOST_REJUDGED", -1)
    assert cli(*command, f"--output={tmp_path}/b.onnx") == 1 and not (tmp_path / "b.onnx").exists()
