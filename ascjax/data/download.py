"""Downloads one large file from a busy server, over a connection that may drop."""

import time
from collections.abc import Callable
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter, Retry

from ascjax import files
from ascjax.errors import UserError

_ATTEMPTS = 8
_BACKOFF_SECONDS = 1.0
_CHUNK_BYTES = 2**16


class DownloadError(UserError):
    """The file did not arrive, or is not the published one."""


def download(
    url: str,
    path: Path,
    size: int,
    checksum: tuple[str, str],
    advance: Callable[[int], None],
    attempts: int = _ATTEMPTS,
) -> None:
    """Completes the file at `path`. Whatever has arrived stays there for the next attempt.

    `checksum` is an algorithm's name and the published digest.
    """
    path.touch()
    advance(path.stat().st_size)
    fruitless = 0
    while (before := path.stat().st_size) < size:
        try:
            _append(url, path, advance)
            break
        except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError) as error:
            fruitless = 0 if path.stat().st_size > before else fruitless + 1
            if fruitless == attempts:
                raise _failure(path, error) from error
            time.sleep(_BACKOFF_SECONDS * fruitless)
        except requests.RequestException as error:
            raise _failure(path, error) from error
    if (found := files.digest(path, checksum[0])) != checksum[1]:
        path.unlink()
        raise _failure(path, f"{checksum[0].upper()} {found} is not the published {checksum[1]}.")


def _append(url: str, path: Path, advance: Callable[[int], None]) -> None:
    # Retry waits for as long as the server's Retry-After asks.
    busy = (429, 500, 502, 503, 504)
    retry = Retry(_ATTEMPTS, 0, 0, status_forcelist=busy, backoff_factor=_BACKOFF_SECONDS)
    headers = {
        "User-Agent": "ascjax (acoustic scene classification)",
        "Accept-Encoding": "identity",
    }
    with requests.Session() as session, path.open("ab") as file:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=retry))
        headers |= {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
        with session.get(url, headers=headers, stream=True, timeout=60) as response:
            response.raise_for_status()
            if response.status_code != requests.codes.partial_content:  # It starts over.
                advance(-file.tell())
                file.truncate(0)
            for chunk in response.iter_content(_CHUNK_BYTES):
                advance(file.write(chunk))


def _failure(path: Path, cause: object) -> DownloadError:
    return DownloadError(
        f"Could not download {path.name}: {cause}\n"
        "Run the same command again; it goes on from where it stopped."
    )
