"""Every setting of a run, as typed dataclasses. The defaults are the fusion report's."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ascjax import scales
from ascjax.errors import UserError, suggestion

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1_000, 384_000

# The upper bounds are far past any use. They turn a slip into a message, and not into a hang.
Count = Annotated[int, Meta(ge=1, le=65_536)]
Width = Annotated[int, Meta(ge=1, le=16_384)]
Positive = Annotated[float, Meta(gt=0, le=1e6)]
NonNegative = Annotated[float, Meta(ge=0, le=1e6)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Rate = Annotated[float, Meta(ge=0.25, le=4)]
Branch = Literal["waveform", "spectrogram"]

# Settings whose value in today's recipes is not how ascjax behaved before it had them.
_ONCE_IN_FORCE = {
    "model.gabor_log": False,
    "train.cap_outsized": False,
    "train.skip_silence": False,
}


@dataclass(slots=True)
class Audio:
    """How recordings are cut into the segments that a model classifies."""

    sample_rate: Annotated[int, Meta(ge=MIN_SAMPLE_RATE, le=MAX_SAMPLE_RATE)] = 48_000
    segment_seconds: Annotated[float, Meta(ge=0.01, le=60)] = 1.0

    @property
    def segment_samples(self) -> int:
        return round(self.segment_seconds * self.sample_rate)


@dataclass(slots=True)
class Features:
    """The fixed front end. Each kind is one channel of the spectrogram."""

    kinds: Annotated[tuple[Literal["mel", "cqt"], ...], Meta(min_length=1)] = ("mel",)
    n_fft: Annotated[int, Meta(ge=16, le=65_536)] = 2048
    hop_length: Count = 256
    n_bins: Count = 128
    cqt_fmin: Annotated[float, Meta(ge=1, le=MAX_SAMPLE_RATE)] = 55.0
    cqt_bins_per_octave: Count = 16
    floor: Annotated[float, Meta(ge=1e-30, le=1e6)] = 1e-12
    standardize: bool = True
    min_max: bool = False
    # The texture network's second log-mel, whose frames overlap by half.
    transient_n_fft: Annotated[int, Meta(ge=16, le=65_536)] = 256
    transient_bins: Count = 32


@dataclass(slots=True)
class Model:
    """The network."""

    architecture: Literal["fusion", "resnext", "texture", "compact"] = "fusion"
    widths: Annotated[tuple[Width, ...], Meta(min_length=1, max_length=32)] = (32, 64, 128, 256)
    head: tuple[Width, ...] = (512, 256)
    dropout: Fraction = 0.3
    # Fusion only.
    branches: Annotated[tuple[Branch, ...], Meta(min_length=1)] = ("waveform", "spectrogram")
    first_layer: Literal["sinc", "gabor", "plain"] = "sinc"
    gabor_log: bool = True
    waveform_pool: Annotated[int, Meta(ge=1, le=64)] = 6
    fusion: Literal["sum", "concat", "mfb"] = "sum"
    # ResNeXt only.
    depths: tuple[Annotated[int, Meta(ge=1, le=256)], ...] = (3, 4, 6, 3)
    groups: Count = 32


@dataclass(slots=True)
class Augment:
    """Augmentations, in the order applied. A bare name is the chance of applying it."""

    crop_seconds: Positive | None = None
    impulse_response: Probability = 0.6
    impulse_response_dir: str | None = None
    impulse_response_device: str | None = "a"
    time_stretch: Probability = 0.0
    stretch_range: tuple[Rate, Rate] = (0.8, 1.25)
    pitch_shift: Probability = 0.0
    pitch_semitones: Annotated[float, Meta(gt=0, le=24)] = 4.0
    noise: Probability = 0.0
    noise_range: tuple[NonNegative, NonNegative] = (0.001, 0.015)
    time_mask: Probability = 0.0
    time_mask_fraction: Probability = 0.5
    gain_db: NonNegative = 0.0
    shift_seconds: NonNegative = 0.5
    shift_frames: NonNegative = 90.0
    recolour: NonNegative = 0.0
    mixstyle: Probability = 0.0
    mixstyle_alpha: Positive = 0.3
    spec_masks: Annotated[int, Meta(ge=0, le=1024)] = 0
    spec_mask_bins: Probability = 0.125
    spec_mask_frames: Probability = 0.125
    mixup: Probability = 0.5
    mixup_alpha: Positive = 0.2


@dataclass(slots=True)
class Train:
    """The schedule, the optimiser and the targets."""

    epochs: Annotated[int, Meta(ge=1, le=10**7)] = 50
    min_steps: Annotated[int, Meta(ge=0, le=10**9)] = 0
    batch_size: Annotated[int, Meta(ge=2, le=65_536)] = 128
    optimizer: Literal["sgd", "adam"] = "sgd"
    learning_rate: Positive | None = None
    warmup: Fraction = 0.3
    weight_decay: NonNegative = 0.0
    precision: Literal["auto", "float32", "mixed"] = "auto"
    label_smoothing: Fraction = 0.0
    multi_label: bool = False
    balanced: bool = False
    cap_outsized: bool = False
    skip_silence: bool = True
    validation_fraction: Fraction = 0.0
    keep_best: bool = True
    calibrate: bool = False
    init_from: str | None = None
    teacher: str | None = None
    teacher_weight: Probability = 0.5
    teacher_temperature: Positive = 2.0
    save_dtype: Literal["float32", "float16"] = "float32"
    data_location: Literal["auto", "device", "stream"] = "auto"
    checkpoint_seconds: NonNegative = 60.0


@dataclass(slots=True)
class RangeTest:
    """The search for the peak rate that runs when `train.learning_rate` is None."""

    sweeps: Count = 7
    steps: Annotated[int, Meta(ge=2, le=65_536)] = 50
    min_rate: Positive = 1e-7
    max_rate: Positive = 1e2
    chunk_size: Count = 1


@dataclass(slots=True)
class Config:
    """A recipe. Assigning to a field that does not exist is an error."""

    name: str = "custom"
    seed: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    audio: Audio = field(default_factory=Audio)
    features: Features = field(default_factory=Features)
    model: Model = field(default_factory=Model)
    augment: Augment = field(default_factory=Augment)
    train: Train = field(default_factory=Train)
    range_test: RangeTest = field(default_factory=RangeTest)

    @property
    def crop_samples(self) -> int:
        """The length of a training example, which is never more than a segment."""
        seconds = min(self.augment.crop_seconds or float("inf"), self.audio.segment_seconds)
        return round(seconds * self.audio.sample_rate)

    def flat(self) -> dict[str, Any]:
        """The settings by dotted name."""
        return _flat(asdict(self))

    def override(self, changes: Mapping[str, Any]) -> "Config":
        """A checked copy with `changes`, such as `{"train.epochs": 5}`. Values may be text."""
        settings, defaults = self.flat(), Config().flat()
        for name, value in changes.items():
            if name not in settings:
                raise UserError(f"The config has no field {name!r}. {suggestion(name, settings)}")
            settings[name] = _parse(value, defaults[name]) if isinstance(value, str) else value
        nested: dict[str, Any] = {}
        for name, value in settings.items():
            section, _, key = name.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[key] = value
        return from_dict(nested)

    def checked(self) -> "Config":
        """A copy whose types, ranges and combinations are known to be good."""
        return self.override({})


def from_dict(settings: Mapping[str, Any]) -> Config:
    """Builds and checks a config from nested settings, as `config.json` holds them."""
    known = Config().flat()
    for name in _flat(settings).keys() - known.keys():
        raise UserError(f"The config has no field {name!r}. {suggestion(name, known)}")
    try:
        config = msgspec.convert(settings, Config, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"Bad config value: {str(error).replace('$', 'config')}.") from None
    _check_features(config)
    _check_model(config)
    _check_training(config)
    return config


def from_stored(settings: Mapping[str, Any]) -> Config:
    """The config that a run or a model was made with, whichever release stored it."""
    return from_dict(settings).override(predated_settings(settings))


def predated_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a stored config is older than, with the values that were then in force."""
    return {name: value for name, value in _ONCE_IN_FORCE.items() if name not in _flat(settings)}


def _flat(nested: Mapping[str, Any]) -> dict[str, Any]:
    settings = {}
    for name, value in nested.items():
        if isinstance(value, dict):
            settings.update({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            settings[name] = value
    return settings


def _parse(text: str, default: Any) -> Any:
    """Reads the command line's forms of None, tuples and numbers."""
    if text.lower() in ("none", "null"):
        return None
    if isinstance(default, str):
        return text
    if isinstance(default, tuple):
        items = (item.strip(" '\"") for item in text.strip("()[]").split(","))
        return tuple(item for item in items if item)
    return "0" + text if text[:1] == "." and text[1:2].isdigit() else text


def _require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def _check_features(config: Config) -> None:
    features, rate = config.features, config.audio.sample_rate
    if "mel" in features.kinds:
        scales.check_mel(rate, features.n_fft, features.n_bins)
    if config.model.architecture == "texture":
        scales.check_mel(rate, features.transient_n_fft, features.transient_bins, "transient_n_fft")
    if "cqt" in features.kinds:
        scales.check_cqt(rate, features.cqt_fmin, features.n_bins, features.cqt_bins_per_octave)


def _check_model(config: Config) -> None:
    model, blocks = config.model, len(config.model.widths)
    if model.architecture == "texture":  # it pools as far as its input allows
        return
    if model.architecture == "resnext":
        _require(len(model.depths) == blocks, "model.depths needs one entry per model.widths.")
        _require(
            all(width % model.groups == 0 for width in model.widths),
            f"Each of model.widths must be a multiple of model.groups, {model.groups}.",
        )
        return
    views = model.branches if model.architecture == "fusion" else ("spectrogram",)
    _require(len(set(model.branches)) == len(model.branches), "model.branches repeats a branch.")
    _require(
        "waveform" not in views or config.crop_samples >= model.waveform_pool**blocks,
        f"{blocks} blocks that pool by {model.waveform_pool} need {model.waveform_pool**blocks} "
        f"samples, but an example has {config.crop_samples}. Lengthen audio.segment_seconds or "
        "lower model.waveform_pool.",
    )
    frames = 1 + config.crop_samples // config.features.hop_length
    _require(
        "spectrogram" not in views or min(frames, config.features.n_bins) >= 2**blocks,
        f"{blocks} blocks need a spectrogram of at least {2**blocks} bins and frames, but it is "
        f"{config.features.n_bins} by {frames}. Raise features.n_bins or audio.segment_seconds.",
    )


def _check_training(config: Config) -> None:
    train = config.train
    _require(
        train.learning_rate or train.optimizer == "sgd",
        "The range test is for SGD. With Adam, set train.learning_rate.",
    )
    ranges = {
        "augment.stretch_range": config.augment.stretch_range,
        "augment.noise_range": config.augment.noise_range,
        "range_test.min_rate and max_rate": (
            config.range_test.min_rate,
            config.range_test.max_rate,
        ),
    }
    for name, (low, high) in ranges.items():
        _require(low <= high, f"{name} must run from low to high, not {json.dumps([low, high])}.")
