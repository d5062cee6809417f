"""Takes a trader's account through a bar, on paper or as the user reports it, and gives its orders.

A real account goes through a bar with no report on paper. Its next report is set against its last, and not against
that paper account, so no fill, stop-out, peak or halt on paper is taken for a real one.
"""

import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.graphs import tree_where
from btprep.data.adjusting import LEAST_SPLIT, is_split
from btprep.live.doubts import SAME_UNITS
from btprep.live.state import LastReport, LiveAccount, Orders, with_stake
from btprep.market import Market
from btprep.market.broker import average_price, holding, mark, restated, restated_units, settle
from btprep.market.exits import fill_exits, slipped
from btprep.market.orders import UNITS_TOLERANCE, exposure, is_choosing, units_for
from btprep.market.state import LIMIT, UNSIZED, Account, Bar, Holdings, added, per_position, total


class Report(NamedTuple):
    """The user's report of a real account at one close. NaN is unknown."""

    units: tf.Tensor  # [B, A]
    equity: tf.Tensor  # [B, 1]
    entry: tf.Tensor  # [B, A]

    @property
    def given(self) -> tf.Tensor:
        return ~tf.math.is_nan(self.equity)


def is_first(live: LiveAccount, report: Report) -> tf.Tensor:
    """Whether a real account takes the place of one on paper with this report: [B, 1]."""
    return report.given & ~(live.real & live.opened)


def settle_on_paper(market: Market, live: LiveAccount, bar: Bar) -> LiveAccount:
    """Return the account at the close of a bar that has no report."""
    ledger, live = settle(tnp, with_stake(market, live), live.account, bar), _restated(live, bar)
    before, paper = live.account, ledger.after
    paper = _hold_clocks(live, paper._replace(peak=tnp.where(live.real, before.peak, paper.peak)))
    if "cash_rate" in market.terms or market.costs:  # as in a backtest, nothing accrues before the first decision
        paper = tree_where(tnp, live.opened | live.real, paper, before)
    # Someone who follows a paper account's orders must still be told to make its forced sale.
    held = paper.size - ledger.fills["liquidation"].size if "liquidation" in ledger.fills else paper.size
    orders = live.orders._replace(placed=tnp.where(bar.can_fill, held, live.orders.placed))
    return live._replace(account=paper, orders=orders)


def settle_live(market: Market, live: LiveAccount, bar: Bar, report: Report, doubted: tf.Tensor) -> LiveAccount:
    """Return the account at the bar's close. Nothing that a report says of the `doubted` assets [B, A] is believed."""
    paper, first = settle_on_paper(market, live, bar), is_first(live, report)
    live = paper._replace(account=restated(tnp, live.account, bar))
    report = _without_doubted(live.report, _after_split(live.report, report), doubted & ~first)
    live = live._replace(stake=tnp.where(first & (report.equity > 0), report.equity, live.stake))
    market = with_stake(market, live)
    real, overruled = _as_reported(market, live, paper.account, bar, report)
    real = _hold_clocks(live, real)
    real = _adopt_position(market, real, bar, first | overruled | _is_off_side(market, real, bar))

    lapsed = report.given & (bar.can_fill | first | ~_is_working(live, real.size))
    orders = live.orders._replace(placed=tnp.where(lapsed, real.size, live.orders.placed))
    account = tree_where(tnp, report.given, real, paper.account)
    return live._replace(account=account, real=live.real | report.given, orders=orders)


def clear_orders(live: LiveAccount) -> LiveAccount:
    """Start a bar with no order given for it, other than any from when the same bar was first taken."""
    _, placed, ahead = live.orders
    placed = tnp.where(tf.math.is_nan(ahead), placed, ahead)
    return live._replace(orders=Orders(tf.zeros_like(placed), placed, ahead + np.nan))


def place_orders(live: LiveAccount, where: tf.Tensor) -> LiveAccount:
    """Order what is wanted and has not been ordered yet, for the assets marked in `where`."""
    wanted, placed = live.account.ordered, live.orders.placed
    due = where & ~_is_same(wanted, placed)
    latest = tnp.where(due, wanted - placed, 0)
    return live._replace(orders=live.orders._replace(latest=latest, placed=tnp.where(where, wanted, placed)))


def mark_unreported(live: LiveAccount, traded: tf.Tensor) -> LiveAccount:
    """Mark the real accounts that have `traded` a bar as having moved on since their last report."""
    last, side = live.report, _side(live.account)
    last = last._replace(side=tnp.where(side == last.side, side, 0), stale=last.stale | (traded & live.real))
    return live._replace(report=last)


def record_report(live: LiveAccount, reported: tf.Tensor, doubted: tf.Tensor) -> LiveAccount:
    """Remember the accounts that were `reported` at this close, except for their `doubted` assets."""
    account, last = live.account, live.report
    held = account.size, account.entry, account.ordered, _side(account), live.close, tf.ones_like(live.close)
    held = tree_where(tnp, doubted, last[: len(held)], held)
    now = LastReport._make([*held, account.equity, account.halted, tf.zeros_like(last.stale)])
    return live._replace(report=tree_where(tnp, reported, now, last))


def undo_decision(account: Account, before: Account, where: tf.Tensor) -> Account:
    """Undo what a decision has done to the assets marked in `where`."""

    def kept(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        return tnp.where(where, old, new) if new.shape == where.shape else new  # some sums are the whole account's

    return tf.nest.map_structure(kept, before, account)


def _side(account: Account) -> tf.Tensor:
    return tnp.where(account.barred != 0, account.barred, tf.sign(account.target))


def _hold_clocks(live: LiveAccount, after: Account) -> Account:
    """Keep an account's clocks at rest until its first decision."""
    age = tnp.where(live.opened, after.age, live.account.age)
    return after._replace(age=age, bars_held=tnp.where(live.opened, after.bars_held, live.account.bars_held))


def _restated(live: LiveAccount, bar: Bar) -> LiveAccount:
    """Carry the account's orders and its last report over to this bar's prices."""
    last, units = live.report, functools.partial(restated_units, tnp, bar=bar)
    last = last._replace(
        size=units(last.size),
        ordered=units(last.ordered),
        entry=last.entry * bar.ratio,
        close=last.close * bar.ratio,
        ratio=tnp.where(bar.futures != 0, last.ratio, last.ratio * bar.ratio),
    )
    orders = Orders(*map(units, live.orders))
    return live._replace(orders=orders, report=last)


def _after_split(last: LastReport, report: Report) -> Report:
    """Restate a report that still has the units from before an announced split, as a broker's may for some hours."""
    lags = is_split(last.ratio, "units") & (abs(report.units / (last.size * last.ratio) - 1) < SAME_UNITS)
    ratio = tnp.where(lags, last.ratio, 1)
    return report._replace(units=report.units / ratio, entry=report.entry * ratio)


def _without_doubted(last: LastReport, report: Report, doubted: tf.Tensor) -> Report:
    """Put the last report in place of this one for the doubted assets, and for an equity that their prices move."""
    at_stake = tf.reduce_any(doubted & (report.units != 0), axis=1, keepdims=True)
    return Report(
        tnp.where(doubted, last.size, report.units),
        tnp.where(at_stake & report.given, last.equity, report.equity),
        tnp.where(doubted, last.entry, report.entry),
    )


def _as_reported(
    market: Market, live: LiveAccount, paper: Account, bar: Bar, report: Report
) -> tuple[Account, tf.Tensor]:
    """Return the real account at this close, and the assets whose target was set by a stop or a halt on paper."""
    first, (units, equity, entry) = is_first(live, report), report
    before = _last_real_account(live, report)
    entry = tnp.where(tf.math.is_nan(entry), _likely_entry(before, units, bar), entry)
    real = holding(tnp, before, units, entry)
    if market.intrabar and market.exits:
        real = tree_where(tnp, first, real, _after_exits(market, live, real, paper, bar))
    cash = equity - total(tnp, bar.value(units, bar.close))
    real = mark(tnp, market, real, Holdings(units, entry, cash), bar)

    # A broker pays a dividend in cash, and rounds a split in its own way. Neither is a reason to trade.
    slack = tf.minimum(abs(tf.math.log(live.report.ratio)), np.log(LEAST_SPLIT["units"])) * (1 + UNITS_TOLERANCE)
    met = (slack > 0) & (abs(tf.math.log(units / real.ordered)) <= slack)
    real = real._replace(ordered=tnp.where(met, units, real.ordered))

    ordered_on_paper = live.report.stale & ~_is_same(real.ordered, live.report.ordered)
    on_paper = ordered_on_paper & (real.ordered != units) & (real.ordered != 0)  # such an order is sized again
    resized = units_for(tnp, market, real.target * real.equity, bar)
    overruled = (before.barred != live.account.barred) | (before.halted != live.account.halted)
    return real._replace(ordered=tnp.where(on_paper, resized, real.ordered)), overruled


def _last_real_account(live: LiveAccount, report: Report) -> Account:
    """Return the account before this bar, less whatever happened to it only on paper."""
    account, last, first = live.account, live.report, is_first(live, report)
    followed = ~last.stale | ((report.units == account.size) & (account.size != 0))
    fresh = first & (report.equity > 0)  # the change from paper money is neither a profit nor a loss
    return account._replace(
        size=tnp.where(followed, account.size, last.size),
        entry=tnp.where(followed, account.entry, last.entry),
        barred=tnp.where(first | (last.stale & (account.barred != last.side)), 0, account.barred),
        equity=tnp.where(fresh, report.equity, last.equity),
        peak=tnp.where(fresh, report.equity, account.peak),
        halted=last.halted,
    )


def _is_working(live: LiveAccount, units: tf.Tensor) -> tf.Tensor:
    """Mark where a real account's last order may still be waiting at the broker, if no bar has let it fill."""
    last = live.report
    return _is_same(live.orders.placed, last.ordered) & ((units - last.size) * (last.ordered - units) >= 0)


def _is_same(units: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    return abs(units - other) <= UNITS_TOLERANCE * abs(units)


def _likely_entry(before: Account, units: tf.Tensor, bar: Bar) -> tf.Tensor:
    """Estimate the average price, if whatever the user traded filled at its limit, or else at this open."""
    fill = slipped(tnp, units - before.size, bar.open, bar)
    if (limit := before.working.get(LIMIT)) is not None:
        fill = fill._replace(price=tnp.where(limit > 0, limit, fill.price))
    return average_price(tnp, before, units, fill)


def _after_exits(market: Market, live: LiveAccount, real: Account, paper: Account, bar: Bar) -> Account:
    """Bar each side of a real account that a resting exit has closed, or should have.

    A reported position that went unasked was closed by one. One that is still there is due to go if the bar touched
    its stop or closed beyond its take-profit.
    """
    long, last = real.size > 0, live.report
    high, low = tnp.where(long, bar.close, bar.high), tnp.where(long, bar.low, bar.close)
    sure = bar._replace(open=bar.close, high=high, low=low)
    overdue = -tf.sign(added(fill.size for fill in fill_exits(tnp, market, real, sure).values()))
    was_told = ~last.stale | (paper.barred == last.side)
    stopped_at_once = tnp.where((paper.barred != live.account.barred) & was_told, paper.barred, 0)
    gone = tnp.where((last.size * last.ordered > 0) & (last.side != 0), tf.sign(last.size), stopped_at_once)
    side = tnp.where(real.size == 0, gone, overdue)
    ordered = tnp.where(side * real.ordered > 0, 0, real.ordered)
    return real._replace(barred=tnp.where(side != 0, side, real.barred), ordered=ordered)


def _is_off_side(market: Market, account: Account, bar: Bar) -> tf.Tensor:
    """Mark the positions [B, P] that are about to be chosen while off the side that their order should have reached."""
    had_to = bar.can_fill & (account.working.get(LIMIT, 0) == 0)
    wrong = per_position(market, tnp.where(had_to, abs(tf.sign(account.size) - tf.sign(account.ordered)), 0)) > 0
    return wrong & is_choosing(market, account, bar)


def _adopt_position(market: Market, account: Account, bar: Bar, where: tf.Tensor) -> Account:
    """Make what is held the target, so that the strategy chooses from where the user really stands."""
    held = exposure(tnp, market, account, bar)
    unsized = tnp.where(bar.sizing > 0, held / bar.sizing, held)
    return account._replace(
        target=tnp.where(where, held, account.target),
        ordered=tnp.where(where, tnp.where(held == 0, 0, account.size), account.ordered),  # a pair's lone leg is closed
        bars_held=tnp.where(where, 0, account.bars_held),
    ).with_working({UNSIZED: tnp.where(where, unsized, account.unsized)})
