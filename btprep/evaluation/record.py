"""The tables of a backtest, from which its statistics and its verdict are worked out."""

from dataclasses import dataclass, field

import pandas as pd

from btprep.market import Market


@dataclass(frozen=True, repr=False, eq=False)
class BacktestRecord:
    """The fields of a `Result`."""

    frame: pd.DataFrame
    """A row for each decision: the `close`, the `target` chosen at it, the `equity` there, and `buy_and_hold`'s."""
    trades: pd.DataFrame
    """A row for each fill: its `size` (negative for a sale), `price`, `fee`, and the `target` that it served.

    A portfolio's or a pair's also have the `symbol`. Where orders may rest, each has the type of its `order` and its
    `quote`, which is the price before slippage.
    """
    ruined_at: pd.Timestamp | None
    """The bar at whose close the account was ruined, if it was."""
    halted_at: pd.Timestamp | None = None
    """The bar at whose close ruin, `max_drawdown` or `max_profit` ended trading, if one did."""
    opens: pd.DataFrame = field(default_factory=pd.DataFrame)
    """A column for each asset, NaN on a bar that it lacks."""
    closes: pd.DataFrame = field(default_factory=pd.DataFrame)
    """A column for each asset, carried over a bar that it lacks, and NaN before it lists."""
    exposures: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The value held in each asset at each close, as a share of equity. Negative is short."""
    costs: pd.DataFrame = field(default_factory=pd.DataFrame)
    """What each bar cost in money: `fee`, `slippage`, `spread`, `interest` and `funding`."""
    carried: pd.DatetimeIndex = field(default_factory=lambda: pd.DatetimeIndex([]))
    """The bars after which a position was carried outside the trading hours, for want of a bar to leave on."""
    trained_on: float = 0.0
    """The share of these bars that the agent was trained or validated on."""
    market: Market = field(default_factory=Market)
    round_trips: pd.DataFrame = field(default_factory=pd.DataFrame)
    """A row for each time in the market, from opening a position to closing or reversing it.

    It has the `side` (1 or -1), `entry_time`, `exit_time`, the mean `entry_price` and `exit_price`, the `bars` between
    the two times, the net `profit` in money, the `best` and `worst` excursion as shares of the entry price, and
    what led to the `exit`. A portfolio's also have the `symbol`. The profits add up to the result's.
    """
    unfilled: pd.DatetimeIndex = field(default_factory=lambda: pd.DatetimeIndex([]))
    """The bar of each limit order that lapsed unfilled."""
    ambiguous: pd.DatetimeIndex = field(default_factory=lambda: pd.DatetimeIndex([]))
    """The bar of each stop that was taken to come first, though the bar reached the take-profit too."""
    name: str = ""
    """What a lone instrument is called, if its bars have a name in `attrs["name"]`, as those read from a file do."""
