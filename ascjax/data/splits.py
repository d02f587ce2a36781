"""Decides which clips train, validate and test, so that no recording is on two sides."""

import hashlib
import re

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ascjax.data.dataset import Dataset
from ascjax.data.manifest import column_name
from ascjax.errors import UserError, suggestion
from ascjax.progress import say

TEST_FRACTION = 0.2
# Not the run's seed: every seed and recipe is scored on the same clips.
_SPLIT_SEED = 0


def group_ids(clips: pd.DataFrame) -> Int[np.ndarray, " clips"]:
    """One number for all the clips that a location, a recording or equal audio links."""
    members, leaders = [np.arange(len(clips))], [np.arange(len(clips))]
    for column in ("location", "recording", "fingerprint"):
        if column in clips:
            known = np.flatnonzero(clips[column] != "")
            codes = pd.factorize(clips[column].iloc[known])[0]
            members.append(known)
            leaders.append(known[np.unique(codes, return_index=True)[1]][codes])
    links = np.concatenate(members), np.concatenate(leaders)
    return connected_components(coo_array((np.ones(len(links[0])), links)), directed=False)[1]


def find_column(clips: pd.DataFrame, name: str) -> str:
    if column_name(name) not in clips:
        raise UserError(f"The data has no column {name!r}. {suggestion(name, clips.columns)}")
    return column_name(name)


def held_out(clips: pd.DataFrame, holdout: str) -> Bool[np.ndarray, " clips"]:
    """The clips that `COLUMN=VALUE` picks, in any letter case."""
    name, equals, value = holdout.partition("=")
    if not equals:
        raise UserError(f"Write --holdout as COLUMN=VALUE, such as fold=5, not {holdout!r}.")
    values = clips[find_column(clips, name)]
    chosen = (values.str.casefold() == value.strip().casefold()).to_numpy()
    if not chosen.any():
        raise UserError(f"No clip has {holdout}. {suggestion(value, sorted(values.unique()))}")
    return chosen


def given_split(dataset: Dataset, holdout: str | None) -> pd.DataFrame:
    """The clips with a `split` column: the user's or the official one, or else all train."""
    clips = dataset.clips
    if holdout:
        return clips.assign(split=np.where(held_out(clips, holdout), "test", "train"))
    return clips if "split" in clips else clips.assign(split="train")


def complete_split(
    clips: pd.DataFrame, validation_fraction: float, test_fold: str | None = None
) -> pd.DataFrame:
    """Takes from the training clips the test and validation splits that are still missing."""
    clips = clips[clips["split"] != "unused"].copy()
    if not (clips["split"] == "train").any():
        raise UserError("No clip is left for training. Check the split column and --holdout.")
    if not (clips["split"] == "test").any():
        if test_fold:
            say(f"Testing on official fold {test_fold}. Choose another with --holdout=fold=N.")
            clips.loc[clips["fold"] == test_fold, "split"] = "test"
        else:
            _move(clips, "test", TEST_FRACTION)
    if validation_fraction and not (clips["split"] == "validation").any():
        _move(clips, "validation", validation_fraction)
    return clips


def _move(clips: pd.DataFrame, split: str, fraction: float) -> None:
    train = clips[clips["split"] == "train"]
    firsts = train["label"].map(lambda text: re.split("[|;]", text)[0].strip())
    labels = pd.factorize(firsts, sort=True)[0]
    chosen = stratified_groups(labels, group_ids(train), fraction)
    if not chosen.any():
        raise UserError(
            f"There are too few recordings to set any aside for {split}: a class needs one to "
            "train on and another to spare. Add recordings, or give a manifest a split column."
        )
    clips.loc[train.index[chosen], "split"] = split


def stratified_groups(
    labels: Int[np.ndarray, " clips"], groups: Int[np.ndarray, " clips"], fraction: float
) -> Bool[np.ndarray, " clips"]:
    """Whole groups that make about `fraction` of each class, and never all of a class."""
    table = coo_array((np.ones(len(labels)), (groups, labels))).tocsr()
    totals = np.bincount(labels)
    taken, chosen = np.zeros(len(totals)), np.zeros(len(table.indptr) - 1, bool)
    shuffled = np.random.default_rng(_SPLIT_SEED).permutation(len(chosen))
    smallest_first = shuffled[np.argsort(table.sum(axis=1)[shuffled], kind="stable")]
    # First the groups that come closer to the fraction; then one for each class still without.
    for fills, order in ((False, shuffled), (True, smallest_first)):
        for group in order[~chosen[order]]:
            cells = slice(table.indptr[group], table.indptr[group + 1])
            classes, counts = table.indices[cells], table.data[cells]
            gap = fraction * totals[classes] - taken[classes]
            is_closer = np.abs(gap - counts).sum() < np.abs(gap).sum()
            helps = not taken[classes].all() if fills else is_closer
            if helps and (taken[classes] + counts < totals[classes]).all():
                taken[classes] += counts
                chosen[group] = True
    return chosen[groups]


def straddling(clips: pd.DataFrame) -> list[str]:
    """The locations and recordings that have clips in more than one split."""
    found = []
    for column in ("location", "recording"):
        if column in clips:
            known = clips[(clips[column] != "") & (clips["split"] != "unused")]
            sides = known.groupby(column)["split"].nunique()
            found += [f"{column} {value}" for value in sides.index[sides > 1]]
    return found


def place_marks(clips: pd.DataFrame) -> Int[np.ndarray, " clips"]:
    """A fingerprint of each clip's location, or else its recording, or else its own audio."""
    marks = clips["fingerprint"].to_numpy(np.int64, copy=True)
    for column in ("recording", "location"):
        if column in clips:
            known = (clips[column] != "").to_numpy()
            codes, names = pd.factorize(clips[column][known])
            digests = b"".join(hashlib.sha256(ascii(name).encode()).digest()[:8] for name in names)
            marks[known] = np.frombuffer(digests, "<i8")[codes]
    return marks


def with_familiarity(clips: pd.DataFrame, seen: Int[np.ndarray, " n"]) -> pd.DataFrame:
    """Marks the clips from a location or recording that a model has trained on."""
    return clips.assign(familiar=np.isin(place_marks(clips), seen))
