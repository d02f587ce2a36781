import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ascjax import UserError
from ascjax.audio import segments
from ascjax.audio.clips import Clip
from ascjax.datasets import demo
from ascjax.settings import Audio
from ascjax.store import cache, store
from tests.support import RATE, tone, write


@pytest.fixture
def paths(tmp_path):
    sounds = [tone(300, 1.0) * 1e-3, tone(900, 0.5)]
    return [str(write(tmp_path / f"{i}.wav", x, subtype="FLOAT")) for i, x in enumerate(sounds)]


@pytest.fixture
def opened(paths, tmp_path):
    return lambda: store.open_store(
        list(map(Clip, paths)), tmp_path, Audio(RATE, 0.5), tmp_path / "cache"
    )


def audio_of(data, clip):
    chosen, _ = data.segments_of(np.array([clip]))
    return (data.read(chosen) * data.gains[chosen, None]).ravel()


def test_quiet_audio_keeps_sixteen_bits_and_is_decoded_once(opened, capsys):
    with ThreadPoolExecutor(2) as pool:  # two runs at once
        results = [future.result() for future in [pool.submit(opened) for _ in range(2)]]
    for data in results:
        np.testing.assert_allclose(audio_of(data, 0), tone(300, 1.0) * 1e-3, atol=1e-8)
    assert capsys.readouterr().err.count("Decoding 2 clips") == 1


def test_an_edit_is_noticed_even_with_its_size_and_time_kept(opened, paths, tmp_path):
    opened()
    before = (tmp_path / "1.wav").stat()
    write(tmp_path / "1.wav", tone(2000, 0.5), subtype="FLOAT")
    os.utime(paths[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_allclose(audio_of(opened(), 1), tone(2000, 0.5), atol=1e-5)
    assert len(list(tmp_path.glob("cache/audio/*/*"))) == 1


def test_the_remains_of_a_killed_build_are_not_used(opened, tmp_path):
    opened()
    (folder,) = tmp_path.glob("cache/audio/*/*")
    (folder.rename(folder.with_name("partial")) / "levels.i16").write_bytes(b"half")
    np.testing.assert_allclose(audio_of(opened(), 1), tone(900, 0.5), atol=1e-5)


def test_a_full_disk_leaves_nothing_behind(opened, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(segments, "quantize", fail)
    with pytest.raises(UserError, match="No space left.*--cache_dir"):
        opened()
    assert not list(tmp_path.glob("cache/audio/*/*"))
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match="needs about 24 kB"):
        opened()


@pytest.mark.parametrize("name", ["levels.i16", "index.npz", "about.json"])
@pytest.mark.parametrize("share", [0, 0.9])
def test_a_store_that_is_cut_short_is_built_again(opened, tmp_path, name, share):
    opened()
    (path,) = tmp_path.glob(f"cache/audio/*/*/{name}")
    os.truncate(path, int(share * path.stat().st_size))
    assert len(cache.describe_cache(tmp_path / "cache")) == 1
    np.testing.assert_allclose(audio_of(opened(), 1), tone(900, 0.5), atol=1e-5)


def test_a_cache_that_cannot_be_written_names_the_flag(opened, tmp_path):
    (tmp_path / "cache").touch()  # No permission would stop root, but a file in the way does.
    with pytest.raises(UserError, match="--cache_dir"):
        opened()


def test_clearing_the_cache_spares_other_files(opened, tmp_path, monkeypatch):
    root = tmp_path / "cache"
    opened()
    monkeypatch.setattr(demo, "_CLIPS_PER_SCENE", 1)
    demo.demo_scenes(root)
    names = "audio/mine/1.wav", "demo-scenes/park/01.wav", "compiled-programs/1.wav"
    mine = {write(root / name, tone(440)) for name in names}
    assert "8000 Hz" in cache.describe_cache(root)[0][0]
    cache.clear_cache(root)
    assert cache.describe_cache(root) == []
    assert {x for x in root.rglob("*") if x.is_file() and x.suffix != ".lock"} == mine


def test_a_store_in_use_outlasts_a_changed_file_and_a_clearing(opened, tmp_path):
    first = opened()
    write(tmp_path / "1.wav", tone(2000, 0.5), subtype="FLOAT")
    second = opened()
    cache.clear_cache(tmp_path / "cache")
    assert first.folder != second.folder and (first.folder / "levels.i16").exists()
    del first, second
    cache.clear_cache(tmp_path / "cache")
    assert not list(tmp_path.glob("cache/audio/*/*"))
