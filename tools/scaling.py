"""How time and memory grow with the input, on synthetic files. Linux only.

    python -m tools.scaling MODEL

Each row runs in a process of its own. Memory is the peak that the process itself holds, without
the pages of files that it maps.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

from ascjax.evaluation.tables import Table

_STORE = """
import sys, time, pathlib
from ascjax.settings import Audio
from ascjax.datasets import layouts
from ascjax.store import store
from ascjax.machine import memory
if sys.argv[3:]:
    memory.keep_freed_memory()  # Training does the same.
start = time.perf_counter()
data = layouts.load_dataset(sys.argv[1])
clips = list(map(store.Clip, data.paths()))
opened = store.open_store(clips, data.source, Audio(), pathlib.Path(sys.argv[2]))
note = f"{time.perf_counter() - start:.2f} s after imports"
if sys.argv[3:]:
    import numpy as np
    from ascjax.training.loader import Examples, Loader
    from ascjax.training.order import Order
    rows = np.arange(len(opened.rows))
    loader = Loader(Examples(opened, rows, rows, rows[:, None] % 2, 2, rows >= 0), "stream", 1)
    order, speeds = Order(len(rows), 128, (0,)), []
    for epoch in range(3):
        count, start = order.steps_per_epoch, time.perf_counter()
        for batch in loader.batches(order, epoch * count, (epoch + 1) * count):
            pass
        speeds.append(f"{count * 128 / (time.perf_counter() - start):,.0f}")
    note = "segments/s by epoch: " + ", ".join(speeds)
print(note)
"""
_MANIFEST = "import sys, ascjax.datasets.layouts as layouts; layouts.load_dataset(sys.argv[1])"


def measure(name: str, *arguments: object) -> list[str]:
    start, peak = time.perf_counter(), 0
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                peak = max(peak, int(line.split()[1]) if line.startswith("RssAnon") else 0)
            time.sleep(0.02)
        note = process.communicate()[0].strip()
    if process.returncode:
        raise SystemExit(f"{name} failed")
    seconds = time.perf_counter() - start
    return [
        name,
        f"{seconds:.2f}",
        f"{peak / 1000:,.0f}",
        note * ("-c" in command),
    ]


def main(model: str, folder: Path) -> None:
    rng, rows = np.random.default_rng(0), []
    second = (300 * rng.normal(size=44_100)).astype(np.int16)
    for count in (2_000, 23_035):
        for index in range(count):
            (place := folder / f"{count}/class{index % 10}").mkdir(parents=True, exist_ok=True)
            soundfile.write(place / f"{index}.wav", np.roll(second, index), 44_100)
        task = "-c", _STORE, folder / str(count), folder / "cache"
        rows.append(measure(f"Build a store of {count:,} one-second clips", *task))
    rows += [measure("Open it again", *task), measure("Stream from it", *task, "stream")]

    lines = (
        f"audio/{index:011}.wav,class {index % 527},{index % 5}\n" for index in range(2 * 10**6)
    )
    (folder / "list.csv").write_text("filename,label,fold\n" + "".join(lines))
    rows.append(measure("Read a manifest of 2 million rows", "-c", _MANIFEST, folder / "list.csv"))

    program = "-m", "ascjax.main"
    rows.append(measure("--help", *program, "--help"))
    for name, seconds in (("10 s, first", 10), ("10 s", 10), ("6 min", 360), ("1 h", 3600)):
        soundfile.write(folder / "long.wav", np.tile(second, seconds), 44_100)
        options = f"--model={model}", f"--cache_dir={folder}/cache", folder / "long.wav"
        rows.append(measure(f"predict, {name}", *program, "predict", *options))
    Table("Synthetic inputs", ["Work", "Seconds", "Memory (MB)", ""], rows).print()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
