"""Every measurement that needs a GPU, in one command that stops within eight minutes.

    python -m tools.accelerator OUTPUT [--scenes=TUT] [--events=esc10.csv] [--config.NAME=VALUE]

It times ascjax beside PyTorch, takes a profile, checks the front ends and the networks against
independent truths, and trains the whole recipes on the data that it is given, at both precisions.
OUTPUT gets `results.md` and a log for each job. A job that outlasts its stage is stopped and
reported. It needs the `bench` and `dev` extras.
"""

import argparse
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from ascjax.evaluation.tables import Table
from ascjax.system import files

ROWS = (
    "step/fusion/128 step/resnext/32 step/texture/32 predict/fusion/1 predict/fusion/128 "
    "predict/resnext/32 mel/fusion/128 cqt/resnext/32"
).split()
RECIPES = ("fusion", "resnext", "compact")
# The weight of each stage in sharing out the time. What one does not use goes to the next.
STAGES = {"compare": 5, "benchmark": 1, "accuracy": 4}

Jobs = dict[str, list[str]]


def jobs_of(stage: str, options: argparse.Namespace, overrides: list[str]) -> Jobs:
    """The jobs that a stage runs at once, as arguments to `python -m`."""
    output = options.output
    if stage == "compare":
        flags = "--compile-at-once", "--seconds=0.15", f"--output={output}/compare.json"
        return {"compare": ["tools.compare", *options.rows, *flags]}
    if stage == "benchmark":
        flags = "--config=fusion", f"--trace={output}/trace", f"--output={output}/benchmark.json"
        return {"benchmark": ["ascjax.main", "benchmark", *flags, *overrides]}
    # These compare with librosa, PyTorch and float64 formulas.
    jobs = {f"exact-{x}": ["pytest", "-q", f"tests/{x}"] for x in ("frontends", "ops", "models")}
    data = {"scenes": [f"--data={options.scenes}"]} if options.scenes else {}
    data |= {"events": [f"--data={options.events}", "--holdout=fold=5"]} if options.events else {}
    for kind, recipe, precision in itertools.product(data, RECIPES, ("mixed", "float32")):
        name = f"{recipe}-{kind}-{precision}"
        flags = f"--workdir={output / name}", f"--config.train.precision={precision}"
        jobs[name] = ["ascjax.main", f"--config={recipe}", *data[kind], *flags, *overrides]
    return jobs


def run_stage(jobs: Jobs, seconds: float, output: Path) -> list[list[str]]:
    # Several processes share the device, so none may take all of its memory at the start.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    environment.setdefault("JAX_PLATFORMS", "")  # The tests would otherwise choose the CPU.
    start, running, rows = time.monotonic(), {}, []
    try:
        for name, arguments in jobs.items():
            with (output / f"{name}.log").open("w") as log:
                command = [sys.executable, "-m", *arguments]
                running[name] = subprocess.Popen(
                    command, env=environment, process_group=0, stdout=log, stderr=log
                )
        while running and (elapsed := time.monotonic() - start) < seconds:
            for name in [name for name, process in running.items() if process.poll() is not None]:
                outcome = "failed" if running.pop(name).returncode else "done"
                rows.append([name, outcome, f"{elapsed:.0f}", *scores(output / name)])
            time.sleep(0.2)
    finally:
        for process in running.values():
            os.killpg(process.pid, signal.SIGKILL)
    return sorted(rows + [[name, "out of time", f"{seconds:.0f}", "", ""] for name in running])


def scores(run: Path) -> list[str]:
    if not (run / "metrics.json").is_file():
        return ["", ""]
    clip = files.read_json(run / "metrics.json")["clip"]
    return [f"{clip['accuracy']:.1%}", f"{clip['log_loss']:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--scenes", help="a data set with a test split")
    parser.add_argument("--events", help="a data set with a fold 5")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--rows", nargs="+", default=ROWS, help="the rows of tools.compare")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    options, overrides = parser.parse_known_args()
    if unknown := [word for word in overrides if not word.startswith("--config.")]:
        parser.error(f"unknown arguments: {' '.join(unknown)}")
    options.output.mkdir(parents=True, exist_ok=True)
    deadline, rows, page = time.monotonic() + 60 * options.minutes, [], []
    for index, stage in enumerate(options.stages):
        share = STAGES[stage] / sum(STAGES[later] for later in options.stages[index:])
        jobs = jobs_of(stage, options, overrides)
        rows += run_stage(jobs, share * (deadline - time.monotonic()), options.output)
        if stage in jobs:
            text = (options.output / f"{stage}.log").read_text()[-6000:]
            page.append(f"## {stage.capitalize()}\n\n```text\n{text}```\n")
    table = Table("Jobs", ["Job", "Outcome", "Seconds", "Clips", "Log loss"], rows)
    text = "\n".join([*page, "## Jobs\n", table.markdown()])
    files.write(options.output / "results.md", text)
    print(text)
    sys.exit(any(row[1] != "done" for row in rows))


if __name__ == "__main__":
    main()
