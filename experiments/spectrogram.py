"""The fusion model's spectrogram branch, trained alone.

    ascjax --config=spectrogram --data=DATA

1,049,034 parameters. Published on TAU Audio-Visual 2021: 66.29 %, log loss 1.046.
"""

from ascjax import Config, recipe


def get_config() -> Config:
    config = recipe("fusion")
    config.model.branches = ("spectrogram",)
    return config
