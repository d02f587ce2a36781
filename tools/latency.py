"""How long after its last sample a stream answers a window, on noise that arrives in 10 ms chunks.

    python -m tools.latency MODEL

A resampler holds some audio back, and the wait for that audio to arrive is counted too.
"""

import sys
import time

import numpy as np

import ascjax
from ascjax.evaluation.tables import Table

_WINDOWS, _CHUNK_SECONDS = 200, 0.01


def main(path: str) -> None:
    ascjax.tune_process()
    model, rng, rows = ascjax.load(path), np.random.default_rng(0), []
    for rate in dict.fromkeys([model.members[0].spec.framing.sample_rate, 16_000, 44_100, 48_000]):
        stream, size, pushed, delays = model.stream(rate), round(_CHUNK_SECONDS * rate), 0, []
        while len(delays) < _WINDOWS:
            chunk, pushed = rng.normal(0, 0.01, size).astype(np.float32), pushed + size
            start = time.perf_counter()
            windows = stream.push(chunk)
            work = time.perf_counter() - start
            delays += [(work, work + pushed / rate - window.end) for window in windows]
        work, whole = 1000 * np.quantile(delays, [0.5, 0.99], axis=0).T
        rows.append([f"{rate:,}", *(f"{x:.1f}" for x in (work[0], *whole))])
    header = ["Input (Hz)", "Computing (ms)", "Median delay (ms)", "99th percentile (ms)"]
    Table(f"Streaming with {path}", header, rows).print()


if __name__ == "__main__":
    main(sys.argv[1])
