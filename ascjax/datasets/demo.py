"""Synthetic scenes, so that the demo needs no download. They say nothing about real accuracy."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
from numpy.random import Generator

from ascjax.store import cache

_RATE, _SECONDS, _CLIPS_PER_SCENE = 48_000, 3, 25
_TIME = np.arange(_RATE * _SECONDS) / _RATE


def demo_scenes(cache_root: Path) -> Path:
    """Writes a folder per scene, unless it is there already, and returns their parent."""
    folder = cache_root / "demo-scenes" / "scenes"
    with cache.writing(folder.parent, cache_root):
        if not folder.is_dir():
            partial = folder.with_name("partial")
            for number, (name, scene) in enumerate(_SCENES.items()):
                (partial / name).mkdir(parents=True, exist_ok=True)
                for clip in range(_CLIPS_PER_SCENE):
                    rng = np.random.default_rng([number, clip])
                    sound = scene(rng)
                    sound = sound / sound.std() + rng.uniform(0.1, 0.4) * _noise(rng, 300, 2.5)
                    sound *= 10 ** (rng.uniform(-42, -30) / 20)
                    soundfile.write(partial / name / f"{clip:02}.wav", sound.clip(-1, 1), _RATE)
            partial.rename(folder)
    return folder


def _noise(rng: Generator, centre_hz: float, octaves: float) -> np.ndarray:
    """Unit noise in a band whose centre varies from clip to clip."""
    hz = np.fft.rfftfreq(len(_TIME), 1 / _RATE) + 1
    shape = np.exp(-0.5 * (np.log2(hz / (centre_hz * rng.uniform(0.7, 1.4))) / octaves) ** 2)
    noise = np.fft.irfft(np.fft.rfft(rng.normal(size=len(_TIME))) * shape)
    return noise / noise.std()


def _cycle(rng: Generator, low_hz: float, high_hz: float) -> np.ndarray:
    """A phase from 0 to 1 that repeats at a random rate."""
    return (_TIME * rng.uniform(low_hz, high_hz) + rng.uniform()) % 1


def _harmonics(hz: np.ndarray, count: int) -> np.ndarray:
    phase = 2 * np.pi * np.cumsum(hz) / _RATE
    return np.sum([np.sin(k * phase) / k for k in range(1, count + 1)], axis=0)


def _birds(rng: Generator) -> np.ndarray:
    cycle = _cycle(rng, 3, 7)
    return _harmonics(rng.uniform(2500, 4500) * (1 + cycle), 1) * (cycle < 0.4)


def _rain(rng: Generator) -> np.ndarray:
    drops = np.convolve(rng.random(len(_TIME)) < 0.001, np.geomspace(4, 0.05, 200), "same")
    return _noise(rng, 5000, 1.0) * (0.5 + drops)


def _traffic(rng: Generator) -> np.ndarray:
    return _noise(rng, 120, 1.2) * (1.5 + np.sin(2 * np.pi * _cycle(rng, 0.1, 0.4)))


def _machine(rng: Generator) -> np.ndarray:
    return _harmonics(np.full(len(_TIME), rng.uniform(100, 240)), 20)


def _railway(rng: Generator) -> np.ndarray:
    return _noise(rng, 900, 1.0) * (0.15 + np.exp(-12 * _cycle(rng, 3, 6)))


def _siren(rng: Generator) -> np.ndarray:
    return _harmonics(rng.uniform(600, 900) * (1 + np.abs(_cycle(rng, 1, 3) - 0.5)), 4)


_SCENES: dict[str, Callable[[Generator], np.ndarray]] = {
    "birds": _birds,
    "machine": _machine,
    "railway": _railway,
    "rain": _rain,
    "siren": _siren,
    "traffic": _traffic,
}
