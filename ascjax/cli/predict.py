"""The `predict` command, on files or on a pipe."""

import contextlib
import dataclasses
import itertools
import os
import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import IO, Any

import numpy as np

from ascjax.audio import pcm
from ascjax.audio.clips import Clip
from ascjax.audio.clock import start_time
from ascjax.audio.decoding import find_files, from_pipe, is_audio
from ascjax.audio.recording import BadAudioError, InMemory
from ascjax.cli.flags import Invocation
from ascjax.cli.models import load_models
from ascjax.errors import UserError, listing
from ascjax.inference import audioset_model, event_tables, output
from ascjax.inference.classifier import Classifier
from ascjax.inference.counts import counts_of
from ascjax.inference.events import Found
from ascjax.inference.prediction import Prediction
from ascjax.system import files, outputs
from ascjax.system.progress import say
from ascjax.system.workers import refuse_or_skip

_PIPE, _YAMNET_TOP = "-", 5
_HEADERLESS = (".pcm", ".raw")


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


def _format(flags: Any, paths: list[str]) -> str:
    """The output's format, once the flags are known to go together."""
    has_events = flags.events or flags.counts
    by_suffix = {".json": "json"} | (
        {".txt": "audacity"} if flags.events and not flags.counts else {}
    )
    form = flags.format or by_suffix.get(Path(flags.output or "").suffix.lower(), "csv")
    is_picture = Path(flags.plot or "").suffix.lower() in (".png", ".pdf", ".svg")
    columns = flags.timeline or flags.embeddings or flags.top
    needs_files = has_events or flags.plot or flags.smooth or flags.embeddings or flags.output
    for is_wrong, message in (
        (flags.plot and not is_picture, "--plot takes a .png, .pdf or .svg"),
        (flags.plot and flags.plot == flags.output, "--plot and --output name the same file"),
        (form == "dcase" and (columns or has_events), "DCASE's format is fixed"),
        (flags.timeline and flags.embeddings, "Embeddings are of whole files; drop --timeline"),
        (has_events and columns, "--events has no --timeline, --embeddings or --top"),
        (flags.counts and form not in ("csv", "json"), "--counts are written as CSV or JSON"),
        (form == "raven" and not flags.events, "A Raven table needs --events"),
        (flags.smooth and not (flags.timeline or flags.plot), "--smooth needs --timeline"),
        (
            flags.min_seconds is not None and not (has_events or flags.plot),
            "--min_seconds needs --events",
        ),
        (form == "audacity" and not flags.events, "Audacity's labels need --events"),
        (form == "audacity" and len(paths) > 1, "Audacity's labels are of a single file"),
        (
            flags.plot and len(paths) > 1 and not flags.counts,
            "--plot draws one recording; name a single file",
        ),
        (
            any(map(_is_headerless, paths)) and not flags.sample_rate,
            "Give --sample_rate for raw audio",
        ),
        (
            flags.sample_rate and not any(x == _PIPE or _is_headerless(x) for x in paths),
            "--sample_rate is for raw samples, from a pipe or a .pcm or .raw file",
        ),
        (flags["channels"].present and not flags.sample_rate, "--channels needs --sample_rate"),
        (is_audio(flags.output or ""), "--output names an audio file; give a .csv or .json"),
        (
            _PIPE in paths and (needs_files or len(paths) > 1 or form == "dcase"),
            "A pipe is read alone, and gives only a timeline, on standard output",
        ),
    ):
        if is_wrong:
            raise UserError(f"{message}. See `ascjax predict --help`.")
    return form


def _write_rows(file: IO[str], form: str, rows: Iterator[dict[str, Any]], top: int) -> None:
    output.write_json(file, rows) if form == "json" else output.write_csv(file, rows, top)


def _is_headerless(path: str) -> bool:
    return path.lower().endswith(_HEADERLESS)


def _clip(path: str, flags: Any) -> Clip:
    if not (
        _is_headerless(path)
        and Path(path).is_file()
        and Path(path).stat().st_size >= 2 * flags.channels
    ):
        return Clip(path)
    shape = Path(path).stat().st_size // (2 * flags.channels), flags.channels
    samples = np.memmap(path, "<i2", "r", shape=shape)
    return Clip(InMemory(path, samples, flags.sample_rate))


def _live_rows(classifier: Classifier, flags: Any, top: int) -> Iterator[dict[str, Any]]:
    layout = pcm.Layout(flags.sample_rate, flags.channels) if flags.sample_rate else None
    try:
        recording = from_pipe(sys.stdin.fileno(), layout)
        stream = classifier.stream(recording.sample_rate, overlap=flags.overlap)
        for block in itertools.chain(recording.blocks, [None]):
            for window in stream.close() if block is None else stream.push(block):
                yield output.window_record("stdin", window, classifier.labels, top)
                sys.stdout.flush()  # The writer has taken the row by now.
    except pcm.OtherFormatError as error:
        raise UserError(
            f"The pipe's audio {error}. Name the file itself, convert it with `ffmpeg -i INPUT -f "
            "wav -`, or for raw 16-bit samples give --sample_rate."
        ) from None
    except BadAudioError as error:
        raise UserError(f"The pipe's audio {error}.") from None


def _draw(path: str, picture: str, *data: Any) -> None:
    from ascjax.evaluation import plots  # Matplotlib takes a while to import.

    figure, form = getattr(plots, picture)(*data), Path(path).suffix[1:].lower()
    files.write(Path(path), plots.rendered(figure, form, "ascjax timeline"))


def _clocks(paths: list[str], flags: Any) -> dict[str, datetime | None]:
    clocks = {path: start_time(path) for path in paths if flags.events or flags.counts}
    if flags.counts and (unknown := [x for x in paths if not clocks[x] and Path(x).is_file()]):
        raise UserError(
            f"--counts needs the time at which each recording began, and {listing(unknown, 3)} "
            "state none. Put it in the name, as in site_20260514_063000.wav. An AudioMoth's T.WAV "
            "files must first be expanded, with its configuration app."
        )
    return clocks


def _write_events(
    file: IO[str], form: str, found: Iterator[Found], model: Classifier, flags: Any, has_times: bool
) -> None:
    if flags.counts:
        counts = list(counts_of(found, model.labels, flags.counts))
        event_tables.write_counts(file, form, counts)
        if flags.plot and counts:
            _draw(flags.plot, "counts", counts, flags.counts)
    elif form == "raven":
        framings = [member.spec.framing for member in model.members]
        event_tables.write_raven(file, found, max(x.cutoff or x.sample_rate // 2 for x in framings))
    elif form == "audacity":
        event_tables.write_audacity(file, found)
    else:
        event_tables.write_events(file, form, found, has_times)


def _as_listed(path: str, table: str | None) -> str:
    """A file's name in a table of events. `--data` finds it from the table's own folder."""
    if table is None or Path(path).is_absolute() or Path(table).resolve().parent == Path.cwd():
        return path
    return os.path.relpath(Path(path).absolute(), Path(table).resolve().parent)


def predict(call: Invocation) -> None:
    flags, paths, problems = call.flags, _audio_files(call.operands), {}
    form, clocks = _format(flags, paths), _clocks(paths, flags)
    if flags.output:
        outputs.claim_table(Path(flags.output), "predict")
    if flags.plot:
        outputs.claim_file(flags.plot, "plot")
    classifier, unanswered = load_models(call), output.Unanswered()
    top = _YAMNET_TOP * (flags.model == [audioset_model.NAME]) if flags.top is None else flags.top
    if paths == [_PIPE]:
        return _write_rows(sys.stdout, form, _live_rows(classifier, flags, top), top)

    has_events = flags.events or flags.counts

    def found(path: str, result: Prediction) -> Found:
        events, seconds = result.events(flags.min_seconds), float(result.timeline.edges[-1])
        return Found(_as_listed(path, flags.output), events, seconds, clocks[path])

    def results() -> Iterator[tuple[str, Prediction]]:
        answers = classifier.predict_clips([_clip(x, flags) for x in paths], flags.overlap)
        for path, result in zip(paths, answers, strict=True):
            if isinstance(result, BadAudioError):
                problems[path] = result
                continue
            if flags.smooth:
                result = dataclasses.replace(
                    result, timeline=result.timeline.smoothed(flags.smooth)
                )
            if flags.plot and not flags.counts:
                _draw(flags.plot, "timeline", result, result.events(flags.min_seconds))
            if not (has_events and result.reason and result.events(flags.min_seconds)):
                unanswered.note(path, result)
            yield path, result

    target = outputs.replacing_table(Path(flags.output), "predict") if flags.output else None
    with target or contextlib.nullcontext(sys.stdout) as file:
        if form == "dcase":
            output.write_dcase(file, classifier.labels, results())
        elif has_events:
            recordings = itertools.starmap(found, results())
            _write_events(file, form, recordings, classifier, flags, any(clocks.values()))
        else:
            _write_rows(
                file, form, output.records(results(), flags.timeline, flags.embeddings, top), top
            )
        if len(problems) == len(paths):  # An older output must not be replaced by an empty one.
            refuse_or_skip(problems, skip=None)
    for message in unanswered.messages() if form != "dcase" else ():
        say(message)
    refuse_or_skip(problems, skip=None)
