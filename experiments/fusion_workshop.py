"""The fusion authors' later release, which pools the waveform by 8.

    ascjax --config=fusion_workshop --data=DATA

1,351,562 parameters. Published on TAU Audio-Visual 2021: 70.78 %, log loss 0.915.
"""

from ascjax import Config, recipe


def get_config() -> Config:
    config = recipe("fusion")
    config.model.waveform_pool = 8
    return config
