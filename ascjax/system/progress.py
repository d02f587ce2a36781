"""Messages and progress bars. All of it goes to standard error."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console
from rich.text import Text

_PACE_SECONDS = 3.0

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    console.print(message)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    console.quiet = True
    try:
        yield
    finally:
        console.quiet = False


def duration_text(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


class _Speed(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(f"{task.speed:,.0f} {task.fields['unit']}/s" if task.speed else "")


@contextlib.contextmanager
def bar(title: str, total: float, unit: str, done: int = 0) -> Iterator[Callable[[float], None]]:
    """Shows speed and time left on a terminal. Yields the function that advances it.

    Long work also prints its projected time once, as soon as its pace is known.
    """
    start: tuple[float, float] | None = None
    projected = False

    def advance(amount: float) -> None:
        nonlocal start, projected
        display.advance(task, amount)
        done = display.tasks[0].completed
        start = start or (time.perf_counter(), done)  # The first unit includes compilation.
        elapsed = time.perf_counter() - start[0]
        if not projected and elapsed > _PACE_SECONDS and done > start[1]:
            projected, speed = True, (done - start[1]) / elapsed
            left = duration_text((total - done) / speed)
            say(f"{title}: about {left} to go, at {speed:,.1f} {unit}/s.")

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        _Speed(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        disable=not console.is_terminal,
    ) as display:
        task = display.add_task(title, total=total, completed=done, unit=unit)
        yield advance
