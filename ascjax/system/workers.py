"""Working through many files on all cores. Decoding and resampling release the GIL."""

import itertools
import queue
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ascjax.errors import UserError
from ascjax.system import progress
from ascjax.system.cores import THREADS


def interleaved[T](streams: Sequence[Iterator[T]]) -> Iterator[T]:
    """The items of every stream, as threads produce them. Few are ever waiting to be taken.

    The streams start in order, and the items of each keep theirs.
    """
    if len(streams) == 1:
        yield from streams[0]
        return
    ready: queue.Queue[Any] = queue.Queue(2 * THREADS)
    unstarted, stop, done = iter(streams), threading.Event(), object()
    errors: list[BaseException] = []

    def produce() -> None:
        try:
            for item in itertools.chain.from_iterable(unstarted):
                if stop.is_set():
                    break
                ready.put(item)
        except BaseException as error:
            errors.append(error)
        ready.put(done)

    running = min(THREADS, len(streams))
    for _ in range(running):  # As daemons, they let a program end that has not taken every item.
        threading.Thread(target=produce, daemon=True).start()
    try:
        while running and not errors:
            if (item := ready.get()) is done:
                running -= 1
            else:
                yield item
    finally:
        stop.set()
        while running and not sys.is_finalizing():
            running -= ready.get() is done
    if errors:
        raise errors[0]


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
