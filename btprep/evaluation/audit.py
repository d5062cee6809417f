"""The audit: one backtest through both the simulator and backtrader, compared bar by bar."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from btprep.errors import counted
from btprep.evaluation.record import targets_of
from btprep.evaluation.result import Result
from btprep.market.settings import EXITS, Market
from btprep.market.state import FORCED_ORDERS

TOLERANCE = 1e-9

# backtrader has none of these, so both engines run btprep's own code for them.
OWN_RULES = (
    *("leverage", "lot", "decide_every", "hours", *EXITS, "max_drawdown", "max_profit", "pair", "spread", "funding"),
    *("neutral", "target_volatility", "band", "rebalance", "tradable", "maker_fee", "unit_fee", "allocation"),
    *("universe", "sizing", "max_weight", "max_leverage", "fx", "margin_rate", "cash_rate", "costs"),
)
# With `intrabar`, backtrader's own Stop and Limit orders check the exits, except in these respects.
OWN_RULES_OF_EXITS = "the levels of exits", "exits on the bar of a fill", "which order fills first within a bar"


@dataclass(frozen=True, repr=False, eq=False)
class Audit:
    """One backtest through both the simulator and backtrader, compared bar by bar. Print it for the finding.

    Attributes:
        simulator: the result from btprep's own engine.
        backtrader: the result with a Cerebro filling the orders.
        first_difference: the first bar at which the targets, the trades or the equity differ by more than one part in a
            billion, or None.
        largest_gap: the greatest difference in equity, as a fraction of the equity.
        unchecked: the rules that backtrader cannot express. It fills the orders that they lead to, but cannot judge
            them.
    """

    simulator: Result
    backtrader: Result
    first_difference: pd.Timestamp | None
    largest_gap: float
    unchecked: tuple[str, ...]

    @property
    def agrees(self) -> bool:
        """Whether the two engines differ on no bar."""
        return self.first_difference is None

    def summary(self) -> dict[str, Any]:
        """Gather the finding, without the two results.

        Returns:
            A dict that is ready for JSON.
        """
        return {
            "agrees": self.agrees,
            "first_difference": None if self.first_difference is None else self.first_difference.isoformat(),
            "largest_gap": self.largest_gap,
            "unchecked": list(self.unchecked),
        }

    def __repr__(self) -> str:
        if self.first_difference is None:
            finding = (
                f"The simulator and backtrader agree on all {len(self.simulator.frame):,} bars and "
                f"{counted(len(self.simulator.trades), 'trade')}. The largest relative gap in equity is "
                f"{self.largest_gap:.0e}."
            )
        else:
            ours, theirs = (_state_at(result, self.first_difference) for result in (self.simulator, self.backtrader))
            finding = (
                f"The engines first differ at {self.first_difference.isoformat()}, where the simulator has {ours}, "
                f"and backtrader has {theirs}."
            )
        return f"{finding} Not checked, since backtrader has no such rules: {', '.join(self.unchecked)}."


def compare(simulator: Result, backtrader: Result) -> Audit:
    """Compare the two engines' targets, exposures and equity on every bar."""
    ours, theirs = simulator.frame["equity"].to_numpy(), backtrader.frame["equity"].to_numpy()
    gaps = np.abs(ours - theirs) / np.maximum(np.abs(ours), simulator.market.cash * TOLERANCE)
    apart = ~(gaps <= TOLERANCE)
    for one, other in [(targets_of(simulator), targets_of(backtrader)), (simulator.exposures, backtrader.exposures)]:
        apart |= ~np.isclose(one, other, rtol=TOLERANCE, atol=TOLERANCE).all(axis=1)
    first = simulator.frame.index[apart.argmax()] if apart.any() else None
    return Audit(simulator, backtrader, first, float(gaps.max()), _unchecked(simulator))


def _unchecked(result: Result) -> tuple[str, ...]:
    """List the rules in use that backtrader cannot check."""
    market, defaults = result.market, Market.model_fields
    used = [name for name in OWN_RULES if getattr(market, name) not in (defaults[name].default, 0)]
    if market.intrabar and market.exits:
        used = [*(name for name in used if name not in EXITS), *OWN_RULES_OF_EXITS]
    events = {
        "interest on borrowed cash": market.interest and market.margin_rate is None,
        "splits, dividends and rolls": not result.traded_closes.equals(result.closes) or "roll" in result.costs,
        **{kind: kind in result.trades.get("order", pd.Series()).to_numpy() for kind in FORCED_ORDERS},
    }
    return tuple(dict.fromkeys(["sizing", "ruin", *used, *(name for name, happened in events.items() if happened)]))


def _state_at(result: Result, time: pd.Timestamp) -> str:
    row = result.frame.loc[time]
    return " and ".join(f"{name} {value:.12g}" for name, value in row.filter(regex="^(target|equity)").items())
