"""From a data set to its store, its split and its labels."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ascjax.config import Audio, Config
from ascjax.datasets import formats, splits
from ascjax.datasets.band import fitted_band
from ascjax.datasets.dataset import (
    Dataset,
    audio_clips,
    clip_names,
    label_indices,
    label_names,
)
from ascjax.datasets.provenance import Provenance, are_from_new_devices
from ascjax.errors import UserError, listing
from ascjax.store.store import Store, open_store
from ascjax.system.progress import say
from ascjax.system.workers import refuse_or_skip
from ascjax.tasks import MULTI_LABEL, Task


@dataclass(frozen=True)
class Prepared:
    """`clips` is indexed as the store is, and has `split`, `fingerprint` and `path` columns.

    `audio` has the settings that the store was made with, and `giveaways` the formats of files that
    mark a class. A run that began before format 4 `ignores_overlaps`, and so learns only each
    span's own labels.
    """

    clips: pd.DataFrame
    store: Store
    labels: tuple[str, ...]
    audio: Audio
    giveaways: list[str]
    ignores_overlaps: bool = False

    def part(self, split: str) -> pd.DataFrame:
        return self.clips[self.clips["split"] == split]


def decoded(
    clips: pd.DataFrame, source: Path, config: Config, cache_root: Path
) -> tuple[Store, Audio, list[str]]:
    """The clips' store in the band that suits them, its settings, and any formats that tell."""
    used = clips[clips["split"] != "unused"]
    sample = formats.sampled_formats(used[used["split"] != "test"])
    settings = fitted_band(config.audio, sample, functools.partial(_flags_for_rate, config))
    store = open_store(audio_clips(clips), source, settings, cache_root)
    return store, settings, formats.described(formats.giveaways(sample))


def _flags_for_rate(config: Config, rate: int) -> str:
    """At a higher rate, the FFTs may have to grow too, or their lowest mel bands would be empty."""
    sizes = {name: x for name, x in config.effective().items() if name.endswith("n_fft")}
    changes = {"audio.sample_rate": rate}
    for factor in (1, 2, 4, 8, 16):
        grown = {name: factor * size for name, size in sizes.items() if factor > 1}
        with contextlib.suppress(UserError):
            config.override(changes | grown)
            changes |= grown
            break
    return " ".join(f"--config.{name}={value}" for name, value in changes.items())


def prepare(
    dataset: Dataset,
    config: Config,
    holdout: str | None,
    known: Provenance,
    cache_root: Path,
    skip_bad_files: bool,
    kept_split: Mapping[str, str] | None = None,
    meanwhile: Callable[[int], contextlib.AbstractContextManager] = contextlib.nullcontext,
) -> Prepared:
    """Decodes and splits the data.

    `kept_split` has each clip's side in a stored run, whose split today's rule would not repeat.
    `meanwhile` takes the number of classes, and gives a context for the decoding.
    """
    dataset.require_labels()
    task = config.task
    if task.is_exclusive and not dataset.task.is_exclusive:
        raise UserError(f"{dataset.source} is multi-label. Set --config.train.multi_label=true.")
    clips = splits.given_split(dataset, holdout).assign(path=dataset.paths())
    if task.is_exclusive and not kept_split:
        require_single_labels(clips)
    has_validation = config.train.validation_fraction or (clips["split"] == "validation").any()
    if config.train.calibrate and not has_validation:
        raise UserError(
            "train.calibrate needs validation data. Set train.validation_fraction, give the data "
            "a validation split, or turn it off."
        )
    listed = labels_of(clips[clips["split"] != "unused"], task)  # This fails before the slow part.

    sources = audio_clips(clips)
    with meanwhile(len(listed)):
        store, audio, giveaways = decoded(clips, dataset.source, config, cache_root)
    clips = splits.with_identities(clips, store)
    clips = clips.assign(seen=known.knows(clips, store.sketches))
    bad = clips.iloc[list(store.problems)].query("split != 'unused'")
    refuse_or_skip({sources[i]: store.problems[i] for i in bad.index}, skip_bad_files)
    clips = clips.drop(list(store.problems))
    if kept_split:
        # A clip that the run does not list was left out of its test, or is new and will be refused.
        kept = [kept_split.get(name, "test") for name in clip_names(clips)]
        clips["split"] = clips["split"].where(clips["split"] != "train", kept)
    elif not (dataset.test_fold or (clips["split"] == "test").any()):
        _say_how_clips_are_grouped(clips)
    clips = splits.complete_split(clips, config.train.validation_fraction, dataset.test_fold)
    if kept_split:
        clips = clips[np.isin(clip_names(clips), list(kept_split)) | ~_is_exact_leak(clips, known)]
    else:
        clips = _without_seen_tests(clips, known)
    counts = clips["split"].value_counts()
    say("Clips: " + ", ".join(f"{counts[split]:,} {split}" for split in counts.index) + ".")
    for text in giveaways:
        say(f"The files' format may give a class away: {text}.")
    labels = labels_of(clips, task)
    return Prepared(clips.drop(columns="seen"), store, labels, audio, giveaways, bool(kept_split))


def _say_how_clips_are_grouped(clips: pd.DataFrame) -> None:
    stems = clips["piece_of"][clips["piece_of"] != ""] if "piece_of" in clips else pd.Series()
    if len(shared := stems[stems.duplicated(keep=False)]):
        say(
            f"By their names, {len(shared):,} clips are pieces of {shared.nunique():,} recordings, "
            f"such as {shared.iloc[0]!r}. The pieces of each stay on one side of the split. A "
            "manifest with a recording column overrides this."
        )


def require_single_labels(clips: pd.DataFrame) -> None:
    if several := [text for text in clips["label"].unique() if len(MULTI_LABEL.names_in(text)) > 1]:
        first = clips[clips["label"] == several[0]].head(1)
        raise UserError(
            f"Some clips, such as {clip_names(first)[0]}, have several labels: "
            f"{listing(map(repr, several), 3)}. Set "
            "--config.train.multi_label=true, or take the ; or | out of these classes' names."
        )


def labels_of(clips: pd.DataFrame, task: Task) -> tuple[str, ...]:
    """The classes to learn. A label that no training clip has is refused."""
    every = label_names(clips, task)
    if not task.is_exclusive:
        return every
    labels = label_names(clips[clips["split"] == "train"], task)
    if len(labels) < 2:
        raise UserError(f"Training needs clips of two classes or more, but has {list(labels)}.")
    label_indices(clips, labels, task)
    return labels


def _is_exact_leak(clips: pd.DataFrame, known: Provenance) -> pd.Series:
    is_test = clips["split"] == "test"
    return is_test & clips["fingerprint"].isin(np.r_[known.seen, clips["fingerprint"][~is_test]])


def _without_seen_tests(clips: pd.DataFrame, known: Provenance) -> pd.DataFrame:
    is_test = clips["split"] == "test"
    is_copy = clips["seen"] | clips["copy_set"].isin(clips["copy_set"][~is_test])
    is_copy &= ~are_from_new_devices(clips, clips[~is_test].get("device", ()))
    leaked = _is_exact_leak(clips, known) | (is_test & is_copy)
    cause = "the model would learn from the same audio, here or through init_from or a teacher"
    if leaked.sum() == is_test.sum():
        raise UserError(f"No test clip is left to score: {cause}. Test on other recordings.")
    if leaked.any():
        say(f"Leaving out {leaked.sum():,} test clips: {cause}.")
    return clips[~leaked]
