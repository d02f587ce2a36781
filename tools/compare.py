"""Times ascjax and its peers in turn on this machine, and prints the table of ratios.

    python -m tools.compare [PATTERN...] [--no-compile] [--rounds=3] [--output=F.json]

A pattern such as 'step/fusion/*' picks rows. Each side of each row runs in a process of its own,
with the same allocator settings and the same timer. The sides alternate for several rounds, so that
a slow spell of the machine falls on both.
"""

import argparse
import contextlib
import fnmatch
import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import jax

from ascjax.evaluation.tables import Table
from ascjax.machine import memory
from ascjax.system import files
from ascjax.system.progress import say
from ascjax.workflows.timing import median_seconds
from tools import limits
from tools.cases import CASES, Case, Contender

SIDES = ("ours", "peers")
_HEADER = ["Work/recipe/batch", "Ours/s", "Peer/s", "Peer", "Ratio", "Range", "Of the limit"]

_contenders: list[Contender] = []  # A worker keeps its compiled contenders here between rounds.


@dataclass
class Timing:
    """One contender's first call, which includes compilation, and its speed in each round."""

    name: str
    kind: str
    first_seconds: float
    per_second: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.per_second)


def _warm_up(side: str, case: Case, folder: Path, compiled: bool) -> list[Timing]:
    if side == "peers":
        memory.keep_freed_memory()  # Our side sets the same, as the command line does.
    timings = []
    for contender in importlib.import_module(f"tools.{side}").contenders(case, folder, compiled):
        start = time.perf_counter()
        jax.block_until_ready(None if contender.times_itself else contender.run())
        timings.append(Timing(contender.name, contender.kind, time.perf_counter() - start))
        _contenders.append(contender)
    return timings


def _time_round(seconds: float) -> list[float]:
    times = [x.run() if x.times_itself else median_seconds(x.run, seconds) for x in _contenders]
    return [time / x.repeats for time, x in zip(times, _contenders, strict=True)]


def _worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def measure(
    cases: list[Case], scratch: Path, options: argparse.Namespace
) -> dict[Case, dict[str, list[Timing]]]:
    """Compiles these rows all at once, and times each when the machine is quiet again."""
    record, folders = {}, {case: scratch / case.name.replace("/", "-") for case in cases}
    for case, folder in folders.items():
        case.write_files(folder / "audio")
    with contextlib.ExitStack() as stack:
        workers = {(case, side): stack.enter_context(_worker()) for case in cases for side in SIDES}
        warming = {
            (case, side): worker.submit(_warm_up, side, case, folders[case], not options.no_compile)
            for (case, side), worker in workers.items()
        }
        errors = {job: error for job, future in warming.items() if (error := future.exception())}
        for (case, side), error in errors.items():  # One failure must not cost the other rows.
            say(f"{case.name}: {side} failed: {error!r}")
        for case in (case for case in cases if not any((case, side) in errors for side in SIDES)):
            record[case] = {side: warming[case, side].result() for side in SIDES}
            for side in SIDES * options.rounds:
                times = workers[case, side].submit(_time_round, options.seconds).result()
                for timing, seconds in zip(record[case][side], times, strict=True):
                    timing.per_second.append(case.items / seconds)
            for timing in record[case]["ours"] + record[case]["peers"]:
                say(f"{case.name}: {timing.name}, {timing.kind}: {timing.median:,.1f}/s")
    return record


def rows_of(case: Case, ours: list[Timing], peers: list[Timing], least: float) -> list[list[str]]:
    """A row against the fastest peer of each kind."""
    (own,), rows = ours, []
    for kind in dict.fromkeys(peer.kind for peer in peers):
        peer = max((x for x in peers if x.kind == kind), key=lambda x: x.median)
        ratios = [a / b for a, b in zip(own.per_second, peer.per_second, strict=True)]
        rows.append(
            [
                case.name,
                f"{own.median:,.1f}",
                f"{peer.median:,.1f}",
                f"{peer.name}, {kind}",
                f"{statistics.median(ratios):.2f}",
                f"{min(ratios):.2f} to {max(ratios):.2f}",
                f"{own.median * least:.0%}",
            ]
        )
    return rows


def _as_json(record: dict[Case, dict[str, list[Timing]]]) -> dict[str, Any]:
    return {
        case.name: {side: list(map(asdict, timings)) for side, timings in sides.items()}
        for case, sides in record.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--compile-at-once", action="store_true", help="compile all rows at once")
    parser.add_argument("--rounds", type=int, default=3, help="how often the sides alternate")
    parser.add_argument("--seconds", type=float, default=1, help="for one contender in one round")
    parser.add_argument("--output", type=Path, help="a JSON file for every measurement")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The processes share a GPU.
    matches = (c for x in options.patterns for c in CASES if fnmatch.fnmatch(c.name, x))
    cases = list(dict.fromkeys(matches))
    if not cases:
        parser.error(f"no row matches; the rows are {', '.join(case.name for case in CASES)}")
    record = {}
    with tempfile.TemporaryDirectory() as scratch:
        for wave in [cases] if options.compile_at_once else [[case] for case in cases]:
            record |= measure(wave, Path(scratch), options)
            if options.output:  # A run that is stopped keeps the rows that it has finished.
                files.write_json(options.output, {"rows": _as_json(record)})
    with _worker() as worker:
        most = worker.submit(limits.ceilings).result()
    if options.output:
        files.write_json(options.output, {"ceilings": most, "rows": _as_json(record)})
    rows = []
    for case, sides in record.items():
        least = limits.least_seconds(case, most["flops"], most["bytes"])
        rows += rows_of(case, **sides, least=least)
    note = f"The limit: {most['flops'] / 1e9:,.0f} GFLOP/s and {most['bytes'] / 1e9:,.0f} GB/s."
    Table(f"ascjax beside its fastest peers, on {most['hardware']}", _HEADER, rows, note).print()
    sys.exit(len(record) < len(cases))


if __name__ == "__main__":
    main()
