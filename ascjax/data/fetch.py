"""Downloads and unpacks a DCASE data set from Zenodo: its audio, lists and licence."""

import csv
import shutil
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pooch

from ascjax import files, progress
from ascjax.errors import UserError, suggestion

ZENODO = "https://zenodo.org"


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
    """Fills `folder`. After an interruption, it goes on from the last finished archive."""
    store = folder / ".archives"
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
            path = _download(archive, store, server, _Meter(advance))
            _unpack(path, folder)
            (store / f"{archive.name}.done").touch()
            path.unlink()


class _Meter:
    """The progress bar interface that pooch calls."""

    def __init__(self, advance: Callable[[float], None]) -> None:
        self._advance, self._is_done, self.total = advance, False, 0

    def update(self, size: int) -> None:
        if not self._is_done:
            self._advance(size / 1e6)

    def reset(self) -> None:
        self._is_done = True  # pooch then reports the whole size again

    def close(self) -> None:
        pass


def _download(archive: Archive, store: Path, server: str, meter: _Meter) -> Path:
    url = f"{server}/records/{archive.record}/files/{archive.name}"
    downloader = pooch.HTTPDownloader(progressbar=meter, chunk_size=2**20, timeout=60)
    pooch.get_logger().setLevel("WARNING")
    try:
        return Path(
            pooch.retrieve(url, f"md5:{archive.md5}", archive.name, store, None, downloader)
        )
    except (OSError, ValueError) as error:  # a ValueError is a wrong checksum
        raise UserError(
            f"Could not download {archive.name}: {error}\n"
            "Run the same command again; finished archives are kept."
        ) from error


def _unpack(path: Path, folder: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            # Each archive wraps its files in a folder named after the data set.
            parts = PurePosixPath(member.filename).parts
            if not member.is_dir():
                member.filename = "/".join(parts[1:] or parts)
                archive.extract(member, folder)
