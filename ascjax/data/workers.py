"""Working through many files on all cores. Decoding and resampling release the GIL."""

import collections
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ascjax import progress
from ascjax.data.audio import BadAudioError
from ascjax.errors import UserError

T = TypeVar("T")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = min(32, _CORES)


def each_file(
    title: str, work: Callable[[str], T], paths: Sequence[str]
) -> Iterator[T | BadAudioError]:
    """Yields each file's result, or why it has none, in order and with few files in flight."""

    def attempt(path: str) -> T | BadAudioError:
        try:
            return work(path)
        except BadAudioError as error:
            return BadAudioError(str(error))  # a copy, whose traceback holds no audio

    pending: collections.deque[Future[T | BadAudioError]] = collections.deque()
    with ThreadPoolExecutor(THREADS) as pool, progress.bar(title, len(paths), "files") as advance:
        for index, path in enumerate(paths, start=1):
            pending.append(pool.submit(attempt, path))
            while len(pending) > (2 * THREADS if index < len(paths) else 0):
                yield pending.popleft().result()
                advance(1)


def refuse_or_skip(problems: Mapping[str, object], skip: bool | None) -> None:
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
