"""Both engines under scripted positions, and real bars with every kind of column."""

import numpy as np
import pandas as pd
import pytest
from arch.data import nasdaq, sp500, wti

from btprep import Market, read_bars
from btprep.data.instruments import as_instruments
from btprep.evaluation.result import result_of
from btprep.market.broker import settle
from btprep.market.cerebro import run_cerebro
from btprep.market.orders import order
from btprep.market.panels import make_panels
from btprep.market.state import Ledger, end_to_end, open_accounts


def bars_of(opens, closes=None, times=None, **columns):
    closes = opens if closes is None else closes
    prices = {"open": opens, "high": np.maximum(opens, closes), "low": np.minimum(opens, closes), "close": closes}
    index = pd.date_range("2024-01-01", periods=len(opens)) if times is None else pd.DatetimeIndex(times)
    return pd.DataFrame(prices | {"volume": 0} | columns, index=index, dtype=float)


def ohlc(*rows):
    opens, high, low, close = np.array(rows, float).T
    return bars_of(opens, close, high=high, low=low)


REAL = read_bars(sp500.load())
_OIL = wti.load().dropna().iloc[:, 0].loc["1999":"2018"]
THREE = {
    "spx": REAL,
    "ndx": read_bars(nasdaq.load()),
    "oil": bars_of(_OIL.shift().bfill().to_numpy(), _OIL.to_numpy(), _OIL.index),  # its holidays differ
}


def with_cost_columns(bars, rng):
    def blanks(values):
        return np.r_[values[:1], np.where(rng.random(len(bars)) < 0.5, np.nan, values)[1:]]

    share = rng.uniform(0, 0.004, (3, len(bars)))
    return bars.assign(
        bp=blanks(1e4 * share[0]), width=blanks(share[1] * bars.close.to_numpy()), rate=blanks(share[2] - 0.002)
    )


def panel_of(market, bars):
    """pandas works out the market's expressions, and the volatility to size by is a column."""

    def evaluate(universe, text):
        text = "volatility" if text == market.expressions.get("target_volatility") else text
        return {symbol: view.eval(text).to_numpy(float) for symbol, view in universe.frames.items()}

    return make_panels(market, as_instruments(bars), evaluate=evaluate)[0]


def simulator(market, panel, positions):
    account, entries = open_accounts(market, 1, len(panel.instruments)), []
    for row in range(len(panel)):
        account = order(np, market, account, _row(positions, row), panel.at([row]))
        entries.append(Ledger(*settle(np, market, account, panel.at([min(row + 1, len(panel) - 1)]))))
        account = entries[-1].after
    return end_to_end(entries)


def backtrader(market, panel, positions):
    return run_cerebro(
        market, panel, 0, lambda row, account: order(np, market, account, _row(positions, row), panel.at([row]))
    )


both_engines = pytest.mark.parametrize("engine", [simulator, backtrader])


def free(**rules):
    return Market(**{"cash": 1000, "fee": 0} | rules)


def trade(market, bars, positions, engine=simulator):
    panel = panel_of(market, bars)
    return result_of(market, panel, engine(market, panel, positions))


def held(result):
    """The units of each asset at each close."""
    return (result.exposures.mul(result.frame.equity, axis=0) / result.closes).fillna(0).round(9).squeeze(axis=1)


def _row(positions, row):
    return np.array(positions[row], float).reshape(1, -1)
