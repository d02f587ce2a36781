"""Flax layers for audio networks, on ascjax's fast kernels. They work in any Flax program."""

from ascjax.layers.basic import BatchNorm, Conv, Dense
from ascjax.layers.bilinear import FactorizedBilinear
from ascjax.layers.filterbanks import Gabor, GaborBlock, Sinc, SincBlock
from ascjax.layers.pooled import PooledBlock

__all__ = [
    "BatchNorm",
    "Conv",
    "Dense",
    "FactorizedBilinear",
    "Gabor",
    "GaborBlock",
    "PooledBlock",
    "Sinc",
    "SincBlock",
]
