"""One run for each value of a column, and the out-of-fold results of them all."""

from pathlib import Path
from typing import Any

import numpy as np

from ascjax import files, outputs
from ascjax.config import Config
from ascjax.data.layouts import Data, load_dataset
from ascjax.data.splits import find_column, given_split
from ascjax.errors import UserError, listing
from ascjax.evaluation import tables
from ascjax.evaluation.metrics import metrics_of
from ascjax.evaluation.report import write_report
from ascjax.evaluation.scores import concatenate, load_scores, save_scores
from ascjax.machine import hosts
from ascjax.recipes import recipe
from ascjax.training.prepare import labels_of
from ascjax.training.run import default_workdir, train
from ascjax.workflows.series import folder_names, numbered

MAX_FOLDS = 200


def crossval(
    config: Config | files.PathLike,
    data: Data,
    by: str,
    workdir: files.PathLike | None = None,
    *,
    cache_dir: files.PathLike | None = None,
    skip_bad_files: bool = False,
) -> dict[str, Any]:
    """Holds out each value of `by` in turn. Called again, it skips the folds that are finished."""
    config, dataset = recipe(config), load_dataset(data)
    dataset.require_labels()
    column = find_column(dataset.clips, by)
    folder = Path(workdir or default_workdir(config.name, dataset.name, "by", column)).expanduser()
    outputs.claim_folder(folder, f"a cross-validation by {column}")
    spellings = {value.casefold(): value for value in sorted(set(dataset.clips[column]) - {""})}
    values = sorted(spellings.values(), key=lambda x: x.zfill(12) if x.isdigit() else x)
    if not 2 <= len(values) <= MAX_FOLDS:
        raise UserError(
            f"Cross-validation takes 2 to {MAX_FOLDS} values, but {column!r} has {len(values):,}: "
            f"{listing(values, 5)}. Choose another column."
        )
    for value in values:  # a class that only one fold has is refused before any training
        labels_of(given_split(dataset, f"{column}={value}"), config.train.multi_label)
    folds, runs = {}, dict(zip(values, folder_names(folder, values), strict=True))
    for value in numbered(values, f"holding out {column} "):
        folds[value] = train(
            config,
            dataset,
            runs[value],
            holdout=f"{column}={value}",
            cache_dir=cache_dir,
            skip_bad_files=skip_bad_files,
        )
    scores = concatenate([load_scores(run) for run in runs.values()])
    metrics = metrics_of(scores) | {"by": column, "folds": folds}
    if hosts.is_writer():
        table = fold_table(metrics)
        rows = [{column: value, **_flat(fold)} for value, fold in folds.items()]
        table.save(folder / "crossval", rows)
        save_scores(scores, folder)
        title = f"{config.name} on {dataset.name}, by {column}"
        write_report(folder, title, scores, metrics, leading=[table])
        files.write_json(folder / "metrics.json", metrics)
    return metrics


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
        note += f" {value}: {text}" if (text := tables.caveats(fold)) else ""
    return tables.Table("Held-out folds", table.header, table.rows, note)
