"""Front ends. Each maps `(..., samples)` to `(..., bins, frames)` under jit, vmap and grad."""

from ascjax.frontends.constant_q import cqt
from ascjax.frontends.mel import log_mel

__all__ = ["cqt", "log_mel"]
