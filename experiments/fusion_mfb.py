"""Fusion by multi-modal factorised bilinear pooling.

    ascjax --config=fusion_mfb --data=DATA

7,649,162 parameters. Published on TAU Audio-Visual 2021: 70.13 %, log loss 0.943.
"""

from ascjax import Config, recipe


def get_config() -> Config:
    config = recipe("fusion")
    config.model.fusion = "mfb"
    return config
