"""Pictures of runs and results. Each function returns a figure; none touches pyplot's state."""

import collections
import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, dates
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, MultipleLocator

from ascjax.evaluation.metrics import hits
from ascjax.evaluation.scores import Scores
from ascjax.inference.counts import PERIODS, Count
from ascjax.inference.events import Event
from ascjax.inference.prediction import Prediction

MAX_NAMED_CLASSES = 50

_MOST_TAGS, _MOST_COLUMNS = 15, 800
_CLOCK_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800)
# These are pale enough to carry black text.
_COLOURS = (*colormaps["tab20"](range(1, 20, 2)), *colormaps["Set2"](range(7)))


def rendered(figure: Figure, form: str = "png", title: str = "") -> bytes:
    """The figure as PNG, PDF or SVG, with any `title` in its metadata."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The tables carry the same names.
        figure.savefig(buffer, format=form, dpi=100, metadata={"Title": title} if title else None)
    return buffer.getvalue()


def _figure(width: float, height: float, columns: int = 1, **shared: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(1, columns, **shared)


def _names(labels: Sequence[str]) -> list[str]:
    """Short enough to fit, and never read as mathematics."""
    return [(x if len(x) <= 28 else x[:27] + "…").replace("$", r"\$") for x in labels]


def learning_curves(history: Sequence[dict[str, Any]]) -> Figure:
    panels = {
        "Loss": {"train_loss": "training", "validation_log_loss": "validation"},
        "Clip accuracy": {"validation_accuracy": "validation"},
        "Learning rate at the epoch's end": {"learning_rate": ""},
    }
    panels = {title: keys for title, keys in panels.items() if keys.keys() & history[0].keys()}
    figure, axes = _figure(9.6, 3, len(panels))
    for axis, (title, keys) in zip(axes, panels.items(), strict=True):
        for key in (key for key in keys if key in history[0]):
            points = np.array([(line["epoch"], line[key]) for line in history])
            axis.plot(*points.T, ".-", label=keys[key])
        axis.set(title=title, xlabel="Epoch")
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
        if any(keys.values()):
            axis.legend()
    return figure


def range_test(record: dict[str, Any]) -> Figure:
    figure, axis = _figure(6, 3.2)
    for losses in record["losses"]:
        axis.plot(record["rates"][: len(losses)], losses, color="C0", alpha=0.5, linewidth=1)
    axis.axvline(record["peak_rate"], color="C3", label=f"chosen peak, {record['peak_rate']:.3g}")
    top = 2 * max(losses[0] for losses in record["losses"])
    axis.set(xscale="log", xlabel="Learning rate", ylabel="Loss of each sweep", ylim=(0, top))
    axis.legend()
    return figure


def confusion(scores: Scores) -> Figure:
    size = len(scores.labels)
    counts = np.zeros((size, size), int)
    np.add.at(counts, (scores.targets.argmax(axis=1), scores.clip_probabilities.argmax(axis=1)), 1)
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    side = min(12, 3.5 + 0.25 * size)
    figure, axis = _figure(side, side)
    axis.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axis.set(xlabel="Predicted", ylabel="True")
    if size <= MAX_NAMED_CLASSES:
        axis.set_xticks(range(size), _names(scores.labels), rotation=90)
        axis.set_yticks(range(size), _names(scores.labels))
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axis.text(column, row, counts[row, column], ha="center", va="center", c=colour, size=8)
    return figure


def calibration(scores: Scores) -> Figure:
    figure, axis = _figure(4.5, 4)
    axis.plot([0, 1], [0, 1], color="0.7", linestyle="--")
    for name, probabilities, targets in (
        ("segments", scores.segment_probabilities, scores.segment_targets),
        ("clips", scores.clip_probabilities, scores.targets),
    ):
        confidence, right = probabilities.max(axis=1), hits(probabilities, targets)
        # Bins of equal count, so that no point rests on one or two clips.
        bins = np.array_split(np.argsort(confidence), np.clip(len(right) // 20, 1, 10))
        axis.plot(
            *np.array([(confidence[b].mean(), right[b].mean()) for b in bins]).T, "o-", label=name
        )
    axis.set(xlabel="Confidence", ylabel="Accuracy")
    axis.legend()
    return figure


def filterbank(initial: np.ndarray, learned: np.ndarray, sample_rate: int) -> Figure:
    """The magnitude responses of `(taps, filters)` before and after training."""
    figure, axes = _figure(9.6, 3.2, 2, sharey=True)
    hz = np.fft.rfftfreq(4096, 1 / sample_rate)[1:]
    for axis, title, taps in zip(axes, ("Initial", "Learned"), (initial, learned), strict=True):
        response = np.abs(np.fft.fft(taps, 4096, axis=0))[1:2049]
        axis.plot(hz, response / response.max(axis=0).clip(min=1e-20), linewidth=0.8)
        axis.set(title=title, xscale="log", xlim=(40, hz[-1]), xlabel="Frequency (Hz)")
    axes[0].set_ylabel("Gain over each filter's peak")
    return figure


def spectrogram(log_mel: np.ndarray, seconds: float, band_hz: np.ndarray) -> Figure:
    figure, axis = _figure(4.4, 2)
    extent = (0, seconds, 0, len(log_mel))
    floor = max(log_mel.min(), log_mel.max() - 18)  # This is about 80 dB.
    axis.imshow(log_mel, "magma", origin="lower", aspect="auto", extent=extent, vmin=floor)
    axis.set_yticks(np.searchsorted(band_hz, [500, 2000, 8000]), ["0.5", "2", "8"])
    axis.set(xlabel="Seconds", ylabel="kHz")
    return figure


def timeline(result: Prediction, events: Sequence[Event]) -> Figure:
    """A strip of the events, over the probability of each of the likeliest classes in time."""
    windows, labels, edges = result.timeline, result.labels, result.timeline.edges
    likeliest = np.argsort(-windows.probabilities[windows.non_silent].max(axis=0))
    shown = np.sort(likeliest[: MAX_NAMED_CLASSES if result.task.is_exclusive else _MOST_TAGS])
    named = [labels[index] for index in shown]
    lanes = (
        [x for x in named if x in {event.label for event in events}]
        if not result.task.is_exclusive
        else []
    )
    heights = 0.22 * len(lanes) or 0.4, 0.22 * len(shown)
    figure = Figure(figsize=(9.6, 1 + sum(heights)), layout="constrained")
    strip, axis = figure.subplots(2, sharex=True, height_ratios=heights)
    colours = {name: _COLOURS[number % len(_COLOURS)] for number, name in enumerate(named)}
    for event in (x for x in events if not lanes or x.label in lanes):
        lane, length = lanes.index(event.label) if lanes else 0, event.end - event.start
        strip.barh(lane, length, 0.9, event.start, color=colours.get(event.label, "0.7"))
        (text,) = _names([event.label])
        if not lanes and length / edges[-1] > 0.009 * len(text):
            strip.text(event.start + length / 2, 0, text, ha="center", va="center", size=8)
    strip.set_yticks(range(max(1, len(lanes))), _names(lanes) or ["Events"])
    strip.invert_yaxis()
    strip.tick_params(bottom=False)
    values = np.where(windows.silent, np.nan, windows.probabilities[:, shown].T)
    # A long recording has far more windows than the picture has pixels.
    firsts = np.arange(0, values.shape[1], -(-values.shape[1] // _MOST_COLUMNS))
    means = np.add.reduceat(values, firsts, axis=1) / np.diff([*firsts, values.shape[1]])
    rows, columns = np.arange(len(shown) + 1) - 0.5, [*edges[firsts], edges[-1]]
    mesh = axis.pcolormesh(columns, rows, means, vmin=0, vmax=1, rasterized=True)
    axis.set_yticks(range(len(shown)), _names(named))
    for text, name in zip(axis.get_yticklabels(), named, strict=True):
        text.set_bbox({"facecolor": colours[name], "edgecolor": "none", "pad": 1})
    step = next((x for x in _CLOCK_STEPS if edges[-1] / x <= 10), 3600 * (edges[-1] // 28_800))
    axis.xaxis.set_major_locator(MultipleLocator(step))
    axis.xaxis.set_major_formatter(lambda seconds, _: _clock(seconds, edges[-1] >= 3600))
    unit = "hours:minutes:seconds" if edges[-1] >= 3600 else "minutes:seconds"
    axis.set_xlabel(f"Time ({unit})" + ", blank where silent" * bool(windows.silent.any()))
    axis.invert_yaxis()
    figure.colorbar(mesh, ax=[strip, axis], label="Probability", pad=0.02)
    return figure


def counts(rows: Sequence[Count], unit: str) -> Figure:
    """A row of bars for each of the commonest classes, over one for the minutes recorded."""
    totals = collections.Counter[str]()
    for row in rows:
        totals[row.label] += row.events
    shown = [label for label, total in totals.most_common(_MOST_TAGS) if total]
    figure = Figure(figsize=(9.6, 1.7 + 0.8 * len(shown)), layout="constrained")
    axes = figure.subplots(len(shown) + 1, sharex=True, squeeze=False)[:, 0]
    for axis, label, name in zip(
        axes, [*shown, None], [*_names(shown), "Minutes\nrecorded"], strict=True
    ):
        own = [x for x in rows if x.label == (label or rows[0].label)]
        heights = np.array([x.events if label else x.minutes_recorded for x in own])
        starts = dates.date2num([x.period.replace(tzinfo=None) for x in own])
        ends, colour = starts + PERIODS[unit] / PERIODS["day"], "C0" if label else "0.6"
        # One outline for all the bars is quick to draw, even for a year of hours.
        edges, tops = np.c_[starts, starts, ends, ends], np.outer(heights, [0, 1, 1, 0])
        axis.fill_between(edges.ravel(), tops.ravel(), color=colour, linewidth=0)
        axis.set_ylabel(name, rotation=0, ha="right", va="center")
        axis.set_ylim(0)
        axis.yaxis.set_major_locator(MaxNLocator(2, integer=True))
    axes[0].set_title(f"Events in each {unit}" if shown else "No events")
    axes[-1].xaxis.set_major_locator(locator := dates.AutoDateLocator())
    axes[-1].xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    axes[-1].set_xlabel("The recorder's clock")
    return figure


def _clock(seconds: float, has_hours: bool) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if has_hours else f"{minutes}:{rest:02}"


def study(
    results: dict[str, list[dict[str, Any]]],
    published: Sequence[Sequence[float | None]],
    source: str,
) -> Figure:
    """Each variant's seeds and their mean, beside its published accuracy and log loss."""
    figure, axes = _figure(9.6, 1.6 + 0.4 * len(results), 2, sharey=True)
    panels = (("accuracy", 100, "Segment accuracy (%)"), ("log_loss", 1, "Segment log loss"))
    for column, (axis, (key, scale, title)) in enumerate(zip(axes, panels, strict=True)):
        values = scale * np.array([[run["segment"][key] for run in r] for r in results.values()])
        rows = np.arange(len(values))
        axis.plot(values.ravel(), rows.repeat(values.shape[1]), "o", alpha=0.5, label="one seed")
        axis.plot(values.mean(axis=1), rows, "k|", markersize=16, label="mean")
        theirs = scale * np.array([pair[column] for pair in published], float)
        if np.isfinite(theirs).any():
            axis.plot(theirs, rows, "C1x", label=f"published on {source}".replace("$", r"\$"))
        axis.set(xlabel=title, ylim=(len(rows) - 0.5, -0.5))
        axis.grid(axis="x", alpha=0.3)
    axes[0].set_yticks(range(len(results)), _names(list(results)))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
