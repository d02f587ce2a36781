"""What a data set holds, and what is wrong with it."""

from typing import Any

import numpy as np
import pandas as pd

from ascjax.audio import silence
from ascjax.audio.clips import each_clip
from ascjax.audio.recording import Fingerprint, Recording
from ascjax.audio.segments import Cutter, Framing, with_last
from ascjax.datasets import splits
from ascjax.datasets.dataset import Dataset, audio_clips, clip_names, label_names
from ascjax.datasets.formats import giveaways, sampled_formats
from ascjax.store import copies

_FULL_SCALE, _CLIPPED_SHARE = 0.999, 0.001
_SKETCHED = Framing(32_000, 32_000, 32_000)


def _measure(recording: Recording) -> dict[str, Any]:
    fingerprint, samples, peak, clipped = Fingerprint(), 0, 0.0, 0
    cutter, sketches = Cutter(recording.sample_rate, _SKETCHED), []
    for signed, is_last in with_last(fingerprint.watch(recording).blocks):
        sketches.append(
            copies.of_one_clip(cutter.push(signed, is_last).audio, _SKETCHED.sample_rate)
        )
        block = np.abs(signed)
        samples, peak = samples + len(block), max(peak, float(block.max(initial=0)))
        clipped += int(np.count_nonzero(block >= _FULL_SCALE))
    return {
        "seconds": samples / recording.sample_rate,
        "sample_rate": str(recording.sample_rate),
        "channels": str(recording.channels),
        "codes": copies.together(sketches).codes,
        "silent": peak < silence.THRESHOLD,
        "clipped": clipped > _CLIPPED_SHARE * samples,
        "fingerprint": fingerprint.value,
    }


def audit(dataset: Dataset, holdout: str | None = None) -> dict[str, Any]:
    """`errors` would stop a run or spoil its score; `warnings` are worth a look."""
    label_names(dataset.clips, dataset.task)
    clips = splits.given_split(dataset, holdout) if holdout else dataset.clips
    clips = clips.assign(path=dataset.paths())
    results = list(each_clip("Checking", _measure, audio_clips(clips)))
    clips = clips.assign(filename=clip_names(clips))
    pairs = zip(clips["filename"], results, strict=True)
    errors = {"unreadable": [f"{name} {x}" for name, x in pairs if isinstance(x, Exception)]}
    report: dict[str, Any] = {"clips": 0, "hours": 0.0, "by": {}, "errors": errors, "warnings": {}}
    measured = pd.DataFrame([x for x in results if isinstance(x, dict)])
    if measured.empty:
        return report
    clips = clips[[isinstance(x, dict) for x in results]].reset_index(drop=True).assign(**measured)
    sets = splits.copy_numbers(copies.of_clips(clips["codes"]), clips["fingerprint"].to_numpy())
    alike = clips[pd.Series(sets).duplicated(keep=False)]
    copied = alike.groupby(sets[alike.index])
    rates = sorted(clips["sample_rate"].unique(), key=int)
    warnings = report["warnings"] = {
        "silent": clips["filename"][clips["silent"]].tolist(),
        "clipped": clips["filename"][clips["clipped"]].tolist(),
        "duplicates": [" = ".join(group["filename"]) for _, group in copied],
        "mixed sample rates": [f"{rate} Hz" for rate in rates] if len(rates) > 1 else [],
        "formats that may give a class away": list(map(str, giveaways(sampled_formats(clips)))),
    }
    if "split" in clips:
        shared = splits.straddling(clips) + [
            " = ".join(group["filename"])
            for _, group in copied
            if len(set(group["split"]) - {"unused"}) > 1 and not _is_of_other_recorders(group)
        ]
        if _is_official(dataset, holdout):  # It is not the user's to mend.
            warnings["on both sides of the official split"] = shared
        else:
            errors["on both sides of the split"] = shared
        if pieces := splits.straddling(clips, ["piece_of"]):
            warnings["named alike on both sides of the split"] = pieces
    labels = clips["label"].map(dataset.task.names_in)
    for column in ("label", "split", "device", "city", "fold", "sample_rate", "channels"):
        if column in clips:
            rows = clips.assign(label=labels).explode("label") if column == "label" else clips
            report["by"][column] = {
                str(value): {"clips": len(seconds), "hours": seconds.sum() / 3600}
                for value, seconds in rows.groupby(column)["seconds"]
            }
    return report | {"clips": len(clips), "hours": clips["seconds"].sum() / 3600}


def _is_of_other_recorders(alike: pd.DataFrame) -> bool:
    return "device" in alike and alike["device"].nunique() == alike["fingerprint"].nunique() > 1


def _is_official(dataset: Dataset, holdout: str | None) -> bool:
    is_published = dataset.test_fold is not None or (dataset.root / "evaluation_setup").is_dir()
    return is_published and (not holdout or holdout.lower().startswith("fold="))
