"""The backtrader engine: a real Cerebro fills the orders and keeps the account, as a check on the simulator."""

from collections.abc import Callable
from typing import Any

import backtrader as bt
import numpy as np
import pandas as pd

from btprep.market.broker import Account, Bar, Holdings, mark, open_accounts, order
from btprep.market.settings import Market

Decide = Callable[[int, Account], float]  # from a bar's number and the account at its close to a target

AMPLE_CREDIT = 2**20  # limits and ruin are btprep's rules, so backtrader must refuse no order


def run_cerebro(market: Market, bars: pd.DataFrame, decide: Decide) -> pd.DataFrame:
    """A row for each close: its `equity` and `target`, the fill's `size`, `price` and `fee`, and if it `ruined`."""
    prices = bars[list(Bar._fields)].tz_localize(None)
    cerebro = bt.Cerebro(stdstats=False)
    cerebro.adddata(bt.feeds.PandasDirectData(dataname=prices, volume=-1, openinterest=-1))
    cerebro.broker.setcash(market.cash)
    cerebro.broker.setcommission(commission=market.fee, leverage=AMPLE_CREDIT)
    cerebro.broker.set_slippage_perc(market.slippage)
    cerebro.broker.set_checksubmit(False)  # or an account with negative equity could not close its short
    cerebro.addstrategy(_Follower, market=market, decide=decide)
    return pd.DataFrame(cerebro.run()[0].rows, index=bars.index)


class _Follower(bt.Strategy):
    def __init__(self, market: Market, decide: Decide) -> None:
        self.market, self.decide = market, decide
        self.account = open_accounts(market, 1)
        self.rows: list[dict[str, Any]] = []

    def notify_order(self, placed: bt.Order) -> None:
        if placed.status == placed.Completed:
            self.rows[-1].update(size=placed.executed.size, price=placed.executed.price, fee=placed.executed.comm)

    def next(self) -> None:
        close = self.data.close[0]
        if self.rows:
            self.account = self._account_at(close)
            self.rows[-1]["ruined"] = self.account.ruined.item()
        wanted = np.full((1, 1), self.decide(len(self.rows), self.account))
        target, size = (x.item() for x in order(np, self.account, wanted, close))
        if size != self.position.size:
            self.order_target_size(target=size)
        unfilled = {"size": 0.0, "price": np.nan, "fee": 0.0, "ruined": False}
        self.rows.append({"target": target, "equity": self.broker.getvalue(), **unfilled})

    def _account_at(self, close: float) -> Account:
        size, entry = self.position.size, self.position.price
        cash = self.broker.getvalue() - size * close  # backtrader's own cash leaves out what it has lent
        holdings = Holdings(*(np.full((1, 1), x, np.float64) for x in (size, entry, cash)))
        return mark(np, self.market, self.account, np.full((1, 1), self.rows[-1]["target"]), holdings, close)
