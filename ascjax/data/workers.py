"""Working through many files on all cores. Decoding and resampling release the GIL."""

import collections
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ascjax import progress
from ascjax.errors import UserError

S = TypeVar("S")
T = TypeVar("T")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = min(32, _CORES)


def in_parallel(title: str, work: Callable[[S], T], recordings: Sequence[S]) -> Iterator[T]:
    """Yields the result for each recording, in order and with few of them in flight."""
    pending: collections.deque[Future[T]] = collections.deque()
    count = len(recordings)
    with ThreadPoolExecutor(THREADS) as pool, progress.bar(title, count, "files") as advance:
        for index, recording in enumerate(recordings, start=1):
            pending.append(pool.submit(work, recording))
            while len(pending) > (2 * THREADS if index < count else 0):
                yield pending.popleft().result()
                advance(1)


def refuse_or_skip(problems: Mapping[Any, object], skip: bool | None) -> None:
    """Names every bad file at once, and stops unless the user asked to go on without them.

    `skip` is None where the user has no such choice.
    """
    if not problems:
        return
    lines = "".join(f"\n  {path} {reason}" for path, reason in problems.items())
    if not skip:
        option = "" if skip is None else ", or leave them out with --skip_bad_files"
        raise UserError(
            f"{len(problems):,} of the files cannot be used:{lines}\nFix or remove them{option}."
        )
    progress.say(f"Leaving out {len(problems):,} of the files:{lines}")
