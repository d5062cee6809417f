"""From an engine's ledger to the tables of a `Result`."""

from typing import TypeVar

import numpy as np
import pandas as pd

from btprep.data.aligning import NAMELESS
from btprep.data.spacing import epoch_seconds
from btprep.evaluation.breakdown import units_bought_and_held
from btprep.evaluation.result import Result
from btprep.market import Market, hours
from btprep.market.broker import Account, Bar, Costs, Fill, costs, fill_at, floored, is_ruined, open_accounts
from btprep.market.ledger import Ledger
from btprep.market.tape import Tape

Rows = TypeVar("Rows", Account, Fill)


def result_of(market: Market, tape: Tape, ledger: Ledger) -> Result:
    """The ledger covers the last rows of the tape."""
    rows = np.s_[len(tape) - len(ledger.after.equity) :]
    times, bars, symbols = tape.times[rows], tape.at(rows), list(tape.instruments)
    opening = open_accounts(market, 1, len(symbols))
    account = _delayed(ledger.after, opening)  # now as it stood at each close, after that bar's fill
    fill = _delayed(ledger.fill, Fill(opening.size, opening.size))
    paid = costs(np, _delayed(account, opening), fill, bars)

    def by_asset(values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, times, ["price" if symbol == NAMELESS else symbol for symbol in symbols])

    closes = np.where(np.logical_or.accumulate(tape.bars.present)[rows], bars.close, np.nan)
    frame = {
        **_named("target", ledger.after.target, symbols if market.portfolio else None),
        "equity": account.equity[:, 0],
        **_named("close", closes, symbols if market.portfolio or market.pair else None),
        "buy_and_hold": _buy_and_hold(market, bars),
    }
    halted = np.flatnonzero(account.halted)[:1]
    ruined = halted[is_ruined(market, account.equity[halted, 0])]
    return Result(
        frame=pd.DataFrame(frame, times),
        trades=_trades(times, symbols, account, fill, paid, several=bool(market.portfolio or market.pair)),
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
    """Its equity, at the same costs."""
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
