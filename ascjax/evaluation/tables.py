"""Tables of results, for the terminal, Markdown, CSV and the report."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from ascjax.errors import listing
from ascjax.system import files

# With fewer groups, a bootstrap's 95 % interval misses the truth far more than one time in twenty.
MIN_GROUPS = 10

_GROUPS = {
    "by_device": "Device",
    "by_device_seen": "Devices",
    "by_city": "City",
}


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def print(self) -> None:
        table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for index, name in enumerate(self.header):
            table.add_column(name, justify="right" if index else "left", overflow="fold")
        for row in self.rows:
            table.add_row(*row)
        console = Console(markup=False, highlight=False, emoji=False)
        if not console.is_terminal:
            console.width = 400
        console.print(self.title, table, self.note + "\n" * bool(self.note), sep="\n")

    def markdown(self) -> str:
        def line(cells: Sequence[str]) -> str:
            return "| " + " | ".join(_plain(cell) for cell in cells) + " |\n"

        rule = "| --- |" + " ---: |" * (len(self.header) - 1) + "\n"
        body = line(self.header) + rule + "".join(map(line, self.rows))
        return body + (f"\n{_plain(self.note)}\n" if self.note else "")

    def save(self, stem: Path, values: Sequence[dict[str, Any]]) -> None:
        """Writes `stem.md` as shown, and `stem.csv` with the unrounded `values`."""
        files.write(stem.with_suffix(".md"), self.markdown())
        with files.replacing(stem.with_suffix(".csv")) as file:
            files.write_rows(file, [list(values[0]), *(list(row.values()) for row in values)])


def _plain(text: str) -> str:
    return re.sub(r"[\\`*|<>\[\]&]|\b_|_\b", r"\\\g<0>", " ".join(text.splitlines()))


def percent(fraction: float) -> str:
    return f"{100 * fraction:.1f} %"


def headline(metrics: dict[str, Any]) -> str:
    """The score in one sentence."""
    clip, ends = metrics["clip"], (metrics.get("intervals") or {}).get("clip", {}).get("accuracy")
    interval = f" (95 % interval: {100 * ends[0]:.0f} to {100 * ends[1]:.0f})" if ends else ""
    return f"Right on {percent(clip['accuracy'])} of {clip['count']:,} test clips{interval}."


def overall_table(metrics: dict[str, Any], title: str = "Test results") -> Table:
    extra = ["mean_average_precision"] if "mean_average_precision" in metrics["clip"] else []
    intervals = metrics.get("intervals")

    def interval(level: str, name: str, scale: int, digits: int) -> list[str]:
        ends = intervals[level][name] if intervals else ()
        return [" to ".join(f"{scale * end:.{digits}f}" for end in ends)] * bool(ends)

    rows = [
        [
            f"{level.capitalize()}s",
            f"{metrics[level]['count']:,}",
            percent(metrics[level]["accuracy"]),
            *interval(level, "accuracy", 100, 1),
            percent(metrics[level]["macro_accuracy"]),
            f"{metrics[level]['log_loss']:.3f}",
            *interval(level, "log_loss", 1, 2),
            *(f"{metrics[level][name]:.3f}" for name in extra),
        ]
        for level in ("segment", "clip")
    ]
    span = ["95 % interval"] * bool(intervals)
    header = ["", "Count", "Accuracy", *span, "Macro accuracy", "Log loss", *span]
    return Table(title, header + ["mAP"] * len(extra), rows, caveats(metrics))


def class_table(metrics: dict[str, Any]) -> Table:
    rows = [
        [name, f"{x['count']:,}", *(percent(x[key]) for key in ("precision", "recall", "f1"))]
        for name, x in metrics["class_scores"].items()
    ]
    return Table(
        "By class", ["Class", "Clips", "Precision", "Recall", "F1"], rows, caveats(metrics)
    )


def caveats(result: dict[str, Any]) -> str:
    """What a reader must know about a score. Every table that shows the score carries it."""
    notes = []
    if count := result.get("clips_from_training_locations"):
        notes.append(
            f"Optimistic: {count:,} of the clips share a location or recording with training clips."
        )
    if giveaways := result.get("giveaways"):
        notes.append(f"The files' format may give a class away: {'; '.join(giveaways)}.")
    if share := result.get("no_answer"):
        notes.append(
            f"The model has no answer for {percent(share)} of the clips; their likeliest class is "
            "scored here."
        )
    if untested := result.get("untested_classes"):
        notes.append(f"No test clip, so not in these scores: {listing(untested)}.")
    if (groups := result.get("groups", MIN_GROUPS)) < MIN_GROUPS:
        notes.append(
            f"There is no interval: that takes {MIN_GROUPS} independent test recordings or "
            f"locations, and the data has {groups}."
        )
    return " ".join(notes)


def group_table(name: str, groups: dict[str, Any], note: str = "") -> Table:
    """One row for each device, city or fold."""
    header = [name, "Clips", "Accuracy", "Log loss", "Segment accuracy", "Segment log loss"]
    rows = [
        [key, f"{group['clip']['count']:,}"]
        + [
            cell
            for level in ("clip", "segment")
            for cell in (percent(group[level]["accuracy"]), f"{group[level]['log_loss']:.3f}")
        ]
        for key, group in groups.items()
    ]
    return Table(f"By {name.lower()}", header, rows, note)


def group_tables(metrics: dict[str, Any]) -> list[Table]:
    note = caveats(metrics)
    found = [
        group_table(name, metrics[key], note) for key, name in _GROUPS.items() if key in metrics
    ]
    return [class_table(metrics), *found]


def robustness_tables(metrics: dict[str, Any]) -> list[Table]:
    """The table of changed audio, if it was tried."""
    if not (trials := metrics.get("robustness")):
        return []
    columns = "accuracy", "wrong_label", "no_answer"
    rows = [[name, *(percent(x[column]) for column in columns)] for name, x in trials.items()]
    note = (
        f"On {trials['As recorded']['count']:,} of the test clips. Accuracy is that of the "
        "likeliest class, whether or not the model gives it as its answer."
    )
    return [Table("On changed audio", ["", "Accuracy", "Wrong label", "No answer"], rows, note)]


def paired_table(result: dict[str, Any], first: str, second: str) -> Table:
    rows = []
    for level in ("segment", "clip"):
        for name, scale, digits in (("accuracy", 100, 1), ("log_loss", 1, 3)):
            entry = result[level][name]
            ends = [f"{scale * end:+.{digits}f}" for end in entry["interval"] or ()]
            rows.append(
                [
                    f"{level.capitalize()} {name.replace('_', ' ')}{' (%)' * (scale > 1)}",
                    *(f"{scale * entry[side]:.{digits}f}" for side in ("first", "second")),
                    f"{scale * entry['difference']:+.{digits}f}",
                    " to ".join(ends) or "none",
                ]
            )
    size = f"Over {result['groups']} locations or recordings ({result['clips']} clips)."
    note = f"{size} {caveats(result)}".strip()
    return Table(
        "Paired comparison", ["", first, second, "Difference", "95 % interval"], rows, note
    )
