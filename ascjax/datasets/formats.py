"""What files' formats could tell a model: a class that has its own rate, codec or channels."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ascjax.audio import decoding
from ascjax.datasets.splits import evenly_spaced
from ascjax.tasks import MULTI_LABEL

_MOST_HEADERS, _LEAST_PER_CLASS, _MOST_PER_CLASS = 1000, 4, 40
# A format marks a class if that has this much more of it than the others, and not by chance.
_LEAST_GAP, _WHOLE_GAP, _CHANCE = 0.25, 0.9, 0.01
_WORDS = {"sample_rate": "are at {:,} Hz", "codec": "are {}", "channels": "have {} channel(s)"}


class Giveaway(NamedTuple):
    """The share of a class's files that have `value`, and that of the other classes' files."""

    column: str
    value: int | str
    label: str
    share: float
    others: float

    def __str__(self) -> str:
        return (
            f"{self.share:.0%} of the files of {self.label!r} "
            f"{_WORDS[self.column].format(self.value)}, against {self.others:.0%} of the others"
        )


def sampled_formats(clips: pd.DataFrame) -> pd.DataFrame:
    """Some readable files of each class, with the fields of their headers as more columns."""
    clips = clips.assign(label=clips["label"].map(MULTI_LABEL.names_in)).explode("label", True)
    by_class = clips.fillna({"label": ""}).drop_duplicates(["filename", "label"]).groupby("label")
    most = np.clip(_MOST_HEADERS // len(by_class), _LEAST_PER_CLASS, _MOST_PER_CLASS)
    # An even stride could fall in step with files that alternate, as a.mp3 and a.wav do.
    some = by_class.sample(frac=1, random_state=0).groupby("label").head(most)
    some = some.iloc[evenly_spaced(len(some), _LEAST_PER_CLASS * _MOST_HEADERS)]
    headers = pd.DataFrame(map(decoding.header_of, some["path"]), some.index)
    return some.assign(**headers)[headers["sample_rate"] > 0]


def giveaways(formats: pd.DataFrame) -> list[Giveaway]:
    """Every class that a format marks, with the clearest first."""
    found = (x for column in _WORDS for x in _marked(formats[column], formats["label"]))
    return sorted(found, key=lambda x: x.others - x.share)


def _marked(values: pd.Series, labels: pd.Series) -> Iterator[Giveaway]:
    if values.nunique() < 2 or labels.nunique() < 2:
        return
    table, total = pd.crosstab(labels, values), len(values)
    for (label, value), count in table.stack().items():
        size, having = int(table.loc[label].sum()), int(table[value].sum())
        share, others = count / size, (having - count) / (total - size)
        if share - others < _LEAST_GAP or count < 2:
            continue
        # This is Fisher's exact test. A class too small for it counts if it stands wholly apart.
        ways = (
            math.comb(having, k) * math.comb(total - having, size - k)
            for k in range(count, size + 1)
        )
        if share - others >= _WHOLE_GAP or sum(ways) / math.comb(total, size) < _CHANCE / len(
            table
        ):
            yield Giveaway(str(values.name), value, str(label), share, others)


def described(found: list[Giveaway]) -> list[str]:
    """The clearest case of each kind."""
    return [str(x) for x in {x.column: x for x in reversed(found)}.values()][::-1]
