"""A backtest's tables, made from the ledger that an engine kept."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import cached_property
from itertools import compress

import numpy as np
import optree
import pandas as pd

from btprep.data.calendar import epoch_seconds
from btprep.data.instruments import is_lone, of_symbol
from btprep.errors import ConfigError, DataError, suggest
from btprep.evaluation.breakdown import units_bought_and_held
from btprep.evaluation.record import deferred
from btprep.evaluation.result import Result
from btprep.evaluation.round_trips import History, round_trips
from btprep.market import Market, hours
from btprep.market.broker import gross_profit, is_ruined, restated, restated_cash, restated_units, roll_profit
from btprep.market.costs import CashInterest, amounts, charge, risk_free_return, sum_by_name
from btprep.market.exits import levels, passes, slipped
from btprep.market.orders import is_choosing, weigh
from btprep.market.panels import Panel
from btprep.market.sizing import AccountVolatility, MaxLeverage, MaxWeight, ScaledToFit, limited
from btprep.market.state import (
    FORCED_ORDERS,
    LIMIT,
    ORDER_TYPES,
    Bar,
    Fill,
    Ledger,
    Nest,
    first_leg,
    floored,
    open_accounts,
    rests_orders,
    rows_of,
    total,
)
from btprep.simulation.positions import Run

ENGINES = "simulator", "backtrader"  # what may keep a ledger
USUAL_COSTS = "fee", "slippage", "spread", "interest", "funding"  # every result has a column for each
CASH = "(cash)"  # the row of `by_asset` for what belongs to no asset


def require_engine(name: str) -> None:
    if name not in ENGINES:
        raise ConfigError(f"There is no engine {name!r}. {suggest(name, ENGINES)}")


def result_of(market: Market, panel: Panel, ledger: Ledger) -> Result:
    """Make the result of a ledger that covers the last rows of the panel."""
    return _result(market, panel, len(ledger.after.equity), lambda: ledger, ledger.after.equity)


def result_of_run(market: Market, panel: Panel, run: Run) -> Result:
    """Make the result of a run over the last rows of the panel, which may have skipped some."""
    return _result(market, panel, len(run.bars.close), run.whole, run.ledger.after.equity)


def _result(market: Market, panel: Panel, count: int, ledger: Callable[[], Ledger], equities: np.ndarray) -> Result:
    """Make a result whose tables call `ledger` when they are first read. `equities` give its return without them."""
    final_equity = equities[-2, 0] if count > 1 else market.cash  # no bar follows the last decision
    tables, symbols = Tables(market, panel, count, ledger), list(panel.instruments)
    if market.costs or market.sizing:
        _check_parts(market, panel.times[-count:], symbols, ledger())
    made = {x.name: deferred(getattr(tables, x.name)) for x in fields(Result) if hasattr(Tables, x.name)}
    name = str(panel.instruments[symbols[0]].attrs.get("name", "")) if is_lone(symbols) else ""
    return Result(market=market, name=name, **made)._with(_total_return=float(final_equity / market.cash - 1))


def _check_parts(market: Market, times: pd.DatetimeIndex, symbols: list[str], ledger: Ledger) -> None:
    """Raise an error that names the user's cost or sizer which first gave a value that is not finite, if one did."""
    given = [(f"The cost {name}", x[:-1], 1) for paid in ledger.charges.values() for name, x in paid.items()]
    if market.sizing:
        given.append((f"The weight from {' and '.join(x.name for x in market.sizing)}", ledger.after.target, 0))
    faults = [
        (row, lag, asset, what, x[row, asset])
        for what, x, lag in given
        for row, asset in np.argwhere(~np.isfinite(x))[:1]
    ]
    if faults:
        row, lag, asset, what, value = min(faults, key=lambda fault: fault[:2])
        raise DataError(
            f"{what}{of_symbol(symbols[asset])} is {value} at {times[row + lag].isoformat()}. Guard its divisions, as "
            "with xp.maximum."
        )


class Tables:
    """Computes each field of a `Result`, by the method of its name, from the ledger of a panel's last rows."""

    def __init__(self, market: Market, panel: Panel, count: int, ledger: Callable[[], Ledger]) -> None:
        self._market, self._panel, self._ledger, self._rows = market, panel, ledger, np.s_[len(panel) - count :]
        self._times, self._bars, self._symbols = panel.times[self._rows], panel.at(self._rows), list(panel.instruments)
        self._names = ["price"] if is_lone(self._symbols) else self._symbols

    def frame(self) -> pd.DataFrame:
        market, symbols = self._market, self._symbols
        columns = {
            **_named("target", self._history.targets, symbols if market.portfolio else None),
            "equity": self._history.after.equity[:, 0],
            **_named("close", self._adjusted("close"), symbols if market.one_account else None),
            "buy_and_hold": _buy_and_hold(market, self._bars),
        }
        return pd.DataFrame(columns, self._times)

    def trades(self) -> pd.DataFrame:
        market, history, bars = self._market, self._history, self._bars
        kinds = list(history.fills)
        size, price, quote = (np.stack(each, axis=1) for each in zip(*history.fills.values(), strict=True))
        fee = np.stack([history.charges[kind].get("fee", np.zeros_like(size[:, 0])) for kind in kinds], axis=1)
        where = rows, kind, assets = np.nonzero(size)
        value = abs(size[where]) * price[where] * (bars.point_value[rows, assets] if bars.has("point_value") else 1)
        columns = {"size": size[where], "price": price[where], "fee": fee[where]}
        columns["target"] = history.after.target[rows, assets]
        if market.one_account:
            columns["symbol"] = np.array(self._symbols)[assets]
        if rests_orders(market) or len(kinds) > 1:
            columns |= {"order": np.array(kinds)[kind], "quote": quote[where]}
        return pd.DataFrame(columns | {"value": value}, self._times[rows])

    def round_trips(self) -> pd.DataFrame:
        return round_trips(self._market, self._history)

    def halted_at(self) -> pd.Timestamp | None:
        halted = self._history.after.halted[:, 0]
        return self._times[halted.argmax()] if halted.any() else None

    def ruined_at(self) -> pd.Timestamp | None:
        after = self._history.after
        return self.halted_at() if is_ruined(self._market, after.equity[after.halted.argmax(), 0]) else None

    def opens(self) -> pd.DataFrame:
        return self._table(self._adjusted("open"))

    def closes(self) -> pd.DataFrame:
        return self._table(self._adjusted("close"))

    def traded_closes(self) -> pd.DataFrame:
        listed = np.logical_or.accumulate(self._panel.bars.present)[self._rows]
        return self._table(np.where(listed, self._bars.close, np.nan))

    def point_values(self) -> pd.DataFrame:
        return self._table(self._bars.point_value) if self._bars.has("point_value") else pd.DataFrame()

    def futures(self) -> tuple[str, ...]:
        return tuple(compress(self._names, np.broadcast_to(self._bars.futures, self._bars.close.shape)[-1]))

    def units(self) -> pd.DataFrame:
        return self._table(self._history.after.size)

    def exposures(self) -> pd.DataFrame:
        after = self._history.after
        return self._table(self._bars.value(after.size, self._bars.close) / floored(np, self._market, after.equity))

    def gains(self) -> pd.DataFrame:
        return self._table(self._gains())

    def costs(self) -> pd.DataFrame:
        paid = {name: x.sum(axis=1) for name, x in self._costs_by_name().items()}
        return pd.DataFrame(dict.fromkeys(USUAL_COSTS, 0.0) | paid, self._times)

    def by_asset(self) -> pd.DataFrame:
        paid = dict.fromkeys(USUAL_COSTS, 0.0) | {name: 0 - x.sum(axis=0) for name, x in self._costs_by_name().items()}
        table = pd.DataFrame({"gross": self._gains().sum(axis=0), **paid}, pd.Index(self._names, name="symbol"))
        if CashInterest.name in table:
            earned, table[CashInterest.name] = table[CashInterest.name].sum(), 0.0
            table.loc[CASH] = dict.fromkeys(table, 0.0) | {CashInterest.name: earned}
        return table.assign(net=table.sum(axis=1))

    def risk_free(self) -> pd.Series:
        if not self._bars.has("cash_rate"):
            return pd.Series(dtype=float, name="risk_free")
        return pd.Series(risk_free_return(np, self._bars)[1:, 0], self._times[1:], name="risk_free")

    def delistings(self) -> pd.DataFrame:
        bars, fills = self._bars, self._history.fills
        listed = bars.listed if bars.has("listed") else np.ones((1, len(self._names)), bool)
        rows, assets = np.nonzero(listed[:-1] & ~listed[1:])
        at = rows + 1, assets
        recovery = np.broadcast_to(bars.recovery, bars.close.shape)[at]
        held = 0 - fills["delisting"].size[at] if "delisting" in fills else np.zeros(len(rows))
        columns = {"symbol": np.array(self._names)[assets], "price": bars.close[at] * recovery, "return": recovery - 1}
        return pd.DataFrame(columns | {"units": held}, self._times[rows + 1])

    def limited(self) -> dict[str, int]:
        counts = {name: int(where.any(axis=1).sum()) for name, where in _limits(self._market, self._history)}
        return {name: count for name, count in counts.items() if count}

    def carried(self) -> pd.DatetimeIndex:
        """List the bars that closed with a position, though the next was after the hours had ended."""
        if not self._market.hours:
            return self._times[:0]
        seconds, held = epoch_seconds(self._times), (self._history.after.size[:-1] != 0).any(axis=1)
        return self._times[:-1][held & (seconds[1:] >= hours.ends(self._market.hours, seconds)[:-1])]

    def unfilled(self) -> pd.DatetimeIndex:
        if self._market.limit_offset is None:
            return self._times[:0]
        placed, filled = self._history.after.working[LIMIT] > 0, self._history.fills["limit"].size != 0
        return self._times[(self._bars.present & placed & ~filled).nonzero()[0]]

    def ambiguous(self) -> pd.DatetimeIndex:
        """List the bars on which a stop filled after the open, and which passed the take-profit too."""
        market, bars = self._market, self._bars
        if not (market.intrabar and market.take_profit):
            return self._times[:0]
        after, stops = self._history.after, [self._history.fills[x] for x in market.exits if x != "take_profit"]
        side = -np.sign(sum((np.where(x.quote == bars.open, 0, x.size) for x in stops), np.zeros_like(after.size)))
        level = levels(np, market, after._replace(size=side))["take_profit"]
        return self._times[passes(side, np.where(side > 0, bars.high, bars.low), level).nonzero()[0]]

    @cached_property
    def _history(self) -> History:
        """The ledger moved on by a row, so that each row has a bar's own fills and the account at its close."""
        ledger, bars, opening = self._ledger(), self._bars, open_accounts(self._market, 1, len(self._symbols))
        whole = optree.tree_map(lambda first, x: np.concatenate([first, first, x[:-1]]), opening, ledger.after)
        before, after = rows_of(whole, np.s_[:-1]), rows_of(whole, np.s_[1:])
        unused = [kind for kind in FORCED_ORDERS if kind in ledger.fills and not ledger.fills[kind].size[:-1].any()]
        fills = {kind: _later(ledger.fills[kind]) for kind in ORDER_TYPES if kind in ledger.fills.keys() - unused}
        charges = {kind: _later(paid) for kind, paid in ledger.charges.items() if kind not in unused}
        transfers = restated_cash(np, before.size, bars) + roll_profit(np, before.size, after.size, bars)
        carried = restated_units(np, before.size, bars)
        asked = ledger.after.target, ledger.position
        del self._ledger  # to free it, since the history has all that it had
        return History(self._times, self._symbols, bars, before, after, fills, charges, carried, transfers, *asked)

    def _costs_by_name(self) -> dict[str, np.ndarray]:
        """Add up what each cost took from each asset on each bar: [N, A]."""
        return sum_by_name(each for by_name in self._history.charges.values() for each in by_name.items())

    def _table(self, values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, self._times, self._names, copy=True)

    def _gains(self) -> np.ndarray:
        history, bars = self._history, self._bars
        return gross_profit(np, history.before.size, _shifted(bars), history.after.size, history.fills, bars)

    def _adjusted(self, name: str) -> np.ndarray:
        """Return the opens or closes as the user gave them. On a missing bar the open is NaN, and the close stands."""
        panel, bars = self._panel, self._panel.bars
        if bars.has("scale"):
            prices = pd.concat([x[name] for x in panel.instruments.values()], axis=1, sort=True).to_numpy()
        else:
            prices = np.where(bars.present, getattr(bars, name), np.nan)
        stands = name == "close" and not bars.present.all()
        return (pd.DataFrame(prices).ffill().to_numpy() if stands else prices)[self._rows]


def _later(nest: Nest) -> Nest:
    """Move each array on by a row, after a row of zeros."""
    return optree.tree_map(lambda x: np.concatenate([np.zeros_like(x[:1]), x[:-1]]), nest)


def _shifted(bars: Bar) -> Bar:
    """Return the bar before each, with just what values a holding. The first bar stands for the one before it."""
    return optree.tree_map(lambda x: np.concatenate([x[:1], x[:-1]]), bars.for_valuing())


def _named(name: str, values: np.ndarray, symbols: list[str] | None) -> dict[str, np.ndarray]:
    """Name each column of `values` after its symbol. With no symbols, keep the first under the plain name."""
    return dict(zip([f"{name}_{symbol}" for symbol in symbols] if symbols else [name], values.T, strict=False))


def _limits(market: Market, history: History) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each cap or scaling by name, with where it changed what the strategy asked for."""
    account, position = history.after, history.positions
    choosing = is_choosing(market, account, history.bars) & ~account.halted
    yield "positions", choosing & (limited(np, market, position) != position)
    if market.portfolio and not (market.weighted or market.continuous) and position.shape[1] > 1:
        # A position that is not on offer was likely meant as a weight.
        yield "allocation", choosing & ~np.isin(limited(np, market, position), [0, *market.positions])
    if market.max_scale and market.target_volatility:
        yield "max_scale", choosing & (position != 0) & first_leg(market, history.bars.sizing >= market.max_scale)
    if market.allocation_in_force == "scaled" or account.working:
        found = weigh(np, market, account, position, history.bars.plus(choosing=choosing))
        for sizer, given, weights, _ in found.steps:
            if isinstance(sizer, ScaledToFit | MaxWeight | MaxLeverage) or any(sizer is x for x in market.sizing):
                yield sizer.name, choosing & (abs(weights - given) > 1e-9 * abs(given))
            elif isinstance(sizer, AccountVolatility):
                yield "target_volatility", choosing & sizer.is_bounded(np, found.account, history.bars)


def _buy_and_hold(market: Market, bars: Bar) -> np.ndarray:
    """Compute the equity of buying an equal value of each asset and holding it, at the same costs."""
    bars, last = bars.without("lot"), _shifted(bars)
    scale = np.where(bars.futures != 0, 1.0, bars.scale)  # a stock's units follow its splits and dividends
    size = kept = units_bought_and_held(market.cash, bars.value(1.0, bars.close) / scale, bars.present) / scale
    if bars.has("listed"):
        ended = np.logical_or.accumulate(np.logical_or.accumulate(bars.present) & ~bars.listed)
        size, kept = np.where(_later(ended), 0, size), np.where(ended, 0, size)
    held = _later(kept)
    fills = {"market": slipped(np, np.where(held == 0, size, 0), bars.open, bars)}
    if bars.has("listed"):
        fills["delisting"] = Fill(kept - size, *[bars.close * bars.recovery] * 2)
    gains = gross_profit(np, held, last, kept, fills, bars)
    equity = market.cash + np.cumsum(total(np, gains), axis=0)
    cash = market.cash + _later(equity - market.cash) - total(np, last.value(held, last.close))
    account = open_accounts(market, 1)._replace(size=held, ordered=held, entry=last.close, cash=cash, working={})
    paid = sum(amounts(charge(np, market, restated(np, account, bars), fills, bars)), np.zeros_like(gains))
    rates = risk_free_return(np, bars)[1:, 0] if bars.has("cash_rate") else np.zeros(len(paid) - 1)
    growth = np.cumprod(np.r_[1, 1 + rates])  # interest that was earned goes on to earn more
    return equity[:, 0] - growth * np.cumsum(np.r_[0, paid[1:].sum(axis=1)] / growth)
