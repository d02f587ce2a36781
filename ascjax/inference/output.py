"""Writes predictions as they arrive: CSV, JSON or DCASE's format."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import IO, Any

import numpy as np

from ascjax.errors import UserError, listing
from ascjax.inference.prediction import Prediction, Window
from ascjax.system.files import write_rows

Results = Iterable[tuple[str, Prediction]]


class Unanswered:
    """The files that got no label, and why, for a summary at the end."""

    def __init__(self) -> None:
        self._silent: list[str] = []
        self._by_cause: dict[str | None, list[str]] = {}

    def note(self, name: str, result: Prediction) -> None:
        if result.reason == "silent":
            self._silent.append(name)
        elif result.reason:
            self._by_cause.setdefault(result.cause, []).append(name)

    def messages(self) -> Iterator[str]:
        if self._silent:
            names = listing(self._silent, 5)
            yield f"Digital silence, which has no class, is all there is in {names}."
        if count := sum(map(len, self._by_cause.values())):
            yield (
                f"No label for {count:,} file{'s' * (count > 1)} unlike the training audio. Train "
                "on such audio, or add --always_answer for the likeliest class."
            )
        for cause, some in sorted(self._by_cause.items(), key=lambda item: -len(item[1])):
            yield f"  For {len(some):,}, {cause}: {listing(some, 3)}."


def records(
    results: Results, timeline: bool, embeddings: bool, top: int = 0
) -> Iterator[dict[str, Any]]:
    """One record for each file or window, with every class or only the `top` likeliest."""
    for name, result in results:
        if not timeline:
            extra = {"embedding": _rounded(result.embedding)} if embeddings else {}
            yield {"filename": name, **_answer(result, result.labels, top), **extra}
        for window in result.windows() if timeline else ():
            yield window_record(name, window, result.labels, top)


def window_record(name: str, window: Window, labels: Sequence[str], top: int) -> dict[str, Any]:
    span = {"start": round(window.start, 4), "end": round(window.end, 4)}
    return {"filename": name, **span, **_answer(window, labels, top)}


def _answer(result: Prediction | Window, labels: Sequence[str], top: int) -> dict[str, Any]:
    values = result.probabilities
    shown = np.argsort(-values, kind="stable")[:top] if top else np.arange(len(values))
    probabilities = dict(zip((labels[i] for i in shown), _rounded(values[shown]), strict=True))
    return {"label": result.label, "reason": result.reason, "probabilities": probabilities}


def _rounded(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.7g}") for value in values]


def write_csv(file: IO[str], rows: Iterable[dict[str, Any]], is_ranked: int = False) -> None:
    """A column for each class, or if the classes are ranked, a pair of columns for each rank."""
    for index, row in enumerate(rows):
        probabilities, embedding = row.pop("probabilities"), row.pop("embedding", [])
        del row["reason"]
        names, cells = list(probabilities), list(probabilities.values())
        if is_ranked:
            names = [f"{x}_{n + 1}" for n in range(len(names)) for x in ("class", "probability")]
            cells = [cell for pair in probabilities.items() for cell in pair]
        if index == 0:
            columns = [f"embedding_{number}" for number in range(len(embedding))]
            write_rows(file, [[*row, *names, *columns]])
        write_rows(file, [[*row.values(), *cells, *embedding]])


def write_json(file: IO[str], rows: Iterable[dict[str, Any]]) -> None:
    """Each comma leads its row, so that a row's line is whole as soon as the row is known."""
    mark = "["
    for row in rows:
        file.write(f"{mark}{json.dumps(row)}\n")
        mark = ","
    file.write("]\n" if mark == "," else "[]\n")


def write_dcase(file: IO[str], labels: Sequence[str], results: Results) -> None:
    """Tab-separated, with no folders in the names and the classes in alphabetical order.

    The label is always the likeliest class, as the challenge asks.
    """
    order, names = np.argsort(labels), set()
    write_rows(file, [["filename", "scene_label", *sorted(labels)]], "\t", for_programs=True)
    for path, result in results:
        if (name := PurePath(path).name) in names:
            raise UserError(f"DCASE's format drops folders and spans, and two clips are {name}.")
        names.add(name)
        row = [
            name,
            labels[int(result.probabilities.argmax())],
            *_rounded(result.probabilities[order]),
        ]
        write_rows(file, [row], "\t", for_programs=True)
