"""Fits the temperature that makes probabilities honest on validation data."""

import numpy as np
from scipy.optimize import minimize_scalar

from ascjax.tasks import Matrix, Task

# A validation set with no mistakes would otherwise drive the temperature to zero.
_BOUNDS = (0.5, 10.0)


def fit_temperature(logits: Matrix, targets: Matrix, task: Task) -> float:
    """The divisor of the logits with the lowest log loss."""

    def loss(log_temperature: float) -> float:
        probabilities = task.probabilities(logits / np.exp(log_temperature))
        return float(task.log_losses(probabilities, targets).mean())

    return float(np.exp(minimize_scalar(loss, bounds=np.log(_BOUNDS), method="bounded").x))
