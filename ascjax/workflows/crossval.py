"""One run for each fold, and the out-of-fold results of them all."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ascjax.config import Config
from ascjax.datasets.dataset import Dataset, clip_names
from ascjax.datasets.layouts import Data, load_dataset
from ascjax.datasets.splits import (
    find_column,
    fold_numbers,
    given_split,
    group_ids,
    with_identities,
)
from ascjax.errors import UserError, listing
from ascjax.evaluation import tables
from ascjax.evaluation.metrics import metrics_of
from ascjax.evaluation.report import write_report
from ascjax.evaluation.scores import concatenate, load_scores, save_scores
from ascjax.evaluation.suspects import save_suspects
from ascjax.machine import hosts
from ascjax.recipes import recipe
from ascjax.system import files, outputs
from ascjax.system.progress import say
from ascjax.tasks import MULTI_LABEL
from ascjax.training.prepare import decoded, labels_of
from ascjax.training.run import default_workdir, train
from ascjax.training.workdir import kept_split
from ascjax.workflows.series import folder_names, numbered

MAX_FOLDS = 200


def crossval(
    config: Config | files.PathLike,
    data: Data,
    by: str | None = None,
    workdir: files.PathLike | None = None,
    *,
    folds: int | None = None,
    cache_dir: files.PathLike | None = None,
    skip_bad_files: bool = False,
) -> dict[str, Any]:
    """Holds out each value of the column `by` in turn, or each of so many `folds` that it makes.

    Called again, it skips the folds that are finished.
    """
    if (by is None) == (folds is None):
        raise UserError("Cross-validation takes either --folds=5, or a column such as --by=city.")
    config, dataset = recipe(config), load_dataset(data)
    dataset.require_labels()
    column = "fold" if by is None else find_column(dataset.clips, by)
    kind = f"by-{column}" if by else f"{folds}-folds"
    folder = files.local_path(workdir or default_workdir(config.name, dataset.name, kind))
    outputs.claim_folder(folder, f"a cross-validation by {column}")
    if folds is not None:
        dataset = dataclasses.replace(dataset, clips=_used(dataset).reset_index(drop=True))
        _require_enough(dataset.clips, folds)  # This refuses before the slow part.
        copy_sets = _identified(dataset, config, cache_dir)["copy_set"]
        dataset = _with_folds(dataset, copy_sets, folds, folder)
    spellings = {value.casefold(): value for value in sorted(set(dataset.clips[column]) - {""})}
    values = sorted(spellings.values(), key=lambda x: x.zfill(12) if x.isdigit() else x)
    if not 2 <= len(values) <= MAX_FOLDS:
        raise UserError(
            f"Cross-validation takes 2 to {MAX_FOLDS} values, but {column!r} has {len(values):,}: "
            f"{listing(values, 5)}. Choose another column."
        )
    for value in values:  # A class that only one fold has is refused before any training.
        labels_of(given_split(dataset, f"{column}={value}"), config.task)
    results, runs = {}, dict(zip(values, folder_names(folder, values), strict=True))
    for value in numbered(values, f"holding out {column} "):
        results[value] = train(
            config,
            dataset,
            runs[value],
            holdout=f"{column}={value}",
            cache_dir=cache_dir,
            skip_bad_files=skip_bad_files,
            robustness=False,
        )
    scores = concatenate([load_scores(run) for run in runs.values()])
    metrics = metrics_of(scores) | {"by": column, "folds": results}
    metrics["giveaways"] = max((x.get("giveaways", []) for x in results.values()), key=len)
    if hosts.is_writer():
        table = fold_table(metrics)
        rows = [{column: value, **_flat(fold)} for value, fold in results.items()]
        table.save(folder / "crossval", rows)
        save_scores(scores, folder)
        title = f"{config.name} on {dataset.name}, by {column}"
        clips = _identified(dataset, config, cache_dir)
        save_suspects(scores, clips[clips[column] != ""], folder / "suspects.csv")
        write_report(folder, title, scores, metrics, leading=[table], shows_suspects=True)
        files.write_json(folder / "metrics.json", metrics)
        say(
            f"{folder / 'suspects.csv'} ranks the labels by doubt, and report.html plays the first."
        )
    return metrics


def _used(dataset: Dataset) -> pd.DataFrame:
    return dataset.clips.query("split != 'unused'") if "split" in dataset.clips else dataset.clips


def _identified(dataset: Dataset, config: Config, cache_dir: files.PathLike | None) -> pd.DataFrame:
    """The clips, with what tells their copies. The folds' runs find this store already built."""
    clips = dataset.clips.assign(path=dataset.paths(), split="train")
    store, *_ = decoded(clips, dataset.source, config, files.cache_root(cache_dir))
    return with_identities(clips, store).drop(columns="split")


def _require_enough(clips: pd.DataFrame, count: int) -> None:
    if not 2 <= count <= (groups := group_ids(clips).max() + 1):
        raise UserError(f"The data has {groups} recordings, so it takes from 2 to {groups} folds.")


def _folds(clips: pd.DataFrame, count: int, folder: Path) -> np.ndarray:
    """A fold that an earlier release began keeps its clips, and the others share out the rest."""
    folds, names, unbegun = np.full(len(clips), -1), clip_names(clips), []
    for fold in range(count):
        if kept := kept_split(folder / str(fold + 1)):
            folds[(folds < 0) & [kept.get(name, "test") == "test" for name in names]] = fold
        else:
            unbegun.append(fold)
    if (is_left := folds < 0).any():
        folds[is_left] = np.array(unbegun or [0])[fold_numbers(clips[is_left], len(unbegun) or 1)]
    return folds


def _with_folds(dataset: Dataset, copy_sets: pd.Series, count: int, folder: Path) -> Dataset:
    clips = dataset.clips
    _require_enough(clips.assign(copy_set=copy_sets), count)
    folds = _folds(clips.assign(copy_set=copy_sets), count, folder)
    spread = pd.Series(folds, clips.index).groupby(clips["label"]).nunique()
    if dataset.task.is_exclusive and (
        lone := [x for x in spread.index[spread < 2] if len(MULTI_LABEL.names_in(x)) < 2]
    ):
        raise UserError(
            f"These classes have one recording, which cannot both train and test: {listing(lone)}. "
            "Add recordings, or leave them out."
        )
    clips = clips.assign(fold=(folds + 1).astype(str))
    return dataclasses.replace(dataset, clips=clips)


def _flat(metrics: dict[str, Any]) -> dict[str, float]:
    levels = ("clip", "segment")
    return {f"{level}_{name}": x for level in levels for name, x in metrics[level].items()}


def fold_table(metrics: dict[str, Any]) -> tables.Table:
    table = tables.group_table(metrics["by"].capitalize(), metrics["folds"])
    accuracies = [fold["clip"]["accuracy"] for fold in metrics["folds"].values()]
    mean, spread = (
        tables.percent(float(x)) for x in (np.mean(accuracies), np.std(accuracies, ddof=1))
    )
    note = f"Clip accuracy over folds: mean {mean}, standard deviation {spread}."
    for value, fold in metrics["folds"].items():
        note += (
            f" {value}: {text}"
            if (text := tables.caveats(fold | {"no_answer": 0, "giveaways": []}))
            else ""
        )
    return tables.Table("Held-out folds", table.header, table.rows, note)
