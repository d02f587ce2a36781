"""The commands that take a config."""

from pathlib import Path
from typing import Any

from ascjax import recipes
from ascjax.cli.flags import Invocation
from ascjax.config import Config
from ascjax.errors import UserError
from ascjax.evaluation import tables
from ascjax.system import files, outputs
from ascjax.system.progress import duration_text, say

_DEMO = {"train.epochs": 5, "train.min_steps": 0, "train.batch_size": 16}
_DEMO_RATE = 0.01


def _config(call: Invocation) -> Config:
    return recipes.recipe(call.flags.config).override(call.overrides)


def _run_options(call: Invocation) -> dict[str, Any]:
    return {"cache_dir": call.flags.cache_dir, "skip_bad_files": call.flags.skip_bad_files}


def _numbers(call: Invocation, flag: str) -> list[int]:
    words = getattr(call.flags, flag)
    if not all(word.isdecimal() for word in words):
        raise UserError(f"--{flag} takes whole numbers separated by commas, such as 8,16.")
    return [int(word) for word in words]


def train(call: Invocation) -> None:
    from ascjax.datasets.demo import demo_scenes
    from ascjax.datasets.layouts import load_dataset

    flags, config = call.flags, _config(call)
    is_demo = flags.data is None
    if is_demo:
        rate = {"train.learning_rate": config.train.learning_rate or _DEMO_RATE}
        config = config.override(_DEMO | rate | call.overrides)
        say("This is a demo: a short schedule on synthetic scenes. For real audio, add --data.")
    dataset = load_dataset(
        demo_scenes(files.cache_root(flags.cache_dir)) if is_demo else flags.data
    )
    options = _run_options(call)

    from ascjax.training import run

    names = ("demo", config.name) if is_demo else (config.name, dataset.name, flags.holdout)
    workdir = Path(flags.workdir or run.default_workdir(*names))
    metrics = run.train(config, dataset, workdir, holdout=flags.holdout, **options)
    say(f"Open {workdir / 'report.html'}, or classify: ascjax predict --model={workdir} PATH")
    if is_demo:
        say(f"To train on a folder per class: ascjax --config={flags.config} --data=FOLDER")
    say("")
    title = "Test results" + " on synthetic demo scenes" * is_demo
    for table in (*tables.robustness_tables(metrics), tables.overall_table(metrics, title)):
        table.print()
    print(tables.headline(metrics))


def crossval(call: Invocation) -> None:
    flags, config, options = call.flags, _config(call), _run_options(call)

    from ascjax.workflows import crossval

    metrics = crossval.crossval(
        config, flags.data, flags.by, flags.workdir, folds=flags.folds, **options
    )
    crossval.fold_table(metrics).print()
    tables.overall_table(metrics, "Out-of-fold results").print()


def _variation(text: str) -> dict[str, list[str]]:
    name, equals, values = text.removeprefix("config.").partition("=")
    if not (equals and values):
        raise UserError(f"Write --vary as NAME=A,B,C, such as model.width=16,32, not {text!r}.")
    return {name: [value.strip() for value in values.split(";" if ";" in values else ",")]}


def study(call: Invocation) -> None:
    flags, options = call.flags, _run_options(call)

    from ascjax.evaluation.study_tables import study_tables
    from ascjax.workflows.study import run_study

    options |= {"changes": call.overrides, "seeds": _numbers(call, "seeds") or None}
    options |= {"vary": _variation(flags.vary)} if flags.vary else {}
    rows = run_study(flags.config, flags.data, flags.workdir, holdout=flags.holdout, **options)
    for table in study_tables(rows):
        table.print()


def describe(call: Invocation) -> None:
    config = _config(call)
    if call.flags.output:
        outputs.claim_file(call.flags.output, "describe")

    from ascjax.workflows import describe

    result = describe.describe(config, call.flags.classes)
    rows = [
        [x["name"], " × ".join(map(str, x["output"])), f"{x['parameters']:,}", f"{x['macs']:,}"]
        for x in result["layers"]
    ]
    rows.append(["Total", "", f"{result['parameters']:,}", f"{result['macs']:,}"])
    note = (
        f"{files.size_text(result['parameter_bytes'])} of parameters and "
        f"{result['macs_per_second'] / 1e6:,.1f} million MACs a second: "
        f"{'within' if result['within_dcase_limits'] else 'over'} DCASE's low-complexity limits "
        f"of {files.size_text(describe.LIMIT_BYTES)} and {describe.LIMIT_MACS / 1e6:g} million."
    )
    title = f"{config.name}, for {result['classes']} classes and one segment"
    tables.Table(title, ["Layer", "Output", "Parameters", "MACs"], rows, note).print()
    if call.flags.output:
        files.write_json(Path(call.flags.output), result)


def benchmark(call: Invocation) -> None:
    flags, config = call.flags, _config(call)
    if flags.output:
        outputs.claim_file(flags.output, "benchmark")

    from ascjax.workflows.benchmark import benchmark

    sizes = _numbers(call, "batch_sizes")
    result = benchmark(config, sizes, flags.precisions, flags.segments, flags.trace)
    header = [
        "Precision",
        "Batch",
        "Devices",
        "Segments/s",
        "GFLOP/s",
        "Compile",
        "Memory",
        "Recipe",
    ]
    rows = [
        [
            row["precision"],
            str(row["batch_size"]),
            str(row["devices"]),
            f"{row['segments_per_second']:,.1f}",
            f"{row['flops_per_second'] / 1e9:,.0f}",
            duration_text(row["compile_seconds"]),
            files.size_text(row["memory_bytes"]),
            duration_text(row["projected_seconds"]),
        ]
        for row in result["train"]
    ]
    note = f"Recipe: the time for {config.train.epochs} epochs of {flags.segments:,} segments."
    tables.Table(f"Training {config.name} on {result['hardware']}", header, rows, note).print()
    stages = result["stage_seconds_per_segment"].items()
    rows = [[name.replace("_", " "), f"{1000 * seconds:.3f}"] for name, seconds in stages]
    tables.Table("A step on one device", ["Stage", "ms per segment"], rows).print()
    (bare,), reached = result["predict"], result["segments_per_second_on_files"]
    speeds = {
        "The bare train step": result["train_segments_per_second"],
        "train: its loop, with loading and checkpoints": reached["train_loop"],
        "train: a short run, from decoding to the report": reached["train_start_to_end"],
        f"A bare prediction of {bare['batch_size']}, one at a time": bare["segments_per_second"],
        "predict: one long file": reached["predict_one_file"],
        "predict: a file for each segment": reached["predict_files"],
    }
    rows = [[name, f"{speed:,.1f}"] for name, speed in speeds.items()]
    tables.Table("What the commands reach on files", ["Work", "Segments/s"], rows).print()
    if flags.output:
        files.write_json(Path(flags.output), result)
