"""From a data set to its store, its split and its labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ascjax.config import Config
from ascjax.data import splits
from ascjax.data.dataset import (
    Dataset,
    audio_clips,
    clip_names,
    label_indices,
    label_names,
    split_labels,
)
from ascjax.data.store import Store, open_store
from ascjax.data.workers import refuse_or_skip
from ascjax.errors import UserError, listing
from ascjax.progress import say


@dataclass(frozen=True)
class Prepared:
    """`clips` is indexed as the store is, and has `split`, `fingerprint` and `path` columns."""

    clips: pd.DataFrame
    store: Store
    labels: tuple[str, ...]

    def part(self, split: str) -> pd.DataFrame:
        return self.clips[self.clips["split"] == split]


def prepare(
    dataset: Dataset,
    config: Config,
    holdout: str | None,
    seen_before: np.ndarray,
    cache_root: Path,
    skip_bad_files: bool,
    kept_split: Mapping[str, str] | None = None,
) -> Prepared:
    """Decodes and splits the data. `seen_before` has the clips that a donor or teacher knows.

    `kept_split` has each clip's side in a stored run, whose split today's rule would not repeat.
    """
    dataset.require_labels()
    multi_label = config.train.multi_label
    if dataset.multi_label and not multi_label:
        raise UserError(f"{dataset.source} is multi-label. Set --config.train.multi_label=true.")
    clips = splits.given_split(dataset, holdout).assign(path=dataset.paths())
    if not (multi_label or kept_split):
        require_single_labels(clips)
    has_validation = config.train.validation_fraction or (clips["split"] == "validation").any()
    if config.train.calibrate and not has_validation:
        raise UserError(
            "train.calibrate needs validation data. Set train.validation_fraction, give the data "
            "a validation split, or turn it off."
        )
    labels_of(clips[clips["split"] != "unused"], multi_label)  # This fails before the slow part.

    sources = audio_clips(clips)
    store = open_store(sources, dataset.source, config.audio, cache_root)
    clips = clips.assign(fingerprint=store.fingerprints)
    bad = clips.iloc[list(store.problems)].query("split != 'unused'")
    refuse_or_skip({sources[i]: store.problems[i] for i in bad.index}, skip_bad_files)
    clips = clips.drop(list(store.problems))
    if kept_split:
        # A clip that the run does not list was left out of its test, or is new and will be refused.
        kept = [kept_split.get(name, "test") for name in clip_names(clips)]
        clips["split"] = clips["split"].where(clips["split"] != "train", kept)
    elif not (dataset.test_fold or (clips["split"] == "test").any()):
        _say_how_clips_are_grouped(clips)
    clips = splits.complete_split(
        clips.assign(seen=clips["fingerprint"].isin(seen_before)),
        config.train.validation_fraction,
        dataset.test_fold,
    )
    clips = _without_seen_tests(clips.drop(columns="seen"), seen_before)
    counts = clips["split"].value_counts()
    say("Clips: " + ", ".join(f"{counts[split]:,} {split}" for split in counts.index) + ".")
    return Prepared(clips, store, labels_of(clips, multi_label))


def _say_how_clips_are_grouped(clips: pd.DataFrame) -> None:
    stems = clips["piece_of"][clips["piece_of"] != ""] if "piece_of" in clips else pd.Series()
    if len(shared := stems[stems.duplicated(keep=False)]):
        say(
            f"By their names, {len(shared):,} clips are pieces of {shared.nunique():,} recordings, "
            f"such as {shared.iloc[0]!r}. The pieces of each stay on one side of the split. A "
            "manifest with a recording column overrides this."
        )


def require_single_labels(clips: pd.DataFrame) -> None:
    if several := [text for text in clips["label"].unique() if len(split_labels(text, True)) > 1]:
        raise UserError(
            f"Some clips have several labels: {listing(map(repr, several), 3)}. Set "
            "--config.train.multi_label=true, or take the ; or | out of these classes' names."
        )


def labels_of(clips: pd.DataFrame, multi_label: bool) -> tuple[str, ...]:
    """The classes to learn. A label that no training clip has is refused."""
    every = label_names(clips, multi_label)
    if multi_label:
        return every
    labels = label_names(clips[clips["split"] == "train"], multi_label)
    if len(labels) < 2:
        raise UserError(f"Training needs clips of two classes or more, but has {list(labels)}.")
    label_indices(clips, labels, multi_label)
    return labels


def _without_seen_tests(clips: pd.DataFrame, seen_before: np.ndarray) -> pd.DataFrame:
    is_test = clips["split"] == "test"
    known = np.concatenate([seen_before, clips["fingerprint"][~is_test]])
    leaked = is_test & clips["fingerprint"].isin(known)
    cause = "the model would learn from the same audio, here or through init_from or a teacher"
    if leaked.sum() == is_test.sum():
        raise UserError(f"No test clip is left to score: {cause}. Test on other recordings.")
    if leaked.any():
        say(f"Leaving out {leaked.sum():,} test clips: {cause}.")
    return clips[~leaked]
