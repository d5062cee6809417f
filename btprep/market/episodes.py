"""When a training episode ends, and what each of its steps earned."""

import numpy as np

from btprep.market.broker import Account, Array
from btprep.market.settings import Market


def is_over(market: Market, account: Account) -> Array:
    """Whether this close is the episode's final observation: [B, 1]."""
    return account.ruined | (account.age >= market.episode_bars)


def rewards(after: Account) -> np.ndarray:
    """Each step's log return net of costs, from the accounts after the steps: [B, T, 1] -> [B, T]."""
    return after.last_return[..., 0]
