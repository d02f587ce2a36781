"""Pre-trains the ResNeXt on AudioSet: multi-label, with class-balanced sampling.

    ascjax --config=resnext_audioset --data=AUDIOSET --workdir=runs/audioset

AUDIOSET holds class_labels_indices.csv, the *_segments.csv lists and the clips that you have.
The report gives no schedule, and this one has not been run on AudioSet.
"""

from ascjax import Config, recipe


def get_config() -> Config:
    config = recipe("resnext")
    config.train.multi_label = True
    config.train.balanced = True
    config.train.epochs = 10
    return config
