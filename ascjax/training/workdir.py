"""A run's folder: who may write to it, what it belongs to, and its logs."""

import contextlib
import errno
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
import pandas as pd

from ascjax.config import Config, stored
from ascjax.datasets.dataset import clip_names, identity_columns
from ascjax.errors import UserError, listing
from ascjax.system import files, outputs

_SPLIT_RULE = 3

_OUTPUTS = (
    "config.json clips.json split.csv range_test.json history.jsonl tensorboard checkpoints "
    "model predictions.csv scores.npz report.html report-clips metrics.json encoder.sha256"
).split()
# These change how a run is carried out, and not what it learns.
_FREE_TO_CHANGE = (
    "name",
    "train.data_location",
    "train.checkpoint_seconds",
    "range_test.chunk_size",
)
_CLIP_COLUMNS = ["filename", "label", "split", "fingerprint"]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds `folder` for this job. The system frees the lock if the job is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder / ".lock", blocking=False):
            yield
    except filelock.Timeout:
        raise UserError(
            f"Another job is using {folder}. Wait, or give another --workdir."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"The disk that holds {folder} is full. Free some space; the same command then resumes."
        ) from error


def is_finished(folder: Path) -> bool:
    return (folder / "metrics.json").is_file()


def _has_results(folder: Path) -> bool:
    steps = (path.name.isdigit() for path in folder.glob("checkpoints/*"))
    return is_finished(folder) or (folder / "model").is_dir() or any(steps)


def continued(folder: Path, config: Config) -> Config:
    """The config to run in `folder`. It refuses a folder that holds other results.

    A run that an earlier release began goes on as it began, in the settings that it predates.
    """
    if (version := outputs.read_marker(folder / "run.json", "format_version", int)) is None:
        outputs.require_absent(folder, _OUTPUTS)
        return _for_a_new_run(config)
    if version > stored.FORMAT_VERSION:
        raise UserError(f"{folder} has format version {version}. Upgrade ascjax to continue it.")
    if _read(folder / "run.json").keys() - {"format_version", "split_rule", "weights_revision"}:
        outputs.require_absent(folder, ["run.json"])  # It is another tool's.
    if not is_finished(folder):
        outputs.claim_file(folder / "report.html", "report")
    if _has_results(folder) and (folder / "config.json").is_file():
        predated = stored.predated(_read(folder / "config.json"), config)
        unused = config.unused(predated)
        config = config.override({name: x for name, x in predated.items() if name not in unused})
    if differences := _config_differences(folder, config):
        own = f"--config={folder / 'config.json'} goes on with its own"
        _refuse_if_results(folder, f"another config: {listing(differences, 6)} ({own})")
    return config if _has_results(folder) else _for_a_new_run(config)


def _for_a_new_run(config: Config) -> Config:
    if (successor := config.network().traits.retired_for) and not config.train.init_from:
        raise UserError(
            f"The {config.model.architecture} network is retired: its runs resume, and its models "
            f"load and can be fine-tuned. For a new run, set model.architecture={successor}."
        )
    for theirs, ours in config.augment._shadowed():
        name = min(theirs.settings.keys() & ours.settings)
        raise UserError(
            f"The augmentations {theirs.name!r} and {ours.name!r} both have the setting "
            f"augment.{name}. Rename yours, for instance to {theirs.name}_{name}."
        )
    return config


def kept_split(folder: Path) -> dict[str, str] | None:
    """Each clip's side, if the run was split by an earlier rule than today's."""
    if not (_has_results(folder) and (folder / "clips.json").is_file()):
        return None
    if _read(folder / "run.json").get("split_rule") == _SPLIT_RULE:
        return None
    return {name: split for name, _, split, _ in _read(folder / "clips.json")}


def revision(folder: Path) -> str | None:
    """The commit of the Hugging Face weights that the run began with."""
    return _read(folder / "run.json").get("weights_revision") if _has_results(folder) else None


def pin_encoder(folder: Path, variables: Any) -> None:
    """A frozen encoder is in no checkpoint, so its source must not change while the run lasts."""
    digest = hashlib.sha256(b"".join(x.tobytes() for x in jax.tree.leaves(variables))).hexdigest()
    if (path := folder / "encoder.sha256").is_file() and path.read_text() != digest:
        _refuse_if_results(folder, "other weights in train.init_from")
    files.write(path, digest)


def _read(path: Path) -> Any:
    try:
        return files.read_json(path)
    except ValueError as error:
        raise UserError(
            f"{path} is damaged ({error}). Restore it, or give another --workdir."
        ) from None


def claim(folder: Path, config: Config, clips: pd.DataFrame, revision: str | None = None) -> None:
    """Records the config and the clips, after checking them against any that are there."""
    rows = clips.assign(filename=clip_names(clips))[_CLIP_COLUMNS].to_numpy().tolist()
    if (folder / "clips.json").is_file():
        difference = _data_difference(_read(folder / "clips.json"), rows)
        if not difference and not _config_differences(folder, config):
            return
        _refuse_if_results(folder, f"other data: {difference}")
    _refuse_if_results(folder, "no clips.json, so its data cannot be checked")
    for name in _OUTPUTS:  # Any that are here are from a run that never reached a checkpoint.
        path = folder / name
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    record = {"format_version": stored.FORMAT_VERSION, "split_rule": _SPLIT_RULE}
    files.write_json(folder / "run.json", record | {"weights_revision": revision})
    files.write_json(folder / "config.json", stored.to_stored(config))
    with files.replacing(folder / "split.csv") as file:
        table = identity_columns(clips).join(clips[["label", "split"]])
        files.write_rows(file, [table.columns, *table.to_numpy()], for_programs=True)
    files.write(folder / "clips.json", json.dumps(rows))


def _refuse_if_results(folder: Path, what: str) -> None:
    if _has_results(folder):
        raise UserError(f"{folder} holds a run with {what}. Give another --workdir for this one.")


def _config_differences(folder: Path, config: Config) -> list[str]:
    if not (folder / "config.json").is_file():
        return ["its config.json is missing"]
    record = _read(folder / "config.json")
    if absent := stored.missing_plugins(record):
        return [f"it used the {x['kind']} {x['name']!r}" for x in absent]
    old, new = stored.from_stored(record, folder).effective(), config.effective()
    differences = [
        f"{name} was {old.get(name, 'unused')!r} and is now {new.get(name, 'unused')!r}"
        for name in old | new
        if new.get(name) != old.get(name) and name not in _FREE_TO_CHANGE
    ]
    if not (differences or stored.has_same_code(config, record)):
        return ["the code of its network or its views has been edited"]
    return differences or [
        f"the code of the augmentation {name!r} has been edited"
        for name in stored.edited_augmentations(config, record)
    ]


def _data_difference(old_rows: list[list[Any]], new_rows: list[list[Any]]) -> str:
    old, new = ({row[0]: row[1:] for row in rows} for rows in (old_rows, new_rows))
    changes = {"added": new.keys() - old.keys(), "removed": old.keys() - new.keys()}
    for index, what in enumerate(("relabelled", "in another split", "with changed audio")):
        changes[what] = {name for name in new.keys() & old if new[name][index] != old[name][index]}
    return "; ".join(
        f"clips {what}: {listing(sorted(names), 3)}" for what, names in changes.items() if names
    )


class History:
    """Adds to `history.jsonl` and TensorBoard's scalars as epochs end.

    An epoch can last milliseconds, so nothing waits for the disk. The checkpoint holds the history
    too, and both logs are written anew from it, since a killed run may have logged further.
    """

    def __init__(self, folder: Path, on_epoch: Callable[[dict[str, Any]], object] | None) -> None:
        self._on_epoch = on_epoch
        self._folder, self._board, self._written = folder, None, 0

    def __call__(self, lines: list[dict[str, Any]]) -> None:
        from tensorboardX import SummaryWriter

        files.require_space(self._folder, 0)
        if is_first := self._board is None:
            shutil.rmtree(self._folder / "tensorboard", ignore_errors=True)
        board = self._board = self._board or SummaryWriter(str(self._folder / "tensorboard"))
        with (self._folder / "history.jsonl").open("w" if is_first else "a") as file:
            for line in lines[self._written :]:
                file.write(json.dumps(line) + "\n")
                for name in line.keys() - {"epoch", "step"}:
                    board.add_scalar(name, line[name], line["step"])
        board.flush()
        self._written = len(lines)
        if self._on_epoch and not is_first:  # The first call only restores a resumed run's lines.
            self._on_epoch(dict(lines[-1]))

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
