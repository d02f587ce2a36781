"""The fusion model's waveform branch, trained alone.

    ascjax --config=waveform --data=DATA

962,762 parameters. Published on TAU Audio-Visual 2021: 61.79 %, log loss 1.051.
"""

from ascjax import Config, recipe


def get_config() -> Config:
    config = recipe("fusion")
    config.model.branches = ("waveform",)
    return config
