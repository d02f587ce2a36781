import json
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest

import ascjax
from ascjax import UserError, recipes
from ascjax.audio import clips
from ascjax.evaluation.scores import load_scores
from ascjax.export.writing import export
from ascjax.inference import engine
from ascjax.inference.classifier import Classifier
from ascjax.inference.saved import load_model, save_model
from ascjax.inference.timeline import Timeline
from ascjax.machine import runtime
from ascjax.machine.program_cache import drop_damaged_programs, remembered
from ascjax.system import outputs
from ascjax.tasks import MULTI_LABEL
from tests.support import RATE, random_model, tiny, tone, write, write_classes

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_prediction_sees_what_training_saw(trained):
    scores, model = load_scores(trained), ascjax.load(trained / "model")
    ours = [model.predict(path).probabilities for path in scores.clips["path"]]
    np.testing.assert_allclose(ours, scores.clip_probabilities, atol=1e-6)


def test_arrays_of_any_layout_and_type_match_the_file(trained, tmp_path):
    model, whole = ascjax.load(trained), (tone(900) * 32_768).astype(np.int16)
    expected = model.predict(write(tmp_path / "a.flac", whole))
    assert expected.label == "mid" and expected.embedding.shape == (16,)
    pair = np.stack([whole, whole]) / 32_768
    for audio in (whole, pair, pair.T, jax.numpy.asarray(pair[0])):
        np.testing.assert_array_equal(
            model.predict(audio, RATE).probabilities, expected.probabilities
        )
    with pytest.raises(UserError, match="needs its sample rate"):
        model.predict(whole)
    with pytest.raises(UserError, match="NaN"):
        model.predict(np.full(9, np.nan), RATE)


def test_a_timeline_follows_the_scene_with_no_new_compilation(trained):
    model = ascjax.load(trained)
    model.predict(tone(300, 9), RATE)
    model.predict(tone(300, 0.01), RATE)
    compiled = engine._call._cache_size()
    audio = np.concatenate([tone(300, 1.2), tone(2400, 1.2)])
    timeline = model.predict(audio, RATE, overlap=0.5).timeline
    np.testing.assert_allclose(timeline.spans[[0, 1, -1]], [[0, 0.24], [0.12, 0.36], [2.16, 2.4]])
    labels = [model.labels[i] for i in timeline.probabilities.argmax(axis=1)]
    assert labels[:9] == ["low"] * 9 and labels[10:] == ["high"] * 9
    assert engine._call._cache_size() == compiled


def test_smoothing_averages_neighbours():
    spans = np.array([[0.0, 1], [1, 2], [2, 3], [3, 4]])
    for silent, expected in (([0, 0, 0, 0], [3, 2, 2, 0]), ([0, 1, 0, 0], [0, 6, 0, 0])):
        timeline = Timeline(
            spans, np.array([[0.0], [6], [0], [0]]), np.array(silent, bool), np.zeros(4)
        )
        np.testing.assert_allclose(timeline.smoothed(2).probabilities[:, 0], expected)


def test_digital_silence_has_no_vote_and_gets_no_label(trained):
    model, sound = ascjax.load([trained, trained], always_answer=True), tone(900, 0.72, 16_000)
    clean, padded, silent = model.predict_many(
        [sound, np.pad(sound, (0, 80_000)), 0 * sound], 16_000
    )
    np.testing.assert_allclose(padded.probabilities, clean.probabilities, atol=1e-4)
    np.testing.assert_allclose(padded.embedding, clean.embedding, atol=1e-2)
    answers = [(x.label, x.reason) for x in padded.windows()]
    assert (padded.label, padded.reason) == answers[2] == ("mid", None)
    assert (silent.label, silent.reason) == answers[3] == (None, "silent")
    assert silent.probabilities.sum() == pytest.approx(1)


def test_several_clips_are_not_taken_for_channels(trained, tones):
    model, clips = ascjax.load(trained), [tone(300), tone(2400)] * 14
    for batch in (clips[:2], np.stack(clips), np.stack(clips)[..., None], [tones / "low/1.wav"]):
        with pytest.raises(UserError, match="predict_many"):
            model.predict(batch, RATE)
    assert [x.label for x in model.predict_many(np.stack(clips), RATE)] == ["low", "high"] * 14
    assert [x.label for x in model.predict_many([tones / "mid/1.wav"])] == ["mid"]
    assert model.predict(np.tile(clips[0][:, None], 28), RATE).label == "low"


def test_a_multi_label_answer_is_every_class_over_the_threshold_or_none():
    assert MULTI_LABEL.label(np.array([0.6, 0.12, 0.9]), "abc") == "c;a"
    assert MULTI_LABEL.label(np.array([0.1, 0.12, 0.0]), "abc") == ""


def test_an_ensemble_matches_labels_by_name_across_rates(trained):
    config = tiny("texture", audio__sample_rate=16_000, audio__segment_seconds=0.5)
    members = load_model(trained), random_model(config, ("mid", "high", "low"))
    first, second = (Classifier([m]).predict(tone(900), RATE).probabilities for m in members)
    both = Classifier(members).predict(tone(900), RATE).probabilities
    np.testing.assert_allclose(both, (first + second[[1, 2, 0]]) / 2)
    with pytest.raises(UserError, match="only some have 'bus', 'low'"):
        Classifier([members[0], random_model(config, ("mid", "high", "bus"))])


def test_the_branches_latents_sum_to_the_whole(trained):
    views = (None, "waveform", "spectrogram")
    whole, *parts = (
        ascjax.load(trained, without=x).predict(tone(900), RATE).embedding for x in views
    )
    np.testing.assert_allclose(parts[0] + parts[1], whole, atol=1e-5)
    assert all(np.abs(part).max() > 0.1 for part in parts)


@pytest.mark.parametrize(
    ("config", "suffix"),
    [
        (tiny(model__widths=(4, 4)), "onnx"),
        (tiny(model__first_layer="gabor", model__fusion="mfb", features__min_max=True), "onnx"),
        (tiny("resnext", train__multi_label=True, features__cqt_fmin=10.0), "onnx"),
        (tiny("texture", features__n_fft=100), "onnx"),
        (tiny(model__widths=(4, 4)), "stablehlo"),
        (tiny("resnext"), "stablehlo"),
        (tiny("texture"), "stablehlo"),
    ],
)
def test_exports_take_any_batch_and_carry_their_labels(config, suffix, tmp_path):
    model, path = Classifier([random_model(config)]), tmp_path / f"model.{suffix}"
    export(model, path)
    outputs.claim_file(path, "export")  # It knows its own output again.
    audio = np.stack([tone(hz, 0.24) for hz in (200, 500, 900, 1500, 3000)])
    if suffix == "onnx":
        session = onnxruntime.InferenceSession(path)
        result = session.run(None, {"audio": audio})[0]
        metadata = session.get_modelmeta().custom_metadata_map
    else:
        exported = jax.export.deserialize(path.read_bytes())
        result, metadata = exported.call(audio), json.loads(exported.fun_name)
    expected = [model.predict(x, RATE).probabilities for x in audio]
    np.testing.assert_allclose(result, expected, atol=1e-4)
    assert json.loads(metadata["labels"]) == ["high", "low", "mid"]


def test_a_damaged_or_newer_model_gets_a_message(trained, tmp_path):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    (folder / "weights.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match="damaged"):
        ascjax.load(folder)
    (folder / "model.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="Upgrade ascjax"):
        ascjax.load(folder)


@pytest.mark.parametrize("has_checksum", [True, False])
@pytest.mark.parametrize("damage", [b"\0", b"\xff", "label"])
def test_damage_that_leaves_a_model_readable_is_found(damage, has_checksum, tmp_path):
    save_model(random_model(tiny(model__head=(256,))), folder := tmp_path / "model")
    description = json.loads((folder / "model.json").read_text())
    if not has_checksum:
        del description["checksum"]
        description["format_version"] = 1
    (folder / "model.json").write_text(json.dumps(description, indent=1), newline="\r\n")
    assert len(load_model(folder).spec.labels) == 3
    if damage == "label":
        (folder / "model.json").write_text(json.dumps(description | {"labels": ["high", "low"]}))
    else:
        with (folder / "weights.safetensors").open("r+b") as file:
            file.seek(-16_000, 2)
            file.write(4096 * damage)
    with pytest.raises(UserError, match="damaged"):
        load_model(folder)


def test_a_compiled_program_that_is_cut_short_is_dropped(trained, cache, tmp_path):
    whole = max((cache / "compiled-programs").glob("*-cache"), key=lambda x: x.stat().st_size)
    for name in ("whole-cache", "cut-cache"):
        shutil.copyfile(whole, tmp_path / name)
    drop_damaged_programs(tmp_path)
    (tmp_path / "cut-cache").write_bytes(whole.read_bytes()[:500])
    drop_damaged_programs(tmp_path)
    assert [path.name for path in tmp_path.glob("*-cache")] == ["whole-cache"]


def test_an_engine_frees_its_weights_without_the_garbage_collector(trained):
    (own := load_model(trained).engine()).compile()
    reference = weakref.ref(own)
    del own
    assert reference() is None


def test_a_users_recipe_can_leave_a_file_open(tmp_path):
    log, lines = tmp_path / "log.txt", ["import ascjax", "log = open('log.txt', 'w')"]
    lines += ["def get_config():", "    log.write('read')", "    return ascjax.recipe('none')"]
    (tmp_path / "mine.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "ascjax.main", "describe", "--config=mine.py"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 1
    assert log.read_text() == "read"


def test_a_program_is_traced_once_for_its_key_unless_its_file_is_damaged(cache):
    x, traces = np.arange(3, dtype=np.float32), []

    def answer(key, factor):
        def traced():
            traces.append(key)
            return [(lambda x: factor * x, x)]

        (function,) = remembered(key, 1, traced)
        return function(x).tolist()

    assert answer("twice", 2) == answer("twice", 2) == [0, 2, 4]
    assert answer("thrice", 3) == [0, 3, 6]
    for path in (cache / "compiled-programs").glob("traced*"):
        if len(content := path.read_bytes()) < 1000:  # The other tests' programs are larger.
            path.write_bytes(content[:50])
    assert answer("twice", 2) == [0, 2, 4]
    assert traces == ["twice", "thrice", "twice"]


@pytest.mark.parametrize("name", ["fusion", "resnext", "compact", "texture", "gabor", "gabor-late"])
def test_models_of_format_1_give_the_answers_they_gave(name):
    expected = json.loads((FIXTURES / "format1/expected.json").read_text())[name]
    result = ascjax.load(FIXTURES / "format1" / name).predict(tone(600), RATE)
    np.testing.assert_allclose(result.probabilities, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("folder", "name"), [("unfinished", "fusion"), ("unfinished-texture", "texture")]
)
def test_a_checkpoint_of_format_1_resumes_to_its_model(folder, name, tmp_path):
    run = shutil.copytree(FIXTURES / "format1" / folder, tmp_path / "run")
    split = (run / "split.csv").read_text()
    config = ascjax.recipe(run / "config.json").override({"train.cap_outsized": True})
    metrics = ascjax.train(config, write_classes(tmp_path / "tones"), run)
    assert metrics["clip"]["count"] == split.count(",test") == 6
    assert not load_model(run).config.train.skip_silence
    expected = json.loads((FIXTURES / "format1/expected.json").read_text())[name]
    np.testing.assert_allclose(
        ascjax.load(run).predict(tone(600), RATE).probabilities, expected, atol=0.02
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnext-late", "compact-late", "gabor-late"])
def test_a_late_checkpoint_of_format_1_resumes_to_its_model(name, tones, tmp_path):
    run = shutil.copytree(FIXTURES / f"format1/unfinished-{name}", tmp_path / "run")
    ascjax.train(run / "config.json", tones, run)
    expected = json.loads((FIXTURES / "format1/expected.json").read_text())[name]
    ours = ascjax.load(run).predict(tone(600), RATE).probabilities
    np.testing.assert_allclose(ours, expected, atol=0.02)


def test_the_four_block_network_cannot_be_chosen_for_a_new_run(tones, tmp_path):
    with pytest.raises(UserError, match="retired.*architecture=texture"):
        ascjax.train(FIXTURES / "format1/unfinished-compact-late/config.json", tones, tmp_path)


def test_files_share_full_batches_and_each_is_decoded_once_for_all_members(
    trained, tones, monkeypatch
):
    other = random_model(tiny(audio__sample_rate=16_000, audio__segment_seconds=0.1))
    paths, opened, batches = sorted(tones.rglob("*.wav")), [], []
    from_file, job = clips.from_file, engine.Engine.job
    monkeypatch.setattr(clips, "from_file", lambda path: opened.append(path) or from_file(path))

    def counted(self, parts, size):
        batches.append((self, size, sum(len(rows[0]) for rows in parts)))
        return job(self, parts, size)

    monkeypatch.setattr(engine.Engine, "job", counted)
    monkeypatch.setattr(runtime, "inference_batches", lambda *_: (16, 16))
    model = Classifier([load_model(trained), other])
    results = model.predict_many([*paths, paths[-1]])
    assert sorted(opened) == list(map(str, paths))
    assert [real for owner, _, real in batches if owner is model._engines[0]] == [16] * 5 + [10]
    for index in (0, 17, 30):
        alone = model.predict(paths[min(index, 29)])
        np.testing.assert_allclose(
            results[index].timeline.probabilities, alone.timeline.probabilities, atol=1e-6
        )
        np.testing.assert_allclose(results[index].embedding, alone.embedding, atol=1e-4)
    opened.clear()
    ascjax.evaluate(model, tones)
    assert sorted(opened) == list(map(str, paths))


def test_a_failure_on_a_decoding_thread_reaches_the_caller(trained):
    class Broken:
        def __array__(self, *_, **__):
            raise ZeroDivisionError

    model = ascjax.load(trained)
    with pytest.raises(ZeroDivisionError):
        model.predict_many([tone(300), Broken(), *[tone(300)] * 99], RATE)
    with pytest.raises(UserError, match="Clip 1 has NaN"):
        model.predict_many([tone(300), np.full(9, np.nan), *[tone(300)] * 99], RATE)
    assert len(model.predict_many([tone(300)] * 3, RATE)) == 3 and model.predict_many([]) == []


def test_a_run_of_format_1_resumes_without_a_setting_that_it_ignored(tones, tmp_path):
    run = shutil.copytree(FIXTURES / "format1/unfinished", tmp_path / "run")
    config, stored = ascjax.recipe(run / "config.json"), (run / "config.json").read_text()
    ignored = stored.replace('"pitch_semitones": 4.0', '"pitch_semitones": 2.0')
    assert ignored != stored
    (run / "config.json").write_text(ignored)
    assert ascjax.train(config, tones, run)["epoch"] == 2


@pytest.mark.parametrize("name", ["fusion", "resnext", "texture", "attention"])
def test_format_2_gives_the_answers_it_gave_and_resumes(name, tones, tmp_path, own_registry):
    folder = FIXTURES / "format2"
    recipes.load_plugin(folder / "attention.py")
    run = shutil.copytree(folder / f"unfinished-{name}", tmp_path / "run")
    ascjax.train(run / "config.json", tones, run)
    expected = json.loads((folder / "expected.json").read_text())[name]
    for model, tolerance in ((folder / name, 1e-4), (run, 0.02)):
        ours = ascjax.load(model).predict(tone(600), RATE).probabilities
        np.testing.assert_allclose(ours, expected, atol=tolerance)


@pytest.mark.parametrize(
    "name",
    [f"{x.parts[-3]}/{x.parts[-2]}" for x in sorted(FIXTURES.glob("format[34]/*/model.json"))],
)
def test_later_formats_give_the_answers_they_gave(name, own_registry):
    recipes.load_plugin(FIXTURES / "format2/attention.py")
    folder = FIXTURES / name
    expected = json.loads((folder.parent / "expected.json").read_text())[folder.name]
    result = ascjax.load(folder).predict(tone(600), RATE)
    np.testing.assert_allclose(result.probabilities, expected["probabilities"], atol=2e-3)
    assert result.unfamiliarity == pytest.approx(expected["unfamiliarity"], rel=0.02)
    if "two_tones" in expected:
        model = ascjax.load(folder, always_answer=True)
        result = model.predict(np.r_[tone(300, 2.4), tone(2400, 0.48)], RATE)
        assert result.label == expected["two_tones"]["label"]
        np.testing.assert_allclose(
            result.probabilities, expected["two_tones"]["probabilities"], atol=2e-3
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["compact", "fusion", "pretrained"])
def test_a_run_of_format_3_resumes(name, tones, tmp_path):
    run = shutil.copytree(FIXTURES / f"format3/unfinished-{name}", tmp_path / "run")
    changes = {"train__epochs": 2} | ({} if name == "fusion" else {"model__width": 4})
    with pytest.raises(UserError, match="max_frequency was None and is now 1000"):
        ascjax.train(tiny(name, audio__max_frequency=1000, **changes), tones, run)
    ascjax.train(tiny(name, **changes), tones, run)  # It takes today's recipe, as a user would.
    answers = json.loads((FIXTURES / "format3/expected.json").read_text())
    expected = answers.get(f"unfinished-{name}", answers[name])
    ours = ascjax.load(run).predict(tone(600), RATE).probabilities
    np.testing.assert_allclose(ours, expected["probabilities"], atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", [x.name for x in sorted(FIXTURES.glob("format4/unfinished-*"))])
def test_a_run_of_format_4_resumes(name, tones, tmp_path, own_registry, capsys):
    recipes.load_plugin(FIXTURES / "format2/attention.py")
    run = shutil.copytree(FIXTURES / "format4" / name, tmp_path / "run")
    ascjax.train(run / "config.json", tones, run)
    assert "Resuming" in capsys.readouterr().err
    answers = json.loads((FIXTURES / "format4/expected.json").read_text())
    expected = answers[name.removeprefix("unfinished-")]["probabilities"]
    ours = ascjax.load(run).predict(tone(600), RATE).probabilities
    np.testing.assert_allclose(ours, expected, atol=0.02)
