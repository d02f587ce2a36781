"""Running on several hosts: joining, agreeing, and who writes."""

import contextlib
import itertools
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import numpy as np
from jax.experimental import multihost_utils

from ascjax.errors import UserError

_FAILURE, _POLL_SECONDS, _BARRIER_MS = "ascjax/failure", 0.5, 24 * 3600 * 1000
_barriers, _is_leaving = itertools.count(), threading.Lock()


def join(coordinator: str | None, count: int | None, index: int | None) -> None:
    """Joins the other processes. Slurm and TPU pods supply whatever is not given."""
    # This service would swallow a SIGTERM. The training loop handles that signal itself.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(coordinator, count, index, slurm_devices(os.environ))
    except ValueError as error:
        raise UserError(
            f"Could not join the other hosts: {error} Outside Slurm or a TPU pod, give "
            "--coordinator=HOST:PORT, --num_processes and --process_id."
        ) from error
    threading.Thread(target=_watch, args=[_client()], daemon=True).start()


def _client() -> Any:
    """The coordinator's barriers and keys, which JAX itself has no public name for."""
    from orbax.checkpoint import multihost

    return multihost.get_jax_distributed_client()


def _watch(client: Any) -> None:
    """Ends this process if another fails, since it may be in a collective that will never end."""
    while True:
        time.sleep(_POLL_SECONDS)
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # No host has failed.
            message = client.key_value_try_get(_FAILURE)
            with _is_leaving:
                _exit(message)


def abandon(reason: str) -> None:
    """Stops every host, this one included. It returns only if there are no others."""
    if not jax.distributed.is_initialized():
        return
    with _is_leaving:
        message = f"The process on {socket.gethostname()} stopped: {reason}"
        _client().key_value_set(_FAILURE, message, allow_overwrite=True)
        _exit(reason)


def _exit(message: str) -> NoReturn:
    """The others need time to read the reason. JAX's own exit would wait minutes for them."""
    print(f"error: {message}", file=sys.stderr, flush=True)
    time.sleep(8 * _POLL_SECONDS if is_writer() else 4 * _POLL_SECONDS)
    os._exit(1)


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
    wait_for_all()
    return bool(multihost_utils.process_allgather(np.bool_(flag)).any())


def shared_out[T](work: Callable[[np.ndarray], T], items: np.ndarray) -> T:
    """`work(items)`, whose arrays have a row for each item. Each host computes an equal share."""
    if (count := jax.process_count()) == 1:
        return work(items)
    shares = np.resize(items, (count, -(-len(items) // count)))
    own = work(shares[jax.process_index()])
    wait_for_all()

    def gathered(x: np.ndarray) -> np.ndarray:
        rows = multihost_utils.process_allgather(x, tiled=True) if x.size else x.repeat(count, 0)
        return np.asarray(rows)[: len(items)]

    return jax.tree.map(gathered, own)


def wait_for_all() -> None:
    """A collective gives up on a host that is 30 s late. This waits for as long as it takes."""
    if jax.process_count() > 1:
        _client().wait_at_barrier(f"ascjax/{next(_barriers)}", _BARRIER_MS)
