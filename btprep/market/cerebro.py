"""The backtrader engine: a real Cerebro fills the orders and keeps the account, as a check on the simulator."""

from collections.abc import Callable
from datetime import datetime

import backtrader as bt
import numpy as np
import pandas as pd

from btprep.market import quick
from btprep.market.broker import closed, holding, is_overtaken, mark, rest_of_bar, total, worth
from btprep.market.exits import PRICE_TOLERANCE, levels, passes
from btprep.market.orders import is_unmet
from btprep.market.panels import Panel
from btprep.market.settings import Market
from btprep.market.state import (
    LIMIT,
    Account,
    Bar,
    Fill,
    Fills,
    Holdings,
    Ledger,
    end_to_end,
    no_fills,
    open_accounts,
    rows_of,
)

PlaceOrder = Callable[[int, Account], Account]  # from a row and the account at its close to that with its order

AMPLE_CREDIT = 2**20  # limits and ruin are btprep's rules, so backtrader must refuse no order
NO_MARGIN = 2.0**-60  # the same for futures. backtrader would take 0 to mean 1.
RESTS = "btprep_rests"  # marks an order that the broker tries only when told to
FILLS_AT = "btprep_fills_at"  # a limit's own price, from which its exits are measured


def run_cerebro(market: Market, panel: Panel, first: int, place_order: PlaceOrder) -> Ledger:
    """Trade one account in a Cerebro, from the row `first` to the end."""
    cerebro = make_cerebro(market, panel, range(first, len(panel)))
    cerebro.addstrategy(_Follower, market=market, panel=panel, first=first, place_order=place_order)
    return end_to_end(cerebro.run()[0].entries)


def make_cerebro(market: Market, panel: Panel, rows: range) -> bt.Cerebro:
    """A Cerebro with the market's cash and costs, and a feed, named by symbol, for each asset with a bar in `rows`."""
    cerebro = bt.Cerebro(stdstats=False)
    cerebro.broker = _Broker(cash=market.cash, slip_open=True, checksubmit=False)  # or a ruined short could not close
    for asset, (symbol, own) in enumerate(panel.instruments.items()):
        present = rows.start + np.flatnonzero(panel.bars.present[rows.start : rows.stop, asset])
        if len(present):
            terms = rows_of(panel.bars, (present, asset))
            feed = _Feed(own.loc[panel.times[present[0]] : panel.times[present[-1]]], terms)
            cerebro.adddata(feed, name=symbol)
            cerebro.broker.addcommissioninfo(_Costs(market, feed, terms), name=symbol)
    return cerebro


class BacktraderAdapter:
    """Keeps an `Account` in step with a `bt.Strategy`'s broker. Call `submit` at a close, and `settle` at the next.

    Every order is backtrader's own: Market, Limit or Stop. But it would try those that rest in the order of their
    placing, and a new position's exits only a bar later. So the adapter tells it when to try each.
    """

    def __init__(self, strategy: bt.Strategy, market: Market, panel: Panel) -> None:
        self._strategy, self._broker, self._market, self._panel = strategy, strategy.broker, market, panel
        feeds = {feed._name: feed for feed in strategy.datas}
        self._feeds = {asset: feeds[symbol] for asset, symbol in enumerate(panel.instruments) if symbol in feeds}
        self._pending: dict[int, bt.Order] = {}
        self._exits: dict[int, tuple[object, dict[str, bt.Order]]] = {}  # each asset's, with what they were placed for
        self.account = open_accounts(market, 1, len(panel.instruments))

    def submit(self, row: int, ordered: Account) -> None:
        """Send backtrader whatever `orders.order` has changed in `account`, at the close of `row`."""
        before, self.account = self.account, ordered
        changed, limits = ordered.ordered != before.ordered, ordered.working.get(LIMIT)
        if limits is not None:
            changed |= is_unmet(ordered) | (before.working[LIMIT] > 0)
        for asset in changed.nonzero()[1].tolist():
            self._cancel_order(asset)  # it may still wait for a bar
            size, terms = ordered.ordered.item(asset), {}
            if limits is not None and limits.item(asset):
                terms = _limit(limits.item(asset), buying=size > ordered.size.item(asset))
            if placed := self._strategy.order_target_size(self._feeds[asset], size, **terms):
                self._pending[asset] = placed
        self._row, self._broker.after_open = row + 1, self._fill

    def settle(self) -> Fills:
        """Bring `account` up to the next close, from what backtrader did on that bar."""
        market, close, held = self._market, self._panel.bars.close[self._row : self._row + 1], self.account
        cash = self._broker.getvalue() - total(quick, worth(market, held.size, close))  # its own omits what it lent
        self.account = mark(quick, market, held, Holdings(held.size, held.entry, cash), close)
        return self._fills

    def _fill(self) -> None:
        """Once backtrader has filled its market orders, have it try the others, and note what came of them all."""
        market, before, rows = self._market, self.account, np.s_[self._row : self._row + 1]
        self._fills = fills = no_fills(market, self._panel.bars.open[rows])
        bar = self._panel.at(rows) if len(fills) > 1 else None
        if bar and "limit" in fills:
            working = bar.can_fill & (before.working[LIMIT] > 0) & ~is_overtaken(quick, market, before, bar)
            for asset in working.nonzero()[1]:
                self._broker.work(self._pending[asset], rows_of(bar, (0, asset)))
        for asset, order in [*self._pending.items()]:
            if not order.alive():
                _note(fills["limit" if order.exectype == order.Limit else "market"], asset, self._pending.pop(asset))
        size, entry = np.zeros((2, *before.size.shape))
        for asset, feed in self._feeds.items():
            position = self._broker.getposition(feed)
            size[0, asset], entry[0, asset] = position.size, position.price
        self.account = holding(quick, before, size, entry)
        if bar and market.intrabar:
            self._fill_exits(rest_of_bar(quick, before, bar, fills))

    def _fill_exits(self, bar: Bar) -> None:
        prices, left = levels(quick, self._market, self.account), np.zeros(bar.open.shape, bool)
        for asset in self._feeds:
            own, level = rows_of((bar, prices), (0, asset))
            orders, side = self._rest_exits(asset, level), np.sign(self.account.size.item(asset))
            for name in sorted(orders, key=lambda x: _turn(x, side, level, own.open)) if own.can_fill else ():
                if self._broker.work(orders[name], own):
                    gapped = passes(-side, own.open, level[name])
                    self._fills[name].quote[0, asset], left[0, asset] = own.open if gapped else level[name], True
                    _note(self._fills[name], asset, orders[name])
                    self._cancel_order(asset)
                    del self._exits[asset]
                    break
        self.account = closed(quick, self.account, left)

    def _rest_exits(self, asset: int, level: dict[str, float]) -> dict[str, bt.Order]:
        """The asset's exits, which are placed anew if its position or a level has changed. One cancels the others."""
        size = self.account.size.item(asset)
        placed_for, orders = self._exits.get(asset, (None, {}))
        if placed_for != (size, level):
            for order in orders.values():
                self._strategy.cancel(order)
            orders, first = {}, None
            for name, price in level.items() if size else ():
                stop = {"exectype": bt.Order.Stop, "price": price * (1 + np.sign(size) * PRICE_TOLERANCE), RESTS: True}
                if price > 0:
                    terms = _limit(price, buying=size < 0) if name == "take_profit" else stop
                    orders[name] = first = self._strategy.close(self._feeds[asset], oco=first, **terms)
            self._exits[asset] = (size, level), orders
        return orders

    def _cancel_order(self, asset: int) -> None:
        if asset in self._pending:
            self._strategy.cancel(self._pending.pop(asset))


def _limit(price: float, buying: bool) -> dict[str, float]:
    """backtrader fills a limit that is only touched, so it is given one that is just past the price."""
    return {
        "exectype": bt.Order.Limit,
        "price": price * (1 - PRICE_TOLERANCE if buying else 1 + PRICE_TOLERANCE),
        RESTS: True,
        FILLS_AT: price,
    }


def _turn(name: str, side: float, level: dict[str, float], opened_at: float) -> float:
    """When an exit is tried, by the rules of `fill_exits`."""
    if name == "take_profit":
        return -np.inf if passes(side, opened_at, level[name]) else np.inf
    return -side * level[name]


def _note(fill: Fill, asset: int, order: bt.Order) -> None:
    fill.size[0, asset], fill.price[0, asset] = order.executed.size, order.executed.price
    if order.exectype == order.Limit:
        fill.quote[0, asset] = order.executed.price


class _Follower(bt.Strategy):
    def __init__(self, market: Market, panel: Panel, first: int, place_order: PlaceOrder) -> None:
        self.adapter, self.row, self.place_order = BacktraderAdapter(self, market, panel), first, place_order
        self.nothing = no_fills(market, self.adapter.account.size)
        self.entries: list[Ledger] = []

    def next(self) -> None:
        if self.entries:
            fills = self.adapter.settle()
            self.entries[-1] = Ledger(self.adapter.account, fills)
        self.adapter.submit(self.row, self.place_order(self.row, self.adapter.account))
        self.entries.append(Ledger(self.adapter.account, self.nothing))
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
    """backtrader's commission and interest, at each bar's rates, and its futures account if there is a multiplier.

    It has no spread, funding or second kind of commission, so those are added.
    """

    params = (("commtype", bt.CommInfoBase.COMM_PERC), ("percabs", True))

    def __init__(self, market: Market, feed: bt.DataBase, terms: Bar) -> None:
        if market.multiplier == 1:
            self.p.stocklike, self.p.leverage = True, AMPLE_CREDIT
        else:
            self.p.stocklike, self.p.margin, self.p.mult = False, NO_MARGIN, market.multiplier
        super().__init__()
        self._market, self._feed, self._terms, self._can_fill = market, feed, terms, terms.can_fill
        self.fee = "fee"  # the setting that the order being tried pays

    def now(self, term: str) -> float:
        values = self._terms.setting(self._market, term)
        return values if isinstance(values, float) else values.item(len(self._feed) - 1)

    def can_fill(self) -> bool:
        return self._can_fill[len(self._feed) - 1]

    def _getcommission(self, size: float, price: float, pseudoexec: bool) -> float:
        self.p.commission = self.now("fee" if self._market.maker_fee is None else self.fee)
        for_each_unit = self.now("spread") / 2 * self.p.mult + self.now("unit_fee")
        return super()._getcommission(size, price, pseudoexec) * self.p.mult + abs(size) * for_each_unit

    def get_credit_interest(self, data: bt.DataBase, pos: bt.Position, dt: datetime) -> float:
        if dt == pos.datetime:  # the bar is another asset's
            return 0.0
        self._creditrate = self.now("interest") / 365
        funding = pos.size * data.open[0] * self.now("funding")
        return (super().get_credit_interest(data, pos, dt) + funding) * self.p.mult


class _Broker(bt.brokers.BackBroker):
    """backtrader's broker, at each bar's slippage. It calls `after_open` once its market orders have filled."""

    cash: float
    after_open: Callable[[], None] | None = None

    def next(self) -> None:
        super().next()
        if self.after_open:
            self.after_open()

    def work(self, order: bt.Order, bar: Bar) -> bool:
        """Try a resting order against one asset's prices, and say whether it filled."""
        costs, prices = self.getcommissioninfo(order.data), (bar.open, bar.high, bar.low, order.created.price)
        self.pending.remove(order)
        if order.exectype == order.Limit:
            self.p.slip_perc, costs.fee = 0.0, "maker_fee"
            self._try_exec_limit(order, *prices)
        else:
            self.p.slip_perc = costs.now("slippage")
            self._try_exec_stop(order, *prices, bar.close)
        costs.fee = "fee"
        if order.alive():
            self.pending.append(order)
        else:  # it has valued the account already, before this fill
            held, close = self.positions[order.data], order.data.close[0]
            self.cash, held.adjbase = self.cash + costs.cashadjust(held.size, held.adjbase, close), close
            self._get_value()
        return not order.alive()

    def _try_exec(self, order: bt.Order) -> None:
        costs = self.getcommissioninfo(order.data)
        if costs.can_fill() and RESTS not in order.info:
            self.p.slip_perc = costs.now("slippage")
            super()._try_exec(order)

    def _execute(self, order: bt.Order, ago: int | None = None, price: float | None = None, **terms: object) -> object:
        at_limit = FILLS_AT in order.info and price == order.created.price
        return super()._execute(order, ago, order.info[FILLS_AT] if at_limit else price, **terms)
