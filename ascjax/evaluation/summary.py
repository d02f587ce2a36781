"""The tables that say what a report is about: the data and the config."""

import re

import pandas as pd

from ascjax.config import Config
from ascjax.datasets.splits import group_ids
from ascjax.evaluation.tables import Table

_ALWAYS_SHOWN = (
    "name seed audio.sample_rate audio.segment_seconds model.architecture train.epochs "
    "train.batch_size train.optimizer train.learning_rate"
).split()


def data_table(clips: pd.DataFrame) -> Table:
    rows = []
    splits = clips["split"] if "split" in clips else pd.Series("scored", clips.index)
    for split, some in sorted(clips.groupby(splits), key=lambda item: -len(item[1])):
        sizes = some["label"].value_counts()
        counts = len(some), group_ids(some).max() + 1, len(sizes), sizes.min(), sizes.max()
        rows.append([str(split), *(f"{count:,}" for count in counts)])
    header = ["Split", "Clips", "Recordings or places", "Labels", "Rarest", "Commonest"]
    return Table("Data", header, rows, "The last two columns count the clips of one label.")


def config_table(config: Config) -> Table:
    defaults = config.defaults()
    rows = [
        [name, ", ".join(map(str, value)) if isinstance(value, tuple) else _unplaced(str(value))]
        for name, value in config.effective().items()
        if name in _ALWAYS_SHOWN or value != defaults[name]
    ]
    return Table("Config", ["Setting", "Value"], rows, "The other settings have their defaults.")


def _unplaced(text: str) -> str:
    """Only the last name of each absolute path, since the rest may say who and where a user is."""
    return re.sub(r"(?:^|(?<=,))(?:~|[A-Za-z]:)?[/\\][^,]*[/\\](?=[^,/\\])", "…/", text)
