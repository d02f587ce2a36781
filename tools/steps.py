"""The train step's speed for each variant of the fusion model, and for each augmentation.

python -m tools.steps [BATCH_SIZE]
"""

import sys

from ascjax import recipe, tune_process
from ascjax.evaluation.tables import Table
from ascjax.machine import runtime
from ascjax.workflows.benchmark import BareStep
from ascjax.workflows.describe import training_flops
from ascjax.workflows.timing import timed

RECIPES = "fusion_workshop fusion_concat fusion_mfb fusion_expanded spectrogram waveform"
# Mixup and the shifts are part of the recipe. The others are applied to every example.
VARIANTS = [
    ("fusion", {}),
    ("fusion", {"augment.mixup": 0, "augment.shift_seconds": 0, "augment.shift_frames": 0}),
    ("fusion", {"augment.time_mask": 1, "augment.noise": 1}),
    ("fusion", {"augment.time_stretch": 1}),
    ("fusion", {"augment.pitch_shift": 1}),
    ("waveform", {"model.first_layer": "plain"}),
    ("waveform", {"model.first_layer": "gabor"}),
    *((name, {}) for name in [*RECIPES.split(), "spectrogram_large", "waveform_large"]),
]


def main(batch_size: int = 32) -> None:
    tune_process()
    rows, devices = [], runtime.devices_for(batch_size)
    for name, changes in VARIANTS:
        config = recipe(name).override(changes | {"train.batch_size": batch_size})
        step = BareStep(config, devices)
        speed = step.segments / timed(step)[0]
        text = ", ".join(f"{key.partition('.')[2]}={value}" for key, value in changes.items())
        rows.append([name, text, f"{speed:,.1f}", f"{speed * training_flops(config) / 1e9:,.0f}"])
    title = f"Batch {batch_size} on {runtime.hardware(devices)}"
    Table(title, ["Recipe", "Changes", "Segments/s", "Plain-formula GFLOP/s"], rows).print()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
