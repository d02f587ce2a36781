"""Synthetic audio and shrunken recipes."""

import jax
import numpy as np
import scipy.signal
import soundfile

import ascjax
from ascjax.inference.model import Model, spec_of
from ascjax.main import main
from ascjax.training.checkpoints import on_host
from ascjax.training.step import Constants, learner_of, programs

RATE = 8000
PITCHES = {"high": 2400, "low": 300, "mid": 900}
TESTS = 5  # The default split sets this many of the thirty tones aside.
CONSTANTS = Constants(np.int32(3), np.float32(1.0), np.int32(10))

SMALL = {
    "audio.sample_rate": RATE,
    "audio.segment_seconds": 0.24,
    "features.n_fft": 128,
    "features.hop_length": 64,
    "features.n_bins": 16,
    "features.transient_n_fft": 32,
    "features.transient_bins": 4,
    "features.harmonic_n_fft": 64,
    "features.harmonic_bins": 8,
    "model.width_multiplier": 1 / 32,
    "model.trunk_width": 8,
    "model.trunk_depth": 2,
    "model.trunk_heads": 2,
    "model.widths": (4,),
    "model.head": (8,),
    "model.dropout": 0.1,
    "augment.shift_frames": 4.0,
    "train.epochs": 6,
    "train.min_steps": 0,
    "train.copies": 1,
    "train.blend_folds": 2,
    "train.batch_size": 8,
    "train.learning_rate": 0.05,
}
SMALL_RESNEXT = SMALL | {
    "features.cqt_fmin": 200.0,
    "features.cqt_bins_per_octave": 4,
    "model.widths": (8,),
    "model.depths": (1,),
    "model.groups": 2,
    "augment.crop_seconds": 0.2,
    "train.learning_rate": 0.02,
    "train.init_from": None,
}
SMALL_PRETRAINED = SMALL | {"audio.sample_rate": 16_000, "train.init_from": None}


def small(name, changes=None, base=None):
    """The changes that shrink a recipe, less those that it has no use for, and then `changes`."""
    own = {"resnext": SMALL_RESNEXT, "pretrained": SMALL_PRETRAINED}
    shrunk = own.get(name.split("_")[0], SMALL) | (changes or {})
    unused = (base or ascjax.recipe(name)).unused(shrunk).keys() - (changes or {}).keys()
    return {key: value for key, value in shrunk.items() if key not in unused}


def tiny(name="fusion", **changes):
    """`train__epochs=1` stands for `train.epochs`."""
    dotted = {key.replace("__", "."): value for key, value in changes.items()}
    return ascjax.recipe(name).override(small(name, dotted))


def random_model(config, labels=("high", "low", "mid")):
    rng = np.random.default_rng(0)

    def drawn(path, x):
        is_learned = path[0].key == "params"
        return (rng.normal(0, 0.4, x.shape) if is_learned else rng.uniform(1, 2, x.shape)).astype(
            "f"
        )

    variables = jax.tree.map_with_path(drawn, config.network(len(labels)).shapes())
    return Model(spec_of(config, tuple(labels)), variables, config)


def stepped(config, batch, constants=CONSTANTS):
    """The state and the losses after a batch from `random_batch`."""
    compiled = programs(learner_of(config, batch.targets.shape[-1]))
    return on_host(compiled.steps(on_host(compiled.start(0)), batch, constants, np.int32(99)))


def flags(changes):
    return [f"--config.{name}={value}" for name, value in changes.items()]


def cli(*arguments):
    return main([str(argument) for argument in arguments])


def tone(hz, seconds=0.72, rate=RATE, seed=0, noise=0.01):
    rng = np.random.default_rng(seed)
    wave = np.sin(2 * np.pi * hz * np.arange(round(seconds * rate)) / rate + rng.uniform(0, 6))
    return (0.3 * wave + noise * rng.normal(size=len(wave))).astype(np.float32)


def scene(seed, seconds=0.72, rate=RATE):
    """Noise that swells and fades at random, so that no two seeds sound alike."""
    rng, count = np.random.default_rng([seed, 1]), round(seconds * rate)
    swells = np.interp(np.arange(count), np.arange(0, 20 * rate, rate / 25), rng.random(500) ** 4)
    noise = scipy.signal.lfilter([1], [1, -0.8], rng.normal(0, 0.05, count))
    return (noise * (0.1 + swells)).astype(np.float32)


def write(path, audio, rate=RATE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, audio, rate, **options)
    return path


def write_classes(folder, clips=10, seed=0, pitches=PITCHES):
    for label, hz in pitches.items():
        for clip in range(clips):
            write(
                folder / label / f"{clip}.wav", tone(hz * (1 + clip / 100), seed=[seed, hz, clip])
            )
    return folder


def write_dcase(folder):
    """A development set in which device s1 is only in the test split."""
    lists = {"fold1_train": [], "fold1_evaluate": []}
    for number, (label, hz) in enumerate(PITCHES.items()):
        for town, city in enumerate(("lyon", "milan")):
            for place in range(4):
                for device in ("a", "b") if place < 3 else ("a", "s1"):
                    name = f"audio/{label}-{city}-{number}{town}{place}-1-{device}.wav"
                    write(folder / name, tone(hz, seed=[hz, town, place, ord(device[0])]))
                    lists["fold1_train" if place < 3 else "fold1_evaluate"].append(
                        f"{name}\t{label}"
                    )
    (folder / "evaluation_setup").mkdir()
    for name, rows in lists.items():
        text = "\n".join(["filename\tscene_label", *rows])
        (folder / "evaluation_setup" / f"{name}.csv").write_text(text)
    return folder


def peak_hz(audio, rate=RATE):
    spectrum = np.abs(np.fft.rfft(np.asarray(audio) * np.hanning(len(audio)), 16 * len(audio)))
    return spectrum.argmax() * rate / (16 * len(audio))


def assert_close(actual, expected, tolerance):
    """Relative to the largest expected value, or absolute where that is under 1."""
    scale = max(1.0, np.abs(expected).max())
    np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=0, atol=tolerance * scale)
