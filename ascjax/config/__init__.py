"""Every setting of a run, checked against the components that the run uses."""

from ascjax.config.config import Config
from ascjax.config.sections import Augment, Features, Model, RangeTest, Train
from ascjax.settings import Audio

__all__ = ["Audio", "Augment", "Config", "Features", "Model", "RangeTest", "Train"]
