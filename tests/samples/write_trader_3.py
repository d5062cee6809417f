"""Writes a trader's state of format 3 and a journal of format 2: `python tests/samples/write_trader_3.py FOLDER`.

The trader has had a dividend, a symbol added and one removed, and a real account, and it doubts its last bar.
`tests/live/test_saved.py` holds every later release to what it wrote.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import btprep as bp

STATE_AT = 30


def make_agent():
    market = bp.Market(portfolio=True, fee=0.001, lot=1, intrabar=True, stop_loss=0.5, ruin=0)
    return bp.Agent(bp.Rule("sign(close - sma(close, 4))"), market)


def read_assets(folder):
    """Return the traded prices, with the dividends still to be applied."""
    bars = bp.read_bars(folder / "bars.csv", all_symbols=True, adjusted=False)
    return {
        name: x.drop(columns="raw_close").rename(columns={"announced_dividend": "dividend"}) for name, x in bars.items()
    }


def step(trader, assets, row, symbols, real=True):
    """Return the targets, the orders and the equity after one bar. A real account does as it was told."""
    account = {"units": trader.wanted, "equity": 50_000 + row} if real else {}
    targets = trader.step({symbol: assets[symbol].iloc[row] for symbol in symbols}, **account)
    return [*targets.values(), *trader.order.values(), trader.equity]


def going_on(trader, assets):
    return [step(trader, assets, row, "bc") for row in range(STATE_AT, 40)]


def main(folder):
    folder.mkdir(parents=True)
    assets = {
        name: bp.synthetic.autocorrelated(40, volatility=0.01, seed=n).assign(dividend=0.0)
        for n, name in enumerate("abc")
    }
    assets["b"].iloc[15:, :4] *= 0.98
    assets["b"].iloc[15, 5] = 2
    assets["c"].iloc[STATE_AT - 1 :, :4] *= 0.45
    pd.concat(assets, names=["symbol"]).round(4).to_csv(folder / "bars.csv")
    assets = read_assets(folder)

    trader = make_agent().live(journal=folder / "journal.jsonl").warm_up({name: assets[name][:5] for name in "ab"})
    for row in range(5, 20):
        step(trader, assets, row, "ab", real=False)
    trader.add("c", assets["c"]).remove("a")
    for row in range(20, STATE_AT):
        step(trader, assets, row, "bc", real=row > 21)
    assert trader.doubted == ["c"]
    trader.save(folder / "trader.state")
    expected = going_on(make_agent().live(folder / "trader.state"), assets)
    assert np.array_equal(expected, going_on(trader, assets))
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore", category=bp.BtprepWarning):
        main(Path(sys.argv[1]))
