"""From a data set to training examples: the store, the split, the labels and the targets."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float

from ascjax.config import Config
from ascjax.data import audio, segments, silence, splits
from ascjax.data.clips import Clip, each_clip
from ascjax.data.dataset import (
    Dataset,
    audio_clips,
    clip_names,
    label_indices,
    label_names,
    split_labels,
)
from ascjax.data.recording import BadAudioError, Recording, resampled
from ascjax.data.store import Store, open_store
from ascjax.data.workers import refuse_or_skip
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
    kept_split: Mapping[str, str] | None = None,
) -> Prepared:
    """Decodes and splits the data. `seen_before` has the clips that a donor or teacher knows.

    `kept_split` has each clip's side in a stored run, whose split today's rule would not repeat.
    """
    dataset.require_labels()
    multi_label = config.train.multi_label
    if dataset.multi_label and not multi_label:
        raise UserError(f"{dataset.source} is multi-label. Set --config.train.multi_label=true.")
    clips = splits.given_split(dataset, holdout).assign(path=dataset.paths())
    if not (multi_label or kept_split):
        require_single_labels(clips)
    has_validation = config.train.validation_fraction or (clips["split"] == "validation").any()
    if config.train.calibrate and not has_validation:
        raise UserError(
            "train.calibrate needs validation data. Set train.validation_fraction, give the data "
            "a validation split, or turn it off."
        )
    labels_of(clips[clips["split"] != "unused"], multi_label)  # fails before the slow part

    sources = audio_clips(clips)
    store = open_store(sources, dataset.source, config.audio, cache_root)
    clips = clips.assign(fingerprint=store.fingerprints)
    bad = clips.iloc[list(store.problems)].query("split != 'unused'")
    refuse_or_skip({sources[i]: store.problems[i] for i in bad.index}, skip_bad_files)
    clips = clips.drop(list(store.problems))
    if kept_split:
        # A clip that the run does not list was left out of its test, or is new and will be refused.
        kept = [kept_split.get(name, "test") for name in clip_names(clips)]
        clips["split"] = clips["split"].where(clips["split"] != "train", kept)
    elif not (dataset.test_fold or (clips["split"] == "test").any()):
        _say_how_clips_are_grouped(clips)
    clips = splits.complete_split(
        clips.assign(seen=clips["fingerprint"].isin(seen_before)),
        config.train.validation_fraction,
        dataset.test_fold,
    )
    clips = _without_seen_tests(clips.drop(columns="seen"), seen_before)
    counts = clips["split"].value_counts()
    say("Clips: " + ", ".join(f"{counts[split]:,} {split}" for split in counts.index) + ".")
    return Prepared(clips, store, labels_of(clips, multi_label))


def _say_how_clips_are_grouped(clips: pd.DataFrame) -> None:
    stems = clips["piece_of"][clips["piece_of"] != ""] if "piece_of" in clips else pd.Series()
    if len(shared := stems[stems.duplicated(keep=False)]):
        say(
            f"By their names, {len(shared):,} clips are pieces of {shared.nunique():,} recordings, "
            f"such as {shared.iloc[0]!r}. The pieces of each stay on one side of the split. A "
            "manifest with a recording column overrides this."
        )


def require_single_labels(clips: pd.DataFrame) -> None:
    if several := [text for text in clips["label"].unique() if len(split_labels(text, True)) > 1]:
        raise UserError(
            f"Some clips have several labels: {listing(map(repr, several), 3)}. Set "
            "--config.train.multi_label=true, or take the ; or | out of these classes' names."
        )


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


def silent_classes(data: Prepared) -> set[str]:
    """The classes that consist of digital silence: half of their training clips have no sound."""
    clips = data.part("train")
    chosen, owners = data.store.segments_of(clips.index.to_numpy())
    is_silent = np.bincount(owners, data.store.activities[chosen] != silence.SILENT) == 0
    shares = pd.Series(is_silent, clips.index).groupby(clips["label"]).mean()
    return set(shares.index[shares >= 0.5])


def _is_worth_learning(data: Prepared, chosen: np.ndarray, owners: np.ndarray) -> np.ndarray:
    activities = data.store.activities[chosen]
    has_sound = silence.voters(activities, owners) & (activities != silence.SILENT)
    is_kept = has_sound | data.part("train")["label"].isin(silent_classes(data)).to_numpy()[owners]
    if not is_kept.all():
        say(f"Leaving out {np.count_nonzero(~is_kept):,} training segments of digital silence.")
    return is_kept


def training_examples(data: Prepared, config: Config, teacher: Classifier | None) -> Examples:
    clips = data.part("train")
    chosen, owners = data.store.segments_of(clips.index.to_numpy())
    if config.train.skip_silence:
        is_kept = _is_worth_learning(data, chosen, owners)
        chosen, owners = chosen[is_kept], owners[is_kept]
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
        owners=owners,
        labels=label_indices(clips, data.labels, config.train.multi_label)[owners],
        classes=len(data.labels),
        takes_response=takes_response[owners],
        teacher=_teacher_targets(teacher, data, config, chosen, owners) if teacher else None,
    )


def _teacher_targets(
    teacher: Classifier, data: Prepared, config: Config, chosen: np.ndarray, owners: np.ndarray
) -> Float[np.ndarray, "segments classes"]:
    """The teacher's softened probabilities for its window nearest to each training segment."""
    multi_label, clips = config.train.multi_label, data.part("train")
    if (unknown := set(data.labels) - set(teacher.labels)) or teacher.multi_label != multi_label:
        lacks = f"lacks {listing(sorted(unknown))}" if unknown else "differs in train.multi_label"
        raise UserError(f"A teacher must know all of the data's labels, but this one {lacks}.")
    order, targets = [teacher.labels.index(label) for label in data.labels], []
    sources = audio_clips(clips)
    own_spans = np.split(data.store.spans[chosen], np.searchsorted(owners, range(1, len(clips))))
    results = teacher.predict_clips(sources, title="Teacher")
    for source, spans, result in zip(sources, own_spans, results, strict=True):
        if isinstance(result, BadAudioError):
            raise UserError(f"{source} {result}.")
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
    paths = [str(folder / name) for name in audio.find_files(folder)] if folder.is_dir() else []
    if not paths:
        raise UserError(f"{folder} holds no impulse responses. Give a folder of audio files.")

    def read(recording: Recording) -> np.ndarray:
        response, taps = np.zeros(0, np.float32), round(_RESPONSE_SECONDS * rate)
        for block in resampled(recording, rate):
            response = np.concatenate([response, block])[:taps]
        if not response.any():
            raise BadAudioError("is silent, so it is no impulse response")
        return response / np.linalg.norm(response)

    responses = each_clip("Impulse responses", read, list(map(Clip, paths)))
    results = dict(zip(paths, responses, strict=True))
    good = [x for x in results.values() if isinstance(x, np.ndarray)]
    refuse_or_skip({p: x for p, x in results.items() if isinstance(x, Exception)}, skip=None)
    return np.stack([np.pad(x, (0, max(map(len, good)) - len(x))) for x in good])
