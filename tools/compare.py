"""Times ascjax and its peers in turn on this machine, and prints the table of ratios.

    python -m tools.compare [PATTERN...] [--no-compile] [--output=F.json]

A pattern such as 'train/fusion/*' picks rows. Each side of each row runs in a process of its own,
with the same allocator settings and the same timer.
"""

import argparse
import fnmatch
import importlib
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from ascjax import files
from ascjax.evaluation.tables import Table
from ascjax.ops import memory
from ascjax.progress import say
from tools.cases import CASES, Case, write_files


def measure(side: str, case: Case, folder: Path, compiled: bool) -> list[dict[str, Any]]:
    memory.keep_freed_memory()
    from ascjax.workflows.benchmark import timed

    results = []
    for name, precision, function in importlib.import_module(side).ways(case, folder, compiled):
        seconds, extra = timed(function)
        say(f"{case.name}: {name}, {precision}: {case.batch / seconds:,.1f}/s")
        speeds = {"per_second": case.batch / seconds, "compile_seconds": extra}
        results.append({"name": name, "precision": precision, **speeds})
    return results


def rows_of(case: Case, ours: list[dict[str, Any]], peers: list[dict[str, Any]]) -> list[list[str]]:
    """A row against the fastest peer at each precision, and against the report's own stack."""
    rows = []
    for kind in dict.fromkeys(peer["precision"] for peer in peers):
        peer = max((x for x in peers if x["precision"] == kind), key=lambda x: x["per_second"])
        own = ours[0] if kind == "float32" else max(ours, key=lambda x: x["per_second"])
        rows.append(
            [
                case.name,
                f"{own['per_second']:,.1f} {own['precision']}",
                f"{peer['per_second']:,.1f}",
                peer["name"] + f", {kind}" * (kind != "report"),
                f"{own['per_second'] / peer['per_second']:.2f}",
                f"{own['compile_seconds']:.0f} / {peer['compile_seconds']:.0f}",
            ]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--output", type=Path, help="a JSON file for every measurement")
    options = parser.parse_args()
    cases = [c for c in CASES if any(fnmatch.fnmatch(c.name, x) for x in options.patterns)]
    if not cases:
        parser.error(f"no row matches; the rows are {', '.join(case.name for case in CASES)}")
    rows, record, fresh = [], {}, multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        if any(case.work == "prepare" for case in cases):
            write_files(Path(folder))
        for case in cases:
            sides = {}
            for side in ("ours", "peers"):
                with ProcessPoolExecutor(1, fresh) as process:
                    task = f"tools.{side}", case, Path(folder), not options.no_compile
                    sides[side] = process.submit(measure, *task).result()
            rows += rows_of(case, **sides)
            record[case.name] = sides
            if options.output:
                files.write_json(options.output, record)
    header = ["Work/recipe/batch", "Ours, per s", "Peer, per s", "Peer", "Ratio", "Compile (s)"]
    Table("ascjax beside its fastest peers", header, rows).print()


if __name__ == "__main__":
    main()
