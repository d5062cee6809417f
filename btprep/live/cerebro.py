"""A trained agent as a backtrader strategy, with the rules for reading the times and the status of its feeds."""

import datetime as dt
import math
import sys
import time as clock
from typing import Any

import backtrader as bt
import pandas as pd

from btprep.data.calendar import DAY
from btprep.data.instruments import as_given, as_instruments, by_symbol, is_lone, of_symbol
from btprep.data.names import EVENTS
from btprep.errors import ConfigError, counted, warn
from btprep.live.inputs import NO_EQUITY, frames_of
from btprep.live.levels import NAMES
from btprep.live.model import RefusedBar
from btprep.market import Market
from btprep.market.orders import UNITS_TOLERANCE
from btprep.market.settings import COST_SETTINGS
from btprep.market.state import rests_orders

END_OF_DAY = dt.time(23, 59, 59, 999_000)  # backtrader's readers put a daily bar just after this
FRESH_BARS = 3  # a bar whose stamp is at most this many bars old is live, though its feed has not said so
_SECONDS = {bt.TimeFrame.MicroSeconds: 1e-6, bt.TimeFrame.Seconds: 1, bt.TimeFrame.Minutes: 60}
_PERIODS = {bt.TimeFrame.Weeks: "W", bt.TimeFrame.Months: "M", bt.TimeFrame.Years: "Y"}


class AgentStrategy(bt.Strategy):
    """A `bt.Strategy` that trades as an agent does, deciding from the account of your Cerebro's broker.

    A live feed's backfill only warms the agent up. If the market rests orders, it places Limit and Stop orders.

    Args:
        agent: the `Agent` to trade.
        history: earlier bars to warm up on.
        symbols: which of several feeds to trade. Each feed is named by its symbol.
        times_at_end: true if the feeds stamp each bar with its end, and not its start.
        all_closed: true if a live feed never sends a bar that is still forming.
        journal: a file to add each bar, decision and order to.

    Attributes:
        target: the last decision.
        refused: the orders that the broker refused.
        confirm: set it to true to have the next bar believed, whatever its prices.

    Example:
        import backtrader as bt

        cerebro = bt.Cerebro()
        cerebro.adddata(bt.feeds.PandasData(dataname=test))
        cerebro.broker.setcommission(commission=0.0001, leverage=1024)  # credit, so that no order is refused
        cerebro.addstrategy(bp.AgentStrategy, agent=agent, history=train)
        cerebro.run()
    """

    params = (
        ("agent", None),
        ("history", None),
        ("symbols", None),
        ("times_at_end", False),
        ("journal", None),
        ("all_closed", False),
    )

    def start(self) -> None:
        agent = self.p.agent
        if not hasattr(agent, "live"):
            raise ConfigError("AgentStrategy needs a trained agent: cerebro.addstrategy(AgentStrategy, agent=agent).")
        all_closed = self.p.all_closed or all(map(resampler_of, self.datas))
        self._trader = agent.live(symbols=self.p.symbols, journal=self.p.journal, all_closed=all_closed)
        self._trader.feed.historical = not any(map(is_live, self.datas))
        self._feeds = self._feeds_by_symbol()
        self._traded = self._traded_feeds()
        if self.p.history is not None:
            self._trader.warm_up({name: _as_traded_prices(x) for name, x in as_instruments(self.p.history).items()})
        # The broker charges the costs, so a feed need not have their columns.
        columns = {term.column for name, term in agent.market.terms.items() if term.column and name in COST_SETTINGS}
        self._free = dict.fromkeys(columns - set(self._trader.model.requirements.columns_read), 0.0)
        self._lengths = dict.fromkeys(self._feeds, 0)
        self._starts: dict[str, pd.Timestamp] = {}  # of each feed's last bar
        self._backfill: dict[pd.Timestamp, dict[str, dict[str, float]]] = {}
        self._working: dict[str, tuple[object, list[bt.Order]]] = {}  # each symbol's orders, and what they are for
        self.target: Any = None
        self.confirm = False
        self.refused: list[bt.Order] = []

    def prenext(self) -> None:
        self.next()  # the agent has its own warm-up, and does not wait for every feed to begin

    def next(self) -> None:
        fresh = {symbol: feed for symbol, feed in self._feeds.items() if len(feed) > self._lengths[symbol]}
        self._lengths = {symbol: len(feed) for symbol, feed in self._feeds.items()}
        moments: dict[pd.Timestamp, dict[str, dict[str, float]]] = {}
        for symbol, feed in fresh.items():
            self._starts[symbol] = start = self._start_of(symbol, feed)
            moments.setdefault(start, {})[symbol] = self._bar(feed)
        size = self._trader.feed.schema.bar_seconds
        for time, bars in sorted(moments.items()):
            try:
                self._trader.feed.refuse_future(time)
            except RefusedBar as error:
                warn(f"{error} It was passed over.")
                continue
            if any(is_backfill(fresh[symbol], size) for symbol in bars) or self._trader.feed.is_forming(time):
                self._backfill.setdefault(time, {}).update(bars)
            else:
                self._backfill.pop(time, None)  # it was still forming when it first came
                self._catch_up()
                self._trade(time, bars)

    def _catch_up(self) -> None:
        """Warm up on the backfill, which may overlap the history or follow a lost connection."""
        if self._backfill:
            self._trader.warm_up(self._trader.unseen(as_given(frames_of(self._backfill))))
            self._backfill = {}

    def _trade(self, time: pd.Timestamp, bars: dict[str, dict[str, float]]) -> None:
        if self._trader.feed.has_seen(time):  # as in the hour that a change of the clocks repeats
            self._trader._compare(frames_of({time: bars}))
            warn(f"Passed over the bar at {time.isoformat()}, as the agent is already at {self._trader.time}.")
            return
        self._note_refusals()
        given, equity = {symbol: bar | {"time": time} for symbol, bar in bars.items()}, self.broker.getvalue()
        if not equity and not isinstance(self.broker, bt.brokers.BackBroker):
            warn(f"No order is placed at {time.isoformat()}. {NO_EQUITY.partition('. ')[0]}.")
            self._backfill[time] = bars
            return
        positions = {symbol: self.broker.getposition(feed) for symbol, feed in self._traded.items()}
        units = {symbol: position.size for symbol, position in positions.items()}
        entry = {symbol: position.price for symbol, position in positions.items()}
        equity = equity or sys.float_info.min  # a simulated broker that has nothing is really ruined
        self.target = self._trader.step(given, units=units, equity=equity, entry=entry, confirm=self.confirm)
        self.confirm, doubted = False, self._trader.doubted
        wanted = by_symbol(self._trader.wanted)
        levels = dict.fromkeys(units, dict.fromkeys(NAMES))
        if rests_orders(self.p.agent.market):
            levels = dict.fromkeys(units, self._trader.levels) if is_lone(units) else self._trader.levels
        for symbol in sorted(units, key=lambda symbol: wanted[symbol] > units[symbol]):  # sales pay for purchases
            if symbol not in doubted:  # its resting orders stay as they are
                self._order(symbol, units[symbol], wanted[symbol], levels[symbol])

    def stop(self) -> None:
        if len(self.refused) > 1:
            warn(f"The broker refused {counted(len(self.refused), 'order')} in all. They are in strategy.refused.")
        if self._backfill and self.target is None:
            warn("The agent placed no order, since its feed never went live. A live feed must send the LIVE notice.")
        elif self.target in (None, dict.fromkeys(self._traded)):
            warn(
                f"The agent made no decision, since it needs {self._trader.model.requirements.warmup:,} bars to warm "
                "up. Supply more bars, or earlier ones as history."
            )

    def _feeds_by_symbol(self) -> dict[str, bt.DataBase]:
        if any(feed.replaying for feed in self.datas):
            raise ConfigError("The agent decides on closed bars. Use adddata or resampledata in place of replaydata.")
        market = self.p.agent.market
        if len(self.datas) == 1 and not (self.p.symbols or market.one_account or isinstance(self.p.history, dict)):
            return by_symbol(self.data)
        feeds = {feed._name: feed for feed in self.datas}
        if len(feeds) < len(self.datas) or is_lone(feeds):
            raise ConfigError("Name each feed by its own symbol, as in cerebro.adddata(feed, name='eth').")
        return feeds

    def _traded_feeds(self) -> dict[str, bt.DataBase]:
        layout = self._trader._fix_symbols(self._feeds)
        if len(layout.accounts) > 1:
            raise ConfigError(
                "The agent trades each instrument in an account of its own, but a Cerebro has one broker. "
                f"Say which to trade, as with symbols=[{layout.traded[0]!r}]."
            )
        fed = set(map(layout.find, self._feeds))
        if unfed := [symbol for at, symbol in enumerate(layout.symbols) if at not in fed]:
            raise ConfigError(f"The agent needs {unfed[0]}. Add it, as with cerebro.adddata(feed, name={unfed[0]!r}).")
        traded = {symbol: self._feeds[symbol] for symbol in layout.traded}
        for symbol, feed in traded.items():
            _check_scheme(self.p.agent.market, symbol, self.broker, feed)
        return traded

    def _bar(self, feed: bt.DataBase) -> dict[str, float]:
        bar = self._free | {name: getattr(feed.lines, name)[0] for name in feed.getlinealiases() if name != "datetime"}
        if math.isnan(bar["volume"]):
            del bar["volume"]
        if "raw_close" in bar or "adj_close" in bar:  # the broker trades at the feed's prices, adjusted or not
            return {name: x for name, x in bar.items() if name not in EVENTS} | {"raw_close": bar["close"]}
        return bar

    def _start_of(self, symbol: str, feed: bt.DataBase) -> pd.Timestamp:
        known = self._trader.feed
        zoned = known.schema.zoned if known.zoned is None else known.zoned
        start = start_of_bar(feed, zoned, known.schema.bar_seconds, self.p.times_at_end, self._starts.get(symbol))
        return self._trader._restamp(start)

    def _order(self, symbol: str, held: float, wanted: float, levels: dict[str, Any]) -> None:
        """Leave the symbol's orders as they are if they all still serve, and otherwise place them anew."""
        purpose, orders = self._working.get(symbol, (None, []))
        if orders and purpose == (held, wanted, levels):
            return
        for order in orders:
            self.cancel(order)
        feed, limit, covered = self._traded[symbol], levels["limit"], levels["exit_units"] or 0.0
        if met := math.isclose(held, wanted, rel_tol=UNITS_TOLERANCE):
            covered = covered and held  # or an exit would leave dust
        kept = math.copysign(min(abs(held), abs(covered)), held) if held * covered > 0 else 0.0
        terms: dict[str, Any] = {"exectype": bt.Order.Limit, "price": limit} if limit else {}
        orders = []
        if limit and kept * (wanted - held) < 0:  # the limit or an exit may close these units, but not both
            covered = kept = wanted if wanted * held > 0 else 0.0
            orders = self._exits(feed, held - kept, levels)
            terms["oco"] = orders[0]
        if not met:
            terms |= {} if covered == kept else {"transmit": False}  # it goes with its exits, as a bracket
            orders.append(parent := self.order_target_size(feed, wanted, **terms))
            orders += self._exits(feed, covered - kept, levels, parent)
        self._working[symbol] = (held, wanted, levels), orders + self._exits(feed, kept, levels)

    def _exits(
        self, feed: bt.DataBase, units: float, levels: dict[str, Any], parent: bt.Order | None = None
    ) -> list[bt.Order]:
        """Place a Stop and a Limit to close these units. One cancels the other, and both wait for any `parent`."""
        kinds = {bt.Order.Stop: levels["stop"], bt.Order.Limit: levels["take_profit"]}
        prices, orders = {kind: price for kind, price in kinds.items() if price and units}, list[bt.Order]()
        for kind, price in prices.items():
            last, first = len(orders) == len(prices) - 1, next(iter(orders), None)
            link = {"oco": first} if parent is None else {"parent": parent, "transmit": last}
            orders.append((self.sell if units > 0 else self.buy)(feed, abs(units), price, exectype=kind, **link))
        return orders

    def _note_refusals(self) -> None:
        """Record the orders that the broker refused. This is not in `notify_order`, which a subclass may replace."""
        done: list[bt.Order] = []
        for symbol, (_, orders) in self._working.items():
            if ended := [order for order in orders if not order.alive()]:
                self._working[symbol], done = (None, [order for order in orders if order.alive()]), done + ended
        for order in done:
            if order.status in (order.Margin, order.Rejected):
                self.refused.append(order)
                if len(self.refused) == 1:
                    warn(
                        f"The broker refused the order of {bt.num2date(order.created.dt):%Y-%m-%d %H:%M} for "
                        f"{order.created.size:,.6g} units ({order.getstatusname()}), so this run differs from a "
                        "backtest. A whole position leaves no cash for fees or a gap. To give it credit, as btprep "
                        "does, call cerebro.broker.setcommission(commission=fee, leverage=1024), or for a future "
                        "lower its margin."
                    )


def _as_traded_prices(history: pd.DataFrame) -> pd.DataFrame:
    """Take adjusted prices for the traded ones, as the broker does."""
    return history.assign(raw_close=history["close"], **{name: 0.0 for name in EVENTS if name in history})


def _check_scheme(market: Market, symbol: str, broker: bt.BrokerBase, feed: bt.DataBase) -> None:
    """Refuse a commission scheme under which the broker values the symbol otherwise than the agent does."""
    scheme, term = broker.getcommissioninfo(feed), market.terms.get("multiplier")
    if isinstance(broker, bt.brokers.BackBroker) and ("fx" in market.terms or (term and term.varies)):
        raise ConfigError(
            "backtrader's simulated broker has one currency and one multiplier for each feed, but the market has an fx "
            'or a multiplier that varies. Use agent.backtest(bars, engine="backtrader"), which has both.'
        )
    if not term and not (scheme.stocklike and scheme.p.mult == 1):
        raise ConfigError(
            "The agent sizes positions as units times price, but the broker keeps a futures account. Call "
            "setcommission with stocklike=True, and no margin or mult, or give the market a multiplier."
        )
    if term and not term.varies:
        multiplier = term.values([symbol], {}, {}).item()
        misvalued = multiplier != 1 if scheme.stocklike else scheme.p.leverage != 1
        if misvalued or scheme.p.mult != multiplier:
            raise ConfigError(
                f"The agent trades contracts{of_symbol(symbol)} with a multiplier of {multiplier:g}, so the broker "
                f"must too. Call setcommission with mult={multiplier:g}, a small margin, and a commission in money for "
                "each contract. Give no leverage, with which backtrader counts a future's open profit twice."
            )


def is_live(feed: bt.DataBase) -> bool:
    return bool(_source(feed).islive())


def resampler_of(feed: bt.DataBase) -> bt.Resampler | None:
    return next((x for x, *_ in feed._filters if isinstance(x, bt.Resampler)), None)


def is_backfill(feed: bt.DataBase, bar_seconds: float) -> bool:
    """Whether the latest bar is an old one, which a live feed sends as it connects."""
    source = _source(feed)
    if not source.islive() or source._laststatus == source.LIVE:
        return False
    age = clock.time() - pd.Timestamp(bt.num2date(feed.datetime[0])).timestamp()
    return source._laststatus == source.DELAYED or age > FRESH_BARS * bar_seconds


def start_of_bar(
    feed: bt.DataBase, zoned: bool, bar_seconds: float, times_at_end: bool, previous: pd.Timestamp | None
) -> pd.Timestamp:
    """Return when the latest bar began: in UTC if `zoned`, and otherwise on the feed's own clock.

    backtrader holds every stamp in UTC, whatever zone it was given in or is shown in.
    """
    zone = _source(feed)._tzinput or feed._tz or dt.UTC
    stamp = pd.Timestamp(bt.num2date(feed.datetime[0]), tz="UTC")
    stamp, exact = stamp.tz_convert(zone), stamp.round("ms").tz_convert(zone)  # its floats are not exact
    resampler = resampler_of(feed)
    daily = resampler.p.timeframe >= bt.TimeFrame.Days if resampler else bar_seconds >= DAY

    def shown(time: pd.Timestamp) -> pd.Timestamp:
        return time.tz_convert("UTC") if zoned else time.tz_localize(None)

    if resampler and resampler.p.timeframe in _SECONDS:
        size = pd.Timedelta(seconds=_SECONDS[resampler.p.timeframe] * resampler.p.compression)
        start = _start_of_resampled(exact, size, resampler.p)
        # With rightedge=False, the feed's very last bar alone has its left edge for a stamp.
        return shown(start + size if shown(start) == previous and not resampler.p.rightedge else start)
    # These stamp a day with the end of its session, which in some zones rounds to the next midnight.
    at_its_end = resampler.p.timeframe == bt.TimeFrame.Days if resampler else _is_a_daily_file(feed)
    if stamp.time() > END_OF_DAY or (daily and (resampler or at_its_end or stamp.time() == feed.p.sessionend)):
        day = (stamp.tz_localize(None) - pd.Timedelta(milliseconds=int(at_its_end))).normalize()
        if resampler and resampler.p.timeframe in _PERIODS:
            day = (day.to_period(_PERIODS[resampler.p.timeframe]) - (resampler.p.compression - 1)).start_time
        return shown(day.tz_localize(zone, nonexistent="shift_forward", ambiguous=True))
    if times_at_end and not bar_seconds:
        raise ConfigError("times_at_end needs the size of the bars, but the agent has met none. Give it history.")
    return shown(exact - pd.Timedelta(seconds=bar_seconds * times_at_end))


def _start_of_resampled(stamp: pd.Timestamp, size: pd.Timedelta, settings: bt.AutoInfoClass) -> pd.Timestamp:
    """Return the start of a resampled bar, which is stamped with its right edge or with the last bar in it.

    Edges are counted from midnight.
    """
    if not settings.bar2edge:
        return stamp - size
    if not (settings.rightedge and settings.adjbartime):
        stamp += settings.boundoff * size / settings.compression
    wall = stamp.tz_localize(None)
    return stamp - ((wall - wall.normalize()) % size or size)


def _is_a_daily_file(feed: bt.DataBase) -> bool:
    return isinstance(feed, bt.CSVDataBase) and feed._timeframe >= bt.TimeFrame.Days


def _source(feed: bt.DataBase) -> bt.DataBase:
    """Return the feed that has the connection. One that is added twice, as for resampling, is only a clone."""
    return _source(feed.data) if feed._clone else feed
