"""Variants × seeds, then one table and one plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ascjax import files, recipes
from ascjax.data.layouts import load_dataset
from ascjax.errors import UserError
from ascjax.evaluation import plots
from ascjax.evaluation.metrics import overall
from ascjax.evaluation.paired import paired_difference
from ascjax.evaluation.report import write_page
from ascjax.evaluation.scores import Scores, load_scores
from ascjax.evaluation.tables import Table
from ascjax.inference.classifier import load
from ascjax.recipes import Study, Variant
from ascjax.training import hosts
from ascjax.training.run import default_workdir, train
from ascjax.workflows.evaluate import score
from ascjax.workflows.results import reserve
from ascjax.workflows.series import folder_names, numbered


def run_study(
    study: Study | files.PathLike,
    data: files.PathLike,
    workdir: files.PathLike | None = None,
    *,
    changes: Mapping[str, Any] | None = None,
    seeds: Sequence[int] | None = None,
    holdout: str | None = None,
    cache_dir: files.PathLike | None = None,
    skip_bad_files: bool = False,
) -> list[dict[str, Any]]:
    """Returns a row for each variant. `changes` apply to all, before each variant's own."""
    study, dataset, changes = recipes.study(study), load_dataset(data), changes or {}
    seeds = list(dict.fromkeys(study.seeds if seeds is None else seeds))
    if not (study.variants and seeds) or "seed" in changes:
        raise UserError("A study needs variants and seeds. Choose seeds with --seeds=0,1,2.")
    folder = Path(workdir or default_workdir(study.name, dataset.name, holdout)).expanduser()
    reserve(folder, f"the study {study.name}")
    configs = [recipes.recipe(v.recipe).override({**changes, **v.changes}) for v in study.variants]
    homes = folder_names(folder, [variant.name for variant in study.variants])
    # Variants with one config, such as a model and its branches, share their runs.
    homes = [homes[configs.index(config)] for config in configs]
    runs = {
        home / f"seed{seed}": config.override({"seed": seed})
        for seed in seeds
        for home, config in zip(homes, configs, strict=True)
    }
    options: Any = {"holdout": holdout, "cache_dir": cache_dir, "skip_bad_files": skip_bad_files}
    trained = {run: train(runs[run], dataset, run, **options) for run in numbered(list(runs))}

    def scores_of(variant: Variant, run: Path) -> Scores:
        if variant.without:
            return score(load(run, without=variant.without), dataset, holdout, skip_bad_files)[0]
        return load_scores(run)

    rows, results, baseline = [], {}, None
    for variant, home in zip(study.variants, homes, strict=True):
        own = [home / f"seed{seed}" for seed in seeds]
        scores = [scores_of(variant, run) for run in own]
        baseline = baseline or scores
        results[variant.name] = [trained[r] | overall(s) for r, s in zip(own, scores, strict=True)]
        gain = paired_difference(baseline, scores)["segment"]["accuracy"]
        rows.append(_row(variant, results[variant.name], gain, study.published_on, dataset.name))
    if hosts.is_writer():
        published = [v.published or (None, None) for v in study.variants]
        table, figure = study_table(rows), plots.study(results, published, study.published_on)
        table.save(folder / "study", rows)
        files.write(folder / "study.png", plots.png(figure))
        write_page(folder, f"{study.name} on {dataset.name}", [table, ("Every seed", figure)])
    return rows


def _row(
    variant: Variant, runs: list[dict[str, Any]], gain: dict[str, Any], source: str, data: str
) -> dict[str, Any]:
    row: dict[str, Any] = {"variant": variant.name, "data": data, "seeds": len(runs)}
    for level in ("segment", "clip"):
        for name in ("accuracy", "log_loss"):
            values = [run[level][name] for run in runs]
            row[f"{level}_{name}"] = float(np.mean(values))
            row[f"{level}_{name}_sd"] = float(np.std(values, ddof=1)) if len(runs) > 1 else None
    accuracy, loss = variant.published or (None, None)
    return row | {
        "gain": gain["difference"],
        "gain_low": gain["interval"][0],
        "gain_high": gain["interval"][1],
        "parameters": runs[0]["parameters"],
        "train_segments_per_second": float(np.mean([r["train_segments_per_second"] for r in runs])),
        "published_accuracy": accuracy,
        "published_log_loss": loss,
        "published_on": source,
    }


def study_table(rows: Sequence[dict[str, Any]]) -> Table:
    def spread(row: dict[str, Any], key: str, scale: int, digits: int) -> str:
        values = [x for x in (row[key], row[f"{key}_sd"]) if x is not None]
        return " ± ".join(f"{scale * value:.{digits}f}" for value in values)

    def published(row: dict[str, Any]) -> str:
        accuracy, loss = row["published_accuracy"], row["published_log_loss"]
        parts = [accuracy and f"{100 * accuracy:.2f} %", loss and f"{loss:.3f}"]
        return ", ".join(part for part in parts if part)

    first = rows[0]
    header = ["Variant", "Segment %", "Log loss", "Clip %", "Gain", "Parameters", "Segments/s"]
    cells = [
        [
            row["variant"],
            spread(row, "segment_accuracy", 100, 1),
            spread(row, "segment_log_loss", 1, 3),
            spread(row, "clip_accuracy", 100, 1),
            "{:+.1f} ({:+.1f} to {:+.1f})".format(
                *(100 * row[key] for key in ("gain", "gain_low", "gain_high"))
            )
            * (row is not first),
            f"{row['parameters']:,}",
            f"{row['train_segments_per_second']:,.0f}",
            *[published(row)] * bool(first["published_on"]),
        ]
        for row in rows
    ]
    header += [f"Published on {first['published_on']}"] * bool(first["published_on"])
    note = (
        f"Mean ± standard deviation over seeds ({first['seeds']}). Gain is in points of segment "
        "accuracy over the first row, with a 95 % interval that resamples test recordings."
    )
    return Table(f"Test results on {first['data']}", header, cells, note)
