"""Decoded segments in one memory-mapped file, built once and shared by every run.

A store is named after its files' paths, sizes and times, and appears by one rename when it is
whole, so it is never stale or half-written. One that is cut short later is built again.
It holds no labels.
"""

import contextlib
import hashlib
import math
import os
import shutil
import threading
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float32, Int, Int16

from ascjax.audio import decoding, segments, silence
from ascjax.audio.clips import Clip, each_clip
from ascjax.audio.recording import BadAudioError, Fingerprint, InMemory, Recording
from ascjax.errors import UserError
from ascjax.settings import Audio
from ascjax.store import cache, copies
from ascjax.system import files
from ascjax.system.cores import THREADS
from ascjax.system.progress import say

_VERSION = 3
_SKETCHED_SAMPLES = 2**20
_SIZE_SAMPLE = 200  # So many headers are read to estimate a store's size.


@dataclass(frozen=True)
class Store:
    """Clip `i` owns the segments from `bounds[i]` to `bounds[i + 1]`; a bad file owns none."""

    pcm: Int16[np.ndarray, "rows samples"]
    rows: Int[np.ndarray, " segments"]
    gains: Float32[np.ndarray, " segments"]
    spans: Float32[np.ndarray, "segments 2"]
    activities: silence.Activity
    bounds: Int[np.ndarray, " clips+1"]
    fingerprints: Int[np.ndarray, " clips"]
    problems: dict[int, str]
    folder: Path = Path()
    sketches: copies.Sketches = copies.NO_SKETCHES
    lease: object = None  # While this lives, no other job removes the folder.

    def non_silent_of(
        self, clips: Int[np.ndarray, " n"]
    ) -> tuple[Int[np.ndarray, " m"], Int[np.ndarray, " m"]]:
        """`segments_of`, less the digital silence in clips that have sound."""
        chosen, owners = self.segments_of(clips)
        counted = silence.non_silent(self.activities[chosen], owners)
        return chosen[counted], owners[counted]

    def segments_of(
        self, clips: Int[np.ndarray, " n"]
    ) -> tuple[Int[np.ndarray, " m"], Int[np.ndarray, " m"]]:
        """The segments of some clips, and the position in `clips` of each one's owner."""
        counts = self.bounds[clips + 1] - self.bounds[clips]
        owners = np.repeat(np.arange(len(clips)), counts)
        shifts = self.bounds[clips] - (np.cumsum(counts) - counts)
        return np.arange(len(owners)) + shifts[owners], owners

    def clips_of(self, segments: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
        return np.searchsorted(self.bounds, segments, "right") - 1

    def read(self, chosen: Int[np.ndarray, "*shape"]) -> Int16[np.ndarray, "*shape samples"]:
        """Segments as 16-bit PCM. Multiplying by their gains gives the audio."""
        return self.pcm.take(self.rows[chosen], axis=0)

    def audio(self, chosen: Int[np.ndarray, " n"]) -> Float32[np.ndarray, "n samples"]:
        return self.read(chosen) * self.gains[chosen, None]


def open_store(clips: Sequence[Clip], source: Path, settings: Audio, cache_root: Path) -> Store:
    """Opens the store for these clips, after building it in place of an outdated or damaged one."""
    cutoff = [settings.cutoff] if settings.cutoff else []
    identity = (1, str(source), settings.sample_rate, settings.segment_samples, *cutoff)
    family = cache_root / "audio" / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    folder = family / _state_of(clips)
    with cache.writing(family, cache_root):
        with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return _load(folder, settings)
        for other in family.glob("*"):
            if other == folder or not cache.is_leased(other):
                shutil.rmtree(other, ignore_errors=True)
        partial = family / "partial"
        partial.mkdir(parents=True)
        try:
            _build(clips, source, settings, partial)
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return _load(folder, settings)


def _load(folder: Path, settings: Audio) -> Store:
    problems = files.read_json(folder / "about.json")["problems"]
    with (folder / "index.npz").open("rb") as file, np.load(file) as index:
        shape = (int(index["rows"].max(initial=0)) + 1, settings.segment_samples)
        columns = dict(index)
    return Store(
        pcm=np.asarray(np.memmap(folder / "levels.i16", np.int16, "r", shape=shape)),
        problems={int(clip): reason for clip, reason in problems.items()},
        folder=folder,
        sketches=copies.Sketches(columns.pop("codes"), columns.pop("owners")),
        **columns,
        lease=cache.lease(folder),
    )


def _state_of(clips: Sequence[Clip]) -> str:
    digest = hashlib.sha256(b"%d" % _VERSION)
    for path, start, end in clips:
        digest.update(os.fsencode(str(path)) + b"\0%a %a\0" % (start, end))
        if isinstance(path, InMemory):
            digest.update(b"%a" % ((path.sample_rate, path.audio.shape, path.audio.dtype.str),))
            digest.update(path.audio.tobytes())
            continue
        with contextlib.suppress(OSError):  # The build reports a missing file.
            stat = os.stat(path)  # noqa: PTH116 (a Path would triple the time to open a store)
            # The change time catches an edit that restores the modification time.
            digest.update(b"%d %d %d\0" % (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return digest.hexdigest()[:16]


def _check_space(clips: Sequence[Clip], settings: Audio, folder: Path) -> None:
    sample = clips[:: math.ceil(len(clips) / _SIZE_SAMPLE)]
    stated = {path: decoding.header_of(path).seconds for path in {clip.path for clip in sample}}
    lengths = np.array([min(end - start, stated[path]) for path, start, end in sample])
    counts = np.maximum(1, np.ceil(lengths / settings.segment_seconds - 0.1))
    size = counts.mean() * len(clips) * settings.segment_samples * 2
    say(f"Decoding {len(clips):,} clips into about {files.size_text(size)} in {folder.parents[2]}.")
    # One header that overstates its length must not refuse the whole set, so use the median.
    if size * np.median(counts) / counts.mean() > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"The decoded audio needs about {files.size_text(size)}, but its disk has "
            f"{files.size_text(free)} free. Free some space, or choose another --cache_dir."
        )


def _build(clips: Sequence[Clip], source: Path, settings: Audio, folder: Path) -> None:
    _check_space(clips, settings, folder)
    length, writing = settings.segment_samples, threading.Lock()
    bounds, fingerprints = np.zeros(len(clips) + 1, np.int64), np.zeros(len(clips), np.int64)
    records, problems = bytearray(), {}
    record = np.dtype([("rows", "i8"), ("gains", "f4"), ("spans", "f4", 2), ("activities", "i1")])

    def decode(recording: Recording) -> tuple[np.ndarray, int]:
        fingerprint, parts = Fingerprint(), []
        for group in segments.cut(fingerprint.watch(recording), segments.Framing.of(settings)):
            part = np.zeros(len(group.audio), record)
            pcm, part["gains"] = segments.quantize(group.audio)
            whole = pcm.astype(np.int16)
            with writing:  # Rows land in any order, and the index puts them right.
                part["rows"] = output.tell() // (2 * length) + np.arange(len(part))
                output.write(whole.data)
            part["spans"] = group.spans
            part["activities"] = silence.activity(group.audio, settings.sample_rate)
            parts.append(part)
        return np.concatenate(parts), fingerprint.value

    with files.replacing(folder / "levels.i16", "wb") as output:
        output.write(bytes(2 * length))  # An empty file cannot be mapped.
        for clip, result in enumerate(each_clip("Decoding", decode, clips)):
            if isinstance(result, BadAudioError):
                problems[clip] = str(result)
            else:
                records += result[0].tobytes()
                fingerprints[clip] = result[1]
            bounds[clip + 1] = len(records) // record.itemsize
    table = np.frombuffer(records, record)
    columns = {name: table[name] for name in record.names or ()}
    columns |= _sketches(folder, table, bounds, settings)._asdict()
    with files.replacing(folder / "index.npz", "wb") as file:
        np.savez(file, allow_pickle=False, bounds=bounds, fingerprints=fingerprints, **columns)
    title = f"{source} at {settings.sample_rate} Hz, in {settings.segment_seconds:g} s segments"
    files.write_json(folder / "about.json", {"title": title, "problems": problems})


def _sketches(
    folder: Path, table: np.ndarray, bounds: np.ndarray, settings: Audio
) -> copies.Sketches:
    pcm = np.memmap(folder / "levels.i16", np.int16, "r").reshape(-1, settings.segment_samples)
    owners = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    chosen = copies.worth_sketching(table["gains"], owners)
    step = max(1, _SKETCHED_SAMPLES // settings.segment_samples)

    def read(some: np.ndarray, end: int | None) -> tuple[np.ndarray, np.ndarray]:
        return pcm[table["rows"][some], :end], table["gains"][some, None]

    def of(some: np.ndarray) -> copies.Sketches:
        return copies.sketches_of(read, some, owners, settings.sample_rate)

    with ThreadPoolExecutor(THREADS) as pool:
        return copies.together(pool.map(of, np.split(chosen, range(step, len(chosen), step))))
