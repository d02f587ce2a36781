import functools
import re
import warnings

import jax
import jax.numpy as jnp
import librosa
import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from ascjax import UserError
from ascjax.frontends import cqt, learnable, log_mel, scales
from tests.support import RATE, assert_close, tone

MEL = functools.partial(log_mel, sample_rate=RATE, n_fft=256, hop_length=100, n_mels=20)
CQT = functools.partial(
    cqt, sample_rate=RATE, hop_length=100, fmin=110.0, n_bins=20, bins_per_octave=4
)


def cqt_by_definition(x, sample_rate, hop_length, fmin, n_bins, bins_per_octave):
    quality, rows = 1 / (2 ** (1 / bins_per_octave) - 1), []
    for k in range(n_bins):
        hz = fmin * 2 ** (k / bins_per_octave)
        length = int(np.ceil(quality * sample_rate / hz))
        m = np.arange(length) + int(np.floor(-length / 2))
        window = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(length) / length)
        padded = np.pad(x.astype(float), (-m[0], length), mode="reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, length)[: len(x) + 1 : hop_length]
        kernel = window * np.exp(-2j * np.pi * hz * m / sample_rate)
        total = np.hypot(frames @ kernel.real, frames @ kernel.imag)
        rows.append(np.sqrt(length) * total / window.sum())
    return np.array(rows)


@pytest.mark.parametrize("front_end", [MEL, CQT])
def test_contract(front_end):
    audio = np.random.default_rng(0).normal(size=(2, 3, 1234)).astype(np.float32)
    whole = np.asarray(front_end(audio))
    assert whole.shape == (2, 3, 20, 13)
    assert_close(jax.jit(jax.vmap(front_end))(audio), whole, 1e-5)
    assert_close(front_end(audio[1, 2]), whole[1, 2], 1e-5)
    value, gradient = jax.value_and_grad(lambda x: front_end(x).sum())(jnp.zeros(1234))
    assert np.isfinite(value) and np.isfinite(gradient).all()
    with pytest.raises(UserError, match="int16 with shape"):
        front_end(np.zeros(100, np.int16))


@settings(max_examples=8)
@given(
    rate=st.sampled_from([8000, 22_050, 48_000]),
    n_fft=st.sampled_from([400, 512]),
    hop=st.integers(3, 700),
    samples=st.integers(2, 3000),
)
def test_log_mel_matches_librosa(rate, n_fft, hop, samples):
    audio = np.random.default_rng(0).normal(size=samples).astype(np.float32)
    shared = {"n_fft": n_fft, "hop_length": hop, "n_mels": 40}
    with warnings.catch_warnings(action="ignore"):  # librosa dislikes short clips
        power = librosa.feature.melspectrogram(
            y=audio.astype(float), sr=rate, pad_mode="reflect", **shared
        )
    assert_close(np.exp(log_mel(audio, sample_rate=rate, **shared)), power, 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"fmin": 125.0, "fmax": 7500.0, "htk": True, "win_length": 400, "power": 1.0},
        {"fmin": 1500.0, "win_length": 301, "center": False},
        {"fmax": 900.0, "n_mels": 9, "power": 1.5},
    ],
)
def test_log_mels_options_match_librosa(options):
    audio = np.random.default_rng(0).normal(size=3000).astype(np.float32)
    shared = {"n_fft": 512, "hop_length": 160, "n_mels": 64} | options
    exact = librosa.feature.melspectrogram(
        y=audio.astype(float), sr=16_000, pad_mode="reflect", **shared
    )
    ours = functools.partial(log_mel, sample_rate=16_000, **shared)
    np.testing.assert_allclose(ours(audio), np.log(exact), atol=1e-3)
    assert np.isfinite(jax.grad(lambda x: ours(x).sum())(0 * audio)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fmax": 4001.0}, "at most 4000 Hz"),
        ({"fmin": 100.0, "fmax": 200.0}, "at most 5 bands"),
        ({"win_length": 257}, "at most n_fft"),
        ({"center": False}, "needs 256 samples"),
    ],
)
def test_log_mel_refuses_options_that_cannot_work(options, message):
    with pytest.raises(UserError, match=message):
        MEL(np.zeros(255, np.float32), **options)


@settings(max_examples=8)
@given(hop=st.integers(7, 900), samples=st.integers(2, 4000), bins=st.integers(1, 30))
def test_cqt_matches_its_definition(hop, samples, bins):
    audio = np.random.default_rng(0).normal(size=samples).astype(np.float32)
    scale = {
        "sample_rate": RATE,
        "hop_length": hop,
        "fmin": 100,
        "n_bins": bins,
        "bins_per_octave": 6,
    }
    assert_close(cqt(audio, **scale), cqt_by_definition(audio, **scale), 1e-4)


def test_every_cqt_bin_is_within_one_percent_on_real_clips(real_data):
    scale = {
        "sample_rate": 32_000,
        "hop_length": 512,
        "fmin": 55.0,
        "n_bins": 128,
        "bins_per_octave": 16,
    }
    for path in (real_data / "tau").glob("*.wav"):
        audio, rate = soundfile.read(path, dtype="float32", always_2d=True)
        audio = soxr.resample(audio.mean(axis=1), rate, 32_000)
        exact = cqt_by_definition(audio, **scale)
        np.testing.assert_allclose(cqt(audio, **scale), exact, rtol=0.01)


def test_a_tone_and_a_click_land_in_the_right_bin_and_frame():
    assert np.asarray(CQT(tone(440.0))).mean(axis=1).argmax() == 8
    click = np.zeros(3000, np.float32)
    click[1700] = 1
    assert np.asarray(CQT(click))[-1].argmax() == np.asarray(MEL(click))[-1].argmax() == 17


def test_the_mel_limit_is_the_most_bands_that_librosa_fills():
    with pytest.raises(UserError) as error:
        scales.check_mel(48_000, 512, 128)
    most = int(re.search(r"at most (\d+)", str(error.value))[1])
    with warnings.catch_warnings(action="ignore"):
        banks = [librosa.filters.mel(sr=48_000, n_fft=512, n_mels=n) for n in (most, most + 1)]
    assert [bool(bank.any(axis=1).all()) for bank in banks] == [True, False]


def gains(taps, hz):
    return np.abs(np.exp(-2j * np.pi * np.outer(hz, np.arange(251)) / 48_000) @ np.asarray(taps))


def test_each_learnable_filter_passes_its_own_band_best():
    low, band = learnable.sinc_start(32, 48_000)
    centre, width = learnable.gabor_start(32, 48_000)
    real, imaginary = np.split(np.asarray(learnable.gabor_taps(centre, width)), 2, axis=1)
    for taps, hz in (
        (learnable.sinc_taps(low, band, 48_000), low + 75 + band / 2),
        (real + 1j * imaginary, centre * 48_000 / (2 * np.pi)),
    ):
        response = gains(taps, hz)
        assert (np.diag(response) > 0.85 * response.max(axis=0)).all()
        assert (np.diag(np.roll(response, 16, axis=0)) < 0.02 * np.diag(response)).all()


def test_gabor_matches_its_formula_and_bounds(float64):
    time, bound = np.arange(-125, 126), np.sqrt(2 * np.log(2)) / np.pi
    taps = np.asarray(learnable.gabor_taps(jnp.array([0.7, 9.0]), jnp.array([20.0, 0.1])))
    for column, (mu, sigma) in enumerate([(0.7, 20.0), (np.pi, 4 * bound)]):
        expected = np.exp(1j * mu * time - time**2 / (2 * sigma**2)) / (sigma * np.sqrt(2 * np.pi))
        np.testing.assert_allclose(taps[:, column] + 1j * taps[:, 2 + column], expected, atol=1e-14)


def test_sinc_filters_stay_finite_when_pushed_past_nyquist():
    total = jax.value_and_grad(lambda p: learnable.sinc_taps(*p, 16_000).sum())
    value, grads = total(jnp.array([[0.0, 7950.0, 1e5], [0.0, 0.0, -1e5]]))
    assert np.isfinite(value) and np.isfinite(grads).all()


def test_a_batch_that_is_shared_between_cores_keeps_its_order():
    clips = np.random.default_rng(0).normal(size=(3, 2, 100_000)).astype(np.float32)
    np.testing.assert_allclose(MEL(clips), jax.jit(MEL)(clips), atol=1e-5)
