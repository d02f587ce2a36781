import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ascjax
from ascjax import Config, UserError
from ascjax.config import from_dict
from tests.support import tiny


def test_text_overrides_take_their_fields_types():
    config = Config().override(
        {
            "train.learning_rate": ".01",
            "train.epochs": "5",
            "model.widths": "(8, 16)",
            "model.branches": "waveform",
            "features.min_max": "True",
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
        assert from_dict(ascjax.config.asdict(config)) == config


def test_a_mistyped_field_in_a_recipe_is_an_error(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("import ascjax\ndef get_config():\n    ascjax.Config().train.epoch = 1")
    with pytest.raises(UserError, match="epoch"):
        ascjax.recipe(path)


@pytest.mark.parametrize("section", ["", "train"])
def test_an_unknown_key_in_a_config_file_is_an_error(section, tmp_path):
    settings = ascjax.config.asdict(Config())
    settings.get(section, settings)["epoch"] = 3
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="no field '.*epoch'"):
        ascjax.recipe(tmp_path / "config.json")


def test_only_a_runs_config_file_is_read_as_one(trained):
    assert ascjax.recipe(trained / "config.json") == tiny()
    for name in ("metrics.json", "clips.json", "missing.json", "model/model.json"):
        with pytest.raises(ascjax.UserError, match="is not a run's config.json"):
            ascjax.recipe(trained / name)
