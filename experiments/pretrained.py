"""The most accurate recipe that a laptop can train: `compact`'s heads, and two more on YAMNet.

    ascjax --config=pretrained --data=DATA

YAMNet's weights are a 4 MB download from Google. With a GPU, --config.train.fine_tune=true trains
them too. See docs/recipes.md for scores.
"""

from ascjax import Config, recipe


def get_config() -> Config:
    config = recipe("compact")
    config.model.architecture = "yamnet_panel"
    config.train.init_from = "yamnet"
    config.train.slow = ("trunk",)
    config.train.slow_factor = 0.005
    config.train.save_dtype = "float32"
    return config
