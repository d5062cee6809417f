"""The training loop, what is checked before it starts, and what watches it."""

from btprep.training.trainer import Progress

__all__ = ["Progress"]
