"""`Result`, the public outcome of a backtest, and `stitch`, which joins consecutive results."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
import pandas as pd

from btprep.data.instruments import by_symbol
from btprep.errors import DataError, warn
from btprep.evaluation.baselines import Comparison
from btprep.evaluation.breakdown import exposures_over_time, returns_of
from btprep.evaluation.record import EVENTS, TABLES, BacktestRecord, targets_of
from btprep.evaluation.round_trips import trade_statistics
from btprep.evaluation.statistics import Prices, profit, total_return
from btprep.evaluation.verdict import Verdict, fraction_trained_on, judge, unique_sentences
from btprep.evaluation.wording import events, in_words, strict

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from btprep.evaluation.reports.page import Page

MAX_IN_LEGEND = 10  # beyond that, the colours repeat

Found = TypeVar("Found")
Each: TypeAlias = Found | dict[str, Found]  # by symbol, for several instruments that are traded one at a time


@dataclass(frozen=True, repr=False, eq=False)
class Result(BacktestRecord):
    """What a backtest found in one pass over some bars, net of costs. Each table is made when it is first read.

    Attributes:
        frame: a row for each decision: the `close`, the `target` chosen at it, the `equity` there, and the equity of
            `buy_and_hold`.
        trades: a row for each fill: its `size` in real units (negative for a sale), `price`, `fee`, the `target` that
            it served, and its `value` in money. A portfolio's or a pair's also have the `symbol`. Where orders may rest
            or one was forced, each has the type of its `order` and its `quote`, which is the price before slippage.
        round_trips: a row for each time in the market, from opening a position to closing or reversing it. It has the
            `side` (1 or -1), `entry_time`, `exit_time`, the mean `entry_price` and `exit_price`, the `bars` between the
            two times, the net `profit` in money, the `best` and `worst` excursion as fractions of the entry price,
            and what led to the `exit`. A portfolio's also have the `symbol`. The profits, with any interest on cash,
            add up to the result's.
        opens: a column for each asset, of adjusted prices. It is NaN on a bar that the asset lacks.
        closes: the same for closes, which are carried over a bar that the asset lacks, and NaN before it lists.
        traded_closes: the same as they were traded, before any adjustment.
        point_values: the account's money for one point of each price: `multiplier` times `fx`. Empty with neither.
        futures: the symbols of the assets that are futures.
        units: the real units held of each asset at each close.
        exposures: the value held in each asset at each close, as a fraction of equity. Negative is short.
        gains: what each asset earned on each bar before costs, in money.
        costs: what each bar cost in money: `fee`, `slippage`, `spread`, `interest`, `funding`, and any other in use.
        by_asset: `profit` with a row for each asset, which add up to the account's. Interest on cash has its own row.
        risk_free: the return of cash over each bar after the first. It is empty if the market has no `cash_rate`.
        delistings: a row for each asset that left: its `symbol`, `price`, delisting `return` and the `units` sold.
        limited: for each cap or scaling that changed what the strategy asked for, on how many bars it did.
        ruined_at: the bar at whose close the account was ruined, if it was.
        halted_at: the bar at whose close ruin, the margin, `max_drawdown` or `max_profit` ended trading, if one did.
        carried: the bars after which a position was carried outside the trading hours, for want of a bar to leave on.
        unfilled: the bar of each limit order that lapsed unfilled.
        ambiguous: the bar of each stop that was taken to come first, though the bar reached the take-profit too.
        trained_on: the fraction of these bars that the agent was trained or validated on.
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
    _total_return: float | None = field(default=None, init=False)  # if it is known without the tables

    @property
    def profit(self) -> pd.Series:
        """The `gross` profit, what each cost took from it, and the `net` profit, in money."""
        return profit(self)

    @property
    def total_return(self) -> float:
        """The compounded return from the first bar to the last, net of costs. 0.05 is 5%."""
        return total_return(self.frame["equity"]) if self._total_return is None else self._total_return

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
                the bars common to all, and has rows for the `correlation` of each one's returns with the agent's, and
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
            warn(remark)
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
        lines = bottom.plot(targets_of(self), drawstyle="steps-post", linewidth=0.8)
        if 1 < len(lines) <= MAX_IN_LEGEND:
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


def stitch(results: Sequence[Result]) -> Result:
    """Join consecutive backtests into one. Each part starts flat, with the equity that the last one left."""
    for earlier, later in pairwise(results):
        if later.frame.index[0] <= earlier.frame.index[-1]:
            raise DataError(
                f"A backtest that starts at {later.frame.index[0].isoformat()} cannot follow one that runs to "
                f"{earlier.frame.index[-1].isoformat()}. Give them in order, and without overlap."
            )
    parts = list(map(_scaled, results, _scales(results, "equity"), _scales(results, "buy_and_hold")))
    return replace(
        results[0],
        **{name: pd.concat([getattr(part, name) for part in parts]) for name in (*TABLES, "trades", "delistings")},
        by_asset=pd.concat([part.by_asset for part in parts]).groupby(level=0, sort=False).sum(),
        risk_free=pd.concat([part.risk_free for part in parts]),
        limited=dict(sum((Counter(part.limited) for part in parts), Counter())),
        ruined_at=next((part.ruined_at for part in parts if part.ruined_at), None),
        halted_at=next((part.halted_at for part in parts if part.halted_at), None),
        round_trips=pd.concat([part.round_trips for part in parts], ignore_index=True),
        **{name: _joined([getattr(part, name) for part in parts]) for name in EVENTS},
        trained_on=fraction_trained_on(parts),
        look_ahead=unique_sentences(parts, "look_ahead"),
        caveats=unique_sentences(parts, "caveats"),
    )


def _joined(events: Sequence[pd.DatetimeIndex]) -> pd.DatetimeIndex:
    """Concatenate times. Empty parts are left out, since they may lack the others' zone."""
    first, *others = [times for times in events if len(times)] or events[:1]
    return first.append(others)


def _scales(results: Sequence[Result], column: str) -> np.ndarray:
    """Return the factors that make each curve start where the last one ended. They are 0 after a total loss."""
    first, last = np.array([result.frame[column].iloc[[0, -1]] for result in results]).T
    return np.cumprod(np.r_[1, np.maximum(last[:-1], 0) / first[1:]])


def _scaled(result: Result, scale: float, market_scale: float) -> Result:
    """Multiply a result's money and units by `scale`, and buy-and-hold's equity by `market_scale`."""
    frame, trades, trips = result.frame, result.trades, result.round_trips
    return replace(
        result,
        frame=frame.assign(equity=scale * frame["equity"], buy_and_hold=market_scale * frame["buy_and_hold"]),
        trades=trades.assign(**{name: scale * trades[name] for name in ("size", "fee", "value") if name in trades}),
        **{name: scale * getattr(result, name) for name in ("costs", "gains", "units", "by_asset")},
        round_trips=trips.assign(profit=scale * trips["profit"]) if len(trips) else trips,
        opens=result.opens.iloc[1:].reindex(frame.index),  # no position could be held over its first bar
    )


def overview(results: Mapping[str, Result], comparisons: Mapping[str, Comparison]) -> pd.DataFrame:
    """Return a table of text with a row for each symbol."""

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
    """List what a reader should know beside the figures: the events that overrode the agent, and any advice."""
    return [*events(results), *[x.advice for x in results.values() if x.advice][:1]]


def summary_of(result: BacktestRecord, comparison: Comparison, trials: int | None = None) -> dict[str, Any]:
    """Gather a backtest's headline figures, its tables, its verdict and all that a reader should know beside them."""
    frame, verdict = result.frame, judge([result], trials=trials).summary()
    summary = {
        "start": frame.index[0].isoformat(),
        "end": frame.index[-1].isoformat(),
        "bars": len(frame),
        "trades": len(result.trades),
        "total_return": total_return(frame["equity"]),
        "buy_and_hold_return": total_return(frame["buy_and_hold"]),
        "ruined_at": None if result.ruined_at is None else result.ruined_at.isoformat(),
        "halted_at": None if result.halted_at is None else result.halted_at.isoformat(),
        **{name: len(getattr(result, name)) for name in EVENTS},
        **{name: verdict[name] for name in ("costs", "default_costs")},
        "profit": profit(result).to_dict(),
        "by_asset": result.by_asset.to_dict("index"),
        "exposure": exposures_over_time(result).agg(["mean", "min", "max"]).to_dict(),
        "limited": dict(result.limited),
        "delistings": [{"time": time.isoformat(), **row} for time, row in result.delistings.iterrows()],
        "statistics": comparison.statistics().to_dict(),
        "round_trips": trade_statistics(result.round_trips).to_dict(),
        "verdict": verdict,
        "events": list(events({"": result})),
        "remarks": comparison.remarks,
    }
    return strict(summary)
