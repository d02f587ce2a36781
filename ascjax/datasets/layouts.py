"""Recognises a data set from its folder or manifest."""

import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from ascjax.audio.decoding import find_files, is_audio
from ascjax.datasets import audioset, in_memory, label_tracks
from ascjax.datasets.dataset import Dataset
from ascjax.datasets.file_names import with_name_metadata, with_pieces
from ascjax.datasets.manifest import SPLITS, listed_dataset, read_manifest, tidy_label
from ascjax.datasets.times import SPAN
from ascjax.errors import UserError, listing
from ascjax.system.files import PathLike

_LIST_NAMES = ("meta.csv", "meta.txt", "manifest.csv", "metadata.csv")
_DCASE_COLUMNS = ("filename", "label", "location")


type Data = PathLike | pd.DataFrame | Dataset


def load_dataset(data: Data) -> Dataset:
    """Reads a data set's folder, class folders, a manifest or a DataFrame. It opens no audio."""
    if isinstance(data, Dataset):
        return data
    found = in_memory.from_frame(data) if isinstance(data, pd.DataFrame) else _on_disk(data)
    clips = found.clips if "label" in found.clips else found.clips.assign(label="")
    if has_spans := SPAN[0] in clips:
        clips = clips.sort_values(SPAN, key=lambda times: times.replace("", "0").astype(float))
    clips = clips.sort_values("filename", ignore_index=True, kind="stable")
    clips = with_pieces(with_name_metadata(clips))
    if has_spans:  # The spans of a file are one recording, unless the list says otherwise.
        listed = clips.reindex(columns=["recording"], fill_value="")["recording"]
        clips["recording"] = listed.where(listed != "", clips["filename"])
    return dataclasses.replace(found, clips=clips)


def _on_disk(data: PathLike) -> Dataset:
    if not isinstance(data, str | os.PathLike):
        raise UserError(
            f"The data is a {type(data).__name__}. Give a path, a DataFrame, or "
            "ascjax.from_arrays(audio, labels, sample_rate)."
        )
    source = Path(data).expanduser().absolute()
    if not str(data) or not source.exists():
        raise UserError(f"The data {str(data)!r} does not exist. Give a folder or a manifest.")
    source = source.resolve() if source.is_dir() else source.parent.resolve() / source.name
    if source.is_file() and is_audio(source.name):
        raise UserError(f"{source} is one audio file. Give a folder or a manifest as the data.")
    readers: list[Callable[[Path], Dataset | None]] = (
        [_dcase_subset, _published_list, label_tracks.read, _manifest]
        if source.is_file()
        else [
            _dcase,
            _published_folds,
            audioset.read,
            _listed_folder,
            label_tracks.read,
            _class_folders,
        ]
    )
    return dataclasses.replace(next(x for read in readers if (x := read(source))), source=source)


def _manifest(path: Path) -> Dataset:
    unnamed = _DCASE_COLUMNS if path.name == "meta.txt" else _DCASE_COLUMNS[:2]
    return listed_dataset(path, read_manifest(path, unnamed))


def _listed_folder(folder: Path) -> Dataset | None:
    path = next((folder / name for name in _LIST_NAMES if (folder / name).is_file()), None)
    return _manifest(path) if path else None


def _dcase(folder: Path, train_list: Path | None = None) -> Dataset | None:
    """A DCASE development or evaluation set: the lists in `evaluation_setup/`, and `meta.csv`."""
    lists = {
        path.stem: path
        for path in sorted(folder.glob("evaluation_setup/*"))
        if path.suffix in (".csv", ".txt")
    }
    tests = [
        lists[name]
        for name in ("fold1_evaluate", "evaluate", "fold1_test", "test")
        if name in lists
    ]
    parts = {"train": train_list or lists.get("fold1_train"), "test": next(iter(tests), None)}
    tables = [
        read_manifest(path, _DCASE_COLUMNS).assign(split=split)
        for split, path in parts.items()
        if path
    ]
    if not tables:
        return None
    clips = pd.concat(tables).set_index("filename")
    if len(shared := clips.index[clips.index.duplicated()]):
        raise UserError(f"{folder} lists these for both training and test: {listing(shared)}.")
    if meta := _listed_folder(folder):
        clips = clips.combine_first(meta.clips.set_index("filename"))
    folds = {m[1]: path for name, path in lists.items() if (m := re.match(r"fold(\d+)_eval", name))}
    for fold, path in folds.items() if len(folds) > 1 else ():
        members = read_manifest(path, _DCASE_COLUMNS)["filename"]
        clips.loc[clips.index.isin(members), "fold"] = fold
    clips = clips.fillna({"split": "unused"}).fillna("").reset_index()
    # Clips in neither list are there for --holdout, unless the point is to train on a subset.
    return Dataset(folder, folder, clips[clips["split"] != "unused"] if train_list else clips)


def _dcase_subset(path: Path) -> Dataset | None:
    """A DCASE 2024 training subset, such as `split5.csv`, with the official test list."""
    folder = next((x for x in path.parents[:2] if (x / "evaluation_setup").is_dir()), None)
    return _dcase(folder, path) if folder and re.fullmatch(r"split\d+", path.stem) else None


def _published_folds(folder: Path) -> Dataset | None:
    """ESC-50 and UrbanSound8K, whose lists give names without folders."""
    if (path := folder / "meta/esc50.csv").is_file():
        clips = read_manifest(path)
        clips["filename"] = "audio/" + clips["filename"]
    elif (path := folder / "metadata/UrbanSound8K.csv").is_file():
        clips = read_manifest(path)
        clips["filename"] = "audio/fold" + clips["fold"] + "/" + clips["filename"]
    else:
        return None
    return Dataset(folder, folder, clips, test_fold=max(clips["fold"].unique(), key=int))


def _published_list(path: Path) -> Dataset | None:
    is_published = path.name in ("esc50.csv", "UrbanSound8K.csv")
    return _published_folds(path.parent.parent) if is_published else None


def _class_folders(folder: Path) -> Dataset:
    """`class/...`, `split/class/...`, or unlabelled files that are in no class folder."""
    names = find_files(folder)
    if not names:
        raise UserError(f"{folder} holds no audio files, and no list of them such as meta.csv.")
    clips = pd.DataFrame({"filename": names}, dtype=object)
    rest = clips["filename"]
    if rest.str.startswith("audio/").all():
        rest = rest.str.removeprefix("audio/")
    splits = rest.str.partition("/")[0].str.lower().map(SPLITS)
    # "train" alone may be a scene, but not beside "test" or "validation".
    if splits.nunique() > 1 or (splits.notna().all() and rest.str.contains("/.*/").all()):
        if splits.isna().any():
            strays = listing(rest[splits.isna()].str.partition("/")[0].unique())
            raise UserError(f"{folder} has split folders, and audio outside them: {strays}.")
        clips["split"], rest = splits, rest.str.partition("/")[2]
    parts = rest.str.partition("/")
    loose = parts[1] == ""
    if loose.all():
        return Dataset(folder, folder, clips)
    if loose.any():
        raise UserError(
            f"{folder} has audio that is in no class folder: {listing(clips['filename'][loose])}. "
            "Move each file into its class's folder, or out of the data."
        )
    return Dataset(folder, folder, clips.assign(label=parts[0].map(tidy_label)))
