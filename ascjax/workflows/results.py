"""Keeps one job's results from overwriting another's."""

from pathlib import Path

from ascjax import files
from ascjax.errors import UserError


def reserve(folder: Path, job: str) -> None:
    """Marks `folder` as `job`'s, unless it holds the results of a run or of another job."""
    marker = folder / "job.json"
    owner = files.read_json(marker)["job"] if marker.is_file() else job
    if (folder / "run.json").exists():
        owner = "a run"
    if owner == "a run" or (owner != job and (folder / "report.html").exists()):
        raise UserError(f"{folder} holds {owner}, which would be overwritten. Give another.")
    files.write_json(marker, {"job": job})
