"""Writes predictions as they arrive: CSV, JSON or DCASE's format."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import IO, Any

import numpy as np

from ascjax.errors import UserError
from ascjax.files import write_rows
from ascjax.inference.prediction import Prediction, label_of

Results = Iterable[tuple[str, Prediction]]


def records(results: Results, timeline: bool, embeddings: bool) -> Iterator[dict[str, Any]]:
    """One record for each file, or for each of its windows."""
    for name, result in results:
        for index, span in enumerate(result.timeline.spans.tolist() if timeline else [()]):
            values = result.timeline.probabilities[index] if timeline else result.probabilities
            label, reason = (
                result.window_answer(index) if timeline else (result.label, result.reason)
            )
            yield {
                "filename": name,
                **{key: round(x, 4) for key, x in zip(("start", "end"), span, strict=False)},
                "label": label,
                "reason": reason,
                "probabilities": dict(zip(result.labels, _rounded(values), strict=True)),
                **({"embedding": _rounded(result.embedding)} if embeddings else {}),
            }


def _rounded(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.7g}") for value in values]


def write_csv(file: IO[str], rows: Iterable[dict[str, Any]]) -> None:
    for index, row in enumerate(rows):
        probabilities, embedding = row.pop("probabilities"), row.pop("embedding", [])
        del row["reason"]
        if index == 0:
            columns = [f"embedding_{number}" for number in range(len(embedding))]
            write_rows(file, [[*row, *probabilities, *columns]])
        write_rows(file, [[*row.values(), *probabilities.values(), *embedding]])


def write_json(file: IO[str], rows: Iterable[dict[str, Any]]) -> None:
    file.write("[")
    for index, row in enumerate(rows):
        file.write("," * bool(index) + "\n" + json.dumps(row))
    file.write("\n]\n")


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
            label_of(result.probabilities, labels, multi_label=False),
            *_rounded(result.probabilities[order]),
        ]
        write_rows(file, [row], "\t", for_programs=True)
