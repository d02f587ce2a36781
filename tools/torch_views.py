"""The front ends of YAMNet, `compact` and `pretrained` in PyTorch, at the recipes' own sizes."""

import itertools
from collections.abc import Callable

import librosa
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ascjax import Config
from ascjax.frontends.long_term import LOW_BAND_HZ, band_edges
from ascjax.frontends.mel import kaldi_filterbank
from tools.torch_predict import DEVICE, log_mel


def yamnet_mel(rate: int) -> Callable[[Tensor], Tensor]:
    length, hop, n_fft = (round(x * rate) for x in (0.025, 0.010, 0.032))
    bank = kaldi_filterbank(rate, n_fft, 64, 125, 7500) * 16_000 / rate
    weights = torch.tensor(bank, dtype=torch.float32, device=DEVICE)
    window = torch.hann_window(length, device=DEVICE)

    def transform(audio: Tensor) -> Tensor:
        spectra = torch.fft.rfft(audio.unfold(1, length, hop)[:, :96] * window, n_fft)
        return (spectra.abs() @ weights + 0.001).log()[:, None]

    return transform


def power_of(spectra: Tensor) -> Tensor:
    return spectra.real**2 + spectra.imag**2


def envelopes(x: Tensor) -> Tensor:
    x = x - x.mean(2, True)
    power = power_of(torch.fft.rfft(x, 256)) / x.shape[2]
    octaves = [(power[..., 2**n : 2 ** (n + 1)].mean(2) + 1e-4).log() for n in range(7)]
    unit, change = (y / (y.square().mean(2, True).sqrt() + 0.05) for y in (x, x.diff(dim=2)))
    moments = [(unit**3).mean(2), (change**3).mean(2), (change**4).mean(2).log1p()]
    ties = [(unit * functional.pad(unit, (0, 0, gap, -gap))).mean(2) for gap in (2, 4, 8)]
    return torch.stack([*octaves, *moments, x.exp().mean(2).log(), *ties], 2)


def edges(x: Tensor) -> Tensor:
    x, energies = x - x.mean(2, True), []
    for frames, bins in itertools.product((1, 3, 8), (1, 2, 4, 8)):
        wide = functional.avg_pool2d(x, (bins, frames)) if bins * frames > 1 else x
        steps = wide - torch.hstack([wide[:, 1:2], wide[:, :-1]])
        energies.append(steps.square().reshape(len(x), 16, -1).mean(2))
    return (torch.stack(energies, 2) + 1e-3).log()


def ensemble_inputs(config: Config) -> Callable[[Tensor], list[Tensor]]:
    """The long-term spectrum, the features of the four heads, and for `pretrained` a patch."""
    rate, sizes = config.audio.sample_rate, ((8192, 2048, 512), (256, 128, 32), (1024, 512, 128))
    mels, patches = [log_mel(rate, *size) for size in sizes], yamnet_mel(rate)
    owners = np.searchsorted(band_edges(rate, rate), np.arange(512) * rate / 1024, "right")
    members = np.eye(owners.max() + 1, dtype=np.float32)[owners]
    bands = torch.from_numpy(members / members.sum(0)).to(DEVICE)
    window = torch.hann_window(1024, device=DEVICE)
    counts = {
        n: int((librosa.mel_frequencies(n + 2, fmax=rate / 2)[2:] <= LOW_BAND_HZ).sum())
        for n in (16, 32, 512)
    }

    def transform(audio: Tensor) -> list[Tensor]:
        frames = audio.unflatten(1, (16, -1))[..., :1024]
        power = power_of(torch.fft.rfft((frames - frames.mean(2, True)) * window))[..., :-1] / 1024
        colour = (power @ bands + 1e-8 * power.mean((1, 2), True) + 1e-20).log().mean(1)
        audio = audio - audio.mean(1, True)
        audio = audio * 0.05 * (audio.square().mean(1, True) + 1e-14).rsqrt()
        fine, transients, harmonics = (mel(audio).clamp(min=np.log(1e-9)) for mel in mels)
        spectrum, textures = fine.mean(2), [envelopes(transients), edges(harmonics)]
        movement = functional.avg_pool1d(fine.std(2, correction=0), 8)
        low = [x[:, : counts[x.shape[1]]].flatten(1) for x in (spectrum, *textures)]
        texture = torch.hstack([x.flatten(1) for x in (*textures, movement)])
        found = [colour - colour.mean(1, True), spectrum, texture, low[0], torch.hstack(low[1:])]
        return [*found, patches(audio)] if config.train.init_from else found

    return transform
