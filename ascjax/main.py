"""The program behind `ascjax` and `python -m ascjax.main`."""

import gc
import importlib
import io
import os
import sys
import threading
import traceback

from ascjax import __version__
from ascjax.cli import flags
from ascjax.errors import UserError

_MODULES = {
    "training": ("train", "crossval", "study", "describe", "benchmark"),
    "predict": ("predict",),
    "models": ("evaluate", "compare", "export", "submit"),
    "data": ("check", "fetch", "cache"),
}


def main(arguments: list[str]) -> int:
    """Runs one command and returns its exit status. A user's mistake gives no traceback."""
    try:
        if not arguments or {"-h", "--help", "--helpfull"} & set(arguments):
            print(flags.help_text(arguments))
            return 0
        if "--version" in arguments:
            print(f"ascjax {__version__}")
            return 0
        call = flags.parse(arguments)
        module = next(name for name, commands in _MODULES.items() if call.command in commands)
        if "plugin" in flags.COMMANDS[call.command].flags:
            from ascjax.cli.setup import set_up

            set_up(call)
        getattr(importlib.import_module(f"ascjax.cli.{module}"), call.command)(call)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has left, as in `ascjax predict ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        message = _message(error)
        if hosts := sys.modules.get("ascjax.machine.hosts"):  # Only a command with JAX has it.
            hosts.abandon(message or traceback.format_exc())
        if message is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        return 1
    return 0


def _message(error: Exception) -> str | None:
    """What to tell the user. It is None for an error that is not theirs to mend."""
    if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" in str(error):
        return "Out of memory. In training, lower --config.train.batch_size."
    return str(error) if isinstance(error, UserError | OSError) else None


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Results are UTF-8, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    # Importing and tracing make millions of objects that last. Searching them for garbage, again
    # and again and then at exit, would be a quarter of a short command's time.
    gc.set_threshold(100_000)
    status = main(sys.argv[1:])
    if any(x.name.startswith("ascjax-compiler") for x in threading.enumerate()):
        sys.stderr.flush()
        os._exit(status)  # The run failed before it began, and need not wait for its programs.
    if not any(x.startswith(("--config", "--plugin")) for x in sys.argv):
        gc.freeze()  # A user's file may rely on the last collection to close what it has opened.
    sys.exit(status)


if __name__ == "__main__":
    run()
