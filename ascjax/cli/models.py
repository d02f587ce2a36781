"""The commands that take saved models."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ascjax import files, outputs
from ascjax.cli.flags import Invocation
from ascjax.data.audio import find_files, is_audio
from ascjax.data.clips import Clip
from ascjax.data.recording import BadAudioError
from ascjax.data.workers import refuse_or_skip
from ascjax.errors import UserError
from ascjax.evaluation import tables
from ascjax.inference import audioset_model, output
from ascjax.inference.classifier import Classifier, load
from ascjax.inference.prediction import Prediction
from ascjax.progress import say

_YAMNET_TOP = 5


def _load(call: Invocation) -> Classifier:
    options: Any = {
        name: call.flags[name].value for name in ("without", "always_answer", "cache_dir")
    }
    return load(call.flags.model, **options)


def _audio_files(operands: list[str]) -> list[str]:
    paths = []
    for operand in operands:
        if not Path(operand).is_dir():
            paths.append(operand)
        elif names := find_files(Path(operand)):
            paths += [str(Path(operand, name)) for name in names]
        else:
            raise UserError(f"{operand} holds no audio files.")
    if not paths:
        raise UserError("Name the files or folders to classify: ascjax predict --model=W PATH...")
    return list(dict.fromkeys(paths))


def predict(call: Invocation) -> None:
    flags, paths, problems = call.flags, _audio_files(call.operands), {}
    form = flags.format or ("json" if (flags.output or "").lower().endswith(".json") else "csv")
    picture = Path(flags.plot or "").suffix[1:].lower()
    for is_wrong, message in (
        (flags.plot and picture not in ("png", "pdf", "svg"), "--plot takes a .png, .pdf or .svg"),
        (flags.plot and flags.plot == flags.output, "--plot and --output name the same file"),
        (
            form == "dcase" and (flags.timeline or flags.embeddings or flags.top),
            "DCASE's format is fixed",
        ),
        (flags.timeline and flags.embeddings, "Embeddings are of whole files; drop --timeline"),
        (flags.smooth and not (flags.timeline or flags.plot), "--smooth needs --timeline"),
        (flags.plot and len(paths) > 1, "--plot draws one recording; name a single file"),
        (is_audio(flags.output or ""), "--output names an audio file; give a .csv or .json"),
    ):
        if is_wrong:
            raise UserError(f"{message}. See `ascjax predict --help`.")
    for path, kind in ((flags.output, "predict"), (flags.plot, "plot")):
        if path:
            outputs.claim_file(path, kind)
    classifier, unanswered = _load(call), output.Unanswered()
    is_yamnet = classifier.members[0].config.model.architecture == audioset_model.NAME
    top = (
        _YAMNET_TOP * (is_yamnet and len(classifier.labels) > 100)
        if flags.top is None
        else flags.top
    )

    def results() -> Iterator[tuple[str, Prediction]]:
        answers = classifier.predict_clips(list(map(Clip, paths)), flags.overlap)
        for path, result in zip(paths, answers, strict=True):
            if isinstance(result, BadAudioError):
                problems[path] = result
                continue
            if flags.smooth:
                result = dataclasses.replace(
                    result, timeline=result.timeline.smoothed(flags.smooth)
                )
            if flags.plot:
                from ascjax.evaluation import plots

                figure = plots.timeline(result.timeline, result.labels)
                files.write(Path(flags.plot), plots.rendered(figure, picture, "ascjax timeline"))
            unanswered.note(path, result)
            yield path, result

    target = files.replacing(Path(flags.output)) if flags.output else None
    with target or contextlib.nullcontext(sys.stdout) as file:
        if form == "dcase":
            output.write_dcase(file, classifier.labels, results())
        else:
            rows = output.records(results(), flags.timeline, flags.embeddings, top)
            output.write_json(file, rows) if form == "json" else output.write_csv(file, rows, top)
        if len(problems) == len(paths):  # before an older output is replaced by an empty one
            refuse_or_skip(problems, skip=None)
    for message in unanswered.messages() if form != "dcase" else ():
        say(message)
    refuse_or_skip(problems, skip=None)


def evaluate(call: Invocation) -> None:
    from ascjax.workflows.evaluate import evaluate

    flags = call.flags
    options = {"holdout": flags.holdout, "skip_bad_files": flags.skip_bad_files}
    options |= {"robustness": flags.robustness, "microphones": flags.microphones}
    metrics = evaluate(_load(call), flags.data, flags.output, **options)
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
    from ascjax.inference.export import export

    gap = export(_load(call), Path(call.flags.output))
    say(f"Wrote {call.flags.output}. Its probabilities are within {gap:.1g} of the model's.")


def submit(call: Invocation) -> None:
    from ascjax.workflows.submit import submit

    flags = call.flags
    folder = Path(flags.output or flags.label)
    submit(_load(call), flags.data, flags.label, flags.task, folder, flags.development)
    say(
        f"Wrote the entry to {folder}, in the form of 2020's Task 1a or 2021's Task 1b; other "
        f"years ask for other fields. In {flags.label}.meta.yaml, add its name, its authors with "
        "one marked as corresponding, and the details of any external data."
    )
