"""Acoustic scene classification in JAX.

The public names load on first use, so that importing the package does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ascjax import augment, frontends, layers
    from ascjax.components import augmentation, network, view
    from ascjax.config import Config
    from ascjax.datasets.in_memory import from_arrays
    from ascjax.errors import UserError
    from ascjax.export.onnx_rules import onnx_rule
    from ascjax.inference.classifier import load
    from ascjax.machine.process import tune_process
    from ascjax.recipes import Study, Variant, recipe
    from ascjax.training.run import train
    from ascjax.workflows.crossval import crossval
    from ascjax.workflows.evaluate import evaluate
    from ascjax.workflows.study import run_study

__version__ = "0.1.0"
__all__ = [
    "Config",
    "Study",
    "UserError",
    "Variant",
    "augment",
    "augmentation",
    "crossval",
    "evaluate",
    "from_arrays",
    "frontends",
    "layers",
    "load",
    "network",
    "onnx_rule",
    "recipe",
    "run_study",
    "train",
    "tune_process",
    "view",
]

_PACKAGES = ("augment", "frontends", "layers")
_HOMES = {
    "Config": "config",
    "Study": "recipes",
    "UserError": "errors",
    "Variant": "recipes",
    "augmentation": "components",
    "crossval": "workflows.crossval",
    "evaluate": "workflows.evaluate",
    "from_arrays": "datasets.in_memory",
    "load": "inference.classifier",
    "network": "components",
    "onnx_rule": "export.onnx_rules",
    "recipe": "recipes",
    "run_study": "workflows.study",
    "train": "training.run",
    "tune_process": "machine.process",
    "view": "components",
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"ascjax.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"ascjax.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'ascjax' has no attribute {name!r}")
