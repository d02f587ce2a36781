import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
import scipy.stats

from ascjax import augment
from ascjax.augment import draws, vocoder
from ascjax.augment.pipeline import augmented_audio, augmented_views
from ascjax.machine.parallel import WHOLE
from tests.support import RATE, assert_close, peak_hz, tiny, tone

KEY = jax.random.key(0)
stretch = jax.jit(vocoder.stretched)
transpose = jax.jit(vocoder.transposed, static_argnums=2)


def augmented(config, audio, targets=None, **context):
    parts = config.network().views, config.augmentations()
    return augmented_views(KEY, audio, targets, *parts, sample_rate=RATE, shard=WHOLE, **context)


def click_times(audio):
    envelope = np.convolve(np.asarray(audio) ** 2, np.hanning(2001), "same")
    return envelope[: len(audio) * 3 // 4].argmax() / RATE


@pytest.mark.parametrize("rate", [0.8, 1.0, 1.25])
def test_stretching_keeps_pitch_and_level_and_moves_events(rate):
    audio = tone(440, 4, noise=0)
    result = stretch(audio, rate)
    assert result.shape == audio.shape
    assert peak_hz(result) == pytest.approx(440, abs=1)
    assert np.std(result) == pytest.approx(audio.std(), rel=0.05)
    burst = audio * np.exp(-(((np.arange(len(audio)) / RATE - 2) / 0.2) ** 2)).astype("f")
    assert click_times(stretch(burst, rate)) == pytest.approx(2 / rate, abs=0.1)


@pytest.mark.parametrize("semitones", [-4.0, 4.0])
def test_pitch_shift_moves_a_tone_and_keeps_its_time(semitones):
    audio = tone(440, 4, noise=0)
    audio *= np.exp(-(((np.arange(len(audio)) / RATE - 2) / 0.3) ** 2))
    result = transpose(audio, semitones, 4.0)
    assert result.shape == audio.shape
    assert peak_hz(result) == pytest.approx(440 * 2 ** (semitones / 12), abs=1)
    assert click_times(result) == pytest.approx(2, abs=0.1)


def test_pitch_shift_does_not_alias():
    assert np.std(transpose(tone(3600, 4, noise=0), 4.0, 4.0)) < 1e-3


def test_reverberation_is_a_convolution_cut_to_length():
    audio, response = tone(440), np.random.default_rng(0).normal(size=50).astype("f")
    expected = np.convolve(audio, response)[: len(audio)]
    ours = augment.impulse_response(KEY, audio[None], responses=response[None], impulse_response=1)
    assert_close(ours[0], expected, 1e-5)


def test_shifts_masks_crops_and_noise_stay_in_their_ranges():
    keys, ramp = jax.random.split(KEY, 300), jnp.arange(1.0, 101)
    shifts = (
        jax.vmap(lambda k: augment.shift(k, ramp, sample_rate=20))(keys).argmin(1) + 50
    ) % 100 - 50
    assert (shifts.min(), shifts.max()) == (-10, 10)
    silenced = (jax.vmap(lambda k: augment.time_mask(k, ramp))(keys) == 0).sum(1)
    assert (silenced.min(), silenced.max()) == (0, 50)
    crops = jax.vmap(lambda k: augment.crop(k, ramp, sample_rate=100, crop_seconds=0.95))(keys)
    assert (crops.min(), crops.max()) == (1, 100) and (np.diff(crops) == 1).all()
    levels = jax.vmap(lambda k: augment.noise(k, jnp.zeros(5000)))(keys).std(1)
    assert 0.0009 < levels.min() < 0.002 and 0.014 < levels.max() < 0.016


def test_spec_augment_hides_whole_bands_and_frames():
    x = jax.random.normal(KEY, (40, 60, 2))
    masked = augment.spec_augment(KEY, x, spec_masks=2, spec_mask_bins=0.2, spec_mask_frames=0.2)
    hidden = np.asarray(masked != x)[..., 0]
    bands, frames = hidden.all(axis=1), hidden.all(axis=0)
    assert 0 < bands.sum() <= 16 and 0 < frames.sum() <= 24
    np.testing.assert_array_equal(hidden, bands[:, None] | frames)


def test_mixup_mixes_both_views_and_the_targets_alike():
    audio = np.random.default_rng(0).normal(size=(6, 1920)).astype("f")
    still = {"augment__shift_seconds": 0, "augment__shift_frames": 0}
    plain, _ = augmented(tiny(augment__mixup=0, **still), audio)
    mixed, weights = augmented(
        tiny(augment__mixup=1, augment__mixup_alpha=5, **still), audio, jnp.eye(6)
    )
    assert not np.allclose(weights, np.eye(6))
    for ours, source in zip(*map(jax.tree.leaves, (mixed, plain)), strict=True):
        assert_close(ours, np.tensordot(weights, source, 1), 1e-5)


def test_mixstyle_changes_only_each_bins_mean_and_deviation():
    x = np.random.default_rng(0).normal(size=(8, 5, 50, 1)).astype("f")
    x += np.arange(8)[:, None, None, None]
    y = np.asarray(augment.mixstyle(KEY, x, mixstyle=1))

    def shape_of(z):
        return (z - z.mean(2, keepdims=True)) / z.std(2, keepdims=True)

    assert_close(shape_of(y), shape_of(x), 1e-4)
    assert np.abs(y.mean(2) - x.mean(2)).max() > 1
    np.testing.assert_array_equal(augment.mixstyle(KEY, x, mixstyle=0), x)


def test_impulse_responses_reach_only_the_chosen_device():
    config = tiny(
        "waveform",
        augment__impulse_response=1,
        augment__mixup=0,
        augment__shift_seconds=0,
        augment__impulse_response_dir="x",
    )
    audio, chosen = np.ones((2, 1920), "f"), jnp.array([True, False])
    views, _ = augmented(config, audio, responses=jnp.array([[-1.0]]), takes_response=chosen)
    assert_close(views.waveform[:, 9], [-1, 1], 1e-5)


@pytest.mark.parametrize("alpha", [0.2, 1.0, 5.0])
def test_mixing_weights_follow_the_beta_distribution(alpha):
    keys = jax.random.split(jax.random.key(0), 4000)
    weights = jax.vmap(lambda key: draws.symmetric_beta(key, alpha))(keys)
    assert scipy.stats.kstest(weights, "beta", (alpha, alpha)).statistic < 0.03


def test_recolouring_adds_only_what_varies_within_a_class():
    rng, labels = np.random.default_rng(0), np.arange(60) % 3
    x = rng.normal(size=(60, 4, 5, 1)).astype(np.float32)
    x -= x.mean(2, keepdims=True)
    x[:, 0] += 50 * labels[:, None, None]  # tells the classes apart
    x[:, 1] += np.where(np.arange(60) < 30, 2, -2)[:, None, None] * (labels == 0)[:, None, None]
    added = augment.recolour(KEY, x, labels=np.eye(3)[labels], recolour=1) - x
    assert np.abs(added[:, [0, 2, 3]]).max() < 1e-3
    assert np.ptp(added[:, 1], axis=1).max() < 1e-3  # the same in every frame
    assert (np.abs(added[:, 1, 0, 0]) > 1e-3).sum() == 20
    assert np.abs(added[labels != 0, 1]).max() > 1


def test_a_simulated_microphone_is_a_filter_that_keeps_the_level():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, RATE)).astype("f")
    heard = jax.jit(lambda key, x: augment.microphone(key, x, sample_rate=RATE))
    gains = [
        np.log(
            scipy.signal.welch(heard(key, x), nperseg=128)[1]
            / scipy.signal.welch(x, nperseg=128)[1]
        )
        for key, x in ((KEY, a), (KEY, b), (jax.random.key(1), a))
    ]
    assert np.std(heard(KEY, a)) == pytest.approx(a.std(), rel=0.01)
    assert np.std((gains[0] - gains[1])[3:]) < 0.15 < np.std((gains[0] - gains[2])[3:])


def test_bandwidth_removes_only_what_lies_above_its_edge():
    low, high = tone(500, noise=0), tone(2500, noise=0)
    kept = augment.bandwidth(KEY, low + high, sample_rate=RATE, bandwidth_range=(2000, 2000))
    assert_close(kept[200:-200], low[200:-200], 1e-3)


def test_the_codec_keeps_a_sound_and_adds_some_noise():
    audio = tone(1000, noise=0.001)
    coded = augment.codec(KEY, audio, sample_rate=RATE)
    assert coded.shape == audio.shape and 0.001 < np.std(coded - audio) < 0.3 * audio.std()


def test_examples_that_a_recorder_changed_are_marked():
    audio = np.stack([tone(440, 0.24, seed=seed) for seed in range(16)])
    parts = tiny(augment__microphone=0.5, augment__gain_db=3).augmentations()
    changed, as_recorded = augmented_audio(KEY, audio, parts, sample_rate=RATE, shard=WHOLE)
    is_alike = [np.corrcoef(a, b)[0, 1] > 1 - 1e-6 for a, b in zip(audio, changed, strict=True)]
    assert as_recorded.tolist() == is_alike and 2 < sum(is_alike) < 14
