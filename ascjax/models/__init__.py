"""The shipped networks, a file each, and the wrapper that runs any network."""

from ascjax.models import fusion, resnext, texture

__all__ = ["fusion", "resnext", "texture"]
