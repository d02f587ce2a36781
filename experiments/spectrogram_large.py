"""The spectrogram sub-network with every width doubled.

    ascjax --config=spectrogram_large --data=DATA

4,182,922 parameters. Published on TAU Audio-Visual 2021: 66.48 %, log loss 1.043.
"""

from ascjax import Config, recipe


def get_config() -> Config:
    config = recipe("spectrogram")
    config.model.widths = (64, 128, 256, 512)
    config.model.head = (1024, 512)
    return config
