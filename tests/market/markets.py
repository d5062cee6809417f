"""The engines under scripted positions, and real bars with every kind of column."""

import numpy as np
import optree
import pandas as pd
import pytest
from arch.data import nasdaq, sp500, wti

from btprep import Market, read_bars
from btprep.data.instruments import as_instruments
from btprep.evaluation.accounting import result_of
from btprep.market.broker import settle
from btprep.market.cerebro import run_cerebro
from btprep.market.orders import order
from btprep.market.panels import make_panels
from btprep.market.scalars import ScalarRule
from btprep.market.state import concatenate_rows, open_accounts, rows_of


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


def with_events(bars, rng):
    """Dividends and splits, changes of contract, an exchange rate, and perhaps a delisting on the last bar."""
    ratios = rng.choice([1, 0.98, 1.01, 0.5], len(bars), p=[0.8, 0.1, 0.05, 0.05])
    return bars.assign(
        raw_close=bars.close * ratios.cumprod() / ratios.prod(),
        contract=(ratios == 1.01).cumsum().astype(float),
        exchange=np.exp(rng.normal(0, 0.01, len(bars)).cumsum()),
        delisting_return=np.r_[np.full(len(bars) - 1, np.nan), rng.choice([np.nan, 0, -0.3])],
    )


def panel_of(market, bars):
    """pandas works out the market's expressions, and the volatility to size by is a column."""

    def evaluate(universe, text):
        text = "volatility" if "ema(" in text else text
        return {symbol: view.eval(text).to_numpy(float) for symbol, view in universe.frames.items()}

    return make_panels(market, as_instruments(bars), evaluate=evaluate)[0]


def simulator(market, panel, positions):
    account, entries = open_accounts(market, 1, len(panel.instruments)), []
    for row in range(len(panel)):
        account = order(np, market, account, _row(positions, row), panel.at([row]))
        entry = settle(np, market, account, panel.at([min(row + 1, len(panel) - 1)]))
        entries.append(entry._replace(position=_row(positions, row)))
        account = entry.after
    return concatenate_rows(entries)


def on_scalars(market, panel, positions):
    account, entries = rows_of(open_accounts(market, 1), (0, 0)), []
    place, fill = ScalarRule(order, market), ScalarRule(settle, market)
    for row in range(len(panel)):
        position, following = _row(positions, row)[0, 0], min(row + 1, len(panel) - 1)
        entry = fill(place(account, position, panel.at((row, 0))), panel.at((following, 0)))
        entries.append(optree.tree_map(np.atleast_2d, entry._replace(position=position)))
        account = entry.after
    return concatenate_rows(entries)


def backtrader(market, panel, positions):
    def place_order(row, account):
        return order(np, market, account, _row(positions, row), panel.at([row])), _row(positions, row)

    return run_cerebro(market, panel, 0, place_order)


def compiled(market, panel, positions):
    """The loop that training and backtests run, under a rule whose feature is the scripted position."""
    from btprep import Rule
    from btprep.simulation.rollout import Rollout
    from btprep.strategies.model import as_strategy

    strategy, rows = as_strategy(Rule("close"), market), np.minimum(np.arange(len(panel) + 1), len(panel) - 1)
    rollout, segment = Rollout(strategy, market, episodes=False), np.concatenate([_row(positions, x) for x in rows])
    segments = dict.fromkeys(strategy.inputs, segment.T[None, :, :, None])
    state = rollout.initial_state(1, len(panel.instruments))
    ledger = rollout.compiled(segments, rows_of(panel.bars, rows[None]), state, None)[1].ledger
    return optree.tree_map(lambda x: x[0, :, 0], ledger)


both_engines = pytest.mark.parametrize("engine", [simulator, backtrader])


def free(**rules):
    return Market(**{"cash": 1000, "fee": 0} | rules)


def trade(market, bars, positions, engine=simulator):
    panel = panel_of(market, bars)
    return result_of(market, panel, engine(market, panel, positions))


def held(result):
    """The units of each asset at each close."""
    return result.units.round(9).squeeze(axis=1)


def _row(positions, row):
    return np.array(positions[row], float).reshape(1, -1)
