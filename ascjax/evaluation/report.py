"""`report.html`, which is safe to share: clips lie beside it, and paths are relative.

Users' text in it is escaped.
"""

import base64
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd
import soundfile
from matplotlib.figure import Figure

from ascjax.audio import segments
from ascjax.audio.clips import read_clips
from ascjax.audio.recording import BadAudioError, Recording
from ascjax.datasets.dataset import audio_clips, clip_names, is_absolute
from ascjax.evaluation import plots, summary, tables
from ascjax.evaluation.metrics import hits
from ascjax.evaluation.scores import Scores
from ascjax.frontends import log_mel, scales
from ascjax.inference.model import Model
from ascjax.system import files
from ascjax.system.cores import THREADS

_CLIPS = "report-clips"
_MISTAKES, _SUSPECTS = 6, 12
_RATE, _SECONDS, _HOP, _MELS = 32_000, 10, 512, 96


@dataclass(frozen=True)
class Mistake:
    filename: str
    truth: str
    predicted: str
    confidence: str
    picture: str
    sound: str


def write_page(
    folder: Path,
    title: str,
    sections: Sequence[Any],
    headline: str = "",
    links: Sequence[str] = (),
) -> None:
    """Writes a page of tables, mistakes and figures. `links` are the folders of runs."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    shown = [
        {"title": x[0], "picture": _uri(x[1])} if isinstance(x, tuple) else x for x in sections
    ]
    page = environment.get_template("report.html").render(
        title=title, headline=headline, sections=shown, links=links
    )
    files.write(folder / "report.html", page.encode(errors="replace"))


def write_report(
    folder: Path,
    title: str,
    scores: Scores,
    metrics: dict[str, Any],
    model: Model | None = None,
    leading: Sequence[tables.Table] = (),
    shows_suspects: bool = False,
    clips: pd.DataFrame | None = None,
) -> None:
    """The report of a run, an evaluation or a cross-validation. `clips` are all of a run's."""
    sections: list[Any] = []
    if scores.task.is_exclusive:
        sections.append(("Confusion matrix, in clips", plots.confusion(scores)))
    sections += [*leading, *tables.group_tables(metrics), *tables.robustness_tables(metrics)]
    if (history := folder / "history.jsonl").is_file():
        lines = [json.loads(line) for line in history.read_bytes().splitlines()]
        sections.append(("Learning curves", plots.learning_curves(lines)))
    if (record := folder / "range_test.json").is_file():
        sections.append(("Range test", plots.range_test(files.read_json(record))))
    sections.append(("Calibration", plots.calibration(scores)))
    if model and (banks := _filterbanks(model)):
        sections.append(("Filterbank", plots.filterbank(*banks, model.spec.framing.sample_rate)))
    sections.append(summary.data_table(scores.clips if clips is None else clips))
    sections += [summary.config_table(model.config)] if model else []
    if shows_suspects:
        doubt, heading = scores.doubts, "The labels most likely to be wrong"
        shown = np.argsort(-doubt)[: min(_SUSPECTS, np.count_nonzero(doubt > 0.5))]
    else:
        wrong = np.flatnonzero(hits(scores.clip_probabilities, scores.targets) == 0)
        shown = wrong[np.argsort(-scores.clip_probabilities[wrong].max(axis=1))][:_MISTAKES]
        heading = "Most confident mistakes"
    mistakes = {"title": heading, "mistakes": list(_mistakes(scores, shown, folder))}
    first = [tables.overall_table(metrics), *[mistakes] * bool(len(shown))]
    write_page(folder, title, [*first, *sections], tables.headline(metrics))


def _filterbanks(model: Model) -> tuple[np.ndarray, np.ndarray] | None:
    """The initial and the learned taps, for a network that has a filterbank to show."""
    taps_of: Any = model.spec.network.traits.filterbank
    if (learned := taps_of(model.variables["params"])) is None:
        return None
    return taps_of(None), learned


def _mistakes(scores: Scores, shown: np.ndarray, folder: Path) -> Iterator[Mistake]:
    """Writes each clip's sound and picture beside the page, in place of an earlier report's."""
    for old in (folder / _CLIPS).glob("[0-9][0-9].*"):
        if old.name[2:] in (".mp3", ".png"):
            old.unlink()
    names = _relative(clip_names(scores.clips))
    confidence, predicted = scores.clip_probabilities.max(axis=1), scores.predicted
    # Clips are read and encoded in other threads, while this one draws.
    clips = audio_clips(scores.clips.iloc[shown])
    with ThreadPoolExecutor(THREADS) as pool:
        excerpts = pool.map(lambda clip: read_clips(_excerpt, [clip])[0], clips)
        for number, (index, excerpt) in enumerate(zip(shown, excerpts, strict=True), 1):
            if isinstance(excerpt, BadAudioError):
                continue  # It has moved since it was scored.
            sound, image, seconds = excerpt
            stem, bands = f"{_CLIPS}/{number:02}", scales.slaney_mel_points(0, _RATE / 2, _MELS + 2)
            files.write(folder / f"{stem}.mp3", sound)
            picture = plots.rendered(plots.spectrogram(image, seconds, bands[1:-1]))
            files.write(folder / f"{stem}.png", picture)
            yield Mistake(
                filename=names[index],
                truth=scores.clips["label"].iloc[index],
                predicted=predicted[index] or "nothing",
                confidence=tables.percent(confidence[index]),
                picture=f"{stem}.png",
                sound=f"{stem}.mp3",
            )


def _relative(names: list[str]) -> list[str]:
    """The names, less the folders that all the absolute ones share."""
    folders = {name.rpartition("/")[0] for name in names if is_absolute(name)}
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    depth = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    return [name.split("/", depth)[-1] if is_absolute(name) else name for name in names]


def _excerpt(recording: Recording) -> tuple[bytes, np.ndarray, float]:
    """The first seconds as an MP3 and as a log-mel, and how many those are."""
    first = next(segments.cut(recording, segments.Framing(_RATE, *[_RATE * _SECONDS] * 2)))
    samples, seconds = first.audio[0], first.spans[0, 1]
    kept, sound, peak = round(seconds * _RATE), io.BytesIO(), max(np.abs(samples).max(), 1e-9)
    soundfile.write(sound, 0.7 * samples[:kept] / peak, _RATE, format="MP3")
    image = log_mel(samples, sample_rate=_RATE, n_fft=1024, hop_length=_HOP, n_mels=_MELS)
    return sound.getvalue(), np.asarray(image)[:, : 1 + kept // _HOP], seconds


def _uri(figure: Figure) -> str:
    return "data:image/png;base64," + base64.b64encode(plots.rendered(figure)).decode()
