"""Waveform and spectrogram fusion, as in Fedorishin et al.'s DCASE 2021 Task 1B report.

    ascjax --config=fusion --data=TAU-urban-audio-visual-scenes-2021-development

1,351,562 parameters and about 5 GFLOP for each segment trained on: minutes on a GPU, hours on a
CPU. Published on that set: 69.58 % of one-second segments, log loss 0.907.
"""

from ascjax import Config
from ascjax.config import Audio, Augment, Features, Model, Train


def get_config() -> Config:
    return Config(
        audio=Audio(sample_rate=48_000, segment_seconds=1.0),
        features=Features(n_fft=2048, hop_length=256, n_bins=128, standardize=True),
        model=Model(architecture="fusion", widths=(32, 64, 128, 256), head=(512, 256), dropout=0.3),
        augment=Augment(shift_seconds=0.5, shift_frames=90.0, mixup=0.5, mixup_alpha=0.2),
        train=Train(epochs=50, batch_size=128, optimizer="sgd", learning_rate=None, warmup=0.3),
    )
