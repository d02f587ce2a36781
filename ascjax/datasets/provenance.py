"""What a model has learned from, so that it is never scored on the same audio."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from ascjax.store.copies import NO_SKETCHES, Sketches, copies_among

if TYPE_CHECKING:  # Loading a model must not wait for pandas.
    import pandas as pd


class Provenance(NamedTuple):
    """`seen` fingerprints the clips and their locations, and `sketches` recognise their copies.

    `revision` is the commit of any Hugging Face weights that training started from.
    """

    seen: Int[np.ndarray, " marks"] = np.zeros(0, np.int64)
    sketches: Sketches = NO_SKETCHES
    devices: tuple[str, ...] = ()
    revision: str | None = None

    def knows(self, clips: pd.DataFrame, sketches: Sketches) -> Bool[np.ndarray, " clips"]:
        """Whether it has each clip, or a copy of it. `sketches` number the clips by position."""
        is_copy = np.isin(np.arange(len(clips)), copies_among(sketches, self.sketches))
        is_copy &= ~are_from_new_devices(clips, self.devices)
        return is_copy | np.isin(clips["fingerprint"], self.seen)


def combined(parts: Sequence[Provenance]) -> Provenance:
    return Provenance(
        np.unique(np.concatenate([Provenance().seen, *(x.seen for x in parts)])),
        functools.reduce(Sketches.joined, (x.sketches for x in parts), NO_SKETCHES),
        tuple(sorted({device for x in parts for device in x.devices})),
        next((x.revision for x in parts if x.revision), None),
    )


def are_from_new_devices(clips: pd.DataFrame, trained: Sequence[str]) -> Bool[np.ndarray, " clips"]:
    """Such a clip may sound like a training clip and be no copy: recorders are tested in pairs."""
    if not ((known := set(trained) - {""}) and "device" in clips):
        return np.zeros(len(clips), bool)
    return (~clips["device"].isin({*known, ""})).to_numpy()
