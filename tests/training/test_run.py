import csv
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import soundfile

import ascjax
from ascjax import UserError
from ascjax.evaluation.calibration import fit_temperature
from ascjax.inference.saved import load_model
from ascjax.machine import runtime
from ascjax.tasks import SINGLE_LABEL
from ascjax.training import workdir
from tests.support import RATE, TESTS, tiny, tone, write, write_classes


def weights(folder):
    return (folder / "model/weights.safetensors").read_bytes()


def history(folder):
    return [json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()]


def test_a_run_learns_and_leaves_its_files(trained):
    metrics = json.loads((trained / "metrics.json").read_text())
    assert (metrics["clip"]["count"], metrics["segment"]["count"]) == (TESTS, 3 * TESTS)
    assert metrics["clip"]["accuracy"] == 1 and metrics["train_segments_per_second"] > 0
    assert [line["epoch"] for line in history(trained)] == [1, 2, 3, 4, 5, 6]
    (events,) = (trained / "tensorboard").iterdir()
    assert events.read_bytes().count(b"train_loss") == 6


def test_resident_and_streamed_data_train_alike(trained, tones, tmp_path):
    ascjax.train(tiny(train__data_location="device"), tones, tmp_path)
    assert weights(tmp_path) == weights(trained)


def test_a_finished_run_is_kept_and_another_is_refused(trained, tones, tmp_path):
    written = (trained / "model/model.json").stat().st_mtime_ns
    assert ascjax.train(tiny(), tones, trained)["clip"]["count"] == TESTS
    with pytest.raises(UserError, match=r"train\.epochs was 6 and is now 7"):
        ascjax.train(tiny(train__epochs=7), tones, trained)
    edited = shutil.copytree(tones, tmp_path / "edited")
    write(edited / "low/3.wav", tone(310))
    with pytest.raises(UserError, match=r"changed audio: low/3\.wav"):
        ascjax.train(tiny(), edited, trained)
    with workdir.locked(trained), pytest.raises(UserError, match="Another job"):
        ascjax.train(tiny(), tones, trained)
    assert (trained / "model/model.json").stat().st_mtime_ns == written


def test_a_run_with_a_file_missing_is_not_wiped(trained, tones, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "clips.json").unlink()
    with pytest.raises(UserError, match="no clips.json"):
        ascjax.train(tiny(), tones, run)
    assert weights(run) == weights(trained)


def test_someone_elses_folder_is_not_overwritten(tones, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(UserError, match="would be overwritten"):
        ascjax.train(tiny(), tones, tmp_path)


def test_divergence_ends_the_run_and_leaves_the_last_checkpoint(
    trained, tones, tmp_path, monkeypatch
):
    from ascjax.training.loader import Loader

    batches = Loader.batches

    def poisoned(*arguments):
        for steps, batch in batches(*arguments):
            yield steps, batch._replace(targets=batch.targets * np.nan) if 20 in steps else batch

    with monkeypatch.context() as patch, pytest.raises(UserError, match="finite at step 21"):
        patch.setattr(Loader, "batches", poisoned)
        ascjax.train(tiny(train__checkpoint_seconds=0), tones, tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["20"]
    ascjax.train(tiny(), tones, tmp_path, on_epoch=(heard := []).append)
    assert weights(tmp_path) == weights(trained) and heard == history(tmp_path)[2:]


def test_the_range_test_gives_the_same_sweeps_in_any_chunks(tones, tmp_path):
    records = []
    for chunk in (1, 2):
        search = {"range_test__sweeps": 3, "range_test__steps": 8, "range_test__chunk_size": chunk}
        config = tiny("spectrogram", train__learning_rate=None, train__epochs=1, **search)
        ascjax.train(config, tones, tmp_path / str(chunk))
        records.append(json.loads((tmp_path / str(chunk) / "range_test.json").read_text()))
    losses = [np.array([sweep[:6] for sweep in record["losses"]]) for record in records]
    np.testing.assert_allclose(*losses, rtol=1e-3)
    assert len(set(losses[0][:, 0])) == 3
    assert records[0]["peak_rate"] == records[1]["peak_rate"]


def test_validation_picks_the_epoch_and_the_temperature(tones, tmp_path):
    config = tiny(
        train__validation_fraction=0.25, train__calibrate=True, train__save_dtype="float16"
    )
    metrics = ascjax.train(config, tones, tmp_path)
    best = min(history(tmp_path), key=lambda line: line["validation_log_loss"])
    assert metrics["epoch"] == best["epoch"]
    assert metrics["validation"]["segment"]["log_loss"] < best["validation_log_loss"]
    model = load_model(tmp_path)
    kernel = model.variables["params"]["output"]["kernel"]
    np.testing.assert_array_equal(kernel, kernel.astype(np.float16))
    assert len(model.provenance.seen) == 30 - TESTS
    again = ascjax.evaluate(tmp_path, tones)
    assert again["segment"] == pytest.approx(metrics["segment"], abs=1e-5)


def test_the_fitted_temperature_undoes_overconfidence():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(20_000, 4))
    targets = np.eye(4)[(logits + rng.gumbel(size=logits.shape)).argmax(axis=1)]
    assert fit_temperature(3 * logits, targets, SINGLE_LABEL) == pytest.approx(3, rel=0.03)


def test_a_student_follows_its_teacher_and_inherits_what_it_saw(trained, tmp_path):
    swapped = write_classes(tmp_path / "data", seed=1, pitches={"low": 2400, "high": 300})
    config = tiny("spectrogram", train__teacher=str(trained), train__teacher_weight=1.0)
    assert ascjax.train(config, swapped, tmp_path / "run")["clip"]["accuracy"] == 0
    assert set(load_model(trained).provenance.seen) < set(
        load_model(tmp_path / "run").provenance.seen
    )


def test_bad_files_are_all_named_and_skipped_only_on_request(tones, tmp_path):
    data = shutil.copytree(tones, tmp_path / "data")
    (data / "low/empty.wav").touch()
    (data / "mid/voice.m4a").write_text("x")
    with pytest.raises(UserError, match=r"(?s)empty\.wav is empty.*voice\.m4a is not audio"):
        ascjax.train(tiny(), data, tmp_path / "run")
    assert (
        ascjax.train(tiny(), data, tmp_path / "run", skip_bad_files=True)["clip"]["count"] == TESTS
    )


def test_a_copy_of_a_training_clip_is_not_scored(tmp_path):
    write_classes(tmp_path / "data/train", clips=1)
    write_classes(tmp_path / "data/test", clips=2)
    config = tiny(train__batch_size=11)  # odd, and more than the nine segments
    assert ascjax.train(config, tmp_path / "data", tmp_path / "run")["clip"]["count"] == 3


def test_spans_train_and_score_as_the_same_audio_cut_into_files(trained, tones, tmp_path):
    rows = list(csv.DictReader((trained / "split.csv").read_text().splitlines()))
    write(
        tmp_path / "long.wav",
        np.concatenate([soundfile.read(tones / x["filename"])[0] for x in rows]),
    )
    lines = [
        f"long.wav,{0.72 * i:.2f},{0.72 * (i + 1):.2f},{x['label']},{x['split']}"
        for i, x in enumerate(rows)
    ]
    (tmp_path / "spans.csv").write_text("\n".join(["filename,start,end,label,split", *lines]))
    metrics = ascjax.train(tiny(), tmp_path / "spans.csv", tmp_path / "run")
    assert weights(tmp_path / "run") == weights(trained)
    for scored in (metrics, ascjax.evaluate(trained, tmp_path / "spans.csv")):
        assert scored["segment"] == pytest.approx(
            ascjax.evaluate(trained, tones)["segment"], abs=1e-5
        )
    assert (tmp_path / "run/predictions.csv").read_text().startswith("filename,start,end,label,")


def test_padding_is_not_learned_but_a_class_of_silence_is(trained, tones, tmp_path):
    for path in tones.rglob("*.wav"):
        write(
            tmp_path / "data" / path.relative_to(tones), np.pad(soundfile.read(path)[0], (0, 9600))
        )
    metrics = ascjax.train(tiny(), tmp_path / "data", tmp_path / "padded")
    assert weights(tmp_path / "padded") == weights(trained)
    assert metrics["segment"]["count"] == 3 * TESTS
    shutil.rmtree(tmp_path / "data/mid")
    for number in range(10):
        write(tmp_path / f"data/muted/{number}.wav", np.zeros(6000 + number))
    ascjax.train(tiny(), tmp_path / "data", tmp_path / "muted")
    assert ascjax.load(tmp_path / "muted").predict(np.zeros(4000), RATE).label == "muted"


def test_a_manifests_validation_split_calibrates_and_joined_labels_are_refused(tones, tmp_path):
    def listed(label):
        sides = ["validation", "test", *["train"] * 8]
        rows = [f"{x},{label or x.parent.name},{sides[int(x.stem)]}" for x in tones.rglob("*.wav")]
        (tmp_path / "list.csv").write_text("\n".join(["filename,label,split", *rows]))
        return tmp_path / "list.csv"

    with pytest.raises(UserError, match="'a;b'. Set --config.train.multi_label"):
        ascjax.train(tiny(), listed("a;b"), tmp_path / "run")
    with pytest.raises(UserError, match="calibrate needs validation"):
        ascjax.train(tiny(train__calibrate=True), tones, tmp_path / "run")
    ascjax.train(tiny(train__calibrate=True), listed(None), tmp_path / "run")
    assert load_model(tmp_path / "run").spec.temperature < 0.9


def test_a_full_disk_is_one_message_and_the_same_command_resumes(
    trained, tones, tmp_path, monkeypatch
):
    usage = shutil.disk_usage(tmp_path)

    def filling(_):
        return usage._replace(free=0) if (tmp_path / "checkpoints/3").exists() else usage

    with monkeypatch.context() as patch, pytest.raises(UserError, match="is full"):
        patch.setattr(shutil, "disk_usage", filling)
        ascjax.train(tiny(train__checkpoint_seconds=0), tones, tmp_path)
    ascjax.train(tiny(), tones, tmp_path)
    assert weights(tmp_path) == weights(trained)


def test_our_own_recipe_draws_less_from_an_outsized_file(tones, tmp_path):
    data = shutil.copytree(tones, tmp_path / "data")
    write(data / "low/long.wav", tone(300, 600))
    config = tiny(train__cap_outsized=ascjax.recipe("compact").train.cap_outsized, train__epochs=1)
    ascjax.train(config, data, tmp_path / "run")
    assert history(tmp_path / "run")[0]["step"] == (3 * (30 - TESTS) + 5 * 3) // 8


def test_the_split_file_keeps_names_that_programs_need_but_no_formula(tmp_path):
    names = ["-0abc.wav", "=HYPERLINK(1).wav"]
    clips = pd.DataFrame({"filename": names, "label": "a", "split": "train", "fingerprint": 0})
    workdir.claim(tmp_path, tiny(), clips)
    assert pd.read_csv(tmp_path / "split.csv")["filename"].tolist() == [names[0], "'" + names[1]]


def test_a_run_too_large_for_the_memory_is_refused(tones, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "device_memory", lambda: 1e8)
    for changes, name in (
        ({"model__head": (9000, 9000)}, "model.head"),
        ({"train__batch_size": 60_000}, "batch_size"),
    ):
        with pytest.raises(UserError, match=f"Lower .*{name}"):
            ascjax.train(tiny(**changes), tones, tmp_path)


def test_arrays_and_a_data_frame_train_and_score_as_the_files_do(trained, tones, tmp_path):
    frame = pd.read_csv(trained / "split.csv")
    frame["filename"] = [tones / name for name in frame["filename"]]
    audio = [soundfile.read(path, dtype="int16")[0] for path in frame["filename"]]
    arrays = ascjax.from_arrays(audio, frame["label"], RATE, split=frame["split"])
    renamed = frame.rename(columns={"label": "Class"}).set_index("filename")
    expected = json.loads((trained / "metrics.json").read_text())["segment"]
    for name, data in (("arrays", arrays), ("frame", renamed)):
        ascjax.train(tiny(), data, tmp_path / name)
        assert weights(tmp_path / name) == weights(trained)
        assert ascjax.evaluate(trained, data)["segment"] == pytest.approx(expected, abs=1e-5)
    audio[0][5] += 1
    with pytest.raises(UserError, match="changed audio: array 0000000"):
        ascjax.train(tiny(), arrays, tmp_path / "arrays")
    with pytest.raises(UserError, match="30 clips, but label has 2"):
        ascjax.from_arrays(audio, "ab", RATE)
    for one_hot in (np.eye(30), list(np.eye(30)), np.eye(30, dtype=int).tolist()):
        with pytest.raises(UserError, match="zeros and ones"):
            ascjax.from_arrays(audio, one_hot, RATE)


def test_python_calls_leave_the_process_as_it_was(trained, tones):
    code = f"""
import ascjax, jax
from ascjax.machine import memory
config = ascjax.recipe({str(trained / "config.json")!r})
jax.config.update("jax_num_cpu_devices", 3)  # This fails once JAX has started.
ascjax.train(config, {str(tones)!r}, {str(trained)!r})
ascjax.load({str(trained)!r})
assert jax.device_count() == 3 and not memory.keep_freed_memory.cache_info().misses
"""
    environment = {k: x for k, x in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
