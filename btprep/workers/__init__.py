"""Acting: compiled rollouts with the broker inside, and the threads that run them."""

from btprep.workers.settings import Workers

__all__ = ["Workers"]
