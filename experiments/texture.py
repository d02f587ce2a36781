"""A small convolutional network that learns its own filters, within DCASE's limits.

    ascjax --config=texture --data=DATA

On little data, `compact` is more accurate and more robust. See docs/recipes.md for scores.
"""

from ascjax import Config
from ascjax.config import Audio, Augment, Features, Model, Train


def get_config() -> Config:
    return Config(
        audio=Audio(sample_rate=32_000),
        features=Features(n_fft=8192, hop_length=2048, n_bins=512, floor=1e-10, standardize=False),
        model=Model(architecture="texture", widths=(8, 16, 32), head=(), dropout=0.2),
        augment=Augment(
            crop_seconds=0.96, gain_db=4.0, shift_frames=0.0, recolour=1.2, mixstyle=0.2, mixup=0.0
        ),
        train=Train(
            epochs=10,
            min_steps=1500,
            batch_size=32,
            optimizer="adam",
            learning_rate=4e-3,
            warmup=0.1,
            weight_decay=0.05,
            label_smoothing=0.1,
            balanced=True,
            cap_outsized=True,
            save_dtype="float16",
        ),
    )
