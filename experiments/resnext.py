"""ResNeXt-50 32×4d on stacked log-mel and CQT, as in Lu's DCASE 2020 Task 1a report.

    ascjax --config=resnext --data=TAU-urban-acoustic-scenes-2020-mobile-development

About 33 GFLOP for each clip trained on. Published on that set, after AudioSet pre-training: 69.20
and 70.28 % macro accuracy. The report gives no values for its settings, so these are ours.
"""

from ascjax import Config
from ascjax.config import Audio, Augment, Features, Model, Train


def get_config() -> Config:
    return Config(
        audio=Audio(sample_rate=32_000, segment_seconds=10.0),
        features=Features(kinds=("mel", "cqt"), hop_length=512, floor=1e-10, standardize=False),
        model=Model(architecture="resnext", widths=(128, 256, 512, 1024), head=(512,)),
        augment=Augment(
            crop_seconds=8.0,
            time_stretch=0.3,
            noise=0.3,
            noise_range=(1e-5, 3e-4),  # scenes are quiet: the median clip's level is 0.004
            shift_frames=0.0,
            spec_masks=2,
        ),
        train=Train(
            epochs=60,
            batch_size=32,
            optimizer="adam",
            learning_rate=1e-3,
            warmup=0.0,
            weight_decay=0.01,
        ),
    )
