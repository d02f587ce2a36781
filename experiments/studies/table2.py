"""Table 2 of the fusion report: augmentations for the waveform sub-network.

ascjax study --config=table2 --data=DATA
"""

from ascjax import Study, Variant

NONE = {"augment.mixup": 0.0, "augment.shift_seconds": 0.0}


def get_config() -> Study:
    return Study(
        published_on="TAU Audio-Visual 2021",
        variants=[
            Variant("No augmentation", "waveform", NONE, published=(0.6132, 1.149)),
            Variant("Mixup", "waveform", NONE | {"augment.mixup": 0.5}, published=(0.63, 1.08)),
            Variant(
                "Time mask",
                "waveform",
                NONE | {"augment.time_mask": 1.0},
                published=(0.6176, 1.161),
            ),
            Variant(
                "Pitch shift",
                "waveform",
                NONE | {"augment.pitch_shift": 1.0},
                published=(0.5925, 1.164),
            ),
            Variant(
                "Time stretch",
                "waveform",
                NONE | {"augment.time_stretch": 1.0},
                published=(0.6132, 1.206),
            ),
            Variant(
                "Time shift",
                "waveform",
                NONE | {"augment.shift_seconds": 0.5},
                published=(0.626, 1.172),
            ),
            Variant(
                "Gaussian noise",
                "waveform",
                NONE | {"augment.noise": 1.0},
                published=(0.5804, 1.182),
            ),
            Variant("Mixup and time shift", "waveform", published=(0.6419, 1.066)),
        ],
    )
