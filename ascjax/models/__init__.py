"""The shipped networks, a file each, and the wrapper that runs any network."""

from ascjax.models import ensemble, fusion, resnext, texture, transformer, yamnet

__all__ = ["ensemble", "fusion", "resnext", "texture", "transformer", "yamnet"]
