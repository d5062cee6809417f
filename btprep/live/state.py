"""What a trader carries from bar to bar."""

from typing import NamedTuple

from btprep.market.state import Account, Array, Nest


class LiveAccount(NamedTuple):
    """The part of a trader's state that another agent can take over."""

    time: Array  # of the last bar, in epoch seconds
    account: Account
    stake: Array  # [B, 1] the starting cash, which a real account replaces with its own
    opened: Array  # [B, 1] bool: a decision has been made
    real: Array  # [B, 1] bool: the user has reported an account
    close: Array  # [B, A] each asset's last
    day: Array  # [B, A] of its last bar


class FeatureState(NamedTuple):
    """What the features remember of the bars so far. Saved states hold these fields in this order."""

    time: Array  # behind the account's, while an agent that has taken over is warming up
    latest: Array  # [I, C] each instrument's last bar, NaN before its first
    filled: Array  # [I, C] the last value of each column that was not blank
    rows: Array  # [V] the bars that each position's features have had
    layers: dict[str, Nest]  # each `Features` layer's state
    windows: dict[str, Array]  # [V, W, channels] the newest features of each input that has an encoder


class LiveState(NamedTuple):
    """All that a trader carries. It is kept packed into one float64 vector."""

    live: LiveAccount
    features: FeatureState
    strategy: dict[str, Nest]
