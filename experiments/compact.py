"""A small model for laptops, small data sets and small devices, which holds on other recorders.

    ascjax --config=compact --data=DATA

It is within DCASE's limits of 128 kB and 30 million MACs a second. See docs/recipes.md for scores.
"""

from ascjax import Config
from ascjax.config import Audio, Augment, Features, Model, Train


def get_config() -> Config:
    return Config(
        audio=Audio(sample_rate=32_000),
        features=Features(
            n_fft=8192, hop_length=2048, n_bins=512, floor=1e-9, standardize=False, segment_rms=0.05
        ),
        model=Model(architecture="panel"),
        augment=Augment(microphone=0.6, bandwidth=0.2, codec=0.2, shift_frames=0.0, mixup=0.0),
        train=Train(
            epochs=5,
            min_steps=1500,
            batch_size=64,
            optimizer="adam",
            learning_rate=4e-3,
            warmup=0.1,
            weight_decay=0.05,
            label_smoothing=0.1,
            copy_budget=3000,
            balanced=True,
            cap_outsized=True,
            save_dtype="float16",
        ),
    )
