"""Fusion by concatenating the two L2-normalised latents.

    ascjax --config=fusion_concat --data=DATA

1,875,850 parameters. Published on TAU Audio-Visual 2021: 70.85 %, log loss 0.924.
"""

from ascjax import Config, recipe


def get_config() -> Config:
    config = recipe("fusion")
    config.model.fusion = "concat"
    return config
