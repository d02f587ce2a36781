"""A study's results: a row for each variant, and the tables that show them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ascjax.evaluation.tables import Table, caveats
from ascjax.recipes import Variant

_HEADER = ["Variant", "Segment %", "Log loss", "Clip %"]


def _summary(runs: list[dict[str, Any]], prefix: str = "") -> dict[str, float | None]:
    """Means and deviations over seeds. They are None if there are no runs."""
    summary = {}
    for level in ("segment", "clip"):
        for name in ("accuracy", "log_loss"):
            values, key = [run[level][name] for run in runs], f"{prefix}{level}_{name}"
            summary[key] = float(np.mean(values)) if runs else None
            summary[f"{key}_sd"] = float(np.std(values, ddof=1)) if len(runs) > 1 else None
    return summary


def study_row(
    variant: Variant, runs: list[dict[str, Any]], paired: dict[str, Any], source: str, data: str
) -> dict[str, Any]:
    # A run's validation scores are of its whole model, and not of one with a branch removed.
    validation = [run["validation"] for run in runs if "validation" in run and not variant.without]
    accuracy, loss = variant.published or (None, None)
    gain = paired["segment"]["accuracy"]
    low, high = gain["interval"] or (None, None)
    return {
        "variant": variant.name,
        "data": data,
        "seeds": len(runs),
        **_summary(validation, "validation_"),
        **_summary(runs),
        "gain": gain["difference"],
        "gain_low": low,
        "gain_high": high,
        "parameters": runs[0]["parameters"],
        "train_segments_per_second": float(np.mean([r["train_segments_per_second"] for r in runs])),
        "published_accuracy": accuracy,
        "published_log_loss": loss,
        "published_on": source,
        "caveats": caveats(runs[0] | paired),
    }


def _scores(row: dict[str, Any], prefix: str = "") -> list[str]:
    def spread(key: str, scale: int, digits: int) -> str:
        values = [x for x in (row[prefix + key], row[f"{prefix}{key}_sd"]) if x is not None]
        return " ± ".join(f"{scale * value:.{digits}f}" for value in values)

    return [
        row["variant"],
        spread("segment_accuracy", 100, 1),
        spread("segment_log_loss", 1, 3),
        spread("clip_accuracy", 100, 1),
    ]


def study_tables(rows: Sequence[dict[str, Any]]) -> list[Table]:
    """Validation scores lead where there are any, since they are the ones to choose by."""
    if all(row["validation_clip_accuracy"] is None for row in rows):
        return [_test_table(rows)]
    note = (
        "Choose between variants by these. A test score that guides a choice is no longer a test."
    )
    cells = [_scores(row, "validation_") for row in rows]
    leading = Table(f"Validation results on {rows[0]['data']}", _HEADER, cells, note)
    return [leading, _test_table(rows)]


def _test_table(rows: Sequence[dict[str, Any]]) -> Table:
    def gain(row: dict[str, Any]) -> str:
        ends = [
            f"{100 * row[key]:+.1f}" for key in ("gain_low", "gain_high") if row[key] is not None
        ]
        return f"{100 * row['gain']:+.1f}" + f" ({' to '.join(ends)})" * bool(ends)

    def published(row: dict[str, Any]) -> str:
        accuracy, loss = row["published_accuracy"], row["published_log_loss"]
        parts = [accuracy and f"{100 * accuracy:.2f} %", loss and f"{loss:.3f}"]
        return ", ".join(part for part in parts if part)

    first = rows[0]
    header = [*_HEADER, "Gain", "Parameters", "Segments/s"]
    cells = [
        [
            *_scores(row),
            gain(row) * (row is not first),
            f"{row['parameters']:,}",
            f"{row['train_segments_per_second']:,.0f}",
            *[published(row)] * bool(first["published_on"]),
        ]
        for row in rows
    ]
    header += [f"Published on {first['published_on']}"] * bool(first["published_on"])
    note = (
        f"Mean ± standard deviation over seeds ({first['seeds']}). Gain is in points of segment "
        "accuracy over the first row, with a 95 % interval that covers test recordings and seeds."
    )
    notes = dict.fromkeys([note, *(row["caveats"] for row in rows)])
    return Table(f"Test results on {first['data']}", header, cells, " ".join(notes).strip())
