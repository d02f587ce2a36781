import functools
import hashlib
import http.server
import threading
import zipfile
from dataclasses import replace

import pytest

from ascjax import UserError
from ascjax.data.fetch import Archive, catalogue, fetch


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback server's address, and its two archives."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (folder := tmp_path / "site/records/1/files").mkdir(parents=True)
    archives = []
    for name, member in {"meta.zip": "set/meta.csv", "audio.zip": "set/audio/1.wav"}.items():
        with zipfile.ZipFile(folder / name, "w") as archive:
            archive.writestr(member, name)
        data = (folder / name).read_bytes()
        archives.append(Archive("1", name, len(data), hashlib.md5(data).hexdigest()))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}", archives
        site.shutdown()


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
