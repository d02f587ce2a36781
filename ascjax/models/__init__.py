"""The shipped networks, a file each, and the wrapper that runs any network."""

from ascjax.models import fusion, panel, resnext, texture, transformer, yamnet

__all__ = ["fusion", "panel", "resnext", "texture", "transformer", "yamnet"]
