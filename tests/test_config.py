import json
import pickle
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ascjax
from ascjax import Config, UserError
from ascjax.config.stored import from_stored, to_stored
from tests.support import tiny


def test_text_overrides_take_their_fields_types():
    config = Config().override(
        {
            "train.learning_rate": ".01",
            "train.epochs": "5",
            "model.widths": "(8, 16)",
            "model.branches": "waveform",
            "features.min_max": "True",
            "augment.impulse_response_dir": "responses",
            "augment.impulse_response_device": "None",
            "name": "007",
        }
    )
    assert (config.train.learning_rate, config.train.epochs, config.name) == (0.01, 5, "007")
    assert (config.model.widths, config.model.branches) == ((8, 16), ("waveform",))
    assert config.features.min_max is True
    assert config.augment.impulse_response_device is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.epoch": 5}, "Did you mean 'train.epochs'"),
        ({"train.epochs": "many"}, "config.train.epochs"),
        ({"train.learning_rate": "nan"}, "config.train.learning_rate"),
        ({"train.learning_rate": "inf"}, "config.train.learning_rate"),
        ({"train.batch_size": 1_000_000}, "config.train.batch_size"),
        ({"model.widths": "100000,100000"}, "config.model.widths"),
        ({"train.optimizer": "adam"}, "set train.learning_rate"),
        ({"features.kinds": "cqt", "features.n_bins": 150}, "at most 141 bins"),
        ({"audio.segment_seconds": 0.02}, "need 1296 samples"),
    ],
)
def test_bad_settings_are_named(changes, message):
    with pytest.raises(UserError, match=message):
        Config().override(changes)


@given(st.sampled_from(sorted(Config().flat())), st.text("0123456789.,-e()Nonetrua", max_size=6))
def test_any_text_gives_a_config_or_a_message(name, text):
    try:
        config = Config().override({name: text})
    except UserError as error:
        assert re.search(r"[a-z]\.[a-z]|config|n_fft|bins|Lower|lower", str(error))
    else:
        assert from_stored(json.loads(json.dumps(to_stored(config))), "") == config


def test_a_mistyped_field_in_a_recipe_is_an_error(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("import ascjax\ndef get_config():\n    ascjax.Config().train.epoch = 1")
    with pytest.raises(UserError, match="epoch"):
        ascjax.recipe(path)


@pytest.mark.parametrize("section", ["", "train", "model", "augment"])
def test_an_unknown_key_in_a_config_file_is_an_error(section, tmp_path):
    settings = to_stored(Config())
    settings.get(section, settings)["epoch"] = 3
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="no field '.*epoch'"):
        ascjax.recipe(tmp_path / "config.json")


def test_only_a_runs_config_file_is_read_as_one(trained):
    assert ascjax.recipe(trained / "config.json") == tiny()
    for name in ("metrics.json", "clips.json", "missing.json", "model/model.json"):
        with pytest.raises(ascjax.UserError, match="is not a run's config.json"):
            ascjax.recipe(trained / name)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("compact", {"model.first_layer": "gabor"}, "the panel network has no such setting"),
        ("spectrogram", {"model.first_layer": "gabor"}, "model.branches has no waveform"),
        ("waveform", {"features.n_fft": 512}, "reads only views.waveform"),
        ("compact", {"augment.shift_seconds": 0.1}, "reads only views.spectrogram"),
        ("fusion", {"features.cqt_fmin": 30}, "features.kinds has no cqt"),
        ("fusion", {"augment.pitch_semitones": 2}, "augment.pitch_shift is 0"),
        ("fusion", {"augment.impulse_response": 1}, "impulse_response_dir is None"),
        ("compact", {"range_test.sweeps": 2}, "train.learning_rate is set"),
        ("compact", {"augment.mixup": 0.3}, "only the audio can be augmented"),
        ("compact", {"train.fine_tune": True}, "no trunk is frozen"),
        ("fusion", {"train.copies": 1}, "no frozen features"),
        ("fusion", {"train.teacher_weight": 1}, "there is no train.teacher"),
    ],
)
def test_a_change_that_the_run_would_ignore_is_an_error(name, changes, reason):
    with pytest.raises(UserError, match=f"no effect, because .*{reason}"):
        ascjax.recipe(name).override(changes)


def test_turning_off_what_a_run_lacks_is_allowed_and_assignments_are_checked_too():
    config = ascjax.recipe("compact")
    assert config.override({"augment.shift_seconds": 0}) == config
    config.model.first_layer = "gabor"
    with pytest.raises(UserError, match="no effect"):
        config.checked()


def test_another_network_starts_from_its_own_defaults_in_any_order_of_assignment():
    config = ascjax.recipe("compact")
    config.model.dropout = 0.2
    config.model.architecture = "resnext"
    model = pickle.loads(pickle.dumps(config)).checked().model
    assert (model.widths, model.dropout) == ((128, 256, 512, 1024), 0.2)
    assert "features.transient_bins" not in config.flat()


def test_the_defaults_are_the_fusion_recipe():
    assert Config(name="fusion").checked() == ascjax.recipe("fusion")
