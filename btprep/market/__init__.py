"""The market's rules. Nothing here loads TensorFlow: the same functions run on NumPy and inside a compiled rollout."""

from btprep.market.rewards import Outcome
from btprep.market.settings import Column, Market

__all__ = ["Column", "Market", "Outcome"]
