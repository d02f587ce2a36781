"""Finds pre-trained weights: in the user's folder, in the cache, or at their publisher's."""

import os
from pathlib import Path
from typing import NamedTuple

from ascjax.errors import UserError
from ascjax.store import cache
from ascjax.system import files, progress

FOLDER_VARIABLE = "ASCJAX_WEIGHTS_DIR"


class Published(NamedTuple):
    name: str
    url: str
    size: int
    sha256: str


YAMNET = Published(
    "yamnet.tflite",
    "https://storage.googleapis.com/download.tensorflow.org/models/tflite/task_library/"
    "audio_classification/android/lite-model_yamnet_classification_tflite_1.tflite",
    4_126_810,
    "10c95ea3eb9a7bb4cb8bddf6feb023250381008177ac162ce169694d05c317de",
)


def weights_file(file: Published, cache_root: Path) -> Path:
    """The file, known to be the published one. It is downloaded at most once."""
    folder = os.environ.get(FOLDER_VARIABLE)
    if folder and (path := Path(folder, file.name).expanduser()).is_file():
        if files.digest(path, "sha256") != file.sha256:
            raise UserError(f"{path} is not the published file. Replace it with {file.url}")
        return path
    path = cache_root / "weights" / file.name
    if path.is_file() and files.digest(path, "sha256") == file.sha256:
        return path
    from ascjax.downloads.download import DownloadError, download  # Most runs need no HTTP library.

    with cache.writing(path.parent, cache_root):
        path.parent.mkdir(exist_ok=True)
        if path.is_file() and path.stat().st_size >= file.size:  # It is whole, but damaged.
            path.unlink()
        progress.say(f"Downloading {file.name} ({files.size_text(file.size)}) into {path.parent}.")
        try:
            download(file.url, path, file.size, ("sha256", file.sha256), lambda _: None, attempts=2)
        except DownloadError as error:
            cause = type(error.__cause__).__name__ if error.__cause__ else "it is not whole"
            raise UserError(
                f"Could not download {file.name} ({cause}). Fetch {file.url} elsewhere, and save "
                f"it as {path}, or as {file.name} in a folder that {FOLDER_VARIABLE} names."
            ) from error
    return path
