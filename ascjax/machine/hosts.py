"""Running on several hosts: joining, agreeing, and who writes."""

import os
import re
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax.experimental import multihost_utils

from ascjax.errors import UserError


def join(coordinator: str | None, count: int | None, index: int | None) -> None:
    """Joins the other processes. Slurm and TPU pods supply whatever is not given."""
    try:
        jax.distributed.initialize(coordinator, count, index, slurm_devices(os.environ))
    except ValueError as error:
        raise UserError(
            f"Could not join the other hosts: {error} Outside Slurm or a TPU pod, give "
            "--coordinator=HOST:PORT, --num_processes and --process_id."
        ) from error


def slurm_devices(environment: Mapping[str, str]) -> list[int] | None:
    """This task's share of its node's GPUs. Left to itself, JAX gives each Slurm task one GPU."""
    visible = [x for x in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if x]
    is_step = "SLURM_STEP_TASKS_PER_NODE" in environment
    if not (is_step and visible) or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    # Slurm writes the tasks on each node in a short form, in which "2(x3),1" means 2, 2, 2 and 1.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    tasks = by_node[int(environment["SLURM_NODEID"])]
    if len(visible) < int(environment.get("SLURM_GPUS_ON_NODE", len(visible))):
        return list(range(len(visible)))  # Slurm has bound this task to GPUs of its own.
    share = max(1, len(visible) // tasks)
    first = int(environment["SLURM_LOCALID"]) * share % len(visible)
    return list(range(first, first + share))


def is_writer() -> bool:
    return jax.process_index() == 0


def any_host(flag: bool) -> bool:
    """Whether `flag` is true on any host. Every host must call it, and waits for the others."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.bool_(flag)).any())


def shared_out(work: Callable[[np.ndarray], np.ndarray], items: np.ndarray) -> np.ndarray:
    """`work(items)`, with a row for each item, of which each host computes an equal share."""
    if (count := jax.process_count()) == 1:
        return work(items)
    shares = np.resize(items, (count, -(-len(items) // count)))
    results = multihost_utils.process_allgather(work(shares[jax.process_index()]), tiled=True)
    return np.asarray(results)[: len(items)]


def wait_for_all() -> None:
    any_host(False)
