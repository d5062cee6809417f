"""What a backtest found: made from an engine's ledger, and joined to the backtests before and after it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from btprep.data.instruments import by_symbol, is_lone
from btprep.data.spacing import epoch_seconds
from btprep.errors import BtprepWarning, DataError
from btprep.evaluation.baselines import Comparison
from btprep.evaluation.benchmark import Prices
from btprep.evaluation.breakdown import returns_of, units_bought_and_held
from btprep.evaluation.record import DOUBTS, EVENTS, BacktestRecord
from btprep.evaluation.round_trips import History, round_trips, trade_statistics
from btprep.evaluation.statistics import profit, total_return
from btprep.evaluation.summary import summary_of
from btprep.evaluation.verdict import Verdict, all_of, judge, share_trained_on
from btprep.evaluation.wording import events, in_words
from btprep.market import Market, hours
from btprep.market.accounts import names_positions
from btprep.market.broker import costs, fee_for, floored, is_ruined, worth
from btprep.market.exits import levels, passes, slipped
from btprep.market.panels import Panel
from btprep.market.state import (
    LIMIT,
    Account,
    Bar,
    Fills,
    Ledger,
    end_to_end,
    no_fills,
    open_accounts,
    order_types,
    rows_of,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from btprep.evaluation.reports.page import Page

MOST_IN_LEGEND = 10  # beyond that, the colours repeat

TABLES = "frame", "trades", "opens", "closes", "exposures", "costs"


@dataclass(frozen=True, repr=False, eq=False)
class Result(BacktestRecord):
    """What a backtest found in one pass over some bars, net of costs.

    Attributes:
        frame: a row for each decision: the `close`, the `target` chosen at it, the `equity` there, and the equity of
            `buy_and_hold`.
        trades: a row for each fill: its `size` in units (negative for a sale), `price`, `fee`, and the `target` that it
            served. A portfolio's or a pair's also have the `symbol`. Where orders may rest, each has the type of its
            `order` and its `quote`, which is the price before slippage.
        round_trips: a row for each time in the market, from opening a position to closing or reversing it. It has the
            `side` (1 or -1), `entry_time`, `exit_time`, the mean `entry_price` and `exit_price`, the `bars` between the
            two times, the net `profit` in money, the `best` and `worst` excursion as shares of the entry price, and
            what led to the `exit`. A portfolio's also have the `symbol`. The profits add up to the result's.
        opens: a column for each asset, NaN on a bar that it lacks.
        closes: a column for each asset, carried over a bar that it lacks, and NaN before it lists.
        exposures: the value held in each asset at each close, as a share of equity. Negative is short.
        costs: what each bar cost in money: `fee`, `slippage`, `spread`, `interest` and `funding`.
        ruined_at: the bar at whose close the account was ruined, if it was.
        halted_at: the bar at whose close ruin, `max_drawdown` or `max_profit` ended trading, if one did.
        carried: the bars after which a position was carried outside the trading hours, for want of a bar to leave on.
        unfilled: the bar of each limit order that lapsed unfilled.
        ambiguous: the bar of each stop that was taken to come first, though the bar reached the take-profit too.
        trained_on: the share of these bars that the agent was trained or validated on.
        market: the rules and costs that it was traded under.
        name: what a lone instrument is called, if its bars have `attrs["name"]`, as those read from a file do.
        trials: how many strategies it was one of, which its verdict allows for. Several columns of targets count as
            that many.
        look_ahead: a sentence for each column, set of targets or setting that seems to use the future.
        caveats: a sentence for anything else in the bars that may make it misleading.
        advice: what to do about a policy that is still undecided, and so trades far less here than in training.
        fits: from `Agent.walk_forward`, a row for each fit, with its bars, held-out figures and time. Otherwise None.

    Example:
        result = agent.backtest(test, history=train)
        print(result.total_return, result.verdict(), result.round_trips.tail(), sep="\\n")
    """

    advice: str | None = None
    fits: pd.DataFrame | None = None

    @property
    def profit(self) -> pd.Series:
        """In money: the `gross` profit, what each cost took from it, and the `net`."""
        return profit(self)

    @property
    def total_return(self) -> float:
        """The compounded return from the first bar to the last, net of costs. 0.05 is 5%."""
        return total_return(self.frame["equity"])

    @property
    def returns(self) -> pd.Series:
        """The simple return of each bar after the first, net of costs, as QuantStats and empyrical take it."""
        return pd.Series(returns_of(self.frame["equity"].to_numpy()), self.frame.index[1:], name="returns")

    @property
    def buy_and_hold_return(self) -> float:
        """The return of buying at the first decision, at the same costs."""
        return total_return(self.frame["buy_and_hold"])

    def statistics(
        self, baselines: Mapping[str, "Result"] | None = None, *, benchmark: Prices | None = None
    ) -> pd.DataFrame:
        """Tabulate return, risk and activity, net of costs, beside those of some baselines.

        Args:
            baselines: other strategies' results on the same bars, by name. Each adds a column. The table then covers
                the bars that all share, and has rows for the `correlation` of each one's returns with the agent's, and
                for the agent's `lead` over it, whose paired 95% interval is `lead_low` to `lead_high`.
            benchmark: a Series of prices, a DataFrame of bars or a `Result`. It adds the rows `alpha`, `beta`,
                `tracking_error` and `information_ratio`.

        Returns:
            A row for each figure, with returns as fractions and ratios by the year. The columns are `agent`, `flat`,
            `buy_and_hold`, and `random_timing` with the agent's own turnover and exposure.

        Example:
            trend = bp.Agent(bp.Rule("sign(ema(close, 12) - ema(close, 48))"))
            print(result.statistics({"trend": trend.backtest(test, history=train)}))
        """
        comparison = Comparison(self, baselines, benchmark)
        for remark in comparison.remarks:
            warnings.warn(remark, BtprepWarning, stacklevel=2)
        return comparison.statistics()

    def trade_statistics(self) -> pd.DataFrame:
        """Sum up the `round_trips`. One that is still open counts at the last close.

        Returns:
            The rows `count`, `win_rate`, `profit_factor`, `mean_win`, `mean_loss`, `expectancy`, `profit` and
            `mean_bars`, for `all`, `long` and `short`. Amounts are in money, net of costs.
        """
        return trade_statistics(self.round_trips)

    def report(
        self,
        baselines: Mapping[str, "Result"] | None = None,
        *,
        benchmark: Prices | None = None,
        trials: int | None = None,
    ) -> "Page":
        """Make one HTML page of the verdict, the statistics and the charts.

        Args:
            baselines: other strategies' results on the same bars, by name, to set beside this one.
            benchmark: prices or a `Result` to measure alpha, beta and tracking against.
            trials: as for `verdict`.

        Returns:
            The page, which shows in a notebook, and has `save(path)` and `html`.
        """
        from btprep.evaluation.reports.sections import result_page  # Matplotlib loads only when asked for

        return result_page(self, Comparison(self, baselines, benchmark), remarks(by_symbol(self)), trials)

    def verdict(self, *, confidence: float = 0.95, trials: int | None = None) -> Verdict:
        """Say whether the result can be told from luck.

        Args:
            confidence: where there is no edge, one is claimed at most `1 - confidence` of the time.
            trials: if this agent was picked as the best of several on these bars, how many those were. The default
                is the result's own `trials`.

        Returns:
            A `Verdict`, which prints as a sentence, followed by its costs and any caveats.
        """
        return judge([self], confidence=confidence, trials=trials)

    def summary(self, *, benchmark: Prices | None = None, trials: int | None = None) -> dict[str, Any]:
        """Gather the headline figures, the costs, the statistics and the verdict.

        Args:
            benchmark: prices or a `Result`, which add alpha, beta and tracking to the statistics.
            trials: as for `verdict`.

        Returns:
            A dict that is ready for JSON, with the keys of `btprep backtest --json`.
        """
        return summary_of(self, Comparison(self, benchmark=benchmark), trials) | {"advice": self.advice}

    def plot(self) -> "Figure":
        """Draw the return beside buy-and-hold's, over the target of each position.

        Returns:
            The Matplotlib figure.
        """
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
        ) + "".join(f"\n{text}" for text in (*self.look_ahead, self.advice) if text)


def result_of(market: Market, panel: Panel, ledger: Ledger) -> Result:
    """The result of a ledger that covers the last rows of the panel."""
    rows = np.s_[len(panel) - len(ledger.after.equity) :]
    times, bars, symbols = panel.times[rows], panel.at(rows), list(panel.instruments)
    opening = open_accounts(market, 1, len(symbols))
    start = Ledger(opening, no_fills(market, opening.size))
    whole = end_to_end([start, start, ledger])
    # Now as they stood at each close, after that bar's fills, and at the close before.
    (account, fills), before = rows_of(whole, np.s_[1:-1]), rows_of(whole.after, np.s_[:-2])
    paid = costs(np, market, before, fills, bars)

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
        trades=_trades(market, times, symbols, account, fills, bars),
        ruined_at=times[ruined[0]] if len(ruined) else None,
        halted_at=times[halted[0]] if len(halted) else None,
        opens=by_asset(np.where(bars.present, bars.open, np.nan)),
        closes=by_asset(closes),
        exposures=by_asset(worth(market, account.size, bars.close) / floored(np, market, account.equity)),
        costs=pd.DataFrame({name: x.sum(axis=1) for name, x in paid._asdict().items()}, times),
        carried=_carried(market, times, account.size),
        market=market,
        name=str(panel.instruments[symbols[0]].attrs.get("name", "")) if is_lone(symbols) else "",
        round_trips=round_trips(market, History(times, symbols, bars, before, account, fills, paid)),
        unfilled=times[_unfilled(account, fills, bars).nonzero()[0]],
        ambiguous=times[_ambiguous(market, account, fills, bars).nonzero()[0]],
    )


def _named(name: str, values: np.ndarray, symbols: list[str] | None) -> dict[str, np.ndarray]:
    return dict(zip([f"{name}_{symbol}" for symbol in symbols] if symbols else [name], values.T, strict=False))


def _trades(
    market: Market, times: pd.DatetimeIndex, symbols: list[str], account: Account, fills: Fills, bars: Bar
) -> pd.DataFrame:
    kinds = order_types(market)
    size, price, quote = (np.stack(each, axis=1) for each in zip(*(fills[kind] for kind in kinds), strict=True))
    fee = np.stack([fee_for(market, kind, fills[kind], bars) for kind in kinds], axis=1)
    where = rows, kind, assets = np.nonzero(size)
    columns = {"size": size[where], "price": price[where], "fee": fee[where], "target": account.target[rows, assets]}
    columns |= {"symbol": np.array(symbols)[assets]} if market.one_account else {}
    columns |= {"order": np.array(kinds)[kind], "quote": quote[where]} if len(kinds) > 1 else {}
    return pd.DataFrame(columns, times[rows])


def _unfilled(account: Account, fills: Fills, bars: Bar) -> np.ndarray:
    return bars.present & (account.working[LIMIT] > 0) & (fills["limit"].size == 0) if "limit" in fills else np.zeros(0)


def _ambiguous(market: Market, account: Account, fills: Fills, bars: Bar) -> np.ndarray:
    """Where a stop filled after the open, on a bar that passed the take-profit too."""
    if "take_profit" not in fills:
        return np.zeros(0)
    stops = [fills[name] for name in market.exits if name != "take_profit"]
    side = -np.sign(sum((np.where(x.quote == bars.open, 0, x.size) for x in stops), np.zeros_like(account.size)))
    level = levels(np, market, account._replace(size=side))["take_profit"]
    return passes(side, np.where(side > 0, bars.high, bars.low), level)


def _buy_and_hold(market: Market, bars: Bar) -> np.ndarray:
    """The equity of buying and holding, at the same costs."""
    size = units_bought_and_held(market.cash / market.multiplier, bars.close, bars.present)
    bought = np.diff(size, axis=0, prepend=0)
    fill = slipped(np, bought, bars.open, bars)
    paid = costs(np, market, open_accounts(market, 1)._replace(size=size - bought), {"market": fill}, bars)
    spent = np.cumsum(worth(market, bought, fill.price) + paid.fee + paid.spread + paid.funding, axis=0)
    return market.cash + (worth(market, size, bars.close) - spent).sum(axis=1)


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
        round_trips=pd.concat([part.round_trips for part in parts], ignore_index=True),
        **{name: _joined([getattr(part, name) for part in parts]) for name in EVENTS},
        trained_on=share_trained_on(parts),
        **{name: all_of(parts, name) for name in DOUBTS},
    )


def _joined(events: Sequence[pd.DatetimeIndex]) -> pd.DatetimeIndex:
    first, *others = [times for times in events if len(times)] or events[:1]
    return first.append(others)


def _scales(results: Sequence[Result], column: str) -> np.ndarray:
    """What makes each curve start where the last one ended. After a total loss there is nothing to go on with."""
    first, last = np.array([result.frame[column].iloc[[0, -1]] for result in results]).T
    return np.cumprod(np.r_[1, np.maximum(last[:-1], 0) / first[1:]])


def _scaled(result: Result, scale: float, market_scale: float) -> Result:
    frame, trades, trips = result.frame, result.trades, result.round_trips
    return replace(
        result,
        frame=frame.assign(equity=scale * frame["equity"], buy_and_hold=market_scale * frame["buy_and_hold"]),
        trades=trades.assign(size=scale * trades["size"], fee=scale * trades["fee"]),
        costs=scale * result.costs,
        round_trips=trips.assign(profit=scale * trips["profit"]) if len(trips) else trips,
        opens=result.opens.iloc[1:].reindex(frame.index),  # no position could be held over its first bar
    )


def overview(results: Mapping[str, Result], comparisons: Mapping[str, Comparison]) -> pd.DataFrame:
    """A row of text for each symbol."""

    def row(result: Result, comparison: Comparison) -> dict[str, str]:
        table = in_words(comparison.statistics())
        leads = {f"lead over {name}": "{} ({} to {})".format(*table[name].iloc[-3:]) for name in comparison.baselines}
        return {
            **table.loc["return"].drop("flat"),
            "Sharpe": table.loc["Sharpe ratio", "agent"],
            "drawdown": table.loc["largest drawdown", "agent"],
            "trades": f"{len(result.trades):,}",
            "on its own": result.verdict().headline.lower(),
            **leads,
        }

    return pd.DataFrame(map(row, results.values(), comparisons.values()), list(results))


def remarks(results: Mapping[str, Result]) -> list[str]:
    """What a reader should know beside the figures: what took trading out of the agent's hands, and any advice."""
    return [*events(results), *[x.advice for x in results.values() if x.advice][:1]]
