"""What a data set holds, and what is wrong with it."""

from typing import Any

import numpy as np
import pandas as pd

from ascjax.data import audio, splits
from ascjax.data.dataset import Dataset, label_names, split_labels
from ascjax.data.workers import each_file

_SILENT_PEAK = 1e-5  # -100 dBFS
_FULL_SCALE, _CLIPPED_SHARE = 0.999, 0.001


def _measure(path: str) -> dict[str, Any]:
    fingerprint, samples, peak, clipped = audio.Fingerprint(), 0, 0.0, 0
    recording = fingerprint.watch(audio.from_file(path))
    for block in map(np.abs, recording.blocks):
        samples, peak = samples + len(block), max(peak, float(block.max()))
        clipped += int(np.count_nonzero(block >= _FULL_SCALE))
    return {
        "seconds": samples / recording.sample_rate,
        "sample_rate": str(recording.sample_rate),
        "channels": str(recording.channels),
        "silent": peak < _SILENT_PEAK,
        "clipped": clipped > _CLIPPED_SHARE * samples,
        "fingerprint": fingerprint.value,
    }


def audit(dataset: Dataset, holdout: str | None = None) -> dict[str, Any]:
    """`errors` would stop a run or spoil its score; `warnings` are worth a look."""
    label_names(dataset.clips, dataset.multi_label)
    clips = splits.given_split(dataset, holdout) if holdout else dataset.clips
    results = list(each_file("Checking", _measure, dataset.paths()))
    pairs = zip(clips["filename"], results, strict=True)
    errors = {"unreadable": [f"{name} {x}" for name, x in pairs if isinstance(x, Exception)]}
    report: dict[str, Any] = {"clips": 0, "hours": 0.0, "by": {}, "errors": errors, "warnings": {}}
    measured = pd.DataFrame([x for x in results if isinstance(x, dict)])
    if measured.empty:
        return report
    clips = clips[[isinstance(x, dict) for x in results]].reset_index(drop=True).assign(**measured)
    copies = clips[clips["fingerprint"].duplicated(keep=False)].groupby("fingerprint")
    if "split" in clips:
        errors["on both sides of the split"] = splits.straddling(clips) + [
            " = ".join(group["filename"])
            for _, group in copies
            if len(set(group["split"]) - {"unused"}) > 1
        ]
    rates = sorted(clips["sample_rate"].unique(), key=int)
    report["warnings"] = {
        "silent": clips["filename"][clips["silent"]].tolist(),
        "clipped": clips["filename"][clips["clipped"]].tolist(),
        "duplicates": [" = ".join(group["filename"]) for _, group in copies],
        "mixed sample rates": [f"{rate} Hz" for rate in rates] if len(rates) > 1 else [],
    }
    labels = clips["label"].map(lambda text: split_labels(text, dataset.multi_label))
    for column in ("label", "split", "device", "city", "fold", "sample_rate", "channels"):
        if column in clips:
            rows = clips.assign(label=labels).explode("label") if column == "label" else clips
            report["by"][column] = {
                str(value): {"clips": len(seconds), "hours": seconds.sum() / 3600}
                for value, seconds in rows.groupby(column)["seconds"]
            }
    return report | {"clips": len(clips), "hours": clips["seconds"].sum() / 3600}
