"""Downloads and unpacks a DCASE data set from Zenodo: its audio, lists and licence."""

import csv
import shutil
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ascjax.downloads.download import download
from ascjax.errors import UserError, suggestion
from ascjax.system import files, outputs, progress

ZENODO = "https://zenodo.org"

_CONTENTS = ("audio", "evaluation_setup", "meta.csv", "README.md", "README.html", "LICENSE")


@dataclass(frozen=True)
class Archive:
    record: str
    name: str
    size: int
    md5: str


def catalogue() -> dict[str, list[Archive]]:
    """The archives of each data set. Their names, sizes and checksums are Zenodo's."""
    sets: dict[str, list[Archive]] = {}
    with Path(__file__).with_name("archives.tsv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            archive = Archive(row["record"], row["archive"], int(row["bytes"]), row["md5"])
            sets.setdefault(row["name"], []).append(archive)
    return sets


def archives_of(name: str) -> list[Archive]:
    if name not in (sets := catalogue()):
        raise UserError(f"There is no data set named {name!r}. {suggestion(name, sets)}")
    return sets[name]


def fetch(archives: Sequence[Archive], folder: Path, server: str = ZENODO) -> None:
    """Fills `folder`. After an interruption, it goes on from the last byte that arrived."""
    store = folder / ".archives"
    if not store.is_dir():
        outputs.require_absent(folder, _CONTENTS)
    left = [archive for archive in archives if not (store / f"{archive.name}.done").exists()]
    size = sum(archive.size for archive in left)
    progress.say(
        f"{files.size_text(size)} to download into {folder}. The data is Tampere University's, "
        f"for non-commercial use; its licence is at {ZENODO}/records/{archives[0].record}."
    )
    store.mkdir(parents=True, exist_ok=True)
    # Audio unpacks to about 1.5 times its archive, and one archive at a time lies beside it.
    needed = 1.5 * size + max((archive.size for archive in left), default=0)
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"This needs about {files.size_text(needed)}, but the disk has "
            f"{files.size_text(free)} free. Free some space, or give another --output."
        )
    with progress.bar("Downloading", size / 1e6, "MB") as advance:
        for archive in left:
            path, url = (
                store / archive.name,
                f"{server}/records/{archive.record}/files/{archive.name}",
            )
            download(
                url, path, archive.size, ("md5", archive.md5), lambda size: advance(size / 1e6)
            )
            _unpack(path, folder)
            (store / f"{archive.name}.done").touch()
            path.unlink()


def _unpack(path: Path, folder: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        # Most archives wrap their files in a folder named after the data set, but some do not.
        tops = {member.filename.partition("/")[0] for member in members}
        is_nested = all("/" in member.filename for member in members)
        is_wrapped = is_nested and len(tops) == 1 and tops.isdisjoint(_CONTENTS)
        for member in members:
            member.filename = member.filename.partition("/")[2] if is_wrapped else member.filename
            archive.extract(member, folder)
