"""Nothing but a class's sound may lift its score, and copies stay on one side of a split."""

import csv
import json
import re
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st

import ascjax
from ascjax import UserError, recipes
from ascjax.audio.clips import Clip
from ascjax.datasets import splits
from ascjax.datasets.audit import audit
from ascjax.datasets.layouts import load_dataset
from ascjax.datasets.provenance import Provenance
from ascjax.evaluation.paired import paired_difference
from ascjax.export.writing import export
from ascjax.inference.classifier import Classifier
from ascjax.settings import Audio
from ascjax.store import copies, store
from ascjax.training import folds
from ascjax.training.examples import training_examples, training_order
from ascjax.training.prepare import prepare
from tests.evaluation.test_evaluation import scores_of
from tests.support import RATE, random_model, scene, tiny, tone, write

WIDE = {"audio__sample_rate": 16_000, "train__min_steps": 100}


def prepared(config, data, cache):
    return prepare(load_dataset(data), config, None, Provenance(), cache, False)


def test_a_class_cannot_be_learned_from_its_files_rate(tmp_path, capsys):
    for number in range(80):
        rate = (RATE, 16_000)[number % 2]
        sound = soxr.resample(scene(number, 0.72, 16_000), 16_000, rate)
        write(tmp_path / f"data/{'ab'[number % 2]}/clip{number}x.wav", sound, rate)
    config = tiny("compact", **WIDE)
    cheating = config.override({"audio.max_frequency": None})
    assert ascjax.train(cheating, tmp_path / "data", tmp_path / "all")["clip"]["accuracy"] > 0.9
    metrics = ascjax.train(config, tmp_path / "data", tmp_path / "run")
    assert metrics["clip"]["accuracy"] < 0.8 and "8,000 Hz" in metrics["giveaways"][0]
    assert "rates would give a class away" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("suffix", "channels", "text"), [("mp3", 1, "are mp3"), ("wav", 2, "have 2 channel")]
)
def test_check_names_a_codec_or_channels_that_mark_a_class(tmp_path, suffix, channels, text):
    for number in range(6):
        write(tmp_path / f"a/{number}x.wav", scene(number))
        write(tmp_path / f"b/{number}x.{suffix}", np.tile(scene(9 + number)[:, None], channels))
    warnings = audit(load_dataset(tmp_path))["warnings"]
    assert any(text in line for line in warnings["formats that may give a class away"])


@pytest.mark.parametrize(("usual", "stray", "cutoff"), [(RATE, 16_000, 3600), (16_000, RATE, None)])
def test_two_stray_files_do_not_decide_the_band(usual, stray, cutoff, tmp_path):
    rates, labels = [usual] * 60 + [stray] * 2, ["a", "b"] * 30 + ["a;b"] * 2
    paths = [write(tmp_path / f"{n}x.wav", scene(n, 0.3, x), x) for n, x in enumerate(rates)]
    data = pd.DataFrame({"filename": paths, "label": labels})
    config = tiny("compact", train__multi_label=True, **WIDE)
    assert prepared(config, data, tmp_path).audio.cutoff == cutoff


def test_a_model_of_narrow_audio_hears_wide_audio_in_its_own_band(tones, tmp_path):
    ascjax.train(tiny("compact", **WIDE), tones, tmp_path)
    model, wide = ascjax.load(tmp_path), tone(930, rate=16_000, noise=0.014)
    result = model.predict(wide + tone(6000, rate=16_000, noise=0), 16_000)
    assert result.label == "mid"
    narrow = model.predict(soxr.resample(wide, 16_000, RATE), RATE)
    np.testing.assert_allclose(result.probabilities, narrow.probabilities, atol=0.02)


@pytest.mark.parametrize("suffix", ["onnx", "stablehlo"])
def test_an_export_cuts_the_band_too_and_has_its_metadata_beside_it(suffix, tmp_path):
    model = Classifier([random_model(tiny("texture", audio__max_frequency=2000))])
    export(model, path := tmp_path / f"model.{suffix}")
    if suffix == "onnx":
        about = json.loads(path.with_suffix(".onnx.json").read_text())
        assert (about["labels"], about["sample_rate"]) == (list(model.labels), RATE)
        audio = tone(3000, 0.24)[None]
        ours = onnxruntime.InferenceSession(path).run(None, {"audio": audio})[0]
        np.testing.assert_allclose(ours[0], model.predict(audio[0], RATE).probabilities, atol=0.01)


def test_sound_above_what_a_model_hears_is_refused_with_a_setting_that_works(tmp_path):
    seconds, rng = np.arange(24_000) / 32_000, np.random.default_rng(0)
    for hz in (9000, 13_000):
        for number in range(8):
            pulses = np.sin(np.pi * (10 * seconds + rng.random())) ** 40
            call = 0.2 * pulses * np.sin(2 * np.pi * hz * seconds) + rng.normal(0, 0.003, 24_000)
            write(tmp_path / f"data/{hz}Hz/night{number}x.wav", call, 32_000)
    config = tiny("compact", features__n_bins=32)
    with pytest.raises(UserError, match="lies above 4,000 Hz") as error:
        ascjax.train(config, tmp_path / "data", tmp_path / "run")
    changes = dict(re.findall(r"--config\.(\S+)=(\d+)", str(error.value)))
    assert changes["audio.sample_rate"] == "32000" and "features.n_fft" in changes
    assert prepared(config.override(changes), tmp_path / "data", tmp_path).audio.cutoff is None


CHANGES = {
    "mp3": lambda path, x: write(path.with_suffix(".mp3"), x, 32_000),
    "ogg": lambda path, x: write(path.with_suffix(".ogg"), x, 32_000),
    "quieter at 16 kHz": lambda path, x: write(path, soxr.resample(x, 32_000, 16_000) / 9, 16_000),
    "trimmed": lambda path, x: write(path, x[11_111:-5000], 32_000),
}


@pytest.mark.parametrize("change", CHANGES)
def test_copies_are_found_by_their_sound(change, tmp_path):
    sounds = [scene(seed, 6, 32_000) for seed in range(8)]
    paths = [write(tmp_path / f"{n}.wav", x, 32_000) for n, x in enumerate(sounds)]
    paths += [CHANGES[change](tmp_path / f"other{n}.wav", x) for n, x in enumerate(sounds)]
    found = store.open_store([Clip(str(x)) for x in paths], tmp_path, Audio(32_000), tmp_path)
    assert copies.copy_pairs(found.sketches).tolist() == [[n, n + 8] for n in range(8)]


def test_real_scenes_are_no_copies_of_each_other_but_are_of_their_mp3s(real_data, tmp_path):
    paths = sorted(real_data.glob("tut2017/audio/*"))[:40]
    paths += [write(tmp_path / f"{x.stem}.mp3", *soundfile.read(x)) for x in paths[:10]]
    found = store.open_store([Clip(str(x)) for x in paths], tmp_path, Audio(32_000), tmp_path)
    assert copies.copy_pairs(found.sketches).tolist() == [[n, n + 40] for n in range(10)]


@given(st.integers(0, 999), st.integers(0, 24))
def test_codes_that_differ_in_few_bits_are_paired_among_many(seed, flips):
    rng = np.random.default_rng(seed)
    bits = rng.random((500, 256)) < 0.5
    bits[-1] = bits[0] ^ (rng.permutation(256) < flips)
    sketches = copies.Sketches(np.packbits(bits, axis=1), np.arange(500))
    assert copies.copy_pairs(sketches).tolist() == [[0, 499]]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twins")
    for number in range(16):
        sound = scene(number, 1.5) + 0.1 * tone((300, 2400)[number % 2], 1.5)
        write(folder / f"{'ab'[number % 2]}/take{number}x.wav", sound)
        write(folder / f"{'ab'[number % 2]}/shared{number}y.mp3", sound)
    return folder


def numbers_of(clips):
    return set(clips["filename"].str.extract(r"(\d+)")[0])


def test_twins_stay_together_and_a_model_knows_a_twin_of_its_clips(twins, tmp_path):
    config = tiny("compact", audio__segment_seconds=0.5)
    data = prepared(config, twins, tmp_path)
    assert len(data.clips) == 32
    assert numbers_of(data.part("train")).isdisjoint(numbers_of(data.part("test")))
    originals = shutil.copytree(twins, tmp_path / "wav", ignore=shutil.ignore_patterns("*.mp3"))
    tested = ascjax.train(config, originals, tmp_path / "run")["clip"]["count"]
    assert ascjax.evaluate(tmp_path / "run", twins)["clip"]["count"] == 2 * tested


def test_crossval_lists_duplicated_clips_among_its_suspects(tones, tmp_path):
    data = shutil.copytree(tones, tmp_path / "data")
    shutil.copy(data / "low/3.wav", data / "high/twin.wav")
    ascjax.crossval(tiny(), data, workdir=tmp_path / "out", folds=2)
    rows = list(csv.DictReader((tmp_path / "out/suspects.csv").read_text().splitlines()))
    assert len(rows) == 31
    assert (rows[0]["filename"], rows[0]["copy_of"]) == ("high/twin.wav", "low/3.wav")


def test_pieces_that_birdnet_cut_stay_together(tmp_path):
    for take, piece in np.ndindex(12, 5):
        name = f"0.{500 + 37 * piece + take}_{5 * take + piece}_walk{take}x"
        path = tmp_path / f"{'ab'[take % 2]}/{name}_{3 * piece}.0s_{3 * piece + 3}.0s.wav"
        path.parent.mkdir(exist_ok=True)
        path.touch()
    clips = splits.complete_split(splits.given_split(load_dataset(tmp_path), None), 0)
    sides = clips["split"].groupby(clips["filename"].str.extract(r"walk(\d+)")[0])
    assert sides.nunique().max() == 1 and (clips["split"] == "test").any()


@pytest.mark.parametrize("name", ["compact", "pretrained", "texture"])
def test_our_own_recipes_draw_a_small_class_as_often_as_the_others(name, tmp_path):
    labels = ["a"] * 32 + ["b"] * 32 + ["c"] * 2
    clips = [scene(n, 0.48, 16_000) for n in range(66)]
    data = ascjax.from_arrays(clips, labels, 16_000)
    config = tiny(name)
    examples = training_examples(prepared(config, data, tmp_path), config, None)
    order = training_order(config, examples)
    drawn = examples.labels[np.concatenate([order[step] for step in range(300)]), 0]
    assert np.bincount(drawn) / len(drawn) == pytest.approx([1 / 3] * 3, abs=0.04)


@pytest.mark.parametrize(("classes", "windows"), [(40, 5000), (600, 20)])
def test_the_blend_samples_every_class(classes, windows):
    clips = np.arange(classes).repeat(windows)
    chosen = folds.sampled(clips[:, None], clips, classes)
    assert len(set(clips[chosen])) == classes and chosen.mean() < 0.5


def test_a_studys_interval_covers_its_seeds():
    def width(shares):
        first = [scores_of([False] * 200)] * len(shares)
        second = [scores_of(list(np.arange(200) < 200 * share)) for share in shares]
        return np.ptp(paired_difference(first, second)["clip"]["accuracy"]["interval"])

    # Student's t for three seeds is 4.3, and their standard error here is 0.3 / √3.
    assert width([0.5, 0.5, 0.5]) < 0.15
    assert width([0.2, 0.5, 0.8]) == pytest.approx(2 * 4.303 * 0.3 / 3**0.5, abs=0.02)


def test_table_2_augments_every_example():
    chances = {"time_mask", "pitch_shift", "time_stretch", "noise"}
    changes = [x.changes for x in recipes.study("table2").variants]
    found = {k: x for each in changes for k, x in each.items() if k[8:] in chances}
    assert found == {f"augment.{name}": 1 for name in chances}
