"""Prints the README's example output, and draws its picture, from the synthetic demo scenes.

python -m tools.readme_example
"""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

from ascjax.datasets.demo import demo_scenes
from ascjax.main import main
from ascjax.system import files

PICTURE = Path(__file__).resolve().parents[1] / "docs/walk.png"
# Each stretch has a scene and its length in seconds. None is silence.
WALK = [("birds", 45), ("rain", 30), (None, 8), ("traffic", 40), ("siren", 24), ("railway", 33)]


def write_walk(run: Path, path: Path) -> None:
    """Joins clips that the run has not trained on."""
    clips, parts = pd.read_csv(run / "split.csv").query("split == 'test'"), []
    for scene, seconds in WALK:
        names = clips["filename"][clips["label"] == (scene or WALK[0][0])]
        read = [soundfile.read(demo_scenes(files.cache_root()) / name) for name in names]
        rate = read[0][1]
        parts.append(bool(scene) * np.resize(np.concatenate([x for x, _ in read]), seconds * rate))
    soundfile.write(path, np.concatenate(parts), rate)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        main(["--config=compact"])
        write_walk(Path("runs/demo-compact"), Path("walk.wav"))
        main(["predict", "--model=runs/demo-compact", "walk.wav", "--events", f"--plot={PICTURE}"])
