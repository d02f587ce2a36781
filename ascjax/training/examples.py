"""What a run learns from: its segments, their targets and order, and any impulse responses."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from ascjax.audio import segments, silence
from ascjax.audio.recording import BadAudioError
from ascjax.audio.responses import read_responses
from ascjax.config import Config
from ascjax.datasets.coverage import window_labels
from ascjax.datasets.dataset import audio_clips, label_indices
from ascjax.errors import UserError, listing
from ascjax.inference.classifier import Classifier
from ascjax.system.progress import say
from ascjax.training.loader import Examples
from ascjax.training.order import Order, balancing_weights, capped_weights
from ascjax.training.prepare import Prepared

_LEAST_KEPT = 0.25  # This share of each class's windows must lie outside shorter spans.


def silent_classes(data: Prepared) -> set[str]:
    """The classes that consist of digital silence: half of their training clips have no sound."""
    clips = data.part("train")
    chosen, owners = data.store.segments_of(clips.index.to_numpy())
    is_silent = np.bincount(owners, data.store.activities[chosen] != silence.SILENT) == 0
    shares = pd.Series(is_silent, clips.index).groupby(clips["label"]).mean()
    return set(shares.index[shares >= 0.5])


def shortest_class_seconds(data: Prepared) -> float:
    """The median length of the training clips, in the class where that is least."""
    clips = data.part("train")
    seconds = pd.Series(data.store.spans[data.store.bounds[clips.index + 1] - 1, 1], clips.index)
    return float(seconds.groupby(clips["label"]).median().min())


def _is_worth_learning(data: Prepared, chosen: np.ndarray, owners: np.ndarray) -> np.ndarray:
    activities = data.store.activities[chosen]
    has_sound = silence.non_silent(activities, owners) & (activities != silence.SILENT)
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
    listed, task = clips[["label"]] if data.ignores_overlaps else clips, config.task
    labels = window_labels(listed, data.labels, task, owners, data.store.spans[chosen])
    if task.is_exclusive:  # A window that a shorter span has taken is learned from that span.
        own = label_indices(clips, data.labels, task)[owners, 0]
        _require_windows_left(data.labels, own, is_own := labels[:, 0] == own)
        chosen, owners, labels = chosen[is_own], owners[is_own], labels[is_own]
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
        files=pd.factorize(clips["filename"])[0][owners],
        labels=labels,
        classes=len(data.labels),
        takes_response=takes_response[owners],
        teacher=_teacher_targets(teacher, data, config, chosen, owners) if teacher else None,
    )


def _require_windows_left(labels: Sequence[str], own: np.ndarray, is_kept: np.ndarray) -> None:
    shares = pd.Series(is_kept).groupby(own).mean()
    if lost := [repr(labels[index]) for index in shares.index[shares < _LEAST_KEPT]]:
        raise UserError(
            f"Spans with other labels cover nearly all of {listing(lost)}, and this model gives "
            "one label at a time. Set --config.train.multi_label=true."
        )


def training_order(config: Config, examples: Examples, is_quiet: bool = False) -> Order:
    """A shuffle of the examples, or weighted draws where the config evens them out."""
    settings, count, seed = config.train, len(examples.segments), (config.seed, 0)
    weights, size = np.ones(count), count
    if settings.cap_outsized:
        weights = capped_weights(examples.labels, examples.files)
        size = round(weights.sum())
        if weights.min() < 1 and not is_quiet:
            share = np.mean(weights < 1)
            say(f"{share:.0%} of the audio is in outsized files or classes; drawing it less.")
    if settings.balanced:
        weights = balancing_weights(examples.labels, weights)
    is_even = np.ptp(weights) < 1e-9 * weights.max()
    return Order(count, settings.batch_size, seed, None if is_even else weights, size)


def epochs_of(config: Config, order: Order) -> int:
    """The config's epochs, or more if the data is too small to fill `train.min_steps`."""
    epochs = max(config.train.epochs, math.ceil(config.train.min_steps / order.steps_per_epoch))
    if epochs * order.steps_per_epoch >= 2**31:
        raise UserError(f"{epochs:,} epochs are over the limit of 2³¹ steps. Lower train.epochs.")
    return epochs


def _teacher_targets(
    teacher: Classifier, data: Prepared, config: Config, chosen: np.ndarray, owners: np.ndarray
) -> Float[np.ndarray, "segments classes"]:
    """The teacher's softened probabilities for its window nearest to each training segment."""
    task, clips = config.task, data.part("train")
    if (unknown := set(data.labels) - set(teacher.labels)) or teacher.task is not task:
        lacks = f"lacks {listing(sorted(unknown))}" if unknown else "differs in train.multi_label"
        raise UserError(f"A teacher must know all of the data's labels, but this one {lacks}.")
    order, targets = [teacher.labels.index(label) for label in data.labels], []
    own_spans = np.split(data.store.spans[chosen], np.searchsorted(owners, range(1, len(clips))))
    sources = audio_clips(clips)
    results = teacher.predict_clips(sources, title="Teacher")
    for source, spans, result in zip(sources, own_spans, results, strict=True):
        if isinstance(result, BadAudioError):
            raise UserError(f"{source} {result}.")
        known = result.timeline.probabilities[segments.nearest(spans, result.timeline.spans)]
        known = known[:, order].clip(1e-12, 1 - 1e-12)
        targets.append(task.probabilities(task.logits(known) / config.train.teacher_temperature))
    return np.concatenate(targets, dtype=np.float32)


def impulse_responses(config: Config) -> Float[np.ndarray, "count taps"] | None:
    if not config.augment.impulse_response_dir:
        return None
    return read_responses(config.augment.impulse_response_dir, config.audio.sample_rate)
