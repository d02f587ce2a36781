"""Whether one model beats another on the same clips by more than chance."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ascjax.data.dataset import clip_names
from ascjax.data.splits import group_ids
from ascjax.errors import UserError
from ascjax.evaluation.metrics import resampled, untested_classes
from ascjax.evaluation.scores import Scores
from ascjax.evaluation.tables import MIN_GROUPS


def paired_difference(first: Sequence[Scores], second: Sequence[Scores]) -> dict[str, Any]:
    """`second` less `first`, with 95 % bootstrap intervals. Each side is one model's seeds.

    Whole locations or recordings are resampled, since their segments and clips rise and fall
    together. The interval covers the choice of test data; it does not cover the seeds. It is None
    with fewer than `MIN_GROUPS` groups.
    """
    shared = set.intersection(*(set(clip_names(scores.clips)) for scores in (*first, *second)))
    if not shared:
        raise UserError("The models have no test clip in common. Train them on the same split.")
    sides = [
        [scores.subset(np.isin(clip_names(scores.clips), list(shared))) for scores in side]
        for side in (first, second)
    ]
    groups = group_ids(sides[0][0].clips)
    count = int(groups.max()) + 1
    result: dict[str, Any] = {"clips": len(shared), "groups": count}
    result["untested_classes"] = untested_classes(sides[0][0])
    for level in ("segment", "clip"):
        before, after = (
            np.mean([resampled(scores, level, groups) for scores in side], axis=0) for side in sides
        )
        result[level] = {
            name: {
                "first": float(before[row, 0]),
                "second": float(after[row, 0]),
                "difference": float(after[row, 0] - before[row, 0]),
                "interval": np.quantile((after - before)[row, 1:], [0.025, 0.975]).tolist()
                if count >= MIN_GROUPS
                else None,
            }
            for row, name in enumerate(("accuracy", "log_loss"))
        }
    return result
