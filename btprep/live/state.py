"""The state that a trader carries from bar to bar, and the changes to it that need no bar, such as a split."""

from typing import NamedTuple

import numpy as np
import optree

from btprep.market import Market
from btprep.market.state import PRICE_KEYS, UNSIZED, Account, Array, Nest, floored


class LastReport(NamedTuple):
    """A real account as its owner last reported it. Whatever the trader's account has done since was only on paper."""

    size: Array  # [B, A]
    entry: Array  # [B, A]
    ordered: Array  # [B, A] the units that it was then told to hold
    side: Array  # [B, A] the side that it was told to hold or was stopped out of; 0 once the strategy gives that up
    close: Array  # [B, A]
    ratio: Array  # [B, A] by which dividends and splits have restated the prices since, and with them the above
    equity: Array  # [B, 1]
    halted: Array  # [B, 1] bool
    stale: Array  # [B, 1] bool: a bar has passed with no report


class Orders(NamedTuple):
    """The orders that the user has been given, so that none is given twice. Each is [B, A], in units."""

    latest: Array  # to buy after the last bar, or to sell if negative
    placed: Array  # what will be held once every order has filled
    ahead: Array  # `placed` for a bar that has been answered once and is to be taken again; otherwise NaN


class LiveAccount(NamedTuple):
    """The part of a trader's state that another agent can take over."""

    time: Array  # of the last bar, in epoch seconds
    account: Account
    stake: Array  # [B, 1] the starting cash, which a real account replaces with its own
    opened: Array  # [B, 1] bool: a decision has been made
    real: Array  # [B, 1] bool: the user has reported an account
    close: Array  # [B, A] each asset's last traded price
    memory: dict[str, Array]  # [B, A] what `make_bar` remembers of earlier bars, or NaN
    removed: Array  # [B, A] bool: the user has delisted it
    orders: Orders
    report: LastReport


class Doubts(NamedTuple):
    """The instruments whose latest bar was not believed, and so was taken as missing."""

    reason: Array  # [I] one of `doubts.REASONS`, or 0
    close: Array  # [I] of that bar, or NaN
    units: Array  # [B, A] what is taken to be held meanwhile, or NaN
    confirmed: Array  # [I] bool: the user vouches for the next bar


class Adjustments(NamedTuple):
    """The ratios that link each instrument's next bar to its last, across a dividend, split or roll. Each is [I]."""

    factor: Array  # the features' prices over the feed's
    traded: Array  # the last traded close
    basis: Array  # that over the feed's close, if the feed gave both
    vendor: Array  # and over its adjusted close, if it gave one
    contract: Array
    pending: Array  # the ratio by which the feed has restated its history since


class FeatureState(NamedTuple):
    """What the features remember of the bars so far. Saved states hold these fields in this order."""

    time: Array  # behind the account's, while an agent that has taken over is warming up
    latest: Array  # [I, C] each instrument's last bar as the features had it, NaN before its first
    rows: Array  # [V] the bars that each position's features have had
    layers: dict[str, Nest]  # each `Features` layer's state
    windows: dict[str, Array]  # [V, W, channels] the newest features of each input that has an encoder


class LiveState(NamedTuple):
    """All that a trader carries. It is kept packed into one float64 vector."""

    live: LiveAccount
    doubts: Doubts
    adjustments: Adjustments
    features: FeatureState
    strategy: dict[str, Nest]


def live_account(
    time: Array, account: Account, stake: Array, opened: Array, real: Array, close: Array, memory: dict[str, Array]
) -> LiveAccount:
    """Make a `LiveAccount` whose order has just been given, and which stands as it was last reported."""
    orders = Orders(account.ordered - account.size, account.ordered, np.full(close.shape, np.nan))
    side = np.where(account.barred != 0, account.barred, np.sign(account.target))
    held = (x * real for x in (account.size, account.entry, account.ordered, side, close))
    figures = np.ones_like(close), account.equity * real, account.halted & real, np.zeros_like(real)
    removed, report = np.zeros(close.shape, bool), LastReport._make([*held, *figures])
    return LiveAccount(time, account, stake, opened, real, close, memory, removed, orders, report)


def no_adjustments(instruments: int) -> Adjustments:
    one, blank = np.ones(instruments), np.full(instruments, np.nan)
    return Adjustments(one, blank, blank, blank, blank, one)


def no_doubts(instruments: int, accounts: tuple[int, ...]) -> Doubts:
    zeros = np.zeros(instruments)
    return Doubts(zeros, zeros + np.nan, np.full(accounts, np.nan), zeros > 0)


def with_stake(market: Market, live: LiveAccount) -> Market:
    """Return the market with the account's own starting cash, by which ruin, limits and profit are measured."""
    return market.model_copy(update={"cash": live.stake})


def after_split(state: LiveState, ratios: Array) -> LiveState:
    """Return the state once each asset's prices are `ratios` [B, A] times what they were.

    Every position keeps its value, also in any account that the strategy keeps on paper.
    """

    def restated(part: Nest) -> Nest:
        if isinstance(part, Orders):
            return Orders(*(units / ratios for units in part))
        if isinstance(part, Account):
            part = part.with_working({name: x * ratios for name, x in part.working.items() if name in PRICE_KEYS})
        elif isinstance(part, LastReport):
            part = part._replace(close=part.close * ratios)
        else:
            return part
        return part._replace(size=part.size / ratios, ordered=part.ordered / ratios, entry=part.entry * ratios)

    state = optree.tree_map(restated, state, is_leaf=lambda part: isinstance(part, Account | LastReport | Orders))
    return state._replace(live=state.live._replace(close=state.live.close * ratios))


def take_over_account(market: Market, live: LiveAccount, fresh: LiveAccount) -> LiveAccount:
    """Return the account in another market. It keeps only the entries that the new market's rules use and can clear."""
    account = live.account
    working = fresh.account.with_working({UNSIZED: account.target, **account.working}).working
    account = account._replace(working=working, barred=(account if market.exits else fresh.account).barred)
    return live._replace(account=account, memory={name: live.memory.get(name, x) for name, x in fresh.memory.items()})


def resume_account(market: Market, live: LiveAccount) -> LiveAccount:
    """Let each halted account trade again, with its ruin and limits measured from its equity now."""
    account, halted = live.account, live.account.halted
    equity = np.where(halted, floored(np, with_stake(market, live), account.equity), account.equity)
    account = account._replace(equity=equity, peak=np.where(halted, equity, account.peak), halted=np.zeros_like(halted))
    # The next report counts as a first one, so that neither a deposit nor a mended figure is a profit.
    live = live._replace(real=live.real & ~halted, report=live.report._replace(halted=account.halted))
    return live._replace(account=account, stake=np.where(halted, equity, live.stake))


def hide_orders(live: LiveAccount) -> LiveAccount:
    """Stop showing the latest orders, which the user has had."""
    return live._replace(orders=live.orders._replace(latest=np.zeros_like(live.close)))


def withdraw_orders(live: LiveAccount) -> LiveAccount:
    """Take back the latest orders, which never reached the user."""
    orders, report = live.orders, live.report
    placed = orders.placed - orders.latest
    told = np.where(report.stale | (orders.latest == 0), report.ordered, placed)
    side = np.where((told == 0) & (report.ordered != 0), 0, report.side)
    orders = orders._replace(latest=np.zeros_like(placed), placed=placed)
    return live._replace(orders=orders, report=report._replace(ordered=told, side=side))


def rewind_state(before: LiveState, after: LiveState) -> LiveState:
    """Return the state `before` a bar that is to be taken again, with a note of the orders that it has led to."""
    orders = before.live.orders._replace(
        latest=np.zeros_like(after.doubts.units),
        ahead=np.where(np.isnan(after.doubts.units), after.live.orders.placed, np.nan),
    )
    return before._replace(live=before.live._replace(orders=orders))
