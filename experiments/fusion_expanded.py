"""The report's second entry: a fifth block in each branch, and a wider head.

    ascjax --config=fusion_expanded --data=DATA

5,422,730 parameters. Published on TAU Audio-Visual 2021: 68.56 %, log loss 0.990.
"""

from ascjax import Config, recipe


def get_config() -> Config:
    config = recipe("fusion")
    config.model.widths = (32, 64, 128, 256, 512)
    config.model.head = (1024, 512)
    return config
