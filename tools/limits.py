"""What the hardware could do at most: its measured ceilings, against a row's plain formulas."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ascjax import Config
from ascjax.machine import backend, runtime
from ascjax.machine.parallel import data_parallel
from ascjax.machine.process import tune_process
from ascjax.workflows.describe import describe, training_flops
from ascjax.workflows.timing import timed
from tools.cases import FILE_RATE, FILE_SECONDS, Case


def ceilings() -> dict[str, float | str]:
    """A large matrix product at our default precision, and a large copy, on all devices at once."""
    tune_process()
    on_each = functools.partial(data_parallel, in_axes=(0,), out_axes=0)
    devices, side = jax.local_device_count(), 1024 if backend.on_cpu() else 8192
    square = np.random.default_rng(0).standard_normal((devices, side, side), np.float32)
    square = on_each(lambda x: x.astype(backend.compute_dtype("auto")))(square)
    long = on_each(lambda x: jnp.resize(x.astype(jnp.float32), 2**26))(square)
    product, copy = on_each(lambda x: x @ x), on_each(jnp.negative)
    return {
        "hardware": runtime.hardware(devices),
        "flops": 2 * devices * side**3 / _best(lambda: product(square)),
        "bytes": 2 * long.nbytes / _best(lambda: copy(long)),
    }


def _best(function: Callable[[], jax.Array]) -> float:
    return min(timed(function, 0.1)[0] for _ in range(10))


def least_seconds(case: Case, flops: float, bandwidth: float) -> float:
    """For one item: its arithmetic, or reading its audio once, whichever takes longer."""
    config = case.config()
    if case.work in ("command", "evaluate", "prepare"):
        segments, size = FILE_SECONDS / config.audio.segment_seconds, FILE_SECONDS * FILE_RATE * 6
    else:
        segments, size = 1, 4 * config.audio.segment_samples
    return max(segments * _segment_flops(case, config) / flops, size / bandwidth)


def _segment_flops(case: Case, config: Config) -> float:
    features, rate = config.features, config.audio.sample_rate
    frames = 1 + config.audio.segment_samples // features.hop_length
    if case.work == "mel":  # After the FFT, each bin takes a window, a square and two weights.
        return frames * features.n_fft * (2.5 * math.log2(features.n_fft) + 4.5)
    if case.work == "cqt":
        ratio = 2 ** (1 / features.cqt_bins_per_octave)
        lengths = rate / (ratio - 1) / features.cqt_fmin / ratio ** np.arange(features.n_bins)
        return frames * 4 * lengths.sum()
    if case.work == "prepare":
        return 0
    return training_flops(config) if case.trains else 2 * describe(config)["macs"]
