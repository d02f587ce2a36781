"""Fine-tunes the ResNeXt from timm's ImageNet weights, a 100 MB download from Hugging Face.

    ascjax --config=resnext_imagenet --data=DATA

For weights on disk, add --config.train.init_from=model.safetensors. See docs/recipes.md for scores.
"""

from ascjax import Config, recipe


def get_config() -> Config:
    config = recipe("resnext")
    config.train.init_from = "hf:timm/resnext50_32x4d.a1h_in1k"
    config.train.learning_rate = 3e-4
    return config
