"""Scores a model on its test clips as other recorders would have given them."""

import functools
import io
import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import soundfile
import soxr
from jaxtyping import Float
from scipy.fft import irfft, next_fast_len, rfft

from ascjax.audio.clips import Clip, by_file, read_clips
from ascjax.audio.recording import BadAudioError, InMemory, Recording, Samples
from ascjax.augment import microphone
from ascjax.datasets.dataset import audio_clips
from ascjax.datasets.splits import evenly_spaced
from ascjax.evaluation.scores import Scores
from ascjax.inference.classifier import Classifier
from ascjax.inference.prediction import Prediction
from ascjax.machine import backend
from ascjax.system import progress
from ascjax.system.cores import THREADS

RATE = 48_000  # Microphones' responses are at this rate.

_CLIP_SECONDS, _CLIPS_AT_ONCE = 30, 20
_QUICK_SECONDS, _QUICK_CLIP_SECONDS = 150, 5
_SIMULATED, _TAPS = 16, 8192
_MP3_RATE, _MP3_LEVEL = 44_100, 0.94  # libsndfile makes 48 kbit/s of these.

# A change takes audio, its sample rate and the clip's number, and gives audio and a sample rate.
Change = Callable[[Samples, int, int], tuple[Samples, int]]


def _mp3(audio: Samples, rate: int, _: int) -> tuple[Samples, int]:
    file, audio = io.BytesIO(), soxr.resample(audio, rate, _MP3_RATE)
    options = {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": _MP3_LEVEL}
    soundfile.write(file, audio.clip(-1, 1), _MP3_RATE, **options)
    file.seek(0)
    return soundfile.read(file, dtype="float32")


def _through(responses: np.ndarray, audio: Samples, rate: int, number: int) -> tuple[Samples, int]:
    """The clips take the responses in turn, and keep their level."""
    response = soxr.resample(responses[number % len(responses)], RATE, rate)
    size = next_fast_len(len(audio) + len(response), real=True)
    delay = np.abs(response).argmax()
    changed = irfft(rfft(audio, size) * rfft(response, size), size)[delay : delay + len(audio)]
    return changed * (audio.std() / max(changed.std(), 1e-20)), rate


@functools.cache
def _simulated() -> Float[np.ndarray, "count taps"]:
    click = jnp.asarray(np.eye(1, _TAPS, _TAPS // 2, np.float32)[0])
    respond = jax.vmap(lambda key: microphone(key, click, sample_rate=RATE))
    return np.asarray(
        backend.jit_once(lambda: respond(jax.random.split(jax.random.key(0), _SIMULATED)))()
    )


def changes(responses: Float[np.ndarray, "count taps"] | None = None) -> dict[str, Change]:
    found: dict[str, Change] = {
        "As recorded": lambda x, rate, _: (x, rate),
        "20 dB quieter": lambda x, rate, _: (x / 10, rate),
        "20 dB louder": lambda x, rate, _: (x * 10, rate),
        "Peak-normalised": lambda x, rate, _: (x / max(np.abs(x).max(), 1e-20), rate),
        "Saved at 16 kHz": lambda x, rate, _: (soxr.resample(x, rate, 16_000), 16_000),
        "MP3 at 48 kbit/s": _mp3,
        "Simulated microphones": functools.partial(_through, _simulated()),
    }
    if responses is not None:
        found["Given microphones"] = functools.partial(_through, responses)
    return found


def _opening(seconds: int, recording: Recording) -> tuple[Samples, int]:
    most, blocks = seconds * recording.sample_rate, []
    for block in recording.blocks:
        blocks.append(block)
        if sum(map(len, blocks)) >= most:
            break
    return np.concatenate(blocks)[:most], recording.sample_rate


def robustness(
    classifier: Classifier,
    scores: Scores,
    responses: Float[np.ndarray, "count taps"] | None = None,
    is_quick: bool = False,
) -> dict[str, dict[str, Any]]:
    """For each change, the accuracy, and the shares of clips with a wrong label and with none.

    It takes the first half minute of each clip. A quick trial takes a few seconds of a few clips
    from every class.
    """
    segment = min(x.spec.framing.length / x.spec.framing.sample_rate for x in classifier.members)
    most = max(_QUICK_CLIP_SECONDS, math.ceil(segment)) if is_quick else _CLIP_SECONDS
    seconds = np.minimum(segment * np.bincount(scores.owners), most).mean()
    count = int(np.clip(_QUICK_SECONDS / seconds if is_quick else np.inf, 1, len(scores.clips)))
    by_class = np.argsort(scores.clips["label"].to_numpy(), kind="stable")
    chosen = np.sort(by_class[evenly_spaced(len(by_class), count)])
    trials, targets, outcomes = changes(responses), scores.targets, []
    with progress.bar("Trying changed audio", count, "clips") as advance:
        for rows in np.split(chosen, range(_CLIPS_AT_ONCE, count, _CLIPS_AT_ONCE)):
            changed = _changed_clips(scores, rows, list(trials.values()), most)
            results = classifier.predict_clips([clip for _, clip in changed], title=None)
            for (row, _), result in zip(changed, results, strict=True):
                outcomes.append(_outcome(result, targets[row]))
            advance(len(rows))
    right, unanswered = np.array(outcomes, bool).reshape(-1, len(trials), 2).T
    return {
        name: {
            "count": len(right[index]),
            "accuracy": float(right[index].mean()),
            "wrong_label": float((~right[index] & ~unanswered[index]).mean()),
            "no_answer": float(unanswered[index].mean()),
        }
        for index, name in enumerate(trials if outcomes else ())
    }


def _changed_clips(
    scores: Scores, rows: np.ndarray, trials: list[Change], seconds: int
) -> list[tuple[int, Clip]]:
    """Every change of each row's clip. A file that has moved since it was scored is left out."""

    def changed(row: int, opening: Any) -> list[tuple[int, Clip]]:
        if isinstance(opening, BadAudioError):
            return []
        audio, rate = opening
        return [(row, Clip(InMemory("", *change(audio, rate, row)))) for change in trials]

    sources = by_file(audio_clips(scores.clips.iloc[rows]))
    with ThreadPoolExecutor(THREADS) as pool:
        openings = itertools.chain(
            *pool.map(functools.partial(read_clips, functools.partial(_opening, seconds)), sources)
        )
        return list(itertools.chain(*pool.map(changed, rows, openings)))


def _outcome(result: Prediction | BadAudioError, target: np.ndarray) -> tuple[bool, bool]:
    """Whether the likeliest class is right, and whether the model withholds it."""
    if isinstance(result, BadAudioError):
        return False, True
    return bool(target[result.probabilities.argmax()]), result.reason is not None
