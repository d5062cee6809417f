"""A backtest's tables, made from the ledger that an engine kept."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
import optree
import pandas as pd

from btprep.data.instruments import is_lone
from btprep.data.spacing import epoch_seconds
from btprep.evaluation.breakdown import units_bought_and_held
from btprep.evaluation.result import Result
from btprep.evaluation.round_trips import History, round_trips
from btprep.market import Market, hours
from btprep.market.accounts import first_leg, names_positions
from btprep.market.broker import gross_profit, is_ruined, restated, restated_cash, restated_units, roll_profit
from btprep.market.costs import CashInterest, amounts, charge, risk_free_return
from btprep.market.exits import levels, passes, slipped
from btprep.market.orders import is_choosing, weigh
from btprep.market.panels import Panel
from btprep.market.sizing import AccountVolatility, MaxLeverage, MaxWeight, ScaledToFit, limited
from btprep.market.state import (
    FORCED_ORDERS,
    LIMIT,
    ORDER_TYPES,
    Account,
    Bar,
    Fill,
    Fills,
    Ledger,
    Nest,
    floored,
    open_accounts,
    rests_orders,
    rows_of,
    total,
)

USUAL_COSTS = "fee", "slippage", "spread", "interest", "funding"  # every result has a column for each
CASH = "(cash)"  # the row of `by_asset` for what belongs to no asset


def result_of(market: Market, panel: Panel, ledger: Ledger) -> Result:
    """Make the result of a ledger that covers the last rows of the panel."""
    rows = np.s_[len(panel) - len(ledger.after.equity) :]
    times, bars, symbols = panel.times[rows], panel.at(rows), list(panel.instruments)
    history = _history(market, times, symbols, bars, ledger)
    account, fills, names = history.after, history.fills, ["price"] if is_lone(symbols) else symbols

    def table(values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, times, names, copy=False)

    listed = np.logical_or.accumulate(panel.bars.present)[rows]
    opens, closes = _adjusted_prices(panel, rows)
    traded_closes = table(np.where(listed, bars.close, np.nan))
    gains = gross_profit(np, history.before.size, _shifted(bars), account.size, fills, bars)
    costs = _costs_by_name(history)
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
        trades=_trades(market, history),
        ruined_at=times[ruined[0]] if len(ruined) else None,
        halted_at=times[halted[0]] if len(halted) else None,
        opens=table(opens),
        closes=table(closes) if bars.has("scale") else traded_closes,
        traded_closes=traded_closes,
        point_values=table(np.array(bars.point_value)) if bars.has("point_value") else pd.DataFrame(),
        futures=tuple(compress(names, np.broadcast_to(bars.futures, closes.shape)[-1])),
        units=table(account.size.copy()),
        exposures=table(bars.value(account.size, bars.close) / floored(np, market, account.equity)),
        gains=table(gains),
        costs=pd.DataFrame(dict.fromkeys(USUAL_COSTS, 0.0) | {x: paid.sum(axis=1) for x, paid in costs.items()}, times),
        by_asset=_by_asset(names, gains, costs),
        risk_free=_risk_free(times, bars),
        carried=_carried(market, times, account.size),
        delistings=_delistings(history, names),
        limited={name: count for name, where in _limits(market, history, ledger) if (count := _count_bars(where))},
        market=market,
        name=str(panel.instruments[symbols[0]].attrs.get("name", "")) if is_lone(symbols) else "",
        round_trips=round_trips(market, history),
        unfilled=times[_unfilled(account, fills, bars).nonzero()[0]],
        ambiguous=times[_ambiguous(market, account, fills, bars).nonzero()[0]],
    )


def _history(market: Market, times: pd.DatetimeIndex, symbols: list[str], bars: Bar, ledger: Ledger) -> History:
    """Move the ledger on by a row, so that each row has a bar's own fills and the account at its close."""
    opening = open_accounts(market, 1, len(symbols))
    whole = optree.tree_map(lambda first, x: np.concatenate([first, first, x[:-1]]), opening, ledger.after)
    before, after = rows_of(whole, np.s_[:-1]), rows_of(whole, np.s_[1:])
    kinds = [kind for kind in ledger.fills if kind not in FORCED_ORDERS or ledger.fills[kind].size[:-1].any()]
    fills = {kind: _later(ledger.fills[kind]) for kind in ORDER_TYPES if kind in kinds}
    charges = {kind: _later(paid) for kind, paid in ledger.charges.items() if kind in kinds or kind not in ORDER_TYPES}
    transfers = restated_cash(np, before.size, bars) + roll_profit(np, before.size, after.size, bars)
    return History(
        times, symbols, bars, before, after, fills, charges, restated_units(np, before.size, bars), transfers
    )


def _later(nest: Nest) -> Nest:
    """Each array moved on by a row, after one of zeros."""
    return optree.tree_map(lambda x: np.concatenate([np.zeros_like(x[:1]), x[:-1]]), nest)


def _shifted(bars: Bar) -> Bar:
    """Enough of the bar before each to value a holding by. The first stands for the one before it."""
    kept = {name: x for name, x in bars.varying.items() if name == "point_value"}
    close, kept = optree.tree_map(lambda x: np.concatenate([x[:1], x[:-1]]), (bars.close, kept))
    return bars._replace(close=close, varying=kept)


def _adjusted_prices(panel: Panel, rows: slice) -> tuple[np.ndarray, np.ndarray]:
    """The opens and the closes as the user gave them. An open is NaN on a bar that is missing, and a close stands."""
    opens, closes = (np.where(panel.bars.present, x, np.nan) for x in (panel.bars.open, panel.bars.close))
    if panel.bars.has("scale"):
        opens, closes = (
            pd.concat([x[name] for x in panel.instruments.values()], axis=1, sort=True).to_numpy()
            for name in ("open", "close")
        )
    return opens[rows], (closes if panel.bars.present.all() else pd.DataFrame(closes).ffill().to_numpy())[rows]


def _named(name: str, values: np.ndarray, symbols: list[str] | None) -> dict[str, np.ndarray]:
    return dict(zip([f"{name}_{symbol}" for symbol in symbols] if symbols else [name], values.T, strict=False))


def _costs_by_name(history: History) -> dict[str, np.ndarray]:
    """What each cost took from each asset on each bar, [N, A]."""
    found: dict[str, np.ndarray] = {}
    for by_name in history.charges.values():
        for name, paid in by_name.items():
            found[name] = found[name] + paid if name in found else paid
    return found


def _by_asset(names: list[str], gains: np.ndarray, costs: dict[str, np.ndarray]) -> pd.DataFrame:
    paid = dict.fromkeys(USUAL_COSTS, 0.0) | {name: 0 - x.sum(axis=0) for name, x in costs.items()}
    table = pd.DataFrame({"gross": gains.sum(axis=0), **paid}, pd.Index(names, name="symbol"))
    if CashInterest.name in table:
        earned, table[CashInterest.name] = table[CashInterest.name].sum(), 0.0
        table.loc[CASH] = dict.fromkeys(table, 0.0) | {CashInterest.name: earned}
    return table.assign(net=table.sum(axis=1))


def _trades(market: Market, history: History) -> pd.DataFrame:
    kinds, bars = list(history.fills), history.bars
    size, price, quote = (np.stack(each, axis=1) for each in zip(*history.fills.values(), strict=True))
    fee = np.stack([history.charges[kind].get("fee", np.zeros_like(size[:, 0])) for kind in kinds], axis=1)
    where = rows, kind, assets = np.nonzero(size)
    value = abs(size[where]) * price[where] * (bars.point_value[rows, assets] if bars.has("point_value") else 1)
    columns = {"size": size[where], "price": price[where], "fee": fee[where]}
    columns |= {"target": history.after.target[rows, assets]}
    columns |= {"symbol": np.array(history.symbols)[assets]} if market.one_account else {}
    columns |= {"order": np.array(kinds)[kind], "quote": quote[where]} if rests_orders(market) or kinds[1:] else {}
    return pd.DataFrame(columns | {"value": value}, history.times[rows])


def _risk_free(times: pd.DatetimeIndex, bars: Bar) -> pd.Series:
    if not bars.has("cash_rate"):
        return pd.Series(dtype=float, name="risk_free")
    return pd.Series(risk_free_return(np, bars)[1:, 0], times[1:], name="risk_free")


def _delistings(history: History, names: list[str]) -> pd.DataFrame:
    """A row for each time that an asset left, with the units that were sold for it."""
    bars = history.bars
    listed = bars.listed if bars.has("listed") else np.ones((1, len(names)), bool)
    rows, assets = np.nonzero(listed[:-1] & ~listed[1:])
    at = rows + 1, assets
    recovery = np.broadcast_to(bars.recovery, bars.close.shape)[at]
    held = 0 - history.fills["delisting"].size[at] if "delisting" in history.fills else np.zeros(len(rows))
    columns = {"symbol": np.array(names)[assets], "price": bars.close[at] * recovery, "return": recovery - 1}
    return pd.DataFrame(columns | {"units": held}, history.times[at[0]])


def _limits(market: Market, history: History, ledger: Ledger) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each cap or scaling by name, with where it changed what the strategy asked for."""
    account, position = history.after, ledger.position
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
                yield "target_volatility", choosing & sizer.is_held_back(np, found.account, history.bars)


def _count_bars(where: np.ndarray) -> int:
    return int(where.any(axis=1).sum())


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
    """The equity of buying an equal value of each asset and holding it, at the same costs."""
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


def _carried(market: Market, times: pd.DatetimeIndex, size: np.ndarray) -> pd.DatetimeIndex:
    """The bars that closed with a position, though the next was after the hours had ended."""
    if not market.hours:
        return times[:0]
    seconds = epoch_seconds(times)
    return times[:-1][(size[:-1] != 0).any(axis=1) & (seconds[1:] >= hours.ends(market.hours, seconds)[:-1])]
