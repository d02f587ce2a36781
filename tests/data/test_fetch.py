import hashlib
import http.server
import threading
import time
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from ascjax import UserError
from ascjax.datasets.layouts import load_dataset
from ascjax.downloads.download import download
from ascjax.downloads.fetch import Archive, catalogue, fetch
from ascjax.downloads.weights import Published, weights_file


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves files by range, after acting out the server's list of troubles."""

    def do_GET(self):
        self.server.requests.append((time.monotonic(), self.headers))
        trouble = self.server.troubles.pop(0) if self.server.troubles else None
        start = 0 if trouble == "no ranges" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        body = (self.server.folder / self.path[1:]).read_bytes()[start:]
        if trouble in (403, 404):
            return self.send_error(trouble)
        if trouble in ("page", "short"):
            body = b"<html>Try later</html>" if trouble == "page" else body[:1000]
            start *= trouble == "short"
        self.send_response(429 if trouble == "busy" else 206 if start else 200)
        self.send_header("Retry-After", "1")
        self.send_header("Content-Length", "0" if trouble == "busy" else str(len(body)))
        self.end_headers()
        self.wfile.write(body[: {"busy": 0, "drop": len(body) // 2}.get(trouble)])


def archive_of(folder, name, members):
    with zipfile.ZipFile(folder / "records/1/files" / name, "w") as archive:
        for member, content in members.items():
            archive.writestr(member, content)
    data = (folder / "records/1/files" / name).read_bytes()
    return Archive("1", name, len(data), hashlib.md5(data).hexdigest())


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "site/records/1/files").mkdir(parents=True)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.folder, site.troubles, site.requests = tmp_path / "site", [], []
        site.address = f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield site
        site.shutdown()


@pytest.fixture
def server(site):
    """A loopback server's address, and its two archives."""
    members = {"meta.zip": "set/meta.csv", "audio.zip": "set/audio/1.wav"}
    return site.address, [archive_of(site.folder, x, {path: x}) for x, path in members.items()]


def test_a_busy_server_and_dropped_connections_lose_nothing(site, tmp_path):
    content = bytes(range(256)) * 4000
    archive = archive_of(site.folder, "a.zip", {"set/audio/1.wav": content})
    site.troubles += ["busy", "drop", "drop", "no ranges"]
    fetch([archive], tmp_path / "out", site.address)
    assert (tmp_path / "out/audio/1.wav").read_bytes() == content
    times, headers = zip(*site.requests, strict=True)
    assert times[1] - times[0] >= 1 and headers[0]["User-Agent"].startswith("ascjax")
    assert 0 < int(headers[2]["Range"][6:-1]) < int(headers[3]["Range"][6:-1])


def test_archives_with_no_wrapper_give_a_usable_folder(site, tmp_path):
    row = "filename_audio\tscene_label\naudio/1.wav\tbus"
    lists = {"meta.csv": row, "evaluation_setup/fold1_train.csv": row}
    archives = [
        archive_of(site.folder, "audio-visual.meta.zip", lists),
        archive_of(site.folder, "audio-visual.audio.zip", {"audio/1.wav": "x"}),
    ]
    fetch(archives, out := tmp_path / "out", site.address)
    fetch(archives, out, site.address)
    dataset = load_dataset(out)
    assert dataset.clips["split"].tolist() == ["train"] and len(site.requests) == 2
    assert Path(dataset.paths()[0]).read_text() == "x"


def test_someone_elses_folder_is_not_filled(server, tmp_path):
    (tmp_path / "meta.csv").write_text("mine")
    with pytest.raises(UserError, match="would be overwritten"):
        fetch(server[1], tmp_path, server[0])


def test_a_failed_download_goes_on_from_the_finished_archives(server, tmp_path, capsys):
    address, (meta, audio) = server
    with pytest.raises(UserError, match=r"Could not download audio\.zip: MD5"):
        fetch([meta, replace(audio, md5="0" * 32)], tmp_path / "out", address)
    assert not (tmp_path / "out/audio").exists()
    (tmp_path / "site/records/1/files/meta.zip").unlink()
    fetch([meta, audio], tmp_path / "out", address)
    assert (tmp_path / "out/meta.csv").read_text() == "meta.zip"
    assert (tmp_path / "out/audio/1.wav").read_text() == "audio.zip"
    assert "non-commercial" in capsys.readouterr().err


def test_too_little_space_is_refused_first(server, tmp_path):
    address, (meta, _) = server
    with pytest.raises(UserError, match="Free some space"):
        fetch([replace(meta, size=10**17)], tmp_path / "out", address)


def test_the_catalogue_has_audio_and_no_video():
    names = [archive.name for archive in catalogue()["tau2021-av"]]
    assert sum(".audio." in name for name in names) == 8
    assert not any(".video." in name for name in names)


def test_weights_download_once_or_come_from_the_users_folder(site, tmp_path, monkeypatch):
    monkeypatch.delenv("ASCJAX_WEIGHTS_DIR", raising=False)
    (site.folder / "w").write_bytes(b"weights")
    file = Published("w", f"{site.address}/w", 7, hashlib.sha256(b"weights").hexdigest())
    for _ in range(2):
        assert weights_file(file, tmp_path / "cache").read_bytes() == b"weights"
    (tmp_path / "cache/weights/w").write_bytes(b"damaged")
    assert weights_file(file, tmp_path / "cache").read_bytes() == b"weights"
    monkeypatch.setenv("ASCJAX_WEIGHTS_DIR", str(site.folder))
    assert weights_file(file, tmp_path / "empty") == site.folder / "w" and len(site.requests) == 2
    (site.folder / "w").write_bytes(b"altered")
    with pytest.raises(UserError, match="not the published file"):
        weights_file(file, tmp_path / "empty")
    monkeypatch.delenv("ASCJAX_WEIGHTS_DIR")
    with pytest.raises(UserError, match="Fetch http.*save it as .*ASCJAX_WEIGHTS_DIR"):
        weights_file(file, tmp_path / "empty")


def test_an_error_page_or_a_short_answer_costs_nothing_that_has_arrived(site, tmp_path):
    content = bytes(range(256)) * 4000
    (site.folder / "a").write_bytes(content)
    (path := tmp_path / "a").write_bytes(content[:5000])
    checksum = "md5", hashlib.md5(content).hexdigest()
    for trouble, can_retry in (("page", True), (403, False), (404, False)):
        site.troubles.append(trouble)
        with pytest.raises(UserError) as error:
            download(f"{site.address}/a", path, len(content), checksum, print)
        assert ("again" in str(error.value)) == can_retry and path.read_bytes() == content[:5000]
    site.troubles.append("short")
    download(f"{site.address}/a", path, len(content), checksum, print)
    assert path.read_bytes() == content and site.requests[-1][1]["Range"] == "bytes=6000-"
