"""Writes predictions as they arrive: CSV, JSON or DCASE's format."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import IO, Any

from ascjax.errors import UserError
from ascjax.files import write_rows
from ascjax.inference.classifier import Prediction

Results = Iterable[tuple[str, Prediction]]


def records(results: Results, timeline: bool, embeddings: bool) -> Iterator[dict[str, Any]]:
    """One record for each file, or for each of its windows."""
    for name, result in results:
        windows = zip(result.timeline.spans.tolist(), result.timeline.probabilities, strict=True)
        for span, values in windows if timeline else [((), result.probabilities)]:
            yield {
                "filename": name,
                **{key: round(x, 4) for key, x in zip(("start", "end"), span, strict=False)},
                "label": result.labels[values.argmax()],
                "probabilities": dict(zip(result.labels, _rounded(values), strict=True)),
                **({"embedding": _rounded(result.embedding)} if embeddings else {}),
            }


def _rounded(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.7g}") for value in values]


def write_csv(file: IO[str], rows: Iterable[dict[str, Any]]) -> None:
    for index, row in enumerate(rows):
        probabilities, embedding = row.pop("probabilities"), row.pop("embedding", [])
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
    """Tab-separated, with no folders in the names and the classes in alphabetical order."""
    order, names = sorted(labels), set()
    write_rows(file, [["filename", "scene_label", *order]], "\t")
    for row in records(results, timeline=False, embeddings=False):
        if (name := PurePath(row["filename"]).name) in names:
            raise UserError(f"DCASE's format drops folders, and two files are named {name}.")
        names.add(name)
        write_rows(file, [[name, row["label"], *(row["probabilities"][x] for x in order)]], "\t")
