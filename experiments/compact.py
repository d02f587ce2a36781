"""A small network for laptops, small data sets and small devices.

    ascjax --config=compact --data=DATA

It is within DCASE's limits of 128 kB and 30 million MACs a second. See docs/recipes.md for scores.
"""

from ascjax import Config
from ascjax.config import Audio, Augment, Features, Model, Train


def get_config() -> Config:
    return Config(
        audio=Audio(sample_rate=32_000, segment_seconds=5.0),
        features=Features(n_fft=2048, hop_length=640, floor=1e-10, standardize=False),
        model=Model(architecture="compact", widths=(16, 32, 48, 64), head=()),
        augment=Augment(
            crop_seconds=1.9, gain_db=6.0, shift_frames=0.0, mixstyle=0.4, spec_masks=1
        ),
        train=Train(
            epochs=30,
            min_steps=1000,
            batch_size=32,
            optimizer="adam",
            learning_rate=4e-3,
            warmup=0.1,
            weight_decay=0.05,
            save_dtype="float16",
        ),
    )
