"""The backtrader engine: a real Cerebro fills the orders and keeps the account, as a check on the simulator."""

from collections.abc import Callable
from datetime import datetime

import backtrader as bt
import numpy as np
import pandas as pd

from btprep.market import quick
from btprep.market.broker import (
    closed,
    closing_fills,
    exit_fills_first,
    holding,
    mark,
    prices_after_fill,
    restated,
    roll_profit,
    settle,
    turnover,
)
from btprep.market.costs import Commission, Funding, ShortInterest, Slippage, Spread, active_costs, amounts, charge
from btprep.market.exits import PRICE_TOLERANCE, levels, passes
from btprep.market.orders import is_unfilled
from btprep.market.panels import Panel
from btprep.market.settings import Market
from btprep.market.state import (
    FORCED_ORDERS,
    LIMIT,
    Account,
    Bar,
    Fill,
    Holdings,
    Ledger,
    concatenate_rows,
    open_accounts,
    rows_of,
    total,
)

# Takes a row and the account at its close. Returns the account with its order placed, and the position asked for.
PlaceOrder = Callable[[int, Account], tuple[Account, np.ndarray]]

AMPLE_CREDIT = 2**20  # limits and ruin are btprep's rules, so backtrader must refuse no order
NO_MARGIN = 2.0**-60  # likewise for futures. backtrader would read a margin of 0 as 1.
RESTING = "btprep_rests"  # marks an order that the broker tries only when told to
FILLS_AT = "btprep_fills_at"  # a limit's own price, from which its exits are measured
IN_BACKTRADER = Commission, Slippage, Spread, ShortInterest, Funding  # the adapter takes any other cost from the cash


def run_cerebro(market: Market, panel: Panel, first: int, place_order: PlaceOrder) -> Ledger:
    """Trade one account in a Cerebro, from the row `first` to the end."""
    cerebro = make_cerebro(market, panel, range(first, len(panel)))
    cerebro.addstrategy(_BacktestStrategy, market=market, panel=panel, first=first, place_order=place_order)
    return concatenate_rows(cerebro.run()[0].entries)


def make_cerebro(market: Market, panel: Panel, rows: range) -> bt.Cerebro:
    """Build a Cerebro with the market's cash and costs, and a feed for each asset that has a bar in `rows`."""
    cerebro = bt.Cerebro(stdstats=False)
    cerebro.broker = _Broker(cash=market.cash, slip_open=True, checksubmit=False)  # or a ruined short could not close
    for asset, (symbol, own) in enumerate(panel.instruments.items()):
        present = rows.start + np.flatnonzero(panel.bars.present[rows.start : rows.stop, asset])
        if len(present):
            terms = rows_of(panel.bars, (present, asset))
            feed = _Feed(own.loc[panel.times[present[0]] : panel.times[present[-1]]], terms)
            cerebro.adddata(feed, name=symbol)
            cerebro.broker.addcommissioninfo(_Costs(feed, terms), name=symbol)
    return cerebro


class BacktraderAdapter:
    """Keeps an `Account` in step with a `bt.Strategy`'s broker. Call `submit` at a close, and `settle` at the next.

    Every order is backtrader's own: Market, Limit or Stop. But backtrader would try resting orders in the order that
    they were placed, and a new position's exits only a bar later, so the adapter says when to try each. The adapter
    also books what backtrader lacks: splits, dividends, rolls, forced sales and the costs beyond a commission.
    """

    def __init__(self, strategy: bt.Strategy, market: Market, panel: Panel) -> None:
        self._strategy, self._broker, self._market, self._panel = strategy, strategy.broker, market, panel
        feeds = {feed._name: feed for feed in strategy.datas}
        self._feeds = {asset: feeds[symbol] for asset, symbol in enumerate(panel.instruments) if symbol in feeds}
        self._pending: dict[int, bt.Order] = {}
        self._exits: dict[int, tuple[object, dict[str, bt.Order]]] = {}  # by asset: (size, levels), and the orders
        self.account = open_accounts(market, 1, len(panel.instruments))

    def submit(self, row: int, ordered: Account) -> None:
        """Send backtrader whatever `orders.order` has changed in `account`, at the close of `row`."""
        before, self.account = self.account, ordered
        self._bar = bar = self._panel.bar_at(min(row + 1, len(self._panel) - 1))
        self._before = carried = restated(quick, ordered, bar)
        if _has_futures_account(bar):
            self._carry_over(self._panel.bar_at(row))
        changed, limits = ordered.ordered != before.ordered, carried.working.get(LIMIT)
        changed |= (bar.ratio != 1) & is_unfilled(ordered)  # a pending order's units change with a split
        if limits is not None:
            changed |= is_unfilled(carried) | (before.working[LIMIT] > 0)
        for asset in changed.nonzero()[1].tolist():
            self._cancel_order(asset)  # the last order may still be pending
            size, terms = carried.ordered.item(asset), {}
            if limits is not None and limits.item(asset):
                terms = _limit(limits.item(asset), buying=size > carried.size.item(asset))
            if placed := self._strategy.order_target_size(self._feeds[asset], size, **terms):
                self._pending[asset] = placed
        self._broker.after_open = self._fill

    def settle(self) -> Ledger:
        """Bring `account` up to the next close, from what backtrader did on that bar."""
        market, bar, before, held, fills = self._market, self._bar, self._before, self.account, self._fills
        if others := [cost for cost in active_costs(market, bar) if not isinstance(cost, IN_BACKTRADER)]:
            self._broker.add_cash_now(-sum(x.sum() for x in amounts(charge(quick, market, before, fills, bar, others))))
        if bar.has("ratio"):
            self._broker.add_cash_now(roll_profit(quick, before.size, held.size, bar).sum())
        cash = self._broker.getvalue() - total(quick, bar.value(held.size, bar.close))  # getcash omits what it lent
        self.account = mark(quick, market, held, Holdings(held.size, held.entry, cash), bar)
        return Ledger(self.account, fills, charge(quick, market, before, fills, bar), turnover(quick, fills, bar))

    def _carry_over(self, last: Bar) -> None:
        """Restate backtrader's positions in the next bar's units, prices and money, and book the gain in cash."""
        bar, old, new = self._bar, self.account, self._before
        price = last.close * bar.ratio
        gained = new.cash - old.cash + total(quick, bar.value(new.size, price) - last.value(old.size, last.close))
        for asset, feed in self._feeds.items():
            self._broker.getcommissioninfo(feed).p.mult = np.broadcast_to(bar.value(1.0, 1.0), price.shape).item(asset)
            if position := self._broker.getposition(feed):
                position.size, position.price = new.size.item(asset), new.entry.item(asset)
                position.adjbase = price.item(asset)
        self._broker.cash += gained.item()

    def _fill(self) -> None:
        """Try the resting orders once backtrader has filled its market orders, and record all the fills."""
        market, before, bar = self._market, self._before, self._bar
        self._fills = fills = {kind: _no_fill(bar) for kind in ("market", "limit")[: 1 + (LIMIT in before.working)]}
        if "limit" in fills:
            working = bar.can_fill & (before.working[LIMIT] > 0) & ~exit_fills_first(quick, market, before, bar)
            for asset in working.nonzero()[1]:
                self._broker.try_order(self._pending[asset], rows_of(bar, (0, asset)))
        for asset, order in [*self._pending.items()]:
            if not order.alive():
                kind = "limit" if order.exectype == order.Limit else "market"
                _copy_fill(fills[kind], asset, self._pending.pop(asset))
        size, entry = np.zeros((2, *before.size.shape))
        for asset, feed in self._feeds.items():
            position = self._broker.getposition(feed)
            size[0, asset], entry[0, asset] = position.size, position.price
        self.account = held = holding(quick, before, size, entry)
        expected = closing_fills(quick, market, before, held, fills, bar)
        rest, closing = prices_after_fill(quick, before, bar, fills), {kind: _no_fill(bar) for kind in expected}
        fills |= closing
        if market.intrabar and market.exits:
            self._fill_exits(rest, expected["liquidation"].size if "liquidation" in expected else 0 * size)
        for kind in FORCED_ORDERS:
            for asset in expected[kind].size.nonzero()[1].tolist() if kind in expected else ():
                self._force(kind, asset, expected[kind].price.item(asset))
        self.account = closed(quick, held, closing)

    def _fill_exits(self, bar: Bar, liquidated: np.ndarray) -> None:
        prices = levels(quick, self._market, self.account)
        for asset in self._feeds:
            own, level = rows_of((bar, prices), (0, asset))
            orders, side = self._rest_exits(asset, level), np.sign(self.account.size.item(asset))
            working = own.can_fill and not liquidated.item(asset)
            for name in sorted(orders, key=lambda x: _exit_priority(x, side, level, own.open)) if working else ():
                if self._broker.try_order(orders[name], own):
                    gapped = passes(-side, own.open, level[name])
                    self._fills[name].quote[0, asset] = own.open if gapped else level[name]
                    _copy_fill(self._fills[name], asset, orders[name])
                    self._cancel_order(asset)
                    del self._exits[asset]
                    break

    def _force(self, kind: str, asset: int, price: float) -> None:
        """Close a position at this price, as a broker does in a liquidation or a delisting."""
        order = self._strategy.close(self._feeds[asset], **{RESTING: True})
        self._broker.force(order, price)
        _copy_fill(self._fills[kind], asset, order)
        self._fills[kind].quote[0, asset] = price
        self._cancel_order(asset)

    def _rest_exits(self, asset: int, level: dict[str, float]) -> dict[str, bt.Order]:
        """Return the asset's exit orders, placed again if its size or a level has changed. One cancels the others."""
        size = self.account.size.item(asset)
        placed_for, orders = self._exits.get(asset, (None, {}))
        if placed_for != (size, level):
            for order in orders.values():
                self._strategy.cancel(order)
            orders, first = {}, None
            for name, price in level.items() if size else ():
                if price > 0:
                    terms = _limit(price, buying=size < 0) if name == "take_profit" else _stop(price, buying=size < 0)
                    orders[name] = first = self._strategy.close(self._feeds[asset], oco=first, **terms)
            self._exits[asset] = (size, level), orders
        return orders

    def _cancel_order(self, asset: int) -> None:
        if asset in self._pending:
            self._strategy.cancel(self._pending.pop(asset))


def _no_fill(bar: Bar) -> Fill:
    return Fill(np.zeros(bar.open.shape), bar.open.copy(), bar.open.copy())


def _has_futures_account(bar: Bar) -> bool:
    """Return whether backtrader must book each bar's gain in cash, so that point values and units can change."""
    return bar.has("point_value", "ratio")


def _limit(price: float, buying: bool) -> dict[str, float]:
    """Return the arguments of a limit order. backtrader fills on a touch, so the limit is set just past the price."""
    return {"exectype": bt.Order.Limit, "price": _nudged(price, buying), RESTING: True, FILLS_AT: price}


def _stop(price: float, buying: bool) -> dict[str, float]:
    """Return the arguments of a stop order. It is set just short of the price, so that a touch surely triggers it."""
    return {"exectype": bt.Order.Stop, "price": _nudged(price, buying), RESTING: True}


def _nudged(price: float, down: bool) -> float:
    return price * (1 - PRICE_TOLERANCE if down else 1 + PRICE_TOLERANCE)


def _exit_priority(name: str, side: float, level: dict[str, float], opened_at: float) -> float:
    """Return a key that sorts exits into the order in which `fill_exits` tries them."""
    if name == "take_profit":
        return -np.inf if passes(side, opened_at, level[name]) else np.inf
    return -side * level[name]


def _copy_fill(fill: Fill, asset: int, order: bt.Order) -> None:
    fill.size[0, asset], fill.price[0, asset] = order.executed.size, order.executed.price
    if order.exectype == order.Limit:
        fill.quote[0, asset] = order.executed.price


class _BacktestStrategy(bt.Strategy):
    """Asks `place_order` for an order at each close, and keeps a ledger of what backtrader made of it."""

    def __init__(self, market: Market, panel: Panel, first: int, place_order: PlaceOrder) -> None:
        self.adapter, self.row, self.place_order = BacktraderAdapter(self, market, panel), first, place_order
        self.market, self.panel = market, panel
        self.entries: list[Ledger] = []

    def next(self) -> None:
        if self.entries:
            self.entries[-1] = self.adapter.settle()._replace(position=self.entries[-1].position)
        ordered, position = self.place_order(self.row, self.adapter.account)
        self.adapter.submit(self.row, ordered)
        if self.row == len(self.panel) - 1:  # no bar follows, and only the target of this entry counts
            entry = settle(quick, self.market, ordered, self.panel.bar_at(self.row))
        else:
            entry = Ledger(ordered, {}, {}, ())
        self.entries.append(entry._replace(position=position))
        self.row += 1

    prenext = next  # some assets have yet to list


class _Feed(bt.feeds.DataBase):
    """A data feed from arrays. backtrader's own feeds take longer to read a DataFrame's row than to trade it."""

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
    """backtrader's commission and interest, at each bar's rates, and its futures account if the market needs that.

    backtrader has no spread, funding or unit fee, so they are added here.
    """

    params = (("commtype", bt.CommInfoBase.COMM_PERC), ("percabs", True))

    def __init__(self, feed: bt.DataBase, terms: Bar) -> None:
        if _has_futures_account(terms):
            self.p.stocklike, self.p.margin = False, NO_MARGIN
        else:
            self.p.stocklike, self.p.leverage = True, AMPLE_CREDIT
        super().__init__()
        self._feed, self._terms, self._can_fill = feed, terms, terms.can_fill
        self.is_maker = False  # of the order being tried

    def now(self, term: str) -> float:
        values = getattr(self._terms, term)
        return values.item(len(self._feed) - 1) if values.ndim else float(values)

    def can_fill(self) -> bool:
        return self._can_fill[len(self._feed) - 1]

    def _getcommission(self, size: float, price: float, pseudoexec: bool) -> float:
        self.p.commission = self.now("maker_fee" if self.is_maker and self._terms.has("maker_fee") else "fee")
        for_each_unit = self.now("spread") / 2 * self.p.mult + self.now("unit_fee") * self.now("fx")
        return super()._getcommission(size, price, pseudoexec) * self.p.mult + abs(size) * for_each_unit

    def get_credit_interest(self, data: bt.DataBase, pos: bt.Position, dt: datetime) -> float:
        if dt == pos.datetime:  # the bar is another asset's
            return 0.0
        self._creditrate = 0.0 if self.now("futures") else self.now("interest") / 365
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

    def try_order(self, order: bt.Order, bar: Bar) -> bool:
        """Try a resting order against one asset's prices, and return whether it filled."""
        costs, prices = self.getcommissioninfo(order.data), (bar.open, bar.high, bar.low, order.created.price)
        self.pending.remove(order)
        if order.exectype == order.Limit:
            self.p.slip_perc, costs.is_maker = 0.0, True
            self._try_exec_limit(order, *prices)
        else:
            self.p.slip_perc = costs.now("slippage")
            self._try_exec_stop(order, *prices, bar.close)
        costs.is_maker = False
        if order.alive():
            self.pending.append(order)
        else:
            self._revalue(order.data)
        return not order.alive()

    def force(self, order: bt.Order, price: float) -> None:
        """Fill an order at this price, whatever the bar."""
        self.pending.remove(order)
        self._execute(order, ago=0, price=price)
        self._revalue(order.data)

    def add_cash_now(self, amount: float) -> None:
        """Add to the cash at once. `add_cash` would wait for the next bar."""
        self.cash += amount
        self._get_value()

    def _revalue(self, feed: bt.DataBase) -> None:
        """Value the account again, after a fill that came once it had been valued for this bar."""
        held, close = self.positions[feed], feed.close[0]
        adjustment, held.adjbase = self.getcommissioninfo(feed).cashadjust(held.size, held.adjbase, close), close
        self.add_cash_now(adjustment)

    def _try_exec(self, order: bt.Order) -> None:
        costs = self.getcommissioninfo(order.data)
        if costs.can_fill() and RESTING not in order.info:
            self.p.slip_perc = costs.now("slippage")
            super()._try_exec(order)

    def _execute(self, order: bt.Order, ago: int | None = None, price: float | None = None, **terms: object) -> object:
        at_limit = FILLS_AT in order.info and price == order.created.price
        return super()._execute(order, ago, order.info[FILLS_AT] if at_limit else price, **terms)
