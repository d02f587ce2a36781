"""Decides which clips train, validate and test, so that no recording is on two sides."""

import hashlib
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ascjax.datasets.csv_text import column_name
from ascjax.datasets.dataset import Dataset
from ascjax.errors import UserError, suggestion
from ascjax.store.copies import Sketches, copy_pairs
from ascjax.store.store import Store
from ascjax.system.progress import say

TEST_FRACTION = 0.2
# Clips that share a value in one of these columns belong together. The widest comes first.
PLACES = ("location", "recording", "piece_of")


def group_ids(clips: pd.DataFrame) -> Int[np.ndarray, " clips"]:
    """One number for all the clips that a location, a recording or the same audio links."""
    members, leaders = [np.arange(len(clips))], [np.arange(len(clips))]
    for column in (*PLACES, "fingerprint", "copy_set"):
        if column in clips:
            known = np.flatnonzero(clips[column] != "")
            codes = pd.factorize(clips[column].iloc[known])[0]
            members.append(known)
            leaders.append(known[np.unique(codes, return_index=True)[1]][codes])
    links = np.concatenate(members), np.concatenate(leaders)
    return connected_components(coo_array((np.ones(len(links[0])), links)), directed=False)[1]


def with_identities(clips: pd.DataFrame, store: Store) -> pd.DataFrame:
    """Adds each clip's `fingerprint`, and its `copy_set`, which it shares with its re-encodings."""
    marks = np.where(np.diff(store.bounds) > 0, store.fingerprints, -1 - np.arange(len(clips)))
    return clips.assign(
        fingerprint=store.fingerprints, copy_set=copy_numbers(store.sketches, marks)
    )


def copy_numbers(
    sketches: Sketches, fingerprints: Int[np.ndarray, " clips"]
) -> Int[np.ndarray, " clips"]:
    """One number for clips that sound the same, or are the same but too short or quiet to tell."""
    pairs, count = copy_pairs(sketches), len(fingerprints)
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    sets = connected_components(links, directed=False)[1]
    return group_ids(pd.DataFrame({"fingerprint": fingerprints, "copy_set": sets}))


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
    """Takes from the training clips the test and validation splits that are still missing.

    Clips that a `seen` column marks, because a donor or a teacher knows them, are not tested on.
    """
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
    seen = train["seen"].to_numpy() if split == "test" and "seen" in train else None
    chosen = _drawn(train, split, fraction, seen)
    if not chosen.any() and "piece_of" in train:
        say(f"No whole recording can be spared for {split}, so pieces are, and that is optimistic.")
        chosen = _drawn(train.drop(columns="piece_of"), split, fraction, seen)
    if seen is not None and seen.any() and not chosen.any():
        raise UserError(
            "No test clip is left to score: the model would know every recording through "
            "init_from or a teacher. Add other recordings."
        )
    if not chosen.any():
        raise UserError(
            f"There are too few recordings to set any aside for {split}: a class needs one to "
            "train on and another to spare. Add recordings, or give a manifest a split column."
        )
    clips.loc[train.index[chosen], "split"] = split


def _drawn(train: pd.DataFrame, split: str, fraction: float, seen: np.ndarray | None) -> np.ndarray:
    return drawn_groups(*_hashed_groups(train, split), fraction, seen)


def _hashed_groups(clips: pd.DataFrame, purpose: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each clip's first class and its group, and each group's hash value, between 0 and 1."""
    firsts = clips["label"].map(lambda text: re.split("[|;]", text)[0].strip())
    groups = group_ids(clips)
    # The hash is of a group's name, and owes nothing to the run's seed or to the other clips. So
    # every seed and recipe is scored on the same clips, and new clips leave the old ones in place.
    names = pd.Series(_place_names(clips).fillna(clips["filename"]).to_numpy()).groupby(groups)
    hashes = _hashes(f"{purpose} {min(each)}" for each in names.agg(list)).view(np.uint64) / 2**64
    return pd.factorize(firsts)[0], groups, hashes


def fold_numbers(clips: pd.DataFrame, count: int) -> Int[np.ndarray, " clips"]:
    """A fold from 0 for each clip. A group stays whole, and each class is spread evenly.

    The largest groups go first, each to the fold that has the least of its classes.
    """
    labels, groups, hashes = _hashed_groups(clips, "fold")
    table = coo_array((np.ones(len(labels)), (groups, labels))).tocsr()
    taken, sizes = np.zeros((count, table.shape[1])), table.sum(axis=1)
    folds, totals = np.zeros(len(hashes), int), np.zeros(count)
    for group in np.lexsort((hashes, -sizes)):
        cells = slice(table.indptr[group], table.indptr[group + 1])
        classes, counts = table.indices[cells], table.data[cells]
        fold = folds[group] = np.lexsort((totals, taken[:, classes] @ counts))[0]
        taken[fold, classes] += counts
        totals[fold] += sizes[group]
    return folds[groups]


def drawn_groups(
    labels: Int[np.ndarray, " clips"],
    groups: Int[np.ndarray, " clips"],
    hashes: Float[np.ndarray, " groups"],
    fraction: float,
    barred: Bool[np.ndarray, " clips"] | None = None,
) -> Bool[np.ndarray, " clips"]:
    """The clips of the groups whose hash value, between 0 and 1, is under `fraction`.

    Chance is corrected only where it would spoil a class, which in practice is a small one: a class
    gives up one group at least, and no more than half of its clips unless one group is more. It
    always keeps a clip. A class with `barred` clips gives up its fraction from among the others.
    """
    table = coo_array((np.ones(len(labels)), (groups, labels))).tocsr()
    totals, barred = np.bincount(labels), np.zeros(len(labels), bool) if barred is None else barred
    least = np.where(np.bincount(labels, barred) > 0, fraction * totals, 1)
    most = max(0.5, (1 + fraction) / 2 if fraction > 0.25 else 0) * totals
    taken, chosen = np.zeros(len(totals)), np.zeros(len(hashes), bool)
    by_hash = np.argsort(hashes)
    by_hash = by_hash[np.bincount(groups, barred)[by_hash] == 0]
    smallest_first = by_hash[np.argsort(table.sum(axis=1)[by_hash], kind="stable")]
    for order, wanted, limit in (
        (by_hash[hashes[by_hash] < fraction], totals, most),
        (by_hash, least, most),
        (smallest_first, np.ones(len(totals)), totals - 1),
    ):
        for group in order[~chosen[order]] if (taken < wanted).any() else ():
            cells = slice(table.indptr[group], table.indptr[group + 1])
            classes, counts = table.indices[cells], table.data[cells]
            is_wanted = (taken[classes] < wanted[classes]).any()
            if is_wanted and (taken[classes] + counts <= limit[classes]).all():
                taken[classes] += counts
                chosen[group] = True
    return chosen[groups]


def evenly_spaced(count: int, most: int) -> Int[np.ndarray, " chosen"]:
    """Up to `most` of `count` positions, from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def straddling(clips: pd.DataFrame, columns: Iterable[str] = PLACES[:2]) -> list[str]:
    """The locations and recordings that have clips in more than one split."""
    found = []
    for column in columns:
        if column in clips:
            known = clips[(clips[column] != "") & (clips["split"] != "unused")]
            sides = known.groupby(column)["split"].nunique()
            found += [f"{column.replace('_', ' ')} {value}" for value in sides.index[sides > 1]]
    return found


def _place_names(clips: pd.DataFrame) -> pd.Series:
    """Each clip's location, or else its recording. It is missing where neither is known."""
    names = pd.Series(None, clips.index, object)
    for column in reversed(PLACES):
        if column in clips:
            names = names.mask(clips[column] != "", clips[column])
    return names


def _hashes(names: Iterable[str]) -> Int[np.ndarray, " names"]:
    digests = b"".join(hashlib.sha256(ascii(name).encode()).digest()[:8] for name in names)
    return np.frombuffer(digests, "<i8")


def location_fingerprints(clips: pd.DataFrame) -> Int[np.ndarray, " clips"]:
    """A fingerprint of each clip's location, or else its recording, or else its own audio."""
    marks = clips["fingerprint"].to_numpy(np.int64, copy=True)
    codes, names = pd.factorize(_place_names(clips))
    marks[codes >= 0] = _hashes(names)[codes[codes >= 0]]
    return marks


def with_familiarity(clips: pd.DataFrame, seen: Int[np.ndarray, " n"]) -> pd.DataFrame:
    """Marks the clips from a location or recording that a model has trained on."""
    return clips.assign(familiar=np.isin(location_fingerprints(clips), seen))
