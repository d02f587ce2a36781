"""Variants × seeds, then one table and one plot."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ascjax import recipes
from ascjax.config import Config
from ascjax.datasets.dataset import clip_names
from ascjax.datasets.layouts import Data, load_dataset
from ascjax.errors import UserError
from ascjax.evaluation import plots
from ascjax.evaluation.metrics import overall
from ascjax.evaluation.paired import paired_difference
from ascjax.evaluation.report import write_page
from ascjax.evaluation.scores import Scores, load_scores
from ascjax.evaluation.study_tables import study_row, study_tables
from ascjax.inference.classifier import load
from ascjax.machine import hosts
from ascjax.recipes import Study, Variant
from ascjax.system import files, outputs
from ascjax.training.run import default_workdir, train
from ascjax.training.workdir import kept_split
from ascjax.workflows.evaluate import score
from ascjax.workflows.series import folder_names, numbered


def _configs(variants: Sequence[Variant], changes: Mapping[str, Any]) -> list[Config]:
    """A change that all share goes to the variants that it affects, and must affect one."""
    bases = [recipes.recipe(variant.recipe) for variant in variants]
    unused = [
        base.unused({**changes, **v.changes}) for base, v in zip(bases, variants, strict=True)
    ]
    for name in changes:
        if all(name in idle for idle in unused):
            raise UserError(f"config.{name} would affect no variant, because {unused[0][name]}.")
    return [
        base.override({**{k: x for k, x in changes.items() if k not in idle}, **variant.changes})
        for base, variant, idle in zip(bases, variants, unused, strict=True)
    ]


def run_study(
    study: Study | Config | files.PathLike,
    data: Data,
    workdir: files.PathLike | None = None,
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    changes: Mapping[str, Any] | None = None,
    seeds: Sequence[int] | None = None,
    holdout: str | None = None,
    cache_dir: files.PathLike | None = None,
    skip_bad_files: bool = False,
) -> list[dict[str, Any]]:
    """Returns a row for each variant. `changes` apply to all, before each variant's own.

    A recipe in place of a study is one variant, or with `vary`, one for each value of a setting.
    """
    study, dataset, changes = recipes.study(study, vary), load_dataset(data), changes or {}
    seeds = list(dict.fromkeys(study.seeds if seeds is None else seeds))
    if not (study.variants and seeds) or "seed" in changes:
        raise UserError("A study needs variants and seeds. Choose seeds with --seeds=0,1,2.")
    folder = files.local_path(workdir or default_workdir(study.name, dataset.name, holdout))
    outputs.claim_folder(folder, f"the study {study.name}")
    configs = _configs(study.variants, changes)
    homes = folder_names(folder, [variant.name for variant in study.variants])
    # Variants with one config, such as a model and its branches, share their runs.
    homes = [homes[configs.index(config)] for config in configs]
    runs = {
        home / f"seed{seed}": config.override({"seed": seed})
        for seed in seeds
        for home, config in zip(homes, configs, strict=True)
    }
    if kept := next(filter(None, map(kept_split, folder.glob("*/seed*"))), None):
        # An earlier release began this study, and every run must be tested on the same clips.
        sides = [kept.get(name, "test") for name in clip_names(dataset.clips)]
        if "split" not in dataset.clips:
            clips = dataset.clips.assign(split=np.where(np.equal(sides, "test"), "test", "train"))
            dataset = dataclasses.replace(dataset, clips=clips)
    options: Any = {"holdout": holdout, "cache_dir": cache_dir, "skip_bad_files": skip_bad_files}
    options["robustness"] = False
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
        paired = paired_difference(baseline, scores)
        rows.append(
            study_row(variant, results[variant.name], paired, study.published_on, dataset.name)
        )
    if hosts.is_writer():
        published = [v.published or (None, None) for v in study.variants]
        shown, figure = study_tables(rows), plots.study(results, published, study.published_on)
        shown[-1].save(folder / "study", rows)
        files.write(folder / "study.md", "\n".join(f"{x.title}\n\n{x.markdown()}" for x in shown))
        files.write(folder / "study.png", plots.rendered(figure))
        write_page(
            folder,
            f"{study.name} on {dataset.name}",
            [*shown, ("Every seed on the test split", figure)],
            links=[run.relative_to(folder).as_posix() for run in sorted(runs)],
        )
    return rows
