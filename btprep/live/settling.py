"""How a trader's account gets through a bar, on paper or as the user reports it, and through a split or a halt."""

import numpy as np
import optree
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.graphs import Nest, restart
from btprep.live.state import LiveAccount, LiveState
from btprep.market import Market
from btprep.market.accounts import per_position
from btprep.market.broker import added, average_price, floored, holding, mark, settle, total, worth
from btprep.market.exits import fill_exits, slipped
from btprep.market.orders import exposure, is_choosing, is_unmet, sized
from btprep.market.state import LIMIT, PRICE_KEYS, UNSIZED, Account, Bar, Holdings, open_accounts


def staked(market: Market, live: LiveAccount) -> Market:
    """The market with the account's own starting cash, by which ruin, limits and realised profit are measured."""
    return market.model_copy(update={"cash": live.stake})


def settle_live(market: Market, live: LiveAccount, bar: Bar, report: tf.Tensor) -> LiveAccount:
    """The account at the bar's close. `report` [3, B, A] has a real one's units, equity and entry prices, or NaN."""
    units, equity, entry = report[0], report[1][:, :1], report[2]
    reported = ~tf.math.is_nan(equity)
    first = reported & ~(live.real & live.opened)
    live = _rescaled(market, live, equity, first & (equity > 0))
    market, before = staked(market, live), live.account

    paper, _ = settle(tnp, market, before, bar)
    entry = tnp.where(tf.math.is_nan(entry), _likely_entry(before, units, bar), entry)
    real = holding(tnp, before, units, entry)
    if market.intrabar and market.exits:
        real = restart(tnp, first, real, _after_exits(market, before, real, paper, bar))
    cash = equity - total(tnp, worth(market, units, bar.close))
    account = restart(tnp, reported, mark(tnp, market, real, Holdings(units, entry, cash), bar.close), paper)

    waiting = account._replace(age=before.age, bars_held=before.bars_held)  # its time starts with its first decision
    account = restart(tnp, live.opened, account, waiting)
    account = _adopted(market, account, bar, first | (reported & _has_strayed(market, account, bar)))
    return live._replace(account=account, real=live.real | reported)


def order_to_place(account: Account) -> np.ndarray:
    """The units to buy at the next open, or to sell if negative: [B, A]."""
    return np.where(is_unmet(account), account.ordered - account.size, 0.0)


def after_split(state: LiveState, ratios: np.ndarray) -> LiveState:
    """The state once each asset's prices are `ratios` [B, A] times what they were. Every position keeps its value.

    That goes for any account that the strategy keeps on paper too.
    """

    def restated(part: Nest) -> Nest:
        if not isinstance(part, Account):
            return part
        part = part.remembering({name: x * ratios for name, x in part.working.items() if name in PRICE_KEYS})
        return part._replace(size=part.size / ratios, ordered=part.ordered / ratios, entry=part.entry * ratios)

    state = optree.tree_map(restated, state, is_leaf=lambda part: isinstance(part, Account))
    return state._replace(live=state.live._replace(close=state.live.close * ratios))


def taken_over(market: Market, live: LiveAccount) -> LiveAccount:
    """The account in another market. It keeps only what that market's rules remember, and could lift."""
    account, fresh = live.account, open_accounts(market, *live.close.shape)
    working = fresh.remembering({UNSIZED: account.target, **account.working}).working
    return live._replace(account=account._replace(working=working, barred=(account if market.exits else fresh).barred))


def resumed(market: Market, live: LiveAccount) -> LiveAccount:
    """With each halted account trading again, and its ruin and limits measured from its equity now."""
    account, halted = live.account, live.account.halted
    equity = np.where(halted, floored(np, staked(market, live), account.equity), account.equity)
    account = account._replace(equity=equity, peak=np.where(halted, equity, account.peak), halted=np.zeros_like(halted))
    # The next report counts as a first one, so that neither a deposit nor a mended figure is a profit.
    return live._replace(account=account, stake=np.where(halted, equity, live.stake), real=live.real & ~halted)


def _rescaled(market: Market, live: LiveAccount, equity: tf.Tensor, where: tf.Tensor) -> LiveAccount:
    """The account scaled to a real `equity`, since the change from paper money is neither a profit nor a loss."""
    account = live.account
    scale = tnp.where(where, equity / floored(tnp, staked(market, live), account.equity), 1)
    return live._replace(
        stake=live.stake * scale, account=account._replace(equity=account.equity * scale, peak=account.peak * scale)
    )


def _likely_entry(before: Account, units: tf.Tensor, bar: Bar) -> tf.Tensor:
    """The average price, if whatever the user traded filled at its limit, or else at this open."""
    fill = slipped(tnp, units - before.size, bar.open, bar)
    if (limit := before.working.get(LIMIT)) is not None:
        fill = fill._replace(price=tnp.where(limit > 0, limit, fill.price))
    return average_price(tnp, before, units, fill)


def _after_exits(market: Market, before: Account, real: Account, paper: Account, bar: Bar) -> Account:
    """A real account in which each side is barred that a resting exit has closed, or should have.

    A position that went unasked was closed by one. One that is still there is due to go if the bar touched its stop or
    closed beyond its take-profit.
    """
    long = real.size > 0
    sure = bar._replace(
        open=bar.close, high=tnp.where(long, bar.close, bar.high), low=tnp.where(long, bar.low, bar.close)
    )
    overdue = -tf.sign(added(fill.size for fill in fill_exits(tnp, market, real, sure).values()))
    on_paper = tnp.where(paper.barred != before.barred, paper.barred, 0)
    gone = tnp.where(before.size * before.ordered > 0, tf.sign(before.size), on_paper)
    side = tnp.where(real.size == 0, gone, overdue)
    return real._replace(
        barred=tnp.where(side != 0, side, real.barred), ordered=tnp.where(side * real.ordered > 0, 0, real.ordered)
    )


def _has_strayed(market: Market, account: Account, bar: Bar) -> tf.Tensor:
    """Whether the strategy is about to choose, off the side that an order had to take it to: [B, P]."""
    had_to = bar.can_fill & (account.working.get(LIMIT, 0) == 0)
    wrong = per_position(market, tnp.where(had_to, abs(tf.sign(account.size) - tf.sign(account.ordered)), 0)) > 0
    return wrong & is_choosing(market, account, bar)


def _adopted(market: Market, account: Account, bar: Bar, where: tf.Tensor) -> Account:
    """What is held becomes the target, so the strategy chooses from where the user really stands."""
    held = exposure(tnp, market, account, bar.close)
    return account._replace(
        target=tnp.where(where, held, account.target),
        ordered=tnp.where(where, tnp.where(held == 0, 0, account.size), account.ordered),  # a pair's lone leg is closed
        bars_held=tnp.where(where, 0, account.bars_held),
    ).remembering({UNSIZED: tnp.where(where, held / sized(1.0, bar), account.unsized)})
