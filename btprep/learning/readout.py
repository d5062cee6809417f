"""What a policy saw and thought at each decision."""

from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True, repr=False, eq=False)
class Readout:
    """Every table has a row for each decision of the same backtest. A portfolio's columns are grouped by symbol."""

    features: dict[str, pd.DataFrame]
    """Each market stream's channels, before any preprocessor."""
    encodings: dict[str, pd.DataFrame]
    """Each market stream's output."""
    probabilities: pd.DataFrame
    """A column for each position, which for DQN holds its Q value. NaN where the policy had no choice.

    For a continuous position, the `mean` and `std` of the target before clipping.
    """
    values: pd.Series
    """The value function, in units of the typical reward in training."""
