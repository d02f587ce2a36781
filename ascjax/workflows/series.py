"""What cross-validations and studies share: a folder for each run, and the time left."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ascjax.errors import UserError, listing
from ascjax.system.progress import duration_text, say
from ascjax.training.run import safe_name


def folder_names(parent: Path, names: Sequence[str]) -> list[Path]:
    safe = [safe_name(name) for name in names]
    folded = [name.casefold() for name in safe]
    if clashes := [name for name, x in zip(names, folded, strict=True) if folded.count(x) > 1]:
        raise UserError(f"{listing(map(repr, clashes))} would share a folder. Rename one.")
    return [parent / name for name in safe]


def numbered[T](runs: Sequence[T], prefix: str = "") -> Iterator[T]:
    """Announces each run, with the time left at the pace of the slowest so far."""
    slowest = 0.0
    for done, run in enumerate(runs):
        left = f"; up to {duration_text(slowest * (len(runs) - done))} to go" if slowest > 5 else ""
        say(f"Run {done + 1} of {len(runs)}: {prefix}{run}{left}.")
        start = time.perf_counter()
        yield run
        slowest = max(slowest, time.perf_counter() - start)
