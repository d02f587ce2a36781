"""Whether one model beats another on the same clips by more than chance."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from ascjax.datasets.dataset import clip_names
from ascjax.datasets.splits import group_ids
from ascjax.errors import UserError
from ascjax.evaluation.metrics import resampled, untested_classes
from ascjax.evaluation.scores import Scores
from ascjax.evaluation.tables import MIN_GROUPS


def paired_difference(first: Sequence[Scores], second: Sequence[Scores]) -> dict[str, Any]:
    """`second` less `first`, with 95 % bootstrap intervals. Each side is one model's seeds.

    Whole locations or recordings are resampled, since their segments and clips rise and fall
    together. With several seeds, the interval also covers the choice of those. It is None with
    fewer than `MIN_GROUPS` groups.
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
        before, after = (np.array([resampled(x, level, groups) for x in side]) for side in sides)
        result[level] = {
            name: {
                "first": float(before[:, row, 0].mean()),
                "second": float(after[:, row, 0].mean()),
                "difference": float((after - before)[:, row, 0].mean()),
                "interval": _interval((after - before)[:, row]) if count >= MIN_GROUPS else None,
            }
            for row, name in enumerate(("accuracy", "log_loss"))
        }
    return result


def _interval(differences: Float[np.ndarray, "seeds 1+resamples"]) -> list[float]:
    """The bootstrap's reach and that of Student's t over the seeds, added as independent errors."""
    seeds, by_seed, means = len(differences), differences[:, 0], differences.mean(0)
    reach = np.quantile(means[1:], [0.025, 0.975]) - means[0]
    if seeds > 1:
        of_seeds = stdtrit(seeds - 1, 0.975) * by_seed.std(ddof=1) / np.sqrt(seeds)
        reach = np.hypot(reach, of_seeds) * [-1, 1]
    return (means[0] + reach).tolist()
