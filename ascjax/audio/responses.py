"""Reads a folder of impulse responses."""

from pathlib import Path

import numpy as np
from jaxtyping import Float

from ascjax.audio import decoding
from ascjax.audio.clips import Clip, each_clip
from ascjax.audio.recording import BadAudioError, Recording, resampled
from ascjax.errors import UserError
from ascjax.system import files
from ascjax.system.workers import refuse_or_skip

_RESPONSE_SECONDS = 1.0


def read_responses(source: files.PathLike, rate: int) -> Float[np.ndarray, "count taps"]:
    """The first second of each response, at this sample rate and scaled to unit energy."""
    folder = Path(source).expanduser()
    paths = [str(folder / name) for name in decoding.find_files(folder)] if folder.is_dir() else []
    if not paths:
        raise UserError(f"{folder} holds no impulse responses. Give a folder of audio files.")

    def read(recording: Recording) -> np.ndarray:
        response, taps = np.zeros(0, np.float32), round(_RESPONSE_SECONDS * rate)
        for block in resampled(recording, rate):
            response = np.concatenate([response, block])[:taps]
        if not response.any():
            raise BadAudioError("is silent, so it is no impulse response")
        return response / np.linalg.norm(response)

    responses = each_clip("Impulse responses", read, list(map(Clip, paths)))
    results = dict(zip(paths, responses, strict=True))
    good = [x for x in results.values() if isinstance(x, np.ndarray)]
    refuse_or_skip({p: x for p, x in results.items() if isinstance(x, Exception)}, skip=None)
    return np.stack([np.pad(x, (0, max(map(len, good)) - len(x))) for x in good])
