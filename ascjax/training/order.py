"""Which segments each step trains on."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

_MOST_TIMES_USUAL = 5


class Order:
    """Maps a step to its global batch. It keeps no position, so a run resumes from any step.

    An epoch is a fresh shuffle, less its last partial batch. Fewer segments than a batch are
    repeated to fill it. With `weights`, segments are drawn in proportion to them.
    """

    def __init__(
        self,
        count: int,
        batch_size: int,
        seed: Sequence[int],
        weights: Float[np.ndarray, " count"] | None = None,
        epoch_size: int | None = None,
    ) -> None:
        self.steps_per_epoch = max(1, (epoch_size or count) // batch_size)

        @functools.lru_cache(maxsize=4)
        def epoch_order(epoch: int) -> np.ndarray:
            rng, size = np.random.default_rng([*seed, epoch]), self.steps_per_epoch * batch_size
            if weights is None:
                return np.resize(rng.permutation(count), size).reshape(-1, batch_size)
            return rng.choice(count, size, p=weights / weights.sum()).reshape(-1, batch_size)

        self._epoch_order = epoch_order

    def __getitem__(self, step: int) -> Int[np.ndarray, " batch"]:
        epoch, position = divmod(step, self.steps_per_epoch)
        return self._epoch_order(epoch)[position]


def balancing_weights(
    labels: Int[np.ndarray, "count most"], weights: Float[np.ndarray, " count"]
) -> Float[np.ndarray, " count"]:
    """`weights`, scaled so that every class is drawn about equally often."""
    sizes = np.bincount(
        labels[labels >= 0], np.broadcast_to(weights[:, None], labels.shape)[labels >= 0]
    )
    return weights * np.where(labels >= 0, 1 / sizes[labels], 0).sum(axis=1)


def capped_weights(
    labels: Int[np.ndarray, "count most"], files: Int[np.ndarray, " count"]
) -> Float[np.ndarray, " count"]:
    """Weights of 1, except in a file or a class that is many times the size of the usual one."""
    weights = np.ones(len(files))
    for members, usual in ((files, 0.75), (labels[:, 0], 0.5)):
        members = np.unique(members, return_inverse=True)[1]
        sizes = np.bincount(members, weights)
        most = _MOST_TIMES_USUAL * np.quantile(sizes, usual, method="lower")
        weights *= np.minimum(1, most / sizes)[members]
    return weights
