"""What every command with a network does first, in the order that JAX needs."""

from ascjax.cli.flags import Invocation
from ascjax.machine import hosts
from ascjax.machine.process import tune_process
from ascjax.recipes import load_plugin


def set_up(call: Invocation) -> None:
    """Joins any other hosts and tunes the process. Only then does it run a user's files."""
    flags = call.flags
    place = flags.coordinator, flags.num_processes, flags.process_id
    if flags.distributed or any(part is not None for part in place):
        hosts.join(*place)
    tune_process()
    for path in flags.plugin:
        load_plugin(path)
