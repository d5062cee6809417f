"""The market's rules. Nothing here loads TensorFlow: the same functions run on NumPy and inside a compiled rollout."""

from btprep.market.parts import Cost, Impact, Sizer
from btprep.market.rewards import Outcome
from btprep.market.settings import Market
from btprep.market.terms import Column

__all__ = ["Column", "Cost", "Impact", "Market", "Outcome", "Sizer"]
