"""Running on several hosts: joining, agreeing, and who writes."""

import jax
import numpy as np
from jax.experimental import multihost_utils

from ascjax.errors import UserError


def join(coordinator: str | None, count: int | None, index: int | None) -> None:
    """Joins the other processes. Slurm and TPU pods supply whatever is not given."""
    try:
        jax.distributed.initialize(coordinator, count, index)
    except ValueError as error:
        raise UserError(
            f"Could not join the other hosts: {error} Outside Slurm or a TPU pod, give "
            "--coordinator=HOST:PORT, --num_processes and --process_id."
        ) from error


def is_writer() -> bool:
    return jax.process_index() == 0


def any_host(flag: bool) -> bool:
    """Whether `flag` is true on any host. Every host must call it, and waits for the others."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.bool_(flag)).any())


def wait_for_all() -> None:
    any_host(False)
