"""Where an accelerator's time goes in a train step: each kernel, with the layer that it is from.

python -m tools.kernels RECIPE [--config.NAME=VALUE ...]
"""

import collections
import re
import sys
import tempfile
from pathlib import Path

import jax

from ascjax import recipe
from ascjax.evaluation.tables import Table
from ascjax.machine import runtime
from ascjax.machine.program_cache import cache_compilations
from ascjax.system import files
from ascjax.workflows.benchmark import BareStep
from ascjax.workflows.timing import timed

_DISPATCHES, _ROWS = 3, 70


def kernel_microseconds(step: BareStep) -> dict[tuple[str, str], float]:
    """The mean time in one step of each kernel, by its operation and its name."""
    totals: dict[tuple[str, str], float] = collections.defaultdict(float)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready([step() for _ in range(_DISPATCHES)])
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    planes = (plane for plane in profile.planes if plane.name.startswith("/device"))
    for line in (line for plane in planes for line in plane.lines if "Stream" in line.name):
        for event in line.events:
            totals[str(dict(event.stats).get("hlo_op", "")), event.name] += event.duration_ns
    steps = _DISPATCHES * runtime.steps_per_dispatch()
    return {kernel: total / 1000 / steps for kernel, total in totals.items()}


def origins(program: str) -> dict[str, str]:
    """The result's shape and the source of each operation in a compiled program's text."""
    found = re.findall(r'%(\S+) = (.*?) [\w-]+\((?:.*op_name="([^"]*)")?', program)
    return {
        name.replace(".", "_"): f"{re.sub(r'{[^}]*}', '', shape)[:60]} {source[-70:]}"
        for name, shape, source in found
    }


def main(name: str, *flags: str) -> None:
    cache_compilations(files.cache_root())
    config = recipe(name).override(dict(x.removeprefix("--config.").split("=") for x in flags))
    step = BareStep(config, 1)
    seconds, compile_seconds = timed(step)
    times, sources = kernel_microseconds(step), origins(step.compiled().as_text())
    rows = [
        [sources.get(op.replace(".", "_")) or sources.get(kernel, ""), kernel[:50], f"{time:.1f}"]
        for (op, kernel), time in sorted(times.items(), key=lambda item: -item[1])[:_ROWS]
    ]
    note = (
        f"{len(times)} kernels take {sum(times.values()):,.0f} µs. {step.segments / seconds:,.0f} "
        f"segments/s, after {compile_seconds:.0f} s of compiling."
    )
    Table(
        f"A step of {name} on {runtime.hardware(1)}", ["Result", "Kernel", "µs"], rows, note
    ).print()


if __name__ == "__main__":
    main(*sys.argv[1:])
