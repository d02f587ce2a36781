"""The cache's folders: what they hold, who may write to them, and how they are emptied."""

import contextlib
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

import filelock

from ascjax.errors import UserError
from ascjax.system import files
from ascjax.system.progress import say

# Each kind of folder, and the files that ascjax writes in it. The user may keep others there.
_OWN_FILES = {
    "audio/" + "[0-9a-f]" * 16: (
        r"\w+/\.?(levels\.i16|index\.npz|about\.json|(features|summaries)-\w+\.(bin|done))(\.\w+\.partial)?"
    ),
    "compiled-programs": r".*-[0-9a-f]{64}-(cache|atime)|xla_gpu_.*|\.lockfile|\.checked",
    "weights": r"yamnet\.tflite",
    "demo-scenes": r"(scenes|partial)/(birds|machine|railway|rain|siren|traffic)/\d\d\.wav",
}


@contextlib.contextmanager
def writing(folder: Path, cache_root: Path) -> Iterator[None]:
    """Keeps other processes out of `folder`, and words a failure to write there."""
    try:
        lock = filelock.FileLock(folder.with_suffix(".lock"))
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            say("Waiting for another run that is writing the same audio.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
    except OSError as error:
        raise UserError(
            f"Could not write to the cache in {cache_root}: {error.strerror}. "
            "Free some space there, or choose another folder with --cache_dir."
        ) from error


def lease(folder: Path) -> filelock.BaseFileLock:
    """Marks `folder` as in use until the result is dropped or the process dies.

    Call it while `writing`. Each reader has a lock file of its own, so readers never wait.
    """
    lock = filelock.FileLock(folder / f"{secrets.token_hex(4)}.lease", thread_local=False)
    lock.acquire()
    return lock


def is_leased(folder: Path) -> bool:
    """Whether any job is reading in `folder`. It removes the leases that have ended."""
    for path in list(folder.rglob("*.lease")):
        try:
            with filelock.FileLock(path, blocking=False):
                pass
        except filelock.Timeout:
            return True
        path.unlink(missing_ok=True)
    return False


def describe_cache(cache_root: Path) -> list[tuple[str, int]]:
    """What the cache holds, and the bytes that each part takes."""
    return [
        (_title(folder), sum(path.stat().st_size for path in own))
        for folder, own in _contents(cache_root)
    ]


def clear_cache(cache_root: Path) -> None:
    """Removes what ascjax wrote there, and nothing else."""
    for folder, own in _contents(cache_root):
        with writing(folder, cache_root):
            if is_leased(folder):
                say(f"Keeping {_title(folder)}, which a job is using.")
                continue
            for path in own:
                path.unlink(missing_ok=True)
            parents = {x for path in own for x in path.parents if x.is_relative_to(folder)}
            for parent in sorted(parents, reverse=True):
                with contextlib.suppress(OSError):  # It holds something of the user's.
                    parent.rmdir()


def _contents(cache_root: Path) -> Iterator[tuple[Path, list[Path]]]:
    for place, pattern in _OWN_FILES.items():
        for folder in sorted(cache_root.glob(place)):
            paths = (path for path in folder.rglob("*") if path.is_file())
            if own := [x for x in paths if re.fullmatch(pattern, x.relative_to(folder).as_posix())]:
                yield folder, own


def _title(folder: Path) -> str:
    try:
        return files.read_json(next(folder.glob("*/about.json")))["title"]
    except StopIteration, ValueError, KeyError:
        return folder.name
