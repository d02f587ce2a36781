"""YAMNet as a model that needs no training, under the name `yamnet`."""

from pathlib import Path

import numpy as np
from flax.traverse_util import unflatten_dict

from ascjax import files
from ascjax.config import Audio, Config, Model, Train
from ascjax.data.weights import YAMNET, weights_file
from ascjax.inference.saved import SavedModel, load_model
from ascjax.models import yamnet

NAME = "yamnet"


def config() -> Config:
    audio = Audio(yamnet.SAMPLE_RATE, yamnet.PATCH_SECONDS)
    return Config(NAME, audio=audio, model=Model(NAME), train=Train(multi_label=True)).checked()


def named_model(source: files.PathLike, cache_root: Path) -> SavedModel:
    """A saved model, or YAMNet. The user's own run in a folder named `yamnet` comes first."""
    if source != NAME or any(Path(NAME, x).exists() for x in ("model.json", "config.json")):
        return load_model(source)
    weights, labels = yamnet.read_tflite(weights_file(YAMNET, cache_root))
    variables = unflatten_dict(weights)
    seen = np.zeros(0, np.int64)
    return SavedModel(
        config(), labels, variables, seen, knows_silence=True, hears_brief_sounds=True
    )
