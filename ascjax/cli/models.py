"""The commands that take saved models."""

from pathlib import Path
from typing import Any

from ascjax.cli.flags import Invocation
from ascjax.errors import UserError
from ascjax.evaluation import tables
from ascjax.inference.classifier import Classifier, load
from ascjax.system import files, outputs
from ascjax.system.progress import say


def load_models(call: Invocation) -> Classifier:
    options: Any = {
        name: call.flags[name].value for name in ("without", "always_answer", "cache_dir")
    }
    return load(call.flags.model, **options)


def evaluate(call: Invocation) -> None:
    from ascjax.workflows.evaluate import evaluate

    flags = call.flags
    options = {"holdout": flags.holdout, "skip_bad_files": flags.skip_bad_files}
    options |= {"robustness": flags.robustness, "microphones": flags.microphones}
    metrics = evaluate(load_models(call), flags.data, flags.output, **options)
    for table in (
        *tables.group_tables(metrics),
        *tables.robustness_tables(metrics),
        tables.overall_table(metrics),
    ):
        table.print()


def compare(call: Invocation) -> None:
    from ascjax.workflows.evaluate import compare

    flags = call.flags
    if len(flags.model) != 2:
        raise UserError("`ascjax compare` takes two models: --model=FIRST,SECOND.")
    if flags.output:
        outputs.claim_file(flags.output, "compare")
    first, second = (load(path, cache_dir=flags.cache_dir) for path in flags.model)
    result = compare(first, second, flags.data, flags.holdout, flags.skip_bad_files)
    tables.paired_table(result, *flags.model).print()
    if flags.output:
        files.write_json(Path(flags.output), result)


def export(call: Invocation) -> None:
    from ascjax.export.writing import export, require_onnx

    flags, path = call.flags, Path(call.flags.output)
    if bool(flags.data) != flags.int8:
        raise UserError("--int8 goes with --data, to calibrate and score it on.")
    model, convert = load_models(call), None
    if flags.int8:
        require_onnx()
        from ascjax.export.int8 import quantizer

        convert = quantizer(model, flags.data, flags.holdout, files.cache_root(flags.cache_dir))
    gap = export(model, path, convert, flags.whole)
    check = "" if flags.int8 else f" Its probabilities are within {gap:.1g} of the model's."
    say(f"Wrote {path} ({files.size_text(path.stat().st_size)}).{check}")


def submit(call: Invocation) -> None:
    from ascjax.workflows.submit import submit

    flags = call.flags
    folder = Path(flags.output or flags.label)
    submit(load_models(call), flags.data, flags.label, flags.task, folder, flags.development)
    say(
        f"Wrote the entry to {folder}, in the form of 2020's Task 1a or 2021's Task 1b; other "
        f"years ask for other fields. In {flags.label}.meta.yaml, add its name, its authors with "
        "one marked as corresponding, and the details of any external data."
    )
