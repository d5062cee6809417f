"""All that a trader carries from bar to bar, in one float64 vector, which is cheap to pass and simple to keep."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.graphs import Nest, restart
from btprep.market import Market
from btprep.market.broker import Account, Array, Bar, Holdings, floored, mark, per_position, settle, total
from btprep.market.orders import is_forced, side_held


class Book(NamedTuple):
    """The part that belongs to the account, and that another agent can take over."""

    time: Array  # of the last bar, in epoch seconds
    account: Account
    stake: Array  # [B, 1] the starting cash, which a real account replaces with its own
    opened: Array  # [B, 1] bool: a decision has been made
    real: Array  # [B, 1] bool: the user has reported an account
    close: Array  # [B, A] each asset's last
    day: Array  # [B, A] of its last bar
    last_action: Array  # [B, P]


class Mind(NamedTuple):
    """The part that means something only to one policy."""

    time: Array  # behind the book's, while an agent that has taken over is warming up
    latest: Array  # [I, C] each instrument's last bar, NaN before its first
    filled: Array  # [I, C] the last value of each column that was not blank
    rows: Array  # [V] the bars that each view has had
    features: dict[str, Nest]  # each `Features` layer's state
    windows: dict[str, Array]  # [V, lookback + W, channels] each stream's newest features
    memory: Array  # [B, P, S]


class State(NamedTuple):
    book: Book
    mind: Mind


def flat(nest: Nest) -> np.ndarray:
    return np.concatenate(tf.nest.flatten(nest), axis=None, dtype=np.float64)


class Packing:
    """Between nests like `example` and flat vectors. float64 holds their float32, int32 and bool values exactly."""

    def __init__(self, example: Nest) -> None:
        self._example = tf.nest.map_structure(np.asarray, example)
        self._leaves = tf.nest.flatten(self._example)
        self._sizes = [leaf.size for leaf in self._leaves]
        self.size = sum(self._sizes)

    def pack(self, nest: Nest) -> tf.Tensor:
        leaves = [tf.cast(leaf, tf.float64) for leaf in tf.nest.flatten(nest)]
        return tf.concat([tf.reshape(x, [size]) for x, size in zip(leaves, self._sizes, strict=True)], axis=0)

    def unpack(self, vector: tf.Tensor) -> Nest:
        pairs = zip(tf.split(vector, self._sizes), self._leaves, strict=True)
        return tf.nest.pack_sequence_as(self._example, [tf.cast(tf.reshape(x, y.shape), y.dtype) for x, y in pairs])

    def read(self, vector: np.ndarray) -> Nest:
        """`unpack` in NumPy, from the start of the vector."""
        pairs = zip(accumulate(self._sizes), self._leaves, strict=True)
        leaves = [vector[end - x.size : end].reshape(x.shape).astype(x.dtype) for end, x in pairs]
        return tf.nest.pack_sequence_as(self._example, leaves)


def staked(market: Market, book: Book) -> Market:
    """Ruin, limits and realised profit are measured against the account's own starting cash."""
    return market.model_copy(update={"cash": book.stake})


def settle_book(market: Market, book: Book, bar: Bar, report: tf.Tensor) -> Book:
    """The book at the bar's close. `report` [3, B, A] has a real account's units, equity and entry prices, or NaN."""
    units, equity, entry = report[0], report[1][:, :1], report[2]
    reported = ~tf.math.is_nan(equity)
    first = reported & ~(book.real & book.opened)
    book = _rescaled(market, book, equity, first & (equity > 0))
    market, before = staked(market, book), book.account

    # Whatever the user traded is taken to have filled at this open, which gives an entry price if none is reported.
    asked = before._replace(ordered=tnp.where(reported, units, before.ordered))
    paper, _ = settle(tnp, market, asked, bar._replace(present=bar.present | reported))
    entry = tnp.where(tf.math.is_nan(entry), paper.entry, entry)
    real = mark(tnp, market, before, Holdings(units, entry, equity - total(tnp, units * bar.close)), bar.close)
    account = restart(tnp, reported, real, paper)

    waiting = account._replace(age=before.age, bars_held=before.bars_held)  # its time starts with its first decision
    account = restart(tnp, book.opened, account, waiting)
    account = _adopted(market, account, bar, first | (reported & _has_strayed(market, account, bar)))
    return book._replace(account=account, real=book.real | reported)


def _rescaled(market: Market, book: Book, equity: tf.Tensor, where: tf.Tensor) -> Book:
    """The change from paper money to real money is neither a profit nor a loss."""
    account = book.account
    scale = tnp.where(where, equity / floored(tnp, staked(market, book), account.equity), 1)
    return book._replace(
        stake=book.stake * scale, account=account._replace(equity=account.equity * scale, peak=account.peak * scale)
    )


def _has_strayed(market: Market, account: Account, bar: Bar) -> tf.Tensor:
    """Whether the policy is about to choose, with a position that is not on the side that it ordered: [B, P]."""
    wrong = per_position(tnp, market, abs(tf.sign(account.size) - tf.sign(account.ordered))) > 0
    return wrong & ~is_forced(tnp, market, bar) & (account.age % market.decide_every == 0)


def _adopted(market: Market, account: Account, bar: Bar, where: tf.Tensor) -> Account:
    """What is held becomes the target, so the policy chooses from where the user really stands."""
    value = side_held(tnp, market, account) * per_position(tnp, market, abs(account.size) * bar.close)
    held = value / floored(tnp, market, account.equity)
    return account._replace(
        target=tnp.where(where, held, account.target),
        ordered=tnp.where(where, tnp.where(held == 0, 0, account.size), account.ordered),  # a pair's lone leg is closed
        bars_held=tnp.where(where, 0, account.bars_held),
    )
