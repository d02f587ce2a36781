"""Waveform and spectrogram fusion, as in Fedorishin et al.'s DCASE 2021 Task 1B report.

    ascjax --config=fusion --data=TAU-urban-audio-visual-scenes-2021-development

1,351,562 parameters and about 5 GFLOP for each segment trained on: minutes on a GPU, hours on a
CPU. Published on that set: 69.58 % of one-second segments, log loss 0.907.
"""

from ascjax import Config


def get_config() -> Config:
    return Config()  # the defaults are this report's
