"""The two files of a DCASE Task 1 entry."""

import re
from pathlib import Path
from typing import Any

import yaml

from ascjax import files
from ascjax.data.layouts import load_dataset
from ascjax.data.workers import each_file, refuse_or_skip
from ascjax.errors import UserError
from ascjax.evaluation.metrics import metrics_of
from ascjax.inference.classifier import Classifier, Prediction
from ascjax.inference.output import write_dcase
from ascjax.models.network import parameter_count
from ascjax.progress import say
from ascjax.workflows.evaluate import AllSeenError, score

# Task 1a scores whole clips; Task 1b scores one-second segments.
_LEVELS = {"1a": "clip", "1b": "segment"}


def submit(
    classifier: Classifier,
    data: files.PathLike,
    label: str,
    task: str,
    folder: Path,
    development: files.PathLike | None = None,
) -> None:
    """Writes `LABEL.output.csv` for `data`, and `LABEL.meta.yaml` with `development`'s results."""
    if not re.fullmatch(r"\w[\w-]*", label):
        raise UserError(f"Write --label as DCASE does, like Name_Lab_task1a_1, not {label!r}.")
    dataset = load_dataset(data)
    clips = dataset.clips.query("split == 'test'") if "split" in dataset.clips else dataset.clips
    if clips.empty:
        raise UserError(f"{dataset.source} has no test clips. Give the evaluation set.")
    results = _development_results(classifier, development, _LEVELS[task]) if development else None
    paths = dataset.paths(clips)
    answers = dict(
        zip(paths, each_file("Classifying", classifier.predict_file, paths), strict=True)
    )
    refuse_or_skip({p: x for p, x in answers.items() if isinstance(x, Exception)}, skip=None)
    with files.replacing(folder / f"{label}.output.csv") as file:
        good = ((path, x) for path, x in answers.items() if isinstance(x, Prediction))
        write_dcase(file, classifier.labels, good)
    meta = {
        "submission": {"label": label, "name": label, "abbreviation": label[:10], "authors": []},
        "system": _system(classifier),
        "results": {"development_dataset": results},
    }
    content = yaml.safe_dump(meta, sort_keys=False, allow_unicode=True)
    files.write(folder / f"{label}.meta.yaml", content)


def _development_results(
    classifier: Classifier, data: files.PathLike, level: str
) -> dict[str, Any] | None:
    try:
        scores, left_out = score(classifier, load_dataset(data))
    except AllSeenError:
        left_out = 1
    if left_out:  # a score on the rest would pass for one on the official split
        say("A member trained on development test clips, so the entry gives no development score.")
        return None
    metrics = metrics_of(scores)

    def entry(block: dict[str, Any]) -> dict[str, float]:
        accuracy, loss = block[level]["macro_accuracy"], block[level]["log_loss"]
        return {"accuracy": round(100 * accuracy, 2), "logloss": round(loss, 4)}

    return {"overall": entry(metrics)} | {
        f"{name}_wise": {key: entry(block) for key, block in metrics.get(f"by_{name}", {}).items()}
        for name in ("class", "device")
    }


def _system(classifier: Classifier) -> dict[str, Any]:
    configs = [member.config for member in classifier.members]
    names = (
        "impulse_response_dir time_stretch pitch_shift noise time_mask mixstyle spec_masks mixup"
    )

    def joined(values: Any) -> str:
        return ", ".join(dict.fromkeys(values))

    return {
        "description": {
            "input_sampling_rate": joined(f"{c.audio.sample_rate / 1000:g}kHz" for c in configs),
            "acoustic_features": joined(kind for c in configs for kind in c.features.kinds),
            "data_augmentation": joined(
                name for c in configs for name in names.split() if getattr(c.augment, name)
            ),
            "machine_learning_method": joined(c.model.architecture for c in configs),
            "ensemble_method_subsystem_count": len(configs),
            "decision_making": "average",
        },
        "complexity": {
            "total_parameters": sum(parameter_count(m.variables) for m in classifier.members)
        },
    }
