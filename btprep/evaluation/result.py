"""What a backtest found: made from an engine's ledger, and joined to the backtests before and after it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd

from btprep.data.instruments import is_lone
from btprep.data.spacing import epoch_seconds
from btprep.errors import DataError
from btprep.evaluation.breakdown import units_bought_and_held
from btprep.evaluation.record import BacktestRecord
from btprep.evaluation.statistics import statistics
from btprep.evaluation.verdict import Verdict, judge, share_trained_on
from btprep.evaluation.wording import events, in_words, strict
from btprep.market import Market, hours
from btprep.market.accounts import names_positions
from btprep.market.broker import Account, Bar, Costs, Fill, Ledger, costs, fill_at, floored, is_ruined, open_accounts
from btprep.market.panels import Panel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_IN_LEGEND = 10  # beyond that, the colours repeat

Rows = TypeVar("Rows", Account, Fill)

TABLES = "frame", "trades", "opens", "closes", "exposures", "costs"


@dataclass(frozen=True, repr=False, eq=False)
class Result(BacktestRecord):
    """A backtest: one pass over some bars, net of costs. `frame` has a row for each bar, and `trades` for each fill."""

    advice: str | None = None
    """What to do about a policy that is still undecided, and so trades far less here than it did in training."""

    @property
    def profit(self) -> pd.Series:
        """In money: the `gross` profit, what each cost took from it, and the `net`."""
        net, paid = self.frame["equity"].iloc[-1] - self.frame["equity"].iloc[0], self.costs.sum()
        return pd.Series({"gross": net + paid.sum(), **(0 - paid), "net": net}, name="profit")

    @property
    def total_return(self) -> float:
        """0.05 is 5%."""
        return _growth(self.frame["equity"])

    @property
    def buy_and_hold_return(self) -> float:
        """The return of buying at the first decision, at the same costs."""
        return _growth(self.frame["buy_and_hold"])

    def statistics(self) -> pd.DataFrame:
        """Return, risk and activity, net of costs: a column each for the agent, and for three baselines.

        Those are `flat`, `buy_and_hold`, and `random_timing` with the agent's own turnover and exposure.
        """
        return statistics(self)

    def verdict(self, *, confidence: float = 0.95, trials: int = 1) -> Verdict:
        """Whether it can be told from luck. With no edge, one is claimed at most `1 - confidence` of the time.

        If this agent was picked as the best of several on these bars, give their number as `trials`.
        """
        return judge([self], confidence=confidence, trials=trials)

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
            "halted_at": None if self.halted_at is None else self.halted_at.isoformat(),
            "carried": len(self.carried),
            "profit": strict(self.profit.to_dict()),
            "statistics": strict(self.statistics().to_dict()),
            "verdict": self.verdict().summary(),
            "advice": self.advice,
        }

    def plot(self) -> "Figure":
        """Equity beside buy-and-hold, over the target of each position."""
        from matplotlib import dates, pyplot, ticker

        frame = self.frame
        figure, (top, bottom) = pyplot.subplots(2, sharex=True, figsize=(9, 5), height_ratios=[3, 1], layout="tight")
        for column, label, colour in [("equity", "agent", "C0"), ("buy_and_hold", "buy and hold", "grey")]:
            top.plot(frame[column] / frame[column].iloc[0] - 1, label=label, color=colour, linewidth=1.2)
        top.set_ylabel("return, net of costs")
        top.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        top.legend()
        lines = bottom.plot(frame.filter(regex="^target"), drawstyle="steps-post", linewidth=0.8)
        if 1 < len(lines) <= MOST_IN_LEGEND:
            names = [symbol.replace("$", r"\$") for symbol in self.closes]  # or Matplotlib reads them as maths
            bottom.legend(lines, names, loc="upper center", bbox_to_anchor=(0.5, -0.35), ncols=5, frameon=False)
        bottom.set_ylabel("target")
        bottom.xaxis.set_major_formatter(dates.ConciseDateFormatter(bottom.xaxis.get_major_locator()))
        return figure

    def __repr__(self) -> str:
        return (
            f"Result(bars={len(self.frame)}, trades={len(self.trades)}, total_return={self.total_return:.4f}, "
            f"buy_and_hold_return={self.buy_and_hold_return:.4f})"
        ) + (f"\n{self.advice}" if self.advice else "")


def _growth(equity: pd.Series) -> float:
    return float(equity.iloc[-1] / equity.iloc[0] - 1)


def result_of(market: Market, panel: Panel, ledger: Ledger) -> Result:
    """The result of a ledger that covers the last rows of the panel."""
    rows = np.s_[len(panel) - len(ledger.after.equity) :]
    times, bars, symbols = panel.times[rows], panel.at(rows), list(panel.instruments)
    opening = open_accounts(market, 1, len(symbols))
    account = _delayed(ledger.after, opening)  # now as it stood at each close, after that bar's fill
    fill = _delayed(ledger.fill, Fill(opening.size, opening.size))
    paid = costs(np, _delayed(account, opening), fill, bars)

    def by_asset(values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, times, ["price"] if is_lone(symbols) else symbols)

    closes = np.where(np.logical_or.accumulate(panel.bars.present)[rows], bars.close, np.nan)
    frame = {
        **_named("target", ledger.after.target, symbols if names_positions(market) else None),
        "equity": account.equity[:, 0],
        **_named("close", closes, symbols if market.one_account else None),
        "buy_and_hold": _buy_and_hold(market, bars),
    }
    halted = np.flatnonzero(account.halted)[:1]
    ruined = halted[is_ruined(market, account.equity[halted, 0])]
    return Result(
        frame=pd.DataFrame(frame, times),
        trades=_trades(times, symbols, account, fill, paid, several=market.one_account),
        ruined_at=times[ruined[0]] if len(ruined) else None,
        halted_at=times[halted[0]] if len(halted) else None,
        opens=by_asset(np.where(bars.present, bars.open, np.nan)),
        closes=by_asset(closes),
        exposures=by_asset(account.size * bars.close / floored(np, market, account.equity)),
        costs=pd.DataFrame({name: x.sum(axis=1) for name, x in paid._asdict().items()}, times),
        carried=_carried(market, times, account.size),
        market=market,
    )


def _delayed(rows: Rows, first: Rows) -> Rows:
    return type(rows)(*(np.concatenate([start, x[:-1]]) for start, x in zip(first, rows, strict=True)))


def _named(name: str, values: np.ndarray, symbols: list[str] | None) -> dict[str, np.ndarray]:
    return dict(zip([f"{name}_{symbol}" for symbol in symbols] if symbols else [name], values.T, strict=False))


def _trades(
    times: pd.DatetimeIndex, symbols: list[str], account: Account, fill: Fill, paid: Costs, *, several: bool
) -> pd.DataFrame:
    where = rows, assets = np.nonzero(fill.size)
    columns = {"size": fill.size, "price": fill.price, "fee": paid.fee, "target": account.target}
    trades = pd.DataFrame({name: values[where] for name, values in columns.items()}, times[rows])
    return trades.assign(symbol=np.array(symbols)[assets]) if several else trades


def _buy_and_hold(market: Market, bars: Bar) -> np.ndarray:
    """The equity of buying and holding, at the same costs."""
    size = units_bought_and_held(market.cash, bars.close, bars.present)
    bought = np.diff(size, axis=0, prepend=0)
    fill = fill_at(np, bought, bars)
    paid = costs(np, open_accounts(market, 1)._replace(size=size - bought), fill, bars)
    spent = np.cumsum(bought * fill.price + paid.fee + paid.spread + paid.funding, axis=0)
    return market.cash + (size * bars.close - spent).sum(axis=1)


def _carried(market: Market, times: pd.DatetimeIndex, size: np.ndarray) -> pd.DatetimeIndex:
    """The bars that closed with a position, though the next was after the hours had ended."""
    if not market.hours:
        return times[:0]
    seconds = epoch_seconds(times)
    return times[:-1][(size[:-1] != 0).any(axis=1) & (seconds[1:] >= hours.ends(market.hours, seconds)[:-1])]


def stitch(results: Sequence[Result]) -> Result:
    """Consecutive backtests as one, each begun flat with the equity that the last one left."""
    for earlier, later in pairwise(results):
        if later.frame.index[0] <= earlier.frame.index[-1]:
            raise DataError(
                f"A backtest that starts at {later.frame.index[0].isoformat()} cannot follow one that runs to "
                f"{earlier.frame.index[-1].isoformat()}. Give them in order, and without overlap."
            )
    parts = list(map(_scaled, results, _scales(results, "equity"), _scales(results, "buy_and_hold")))
    return replace(
        results[0],
        **{name: pd.concat([getattr(part, name) for part in parts]) for name in TABLES},
        ruined_at=next((part.ruined_at for part in parts if part.ruined_at), None),
        halted_at=next((part.halted_at for part in parts if part.halted_at), None),
        carried=parts[0].carried.append([part.carried for part in parts[1:]]),
        trained_on=share_trained_on(parts),
    )


def _scales(results: Sequence[Result], column: str) -> np.ndarray:
    """What makes each curve start where the last one ended. After a total loss there is nothing to go on with."""
    first, last = np.array([result.frame[column].iloc[[0, -1]] for result in results]).T
    return np.cumprod(np.r_[1, np.maximum(last[:-1], 0) / first[1:]])


def _scaled(result: Result, scale: float, market_scale: float) -> Result:
    frame, trades = result.frame, result.trades
    return replace(
        result,
        frame=frame.assign(equity=scale * frame["equity"], buy_and_hold=market_scale * frame["buy_and_hold"]),
        trades=trades.assign(size=scale * trades["size"], fee=scale * trades["fee"]),
        costs=scale * result.costs,
        opens=result.opens.iloc[1:].reindex(frame.index),  # no position could be held over its first bar
    )


def overview(results: Mapping[str, Result]) -> pd.DataFrame:
    """A row of text for each symbol."""

    def row(result: Result) -> dict[str, str]:
        table = in_words(result.statistics())
        return {
            **table.loc["return"].drop("flat"),
            "Sharpe": table.loc["Sharpe ratio", "agent"],
            "drawdown": table.loc["largest drawdown", "agent"],
            "trades": f"{len(result.trades):,}",
            "on its own": result.verdict().headline.lower(),
        }

    return pd.DataFrame(map(row, results.values()), list(results))


def remarks(results: Mapping[str, Result]) -> list[str]:
    """What a reader should know beside the figures: what took trading out of the agent's hands, and any advice."""
    return [*events(results), *[x.advice for x in results.values() if x.advice][:1]]
