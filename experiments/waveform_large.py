"""The waveform sub-network with every width doubled.

    ascjax --config=waveform_large --data=DATA

3,838,346 parameters. Published on TAU Audio-Visual 2021: 63.44 %, log loss 1.041.
"""

from ascjax import Config, recipe


def get_config() -> Config:
    config = recipe("waveform")
    config.model.widths = (64, 128, 256, 512)
    config.model.head = (1024, 512)
    return config
