"""The market's rules. Nothing here loads TensorFlow: the same functions run on NumPy and inside a compiled rollout."""

from btprep.market.settings import Market

__all__ = ["Market"]
