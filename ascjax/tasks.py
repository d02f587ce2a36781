"""What a label means: the loss, the activation, the decision and the metrics that follow from it.

Functions of logits take NumPy or JAX arrays, so that prediction and exports share them.
"""

import abc
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

type Matrix = Float[np.ndarray, "n classes"]

THRESHOLD = 0.5  # A multi-label model gives the classes whose probability is over this.
_SMALLEST = 1e-15


class Task(abc.ABC):
    """A clip's classes either exclude each other or are independent."""

    is_exclusive: bool
    event_seconds: float  # This is the longest that the default minimum for an event may be.

    @abc.abstractmethod
    def names_in(self, text: str) -> list[str]:
        """The classes that a manifest's label names."""

    @abc.abstractmethod
    def loss(self, logits: Any, targets: Any, smoothing: float = 0.0) -> Any:
        """The mean cross-entropy, after moving the targets towards chance by `smoothing`."""

    @abc.abstractmethod
    def probabilities(self, logits: Any) -> Any: ...

    @abc.abstractmethod
    def logits(self, probabilities: Matrix) -> Matrix: ...

    @abc.abstractmethod
    def decisions(self, probabilities: Float[np.ndarray, "*n classes"]) -> Bool[np.ndarray, "..."]:
        """Whether each class is in the answer."""

    @abc.abstractmethod
    def log_losses(self, probabilities: Matrix, targets: Matrix) -> Float[np.ndarray, " n"]: ...

    @abc.abstractmethod
    def doubts(self, probabilities: Matrix, targets: Matrix) -> Float[np.ndarray, " n"]:
        """From 0 to 1 for each clip. Over 0.5, the model prefers another label to the given one."""

    def extra_metrics(self, probabilities: Matrix, targets: Matrix) -> dict[str, float]:
        return {}

    def label(self, probabilities: Float[np.ndarray, " classes"], names: Sequence[str]) -> str:
        """The classes in the answer, joined by ";" with the likeliest first."""
        ranked = np.argsort(-probabilities, kind="stable")
        return ";".join(names[i] for i in ranked[self.decisions(probabilities)[ranked]])


class _SingleLabel(Task):
    is_exclusive, event_seconds = True, 10.0

    def names_in(self, text: str) -> list[str]:
        return [text]

    def loss(self, logits: Any, targets: Any, smoothing: float = 0.0) -> Any:
        import optax  # Commands that only read labels must not load JAX.

        return optax.softmax_cross_entropy(logits, optax.smooth_labels(targets, smoothing)).mean()

    def probabilities(self, logits: Any) -> Any:
        powers = logits.__array_namespace__().exp(logits - logits.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    def logits(self, probabilities: Matrix) -> Matrix:
        return np.log(probabilities)

    def decisions(self, probabilities: np.ndarray) -> np.ndarray:
        return np.arange(probabilities.shape[-1]) == probabilities.argmax(-1, keepdims=True)

    def log_losses(self, probabilities: Matrix, targets: Matrix) -> np.ndarray:
        return -np.log(np.maximum((probabilities * targets).sum(1), _SMALLEST))

    def doubts(self, probabilities: Matrix, targets: Matrix) -> np.ndarray:
        # A hard clip spreads its probability and stays near 0.5. A mislabelled one does not.
        return (1 + (probabilities * (1 - targets)).max(1) - (probabilities * targets).max(1)) / 2


class _MultiLabel(Task):
    is_exclusive, event_seconds = False, 1.0

    def names_in(self, text: str) -> list[str]:
        return [label for part in re.split("[|;]", text) if (label := part.strip())]

    def loss(self, logits: Any, targets: Any, smoothing: float = 0.0) -> Any:
        import optax

        smoothed = (1 - smoothing) * targets + smoothing / 2
        return optax.sigmoid_binary_cross_entropy(logits, smoothed).mean()

    def probabilities(self, logits: Any) -> Any:
        xp = logits.__array_namespace__()
        return 1 / (1 + xp.exp(-xp.maximum(logits, -80)))

    def logits(self, probabilities: Matrix) -> Matrix:
        return np.log(probabilities / (1 - probabilities))

    def decisions(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities > THRESHOLD

    def log_losses(self, probabilities: Matrix, targets: Matrix) -> np.ndarray:
        of_truth = np.where(targets > 0, probabilities, 1 - probabilities)
        return -np.log(np.maximum(of_truth, _SMALLEST)).mean(1)

    def doubts(self, probabilities: Matrix, targets: Matrix) -> np.ndarray:
        return np.abs(probabilities - targets).max(1)

    def extra_metrics(self, probabilities: Matrix, targets: Matrix) -> dict[str, float]:
        from sklearn.metrics import average_precision_score  # It takes a second to import.

        present = np.flatnonzero(targets.any(0))
        precisions = [average_precision_score(targets[:, c], probabilities[:, c]) for c in present]
        return {"mean_average_precision": float(np.mean(precisions))}


SINGLE_LABEL: Task = _SingleLabel()
MULTI_LABEL: Task = _MultiLabel()
