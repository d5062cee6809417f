"""The backtrader engine: a real Cerebro fills the orders and keeps the account, as a check on the simulator."""

from collections.abc import Callable
from datetime import datetime

import backtrader as bt
import numpy as np
import pandas as pd

from btprep.market import quick
from btprep.market.broker import Account, Bar, Fill, Holdings, Ledger, mark, open_accounts, stacked
from btprep.market.panels import Panel
from btprep.market.settings import Market

PlaceOrder = Callable[[int, Account], Account]  # from a row and the account at its close to that with its order

AMPLE_CREDIT = 2**20  # limits and ruin are btprep's rules, so backtrader must refuse no order


def run_cerebro(market: Market, panel: Panel, first: int, place_order: PlaceOrder) -> Ledger:
    """Trade one account in a Cerebro, from the row `first` to the end."""
    cerebro = make_cerebro(market, panel, range(first, len(panel)))
    cerebro.addstrategy(_Follower, market=market, panel=panel, first=first, place_order=place_order)
    return stacked(cerebro.run()[0].entries)


def make_cerebro(market: Market, panel: Panel, rows: range) -> bt.Cerebro:
    """A Cerebro with the market's cash and costs, and a feed, named by symbol, for each asset with a bar in `rows`."""
    cerebro = bt.Cerebro(stdstats=False)
    cerebro.broker = _Broker(cash=market.cash, slip_open=True, checksubmit=False)  # or a ruined short could not close
    for asset, (symbol, own) in enumerate(panel.instruments.items()):
        present = rows.start + np.flatnonzero(panel.bars.present[rows.start : rows.stop, asset])
        if len(present):
            terms = Bar(*(column[present, asset] for column in panel.bars))
            feed = _Feed(own.loc[panel.times[present[0]] : panel.times[present[-1]]], terms)
            cerebro.adddata(feed, name=symbol)
            cerebro.broker.addcommissioninfo(_Costs(feed, terms), name=symbol)
    return cerebro


class BacktraderAdapter:
    """Keeps an `Account` in step with a `bt.Strategy`'s broker. Call `submit` at a close, and `settle` at the next."""

    def __init__(self, strategy: bt.Strategy, market: Market, panel: Panel) -> None:
        self._strategy, self._market, self._panel = strategy, market, panel
        feeds = {feed._name: feed for feed in strategy.datas}
        self._feeds = {asset: feeds[symbol] for asset, symbol in enumerate(panel.instruments) if symbol in feeds}
        self._pending: dict[int, bt.Order] = {}
        self.account = open_accounts(market, 1, len(panel.instruments))

    def submit(self, ordered: Account) -> None:
        """Send backtrader whatever `orders.order` has changed in `account`."""
        before, self.account = self.account, ordered
        for asset in (self.account.ordered != before.ordered).nonzero()[1].tolist():
            if asset in self._pending:  # it still waits for a bar
                self._strategy.cancel(self._pending.pop(asset))
            if placed := self._strategy.order_target_size(self._feeds[asset], self.account.ordered[0, asset].item()):
                self._pending[asset] = placed

    def settle(self, row: int) -> Fill:
        """Bring `account` up to the close of `row`, from what backtrader did on that bar."""
        close = self._panel.bars.close[row : row + 1]
        size, entry, filled, price = np.zeros((4, *close.shape))
        for asset, feed in self._feeds.items():
            held = self._strategy.broker.getposition(feed)
            size[0, asset], entry[0, asset] = held.size, held.price
            if asset in self._pending and not self._pending[asset].alive():
                executed = self._pending.pop(asset).executed
                filled[0, asset], price[0, asset] = executed.size, executed.price
        cash = self._strategy.broker.getvalue() - size @ close.T  # backtrader's own cash leaves out what it has lent
        self.account = mark(quick, self._market, self.account, Holdings(size, entry, cash), close)
        return Fill(filled, price)


class _Follower(bt.Strategy):
    def __init__(self, market: Market, panel: Panel, first: int, place_order: PlaceOrder) -> None:
        self.adapter, self.row, self.place_order = BacktraderAdapter(self, market, panel), first, place_order
        self.entries: list[Ledger] = []

    def next(self) -> None:
        if self.entries:
            fill = self.adapter.settle(self.row)
            self.entries[-1] = Ledger(self.adapter.account, fill)
        self.adapter.submit(self.place_order(self.row, self.adapter.account))
        self.entries.append(Ledger(self.adapter.account, Fill(*np.zeros((2, *self.adapter.account.size.shape)))))
        self.row += 1

    prenext = next  # some assets have yet to list


class _Feed(bt.feeds.DataBase):
    """A feed from arrays. backtrader's own take longer to read a row of a DataFrame than its broker to trade it."""

    def __init__(self, bars: pd.DataFrame, terms: Bar) -> None:
        self._times = bars.index.tz_localize(None).to_numpy("datetime64[us]")
        self._rows = np.column_stack([terms.open, terms.high, terms.low, terms.close, bars["volume"]])

    def _load(self) -> bool:
        if (row := len(self) - 1) == len(self._rows):
            return False
        lines = self.lines
        lines.datetime[0] = bt.date2num(self._times.item(row))
        lines.open[0], lines.high[0], lines.low[0], lines.close[0], lines.volume[0] = self._rows[row].tolist()
        return True


class _Costs(bt.CommInfoBase):
    """backtrader's commission and interest, at each bar's rates. It has no spread or funding, so those are added."""

    params = (
        ("stocklike", True),
        ("commtype", bt.CommInfoBase.COMM_PERC),
        ("percabs", True),
        ("leverage", AMPLE_CREDIT),
    )

    def __init__(self, feed: bt.DataBase, terms: Bar) -> None:
        super().__init__()
        self._feed, self._terms = feed, terms

    def now(self, term: str) -> float:
        return getattr(self._terms, term).item(len(self._feed) - 1)

    def _getcommission(self, size: float, price: float, pseudoexec: bool) -> float:
        self.p.commission = self.now("fee")
        return super()._getcommission(size, price, pseudoexec) + abs(size) * self.now("spread") / 2

    def get_credit_interest(self, data: bt.DataBase, pos: bt.Position, dt: datetime) -> float:
        if dt == pos.datetime:  # the bar is another asset's
            return 0.0
        self._creditrate = self.now("interest") / 365
        return super().get_credit_interest(data, pos, dt) + pos.size * data.open[0] * self.now("funding")


class _Broker(bt.brokers.BackBroker):
    def _try_exec(self, order: bt.Order) -> None:
        self.p.slip_perc = self.getcommissioninfo(order.data).now("slippage")
        super()._try_exec(order)
