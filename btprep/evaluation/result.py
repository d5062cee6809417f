"""What a backtest found."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """One pass over some bars, net of costs."""

    frame: pd.DataFrame
    """A row for each decision: the `close`, the `target` chosen at it, the `equity` there, and `buy_and_hold`'s."""
    trades: pd.DataFrame
    """A row for each fill: its `size` (negative for a sale), `price`, `fee`, and the `target` that it served."""
    ruined_at: pd.Timestamp | None
    """The bar at whose close the account was ruined, if it was."""

    @property
    def total_return(self) -> float:
        """0.05 is 5%."""
        return _growth(self.frame["equity"])

    @property
    def buy_and_hold_return(self) -> float:
        """The return of buying at the first decision, at the same costs."""
        return _growth(self.frame["buy_and_hold"])

    def summary(self) -> dict[str, Any]:
        """The headline figures, ready for JSON."""
        return {
            "start": self.frame.index[0].isoformat(),
            "end": self.frame.index[-1].isoformat(),
            "bars": len(self.frame),
            "trades": len(self.trades),
            "total_return": self.total_return,
            "buy_and_hold_return": self.buy_and_hold_return,
            "ruined_at": None if self.ruined_at is None else self.ruined_at.isoformat(),
        }

    def plot(self) -> "Figure":
        """Equity beside buy-and-hold, over the position."""
        from matplotlib import dates, pyplot, ticker

        frame = self.frame
        figure, (top, bottom) = pyplot.subplots(2, sharex=True, figsize=(9, 5), height_ratios=[3, 1], layout="tight")
        for column, label, colour in [("equity", "agent", "C0"), ("buy_and_hold", "buy and hold", "grey")]:
            top.plot(frame[column] / frame[column].iloc[0] - 1, label=label, color=colour, linewidth=1.2)
        top.set_ylabel("return, net of costs")
        top.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        top.legend()
        bottom.plot(frame["target"], drawstyle="steps-post", linewidth=0.8)
        bottom.set_ylabel("target")
        bottom.xaxis.set_major_formatter(dates.ConciseDateFormatter(bottom.xaxis.get_major_locator()))
        return figure

    def __repr__(self) -> str:
        return (
            f"Result(bars={len(self.frame)}, trades={len(self.trades)}, total_return={self.total_return:.4f}, "
            f"buy_and_hold_return={self.buy_and_hold_return:.4f})"
        )


def _growth(equity: pd.Series) -> float:
    return float(equity.iloc[-1] / equity.iloc[0] - 1)
