"""Ranks clips by how strongly a model that never learned from them doubts their labels."""

from pathlib import Path

import pandas as pd

from ascjax.datasets.dataset import clip_names, identity_columns
from ascjax.evaluation.scores import Scores
from ascjax.system import files, outputs


def save_suspects(scores: Scores, clips: pd.DataFrame, path: Path) -> None:
    """Lists all of `clips`, which have a `copy_set`.

    No model can judge a clip whose copy it learned from. Such a clip comes first if its copy has
    another label, and otherwise last.
    """
    judged = pd.DataFrame(
        {"suggested": scores.predicted, "doubt": scores.doubts.round(4)}, clip_names(scores.clips)
    )
    names = pd.Series(clip_names(clips), clips.index)
    table = identity_columns(clips).assign(label=clips["label"])
    table = table.join(judged.reindex(names).set_axis(clips.index)).fillna({"suggested": ""})
    is_disputed = clips["label"].groupby(clips["copy_set"]).transform("nunique") > 1
    table.loc[is_disputed & table["doubt"].isna(), "doubt"] = 1.0
    first, last = (names.groupby(clips["copy_set"]).transform(x) for x in ("first", "last"))
    table["copy_of"] = first.where(first != names, last).where(first != last, "")
    table = table.sort_values("doubt", ascending=False, kind="stable")
    with outputs.replacing_table(path, "suspects") as file:
        files.write_rows(file, [table.columns, *table.to_numpy()])
