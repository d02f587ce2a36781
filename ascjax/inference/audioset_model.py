"""YAMNet as a model that needs no training, under the name `yamnet`."""

from pathlib import Path

from flax.traverse_util import unflatten_dict

from ascjax.config import Audio, Config, Train, sections
from ascjax.downloads.weights import YAMNET, weights_file
from ascjax.inference.model import Model, spec_of
from ascjax.inference.saved import load_model
from ascjax.models import yamnet
from ascjax.system import files

NAME = "yamnet"


def config() -> Config:
    audio = Audio(yamnet.SAMPLE_RATE, yamnet.PATCH_SECONDS)
    return Config(
        NAME, audio=audio, model=sections.Model(NAME), train=Train(multi_label=True)
    ).checked()


def named_model(source: files.PathLike, cache_root: Path) -> Model:
    """A saved model, or YAMNet. The user's own run in a folder named `yamnet` comes first."""
    if source != NAME or any(Path(NAME, x).exists() for x in ("model.json", "config.json")):
        return load_model(source)
    weights, labels = yamnet.read_tflite(weights_file(YAMNET, cache_root))
    spec = spec_of(config(), labels, knows_silence=True, hears_brief_sounds=True)
    return Model(spec, unflatten_dict(weights), config())
