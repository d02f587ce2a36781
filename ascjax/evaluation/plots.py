"""Pictures of runs and results. Each function returns a figure; none touches pyplot's state."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ascjax.evaluation.metrics import hits
from ascjax.evaluation.scores import Scores
from ascjax.inference.prediction import Timeline

MAX_NAMED_CLASSES = 50


def rendered(figure: Figure, form: str = "png", title: str = "") -> bytes:
    """The figure as PNG, PDF or SVG, with any `title` in its metadata."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables carry the same names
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
        ("segments", scores.segment_probabilities, scores.targets[scores.owners]),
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
    floor = max(log_mel.min(), log_mel.max() - 18)  # about 80 dB
    axis.imshow(log_mel, "magma", origin="lower", aspect="auto", extent=extent, vmin=floor)
    axis.set_yticks(np.searchsorted(band_hz, [500, 2000, 8000]), ["0.5", "2", "8"])
    axis.set(xlabel="Seconds", ylabel="kHz")
    return figure


def timeline(windows: Timeline, labels: Sequence[str]) -> Figure:
    """The probability of each of the likeliest classes over time."""
    shown = np.sort(
        np.argsort(-windows.probabilities[windows.votes].max(axis=0))[:MAX_NAMED_CLASSES]
    )
    centres = windows.spans.mean(axis=1)
    edges = [windows.spans[0, 0], *(centres[1:] + centres[:-1]) / 2, windows.spans[-1, 1]]
    figure, axis = _figure(9.6, 1.4 + 0.22 * len(shown))
    rows = np.arange(len(shown) + 1) - 0.5
    values = np.where(windows.silent, np.nan, windows.probabilities[:, shown].T)
    mesh = axis.pcolormesh(edges, rows, values, vmin=0, vmax=1, rasterized=True)
    axis.set_yticks(range(len(shown)), _names([labels[index] for index in shown]))
    axis.set_xlabel("Seconds" + " (blank where silent)" * bool(windows.silent.any()))
    axis.invert_yaxis()
    figure.colorbar(mesh, label="Probability")
    return figure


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
