"""Decoded segments in one memory-mapped file, built once and shared by every run.

A store is named after its files' paths, sizes and times, and appears by one rename when it is
whole, so it is never stale or half-written. It holds no labels.
"""

import contextlib
import hashlib
import math
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock
import numpy as np
from jaxtyping import Float32, Int, Int16

from ascjax import files
from ascjax.config import Audio
from ascjax.data import audio, segments
from ascjax.data.workers import each_file
from ascjax.errors import UserError
from ascjax.progress import say

_VERSION = 1
_SIZE_SAMPLE = 200  # headers read to estimate a store's size


@dataclass(frozen=True)
class Store:
    """Clip `i` owns the segments from `bounds[i]` to `bounds[i + 1]`; a bad file owns none."""

    levels: Int16[np.ndarray, "rows samples"]
    rows: Int[np.ndarray, " segments"]
    gains: Float32[np.ndarray, " segments"]
    spans: Float32[np.ndarray, "segments 2"]
    bounds: Int[np.ndarray, " clips+1"]
    fingerprints: Int[np.ndarray, " clips"]
    problems: dict[int, str]

    def segments_of(
        self, clips: Int[np.ndarray, " n"]
    ) -> tuple[Int[np.ndarray, " m"], Int[np.ndarray, " m"]]:
        """The segments of some clips, and the position in `clips` of each one's owner."""
        counts = self.bounds[clips + 1] - self.bounds[clips]
        owners = np.repeat(np.arange(len(clips)), counts)
        shifts = self.bounds[clips] - (np.cumsum(counts) - counts)
        return np.arange(len(owners)) + shifts[owners], owners

    def read(self, chosen: Int[np.ndarray, "*shape"]) -> Int16[np.ndarray, "*shape samples"]:
        """Segments as integers. Multiplying by their gains gives the audio."""
        return self.levels.take(self.rows[chosen], axis=0)


def open_store(paths: Sequence[str], source: Path, settings: Audio, cache_root: Path) -> Store:
    """Opens the store for these files, after building it in place of `source`'s older one."""
    identity = (_VERSION, str(source), settings.sample_rate, settings.segment_samples)
    family = cache_root / "audio" / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    folder = family / _state_of(paths)
    with _locked(family):
        if not folder.is_dir():
            shutil.rmtree(family, ignore_errors=True)  # outdated, or left by a killed build
            partial = family / "partial"
            partial.mkdir(parents=True)
            try:
                _build(paths, source, settings, partial)
                partial.rename(folder)
            except OSError as error:
                raise UserError(
                    f"Could not write decoded audio to {cache_root}: {error.strerror}. "
                    "Free some space, or choose another --cache_dir."
                ) from error
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        problems = files.read_json(folder / "about.json")["problems"]
        with np.load(folder / "index.npz") as index:
            levels = np.asarray(np.memmap(folder / "levels.i16", np.int16, "r"))
            return Store(
                levels=levels.reshape(-1, settings.segment_samples),
                problems={int(clip): reason for clip, reason in problems.items()},
                **index,
            )


def describe_cache(cache_root: Path) -> list[tuple[str, int]]:
    """What the cache holds, and the bytes that each part takes."""
    entries = []
    for folder in _cached_folders(cache_root):
        about = next(folder.glob("*/about.json"), None)
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        entries.append((files.read_json(about)["title"] if about else folder.name, size))
    return entries


def clear_cache(cache_root: Path) -> None:
    """Removes what ascjax wrote there, and nothing else."""
    for folder in _cached_folders(cache_root):
        with _locked(folder):
            shutil.rmtree(folder)


def _cached_folders(cache_root: Path) -> list[Path]:
    stores = sorted(cache_root.glob("audio/" + "[0-9a-f]" * 16))
    others = [cache_root / "compiled-programs", cache_root / "demo-scenes"]
    return [folder for folder in stores + others if folder.is_dir()]


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        say("Waiting for another run that is decoding the same audio.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _state_of(paths: Sequence[str]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        digest.update(os.fsencode(path) + b"\0")
        with contextlib.suppress(OSError):  # a missing file is reported by the build
            stat = os.stat(path)  # noqa: PTH116 (a Path would triple the time to open a store)
            # The change time catches an edit that restores the modification time.
            digest.update(b"%d %d %d\0" % (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return digest.hexdigest()[:16]


def _check_space(paths: Sequence[str], settings: Audio, folder: Path) -> None:
    sample = paths[:: math.ceil(len(paths) / _SIZE_SAMPLE)]
    lengths = np.array([audio.stated_seconds(path) for path in sample])
    counts = np.maximum(1, np.ceil(lengths / settings.segment_seconds - 0.1))
    size = counts.mean() * len(paths) * settings.segment_samples * 2
    say(f"Decoding {len(paths):,} files into about {files.size_text(size)} in {folder.parents[2]}.")
    # One header that overstates its length must not refuse the whole set, so use the median.
    if size * np.median(counts) / counts.mean() > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"The decoded audio needs about {files.size_text(size)}, but its disk has "
            f"{files.size_text(free)} free. Free some space, or choose another --cache_dir."
        )


def _build(paths: Sequence[str], source: Path, settings: Audio, folder: Path) -> None:
    _check_space(paths, settings, folder)
    length, writing = settings.segment_samples, threading.Lock()
    bounds, fingerprints = np.zeros(len(paths) + 1, np.int64), np.zeros(len(paths), np.int64)
    records, problems = bytearray(), {}
    record = np.dtype([("rows", np.int64), ("gains", np.float32), ("spans", np.float32, 2)])

    def decode(path: str) -> tuple[np.ndarray, int]:
        fingerprint, parts = audio.Fingerprint(), []
        recording = fingerprint.watch(audio.from_file(path))
        for group in segments.cut(recording, settings.sample_rate, length, length):
            part = np.zeros(len(group.audio), record)
            levels, part["gains"] = segments.quantize(group.audio)
            whole = levels.astype(np.int16)
            with writing:  # rows land in any order; the index puts them right
                part["rows"] = output.tell() // (2 * length) + np.arange(len(part))
                output.write(whole.data)
            part["spans"] = group.spans
            parts.append(part)
        return np.concatenate(parts), fingerprint.value

    with files.replacing(folder / "levels.i16", "wb") as output:
        output.write(bytes(2 * length))  # an empty file cannot be mapped
        for clip, result in enumerate(each_file("Decoding", decode, paths)):
            if isinstance(result, audio.BadAudioError):
                problems[clip] = str(result)
            else:
                records += result[0].tobytes()
                fingerprints[clip] = result[1]
            bounds[clip + 1] = len(records) // record.itemsize
    table = np.frombuffer(records, record)
    with files.replacing(folder / "index.npz", "wb") as file:
        columns = {name: table[name] for name in ("rows", "gains", "spans")}
        np.savez(file, allow_pickle=False, bounds=bounds, fingerprints=fingerprints, **columns)
    title = f"{source} at {settings.sample_rate} Hz, in {settings.segment_seconds:g} s segments"
    files.write_json(folder / "about.json", {"title": title, "problems": problems})
