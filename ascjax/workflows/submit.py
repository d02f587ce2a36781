"""The two files of a DCASE Task 1 entry, in the forms of 2020's Task 1a and 2021's Task 1b."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from ascjax.config import Config
from ascjax.datasets.dataset import audio_clips
from ascjax.datasets.layouts import load_dataset
from ascjax.errors import UserError
from ascjax.evaluation.metrics import metrics_of
from ascjax.evaluation.tables import caveats
from ascjax.frontends.views import titles
from ascjax.inference.classifier import Classifier
from ascjax.inference.model import Model
from ascjax.inference.output import write_dcase
from ascjax.inference.prediction import Prediction
from ascjax.models.network import parameter_count
from ascjax.system import files, outputs
from ascjax.system.progress import say
from ascjax.system.workers import refuse_or_skip
from ascjax.workflows.evaluate import AllSeenError, score

# Task 1a scores whole clips; Task 1b scores one-second segments.
_LEVELS = {"1a": "clip", "1b": "segment"}
_BREAKDOWNS = {"1a": ("class", "device"), "1b": ("class",)}


def submit(
    classifier: Classifier,
    data: files.PathLike,
    label: str,
    task: str | None,
    folder: Path,
    development: files.PathLike | None = None,
) -> None:
    """Writes `LABEL.output.csv` for `data`, and `LABEL.meta.yaml` with `development`'s results.

    The task is the one that `label` names, and `task`, if it is given, must agree.
    """
    wanted = task or "1[ab]"
    if not (
        named := re.fullmatch(rf"[^\W_](?:[^\W_]|-)*_(?:[^\W_]|-)+_task({wanted})_[1-4]", label)
    ):
        raise UserError(
            f"Write --label as DCASE does, like Name_Lab_task{task or '1a'}_1: four parts, of "
            f"which the last is from 1 to 4. {label!r} would be rejected."
        )
    task, output, meta = named[1], folder / f"{label}.output.csv", folder / f"{label}.meta.yaml"
    for path in (output, meta):
        outputs.claim_file(path, "submit")
    dataset = load_dataset(data)
    table = dataset.clips.assign(path=dataset.paths())
    clips = audio_clips(table.query("split == 'test'") if "split" in table else table)
    if not clips:
        raise UserError(f"{dataset.source} has no test clips. Give the evaluation set.")
    results = _development_results(classifier, development, task)
    answers = dict(zip(clips, classifier.predict_clips(clips), strict=True))
    refuse_or_skip({p: x for p, x in answers.items() if isinstance(x, Exception)}, skip=None)
    with files.replacing(output) as file:
        good = ((str(clip.path), x) for clip, x in answers.items() if isinstance(x, Prediction))
        write_dcase(file, classifier.labels, good)
    content = {
        "submission": {"label": label, "name": label, "abbreviation": label[:10], "authors": []},
        "system": _system(classifier, task),
        "results": {"development_dataset": results},
    }
    files.write(meta, outputs.sealed(yaml.safe_dump(content, sort_keys=False, allow_unicode=True)))


def _development_results(
    classifier: Classifier, data: files.PathLike | None, task: str
) -> dict[str, Any]:
    # The validators pass over an empty block, but crash on a null one.
    blank: dict[str, Any] = {"overall": {}} | {f"{name}_wise": {} for name in _BREAKDOWNS[task]}
    if data is None:
        return blank
    try:
        scores, left_out = score(classifier, load_dataset(data))
    except AllSeenError:
        left_out = 1
    if left_out:  # A score on the rest would pass for one on the official split.
        say("A member trained on development test clips, so the entry gives no development score.")
        return blank
    metrics, level = metrics_of(scores), _LEVELS[task]
    if note := caveats(metrics):
        say(f"The development score: {note}")

    def entry(block: dict[str, Any]) -> dict[str, float]:
        accuracy, loss = block[level]["macro_accuracy"], block[level]["log_loss"]
        return {"accuracy": round(100 * accuracy, 2), "logloss": round(loss, 4)}

    return {"overall": entry(metrics)} | {
        f"{name}_wise": {key: entry(block) for key, block in metrics.get(f"by_{name}", {}).items()}
        for name in _BREAKDOWNS[task]
    }


def _joined(values: Iterable[str]) -> str | None:
    return ", ".join(dict.fromkeys(values)) or None


def _augmentations(model: Model) -> list[str]:
    parts = [part.component for part in model.config.augmentations()]
    return [*(x.title for x in parts if x.is_shipped), *model.users_augmentations]


def _borrowed(config: Config) -> dict[str, str]:
    """What a model took from outside its own training clips, and the use that it made of each."""
    uses = {
        "pre-trained model": config.train.init_from,
        "teacher model": config.train.teacher,
        "impulse responses": config.augment.impulse_response
        and config.augment.impulse_response_dir,
    }
    return {use: source for use, source in uses.items() if isinstance(source, str)}


def _system(classifier: Classifier, task: str) -> dict[str, Any]:
    configs = [member.config for member in classifier.members]
    borrowed = {source: use for config in configs for use, source in _borrowed(config).items()}
    count = sum(parameter_count(member.variables) for member in classifier.members)
    description = {
        "input_sampling_rate": _joined(f"{c.audio.sample_rate / 1000:g}kHz" for c in configs),
        "acoustic_features": _joined(x for c in configs for x in titles(c.network().views)),
        "embeddings": None,
        "data_augmentation": _joined(x for m in classifier.members for x in _augmentations(m)),
        "machine_learning_method": _joined(
            f"neural network ({c.model.architecture})" for c in configs
        ),
        "ensemble_method_subsystem_count": len(configs),
        "decision_making": "average",
        "external_data_usage": _joined(borrowed.values()),
    }
    complexity = {"total_parameters": count}
    if task == "1b":
        del description["embeddings"]
        description |= {"input_channels": "mono", "modality_combination": "audio only"}
        description |= {"audio_embeddings": None, "visual_embeddings": None}
        complexity |= {"total_parameters_audio": count, "total_parameters_visual": 0}
    return {
        "description": description,
        "complexity": complexity,
        "external_datasets": [
            {"name": Path(source).name, "url": None, "total_audio_length": None}
            for source in borrowed
        ],
        "source_code": None,
    }
