"""From a data set to training examples: the store, the split, the labels and the targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float

from ascjax.config import Config
from ascjax.data import audio, segments, splits
from ascjax.data.dataset import Dataset, label_indices, label_names
from ascjax.data.store import Store, open_store
from ascjax.data.workers import each_file, refuse_or_skip
from ascjax.errors import UserError, listing
from ascjax.inference.classifier import Classifier
from ascjax.inference.forward import probabilities_of
from ascjax.progress import say
from ascjax.training.feed import Examples

_RESPONSE_SECONDS = 1.0


@dataclass(frozen=True)
class Prepared:
    """`clips` is indexed as the store is, and has `split`, `fingerprint` and `path` columns."""

    clips: pd.DataFrame
    store: Store
    labels: tuple[str, ...]

    def part(self, split: str) -> pd.DataFrame:
        return self.clips[self.clips["split"] == split]


def prepare(
    dataset: Dataset,
    config: Config,
    holdout: str | None,
    seen_before: np.ndarray,
    cache_root: Path,
    skip_bad_files: bool,
) -> Prepared:
    """Decodes and splits the data. `seen_before` has the clips that a donor or teacher knows."""
    dataset.require_labels()
    multi_label = config.train.multi_label
    if dataset.multi_label and not multi_label:
        raise UserError(f"{dataset.source} is multi-label. Set --config.train.multi_label=true.")
    clips = splits.given_split(dataset, holdout).assign(path=dataset.paths())
    labels_of(clips[clips["split"] != "unused"], multi_label)  # fails before the slow part

    store = open_store(clips["path"].tolist(), dataset.source, config.audio, cache_root)
    clips = clips.assign(fingerprint=store.fingerprints)
    bad = clips.iloc[list(store.problems)].query("split != 'unused'")
    refuse_or_skip({bad.at[i, "path"]: store.problems[i] for i in bad.index}, skip_bad_files)
    clips = splits.complete_split(
        clips.drop(list(store.problems)), config.train.validation_fraction, dataset.test_fold
    )
    clips = _without_seen_tests(clips, seen_before)
    counts = clips["split"].value_counts()
    say("Clips: " + ", ".join(f"{counts[split]:,} {split}" for split in counts.index) + ".")
    return Prepared(clips, store, labels_of(clips, multi_label))


def labels_of(clips: pd.DataFrame, multi_label: bool) -> tuple[str, ...]:
    """The classes to learn. A label that no training clip has is refused."""
    every = label_names(clips, multi_label)
    if multi_label:
        return every
    labels = label_names(clips[clips["split"] == "train"], multi_label)
    if len(labels) < 2:
        raise UserError(f"Training needs clips of two classes or more, but has {list(labels)}.")
    label_indices(clips, labels, multi_label)
    return labels


def _without_seen_tests(clips: pd.DataFrame, seen_before: np.ndarray) -> pd.DataFrame:
    is_test = clips["split"] == "test"
    known = np.concatenate([seen_before, clips["fingerprint"][~is_test]])
    leaked = is_test & clips["fingerprint"].isin(known)
    cause = "the model would learn from the same audio, here or through init_from or a teacher"
    if leaked.sum() == is_test.sum():
        raise UserError(f"No test clip is left to score: {cause}. Test on other recordings.")
    if leaked.any():
        say(f"Leaving out {leaked.sum():,} test clips: {cause}.")
    return clips[~leaked]


def training_examples(data: Prepared, config: Config, teacher: Classifier | None) -> Examples:
    clips = data.part("train")
    chosen, owners = data.store.segments_of(clips.index.to_numpy())
    device, takes_response = config.augment.impulse_response_device, np.ones(len(clips), bool)
    if device and "device" in clips:
        takes_response = (clips["device"].str.lower() == device.lower()).to_numpy()
        if config.augment.impulse_response_dir and not takes_response.any():
            raise UserError(
                f"No training clip is from device {device!r}. Set "
                "--config.augment.impulse_response_device to one that is there, or to None for all."
            )
    return Examples(
        store=data.store,
        segments=chosen,
        labels=label_indices(clips, data.labels, config.train.multi_label)[owners],
        classes=len(data.labels),
        takes_response=takes_response[owners],
        teacher=_teacher_targets(teacher, data, config) if teacher else None,
    )


def _teacher_targets(
    teacher: Classifier, data: Prepared, config: Config
) -> Float[np.ndarray, "segments classes"]:
    """The teacher's softened probabilities for its window nearest to each training segment."""
    multi_label, clips = config.train.multi_label, data.part("train")
    if (unknown := set(data.labels) - set(teacher.labels)) or teacher.multi_label != multi_label:
        lacks = f"lacks {listing(sorted(unknown))}" if unknown else "differs in train.multi_label"
        raise UserError(f"A teacher must know all of the data's labels, but this one {lacks}.")
    order, targets = [teacher.labels.index(label) for label in data.labels], []
    paths: Sequence[str] = clips["path"].tolist()
    for clip, result in zip(clips.index, each_file("Teacher", teacher.predict, paths), strict=True):
        assert not isinstance(result, audio.BadAudioError)  # `predict` raises
        spans = data.store.spans[data.store.bounds[clip] : data.store.bounds[clip + 1]]
        known = result.timeline.probabilities[segments.nearest(spans, result.timeline.spans)]
        known = known[:, order].clip(1e-12, 1 - 1e-12)
        logits = np.log(known / (1 - known) if multi_label else known)
        targets.append(probabilities_of(logits, multi_label, config.train.teacher_temperature))
    return np.concatenate(targets, dtype=np.float32)


def impulse_responses(config: Config) -> Float[np.ndarray, "count taps"] | None:
    """The first second of each response in the config's folder, scaled to unit energy."""
    if not config.augment.impulse_response_dir:
        return None
    folder, rate = Path(config.augment.impulse_response_dir).expanduser(), config.audio.sample_rate
    paths = [str(folder / name) for name in audio.find_audio(folder)] if folder.is_dir() else []
    if not paths:
        raise UserError(f"{folder} holds no impulse responses. Give a folder of audio files.")

    def read(path: str) -> np.ndarray:
        response, taps = np.zeros(0, np.float32), round(_RESPONSE_SECONDS * rate)
        for block in segments.resampled(audio.from_file(path), rate):
            response = np.concatenate([response, block])[:taps]
        if not response.any():
            raise audio.BadAudioError("is silent, so it is no impulse response")
        return response / np.linalg.norm(response)

    results = dict(zip(paths, each_file("Impulse responses", read, paths), strict=True))
    good = [x for x in results.values() if isinstance(x, np.ndarray)]
    refuse_or_skip({p: x for p, x in results.items() if isinstance(x, Exception)}, skip=None)
    return np.stack([np.pad(x, (0, max(map(len, good)) - len(x))) for x in good])
