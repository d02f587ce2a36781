"""Downloads one large file from a busy server, over a connection that may drop."""

import time
from collections.abc import Callable
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter, Retry

from ascjax.errors import UserError
from ascjax.system import files

_ATTEMPTS = 8
_BACKOFF_SECONDS = 1.0
_CHUNK_BYTES = 2**16
_FOR_GOOD = (401, 403, 404, 410)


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
            _append(url, path, size, advance)
            cause: object = "the server sent too little"
        except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError) as error:
            cause = error
        except requests.RequestException as error:
            if getattr(error.response, "status_code", None) in _FOR_GOOD:
                raise DownloadError(f"Could not download {path.name}: {error}") from error
            raise _failure(path, error) from error
        fruitless = 0 if path.stat().st_size > before else fruitless + 1
        if fruitless == attempts:
            raise _failure(path, cause) from (cause if isinstance(cause, Exception) else None)
        time.sleep(_BACKOFF_SECONDS * fruitless)
    if (found := files.digest(path, checksum[0])) != checksum[1]:
        path.unlink()
        raise _failure(path, f"{checksum[0].upper()} {found} is not the published {checksum[1]}.")


def _append(url: str, path: Path, size: int, advance: Callable[[int], None]) -> None:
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
            is_rest = response.status_code == requests.codes.partial_content
            if not _is_the_file(response, file.tell() * is_rest, size):
                raise requests.RequestException("the server sent something other than the file")
            # A server that cannot resume starts over. What is here already is passed over.
            known = 0 if is_rest else file.tell()
            for chunk in response.iter_content(_CHUNK_BYTES):
                advance(file.write(chunk[known:]))
                known = max(0, known - len(chunk))


def _is_the_file(response: requests.Response, first: int, size: int) -> bool:
    """Proxies and busy servers answer with a page of their own, under a status of success."""
    headers = response.headers
    if "html" in headers.get("Content-Type", ""):
        return False
    if first:
        return headers.get("Content-Range", f"bytes {first}-").startswith(f"bytes {first}-")
    return headers.get("Content-Length", str(size)) == str(size) or "Content-Range" in headers


def _failure(path: Path, cause: object) -> DownloadError:
    return DownloadError(
        f"Could not download {path.name}: {cause}\n"
        "Run the same command again; it goes on from where it stopped."
    )
