"""Acoustic scene classification in JAX.

The public names load on first use, so that importing the package does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ascjax import frontends
    from ascjax.config import Config
    from ascjax.errors import UserError
    from ascjax.inference.classifier import load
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
    "crossval",
    "evaluate",
    "frontends",
    "load",
    "recipe",
    "run_study",
    "train",
]

_HOMES = {
    "Config": "config",
    "Study": "recipes",
    "UserError": "errors",
    "Variant": "recipes",
    "crossval": "workflows.crossval",
    "evaluate": "workflows.evaluate",
    "load": "inference.classifier",
    "recipe": "recipes",
    "run_study": "workflows.study",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name == "frontends":
        return importlib.import_module("ascjax.frontends")
    if name in _HOMES:
        return getattr(importlib.import_module(f"ascjax.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'ascjax' has no attribute {name!r}")
