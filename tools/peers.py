"""The peers' side of each row. PyTorch's data and spectrograms are on its device beforehand."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import librosa
import numpy as np
import torch
from nnAudio import features as nnaudio

from ascjax import Config
from tools import torch_models
from tools.cases import CLASSES, Case

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Ways = Iterator[tuple[str, str, Callable[[], Any]]]


class Pending:
    """A result that waits for its device, as a JAX array does."""

    def block_until_ready(self) -> None:
        if DEVICE == "cuda":
            torch.cuda.synchronize()


def ways(case: Case, files: Path, compiled: bool) -> Ways:
    torch.backends.cudnn.benchmark = True
    config = case.config()
    if case.work == "prepare":
        yield "librosa", "float32", functools.partial(prepare, files)
    elif case.work in ("mel", "cqt"):
        yield from front_ends(case, config)
    else:
        for compiles, precision in itertools.product({False, compiled}, ("float32", "bfloat16")):
            name = "torch.compile" if compiles else "PyTorch eager"
            yield name, precision, network(case, config, compiles, precision)
        if case.work == "train" and config.model.architecture == "resnext":
            yield "nnAudio + eager", "report", network(case, config, False, "float32", live=True)


def nnaudio_layers(config: Config) -> dict[str, torch.nn.Module]:
    common = {"sr": config.audio.sample_rate, "hop_length": config.features.hop_length}
    makers = {
        "mel": functools.partial(nnaudio.MelSpectrogram, n_fft=config.features.n_fft, n_mels=128),
        "cqt": functools.partial(nnaudio.CQT1992v2, fmin=55, n_bins=128, bins_per_octave=16),
    }
    return {x: makers[x](**common, verbose=False).to(DEVICE) for x in config.features.kinds}


def network(
    case: Case, config: Config, compiles: bool, precision: str, live: bool = False
) -> Callable[[], Pending]:
    """With `live`, nnAudio makes the spectrograms inside the step."""
    last = {"memory_format": torch.channels_last}
    model = torch_models.build(config, CLASSES).to(DEVICE, **last).train(case.work == "train")
    torch.compiler.reset()
    run = torch.compile(model) if compiles else model
    audio, layers = torch.from_numpy(case.audio()).to(DEVICE), nnaudio_layers(config)
    labels = torch.randint(CLASSES, (case.batch,), device=DEVICE)
    if config.train.optimizer == "adam":
        optimizer: Any = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, fused=True)

    def spectrogram() -> torch.Tensor:
        return torch.stack([layer(audio).log() for layer in layers.values()], 1).contiguous(**last)

    ready = spectrogram()

    def step() -> Pending:
        with torch.inference_mode(not model.training):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bfloat16"):
                logits = run(audio, spectrogram() if live else ready).float()
            if model.training:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(logits, labels).backward()
                optimizer.step()
            else:
                logits.softmax(1).cpu()
        return Pending()

    return step


def front_ends(case: Case, config: Config) -> Ways:
    audio, rate, hop = case.audio(), config.audio.sample_rate, config.features.hop_length
    tensor, layer = torch.from_numpy(audio).to(DEVICE), nnaudio_layers(config)[case.work]
    if case.work == "cqt":
        scale = {"sr": rate, "hop_length": hop, "fmin": 55, "n_bins": 128, "bins_per_octave": 16}
        yield "librosa", "float32", lambda: np.abs(librosa.cqt(audio, **scale))
        yield "nnAudio", "float32", lambda: (layer(tensor), Pending())
        yield "nnAudio", "report", lambda: (layer(tensor), Pending())
        return
    bank = torch.from_numpy(librosa.filters.mel(sr=rate, n_fft=2048)).to(DEVICE)
    window = torch.hann_window(2048, device=DEVICE)

    def with_stft() -> Any:
        spectra = torch.stft(tensor, 2048, hop, window=window, return_complex=True)
        return (bank @ (spectra.real**2 + spectra.imag**2)).log(), Pending()

    yield "librosa", "float32", lambda: librosa_log_mel(audio, rate, hop)
    yield "nnAudio", "float32", lambda: (layer(tensor).log(), Pending())
    yield "torch.stft", "float32", with_stft


def librosa_log_mel(audio: np.ndarray, rate: int, hop: int) -> np.ndarray:
    return np.log(librosa.feature.melspectrogram(y=audio, sr=rate, hop_length=hop))


def prepare(files: Path) -> None:
    """As the fusion authors prepare data: load each clip, then a mel for each second."""
    for path in files.rglob("*.wav"):
        audio, rate = librosa.load(path, sr=48_000)
        for segment in audio.reshape(-1, rate):
            librosa_log_mel(segment, rate, 256)
