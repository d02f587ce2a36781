"""Weighs a panel's experts by their opinions of recordings that they have not learned from.

An expert is right on nearly every clip that it learned from, so its worth shows only on others. The
experts are therefore trained several times, each time without one fold of the recordings. Fitting
the blend to what they say of that fold also calibrates the panel. It costs no training clip,
because the experts that are kept then learn from them all.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.optimize import minimize

from ascjax.data.dataset import one_hot
from ascjax.evaluation.metrics import losses
from ascjax.frontends.views import Views
from ascjax.inference.pooling import pooled_logits, probabilities_of, sharpened
from ascjax.models.network import Network, Variables
from ascjax.training.feed import Examples

_MOST_LOGITS, _ROWS_AT_ONCE = 500_000, 512
_RUN_WINDOWS, _LEAST_RUNS = 10, 4
# A blend that few clips support stays near equal weights. This is the pull, in clips.
_PRIOR_CLIPS = 1.0
_WINDOW_WEIGHT = 0.25  # Clips matter most, but the windows of a timeline should be honest too.


class HeldOut(NamedTuple):
    """A row for each window. Those of one clip have the same number, and the numbers rise."""

    opinions: Float[np.ndarray, "n experts classes"]
    targets: Float[np.ndarray, "n classes"]
    clips: Int[np.ndarray, " n"]
    peaks: Float[np.ndarray, " n"]

    def rows(self, chosen: Bool[np.ndarray, " n"]) -> "HeldOut":
        return HeldOut(*(x[chosen] for x in self))


@functools.partial(jax.jit, static_argnums=0)
def _opinions(network: Network, variables: Variables, summaries: Any) -> Array:
    return network.stage(variables, Views(summaries=summaries), "opinions")[0].swapaxes(0, 1)


def sampled(
    labels: Int[np.ndarray, "n most"], clips: Int[np.ndarray, " n"], classes: int
) -> Bool[np.ndarray, " n"]:
    """As many windows as the fit has time for: short runs of them, evenly from every class."""
    if len(clips) * classes <= _MOST_LOGITS:
        return np.ones(len(clips), bool)
    per_class = max(_LEAST_RUNS, _MOST_LOGITS // classes**2)
    length = min(_RUN_WINDOWS, per_class // _LEAST_RUNS)
    is_first = (np.arange(len(clips)) - np.searchsorted(clips, clips)) % length == 0
    runs, of_runs = np.cumsum(is_first) - 1, labels[is_first]
    chosen, rng = np.zeros(len(of_runs), bool), np.random.default_rng(0)
    for label in range(classes):
        members = np.flatnonzero((of_runs == label).any(1))
        chosen[rng.permutation(members)[: per_class * len(of_runs) // len(clips) + 1]] = True
    return chosen[runs]


def blend_of(
    network: Network,
    examples: Examples,
    folds: Int[np.ndarray, " n"],
    trained_on: Callable[[Examples], Variables],
    multi_label: bool,
) -> dict[str, np.ndarray]:
    """The panel's `blend` and `clip_gain`. The examples begin with those that are not augmented."""
    clips = np.cumsum(np.diff(examples.store.clips_of(examples.segments), prepend=-1) != 0)
    is_sampled = sampled(examples.labels, clips, examples.classes)
    is_wary = np.array([not expert.trusting for expert in network.optional("experts")])
    parts, rows = [np.zeros((0, len(is_wary), examples.classes))], [np.zeros(0, int)]
    for fold in np.unique(folds):
        known = np.union1d(examples.labels[folds != fold], [-1])
        held = np.flatnonzero((folds == fold) & is_sampled & np.isin(examples.labels, known).all(1))
        if len(held) and (folds != fold).any():
            variables = trained_on(examples.subset(np.flatnonzero(folds != fold)))
            for some in np.split(held, range(_ROWS_AT_ONCE, len(held), _ROWS_AT_ONCE)):
                summaries = examples.summaries_of(np.resize(some, _ROWS_AT_ONCE))
                parts.append(np.asarray(_opinions(network, variables, summaries))[: len(some)])
            rows.append(held)
    order = np.argsort(held := np.concatenate(rows))
    found = examples.subset(held := held[order])
    targets, peaks = one_hot(found.labels, found.classes), found.store.gains[found.segments]
    held_out = HeldOut(np.concatenate(parts)[order], targets, clips[held], peaks)
    is_first = held < len(np.unique(examples.segments))
    is_changed = ~found.as_recorded
    usual, gain = fitted_weights(
        held_out.rows(is_first), np.ones_like(is_wary), multi_label, by_clip=not multi_label
    )
    others = held_out.rows(is_changed if is_changed.any() else is_first)
    unusual, _ = fitted_weights(others, is_wary, multi_label, by_clip=False)
    return {
        "blend": np.array([usual, unusual], np.float32),
        "clip_gain": np.array(gain, np.float32),
    }


def fitted_weights(
    held: HeldOut, experts: Bool[np.ndarray, " experts"], multi_label: bool, by_clip: bool
) -> tuple[Float[np.ndarray, " experts"], float]:
    """The weights of some experts with the lowest log loss, and `by_clip`, the clip gain too."""
    weights, counts = experts / experts.sum(), np.unique(held.clips, return_counts=True)[1]
    if not len(counts):
        return weights, 1.0
    windows = np.ascontiguousarray(held.opinions[:, experts].swapaxes(1, 2), float)
    means, start = pooled_logits(windows, held.peaks, counts), np.append(weights[experts], 1.0)
    clip_targets = held.targets[np.cumsum(counts) - 1]

    def log_loss(logits: np.ndarray, targets: np.ndarray) -> float:
        mean = losses(probabilities_of(logits, multi_label), targets, multi_label).mean()
        return float(mean) * (targets.shape[1] if multi_label else 1)

    def loss(values: np.ndarray) -> float:
        total = log_loss(windows @ values[:-1], held.targets)
        if by_clip:
            logits = sharpened(means @ values[:-1], counts[:, None], values[-1])
            total = _WINDOW_WEIGHT * total + log_loss(logits, clip_targets)
        return total + _PRIOR_CLIPS * ((values - start) ** 2).sum() / len(counts)

    best = minimize(loss, start, method="L-BFGS-B", bounds=[(0, 10)] * len(start), tol=1e-6).x
    weights[experts] = best[:-1]
    return weights, float(best[-1])
