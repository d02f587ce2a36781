"""The short-time Fourier transform and its inverse, with a periodic Hann window."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from ascjax.ops.framing import whole_frames


def hann(length: int) -> Float[np.ndarray, " length"]:
    return np.hanning(length + 1)[:-1]


def stft(
    audio: Float[Array, "*batch samples"], n_fft: int, hop: int, win_length: int | None = None
) -> Complex[Array, "*batch frames bins"]:
    """The spectrum of every frame that lies wholly inside `audio`."""
    frames = whole_frames(audio, n_fft, hop)
    spare = n_fft - (win_length or n_fft)
    window = np.pad(hann(n_fft - spare), (spare // 2, spare - spare // 2))
    return jnp.fft.rfft(frames * window.astype(audio.dtype))


def inverse_stft(spectra: Complex[Array, "frames bins"], hop: int) -> Float[Array, " samples"]:
    """Overlap-adds frames, keeping the samples that a full set of them covers.

    `hop` must divide the frame length at least three times.
    """
    frames = jnp.fft.irfft(spectra)
    count, n_fft = frames.shape
    overlap, window = n_fft // hop, hann(n_fft)
    weights = (window * hop / np.sum(window**2)).astype(frames.dtype)
    hops = (frames * weights).reshape(count, overlap, hop)
    return jnp.stack([hops[overlap - 1 - i : count - i, i] for i in range(overlap)]).sum(0).ravel()
