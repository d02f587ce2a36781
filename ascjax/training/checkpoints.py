"""Orbax checkpoints. They hold plain arrays, so any number of devices can resume them."""

import contextlib
import json
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp

from ascjax.errors import UserError
from ascjax.models.network import Variables
from ascjax.system import files
from ascjax.training.step import State

# Each of orbax's threads logs a failed write with a traceback, before the caller hears of it.
_ORBAX_LOGGERS = "absl", "concurrent.futures"


@dataclass
class Progress:
    """What the loop has counted so far. The `epoch_` fields cover the unfinished epoch."""

    step: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    epoch_loss_sum: float = 0.0
    timed_segments: int = 0
    timed_seconds: float = 0.0
    best_epoch: int | None = None
    best_loss: float | None = None


def on_host(tree: Any) -> Any:
    """A copy that outlives the donation of `tree`."""
    return jax.tree.map(np.array, tree)


class Checkpoints:
    """Keeps the latest checkpoint. The one before goes only when its successor is whole."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._orbax = ocp.training.Checkpointer(
            folder.absolute(),
            save_decision_policy=ocp.training.save_decision_policies.FixedIntervalPolicy(1),
            preservation_policy=ocp.training.preservation_policies.LatestN(1),
            cleanup_tmp_directories=True,
        )
        for name in _ORBAX_LOGGERS:
            logging.getLogger(name).addFilter(_is_no_error)

    def restore(self, like: State) -> tuple[State, Variables | None, Progress] | None:
        """The latest state, best variables and progress, if there are any."""
        if self._orbax.latest is None:
            return None
        try:
            arrays = self._orbax.load_checkpointables()["arrays"]
            progress = Progress(**json.loads(arrays["progress"].tobytes()))
            best = _rebuilt(like.variables, arrays["best"]) if "best" in arrays else None
            return _rebuilt(like, arrays["state"]), best, progress
        except (OSError, ValueError, KeyError) as error:
            raise UserError(
                f"The checkpoint in {self._folder} is damaged ({error}). Restore it from a copy, "
                "or train into a new --workdir."
            ) from error

    def save(self, state: State, best: Variables | None, progress: Progress) -> None:
        """Starts a save of host arrays, which finishes in the background."""
        arrays = {"state": _named(state)} | ({"best": _named(best)} if best else {})
        # As one array of JSON, because orbax would store each number of the history on its own.
        text = np.frombuffer(json.dumps(asdict(progress)).encode(), np.uint8)
        with self._writing():
            self._orbax.wait()
        size = sum(x.nbytes for x in jax.tree.leaves((arrays, text)))
        files.require_space(self._folder, size)
        with self._writing():
            # A trial write meets a quota or a lost permission here, and not on orbax's threads.
            with tempfile.TemporaryFile(dir=self._folder) as trial:
                trial.write(bytes(size))
            self._orbax.save_checkpointables_async(
                progress.step, {"arrays": arrays | {"progress": text}}
            )

    def close(self) -> None:
        with self._writing():
            self._orbax.close()
        for name in _ORBAX_LOGGERS:  # After a failure they stay, since the threads are still dying.
            logging.getLogger(name).removeFilter(_is_no_error)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a failed write as the second.
            reason = getattr(error, "strerror", None) or str(error).partition(" [")[0]
            raise UserError(
                f"Could not write a checkpoint in {self._folder}: {reason}. The one before is "
                "whole, so the same command resumes once that is mended."
            ) from error


def _is_no_error(record: logging.LogRecord) -> bool:
    return record.levelno < logging.ERROR


def _named(tree: Any) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(tree)
    names = (jax.tree_util.keystr(path, simple=True, separator="-") for path, _ in leaves)
    return {name.replace("/", "%2F"): x for name, (_, x) in zip(names, leaves, strict=True)}


def _rebuilt(like: Any, named: dict[str, np.ndarray]) -> Any:
    return jax.tree.unflatten(
        jax.tree.structure(like), [np.asarray(named[n]) for n in _named(like)]
    )
