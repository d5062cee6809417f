"""Backtests of positions that are known beforehand, as a rule's are and those that were made elsewhere.

They need no model. And in most markets nothing happens to an account between one order and the next, so the market's
rules run only on the bars where something can. A short run takes them on NumPy, and never loads TensorFlow.
"""

from collections.abc import Callable
from functools import cached_property, partial
from types import ModuleType
from typing import NamedTuple

import numpy as np
import optree

from btprep.market import Market, quick
from btprep.market.broker import settle
from btprep.market.orders import order
from btprep.market.scalars import ScalarRule, fits_scalars
from btprep.market.state import Account, Array, Bar, Ledger, open_accounts, rows_of, total

# Compiling takes about as long as this many steps on NumPy scalars. A step on arrays counts as several.
MOST_PLAIN_STEPS, ARRAY_STEP = 14_000, 7
# What a bar may carry if time alone is to change nothing but the value of what is held.
TIMELESS = {"fee", "unit_fee", "slippage", "spread", "lot", "multiplier", "futures", "fx", "point_value"}
# The marks on a bar whose change may lead to an order or a fill.
MARKS = {"tradable", "listed", "member", "begins_period"}


class Asked(NamedTuple):
    """What a strategy asks for at each close: [N, P]."""

    position: Array
    renewed: Array  # bool: where it is a new order even if it has not changed


class Run(NamedTuple):
    """A backtest of some bars, of which the ledger has only the `rows` where something could happen."""

    bars: Bar
    asked: Asked
    rows: np.ndarray
    ledger: Ledger

    def whole(self) -> Ledger:
        """Return the ledger of every bar. A skipped one changes the account's value, but not its running statistics."""
        count, (after, fills, charges, turnover, _) = len(self.bars.close), self.ledger
        if len(self.rows) == count:
            return self.ledger._replace(position=self.asked.position)
        decided = np.repeat(np.arange(len(self.rows)), np.diff(self.rows, append=count))
        settled = np.r_[decided[1:], decided[-1]] - 1
        size, entry, cash, halted = rows_of((after.size, after.entry, after.cash, after.halted), settled)
        following = rows_of(self.bars.for_valuing(), np.minimum(np.arange(1, count + 1), count - 1))
        equity = cash + total(np, following.value(size, following.close))
        account = rows_of(after, decided)._replace(size=size, entry=entry, cash=cash, halted=halted, equity=equity)

        def spread(values: np.ndarray) -> np.ndarray:
            filled = np.zeros((count, values.shape[1]))
            filled[self.rows[1:] - 1] = values[:-1]
            return filled

        fills, charges, turnover = optree.tree_map(spread, (fills, charges, turnover))
        return Ledger(account, fills, charges, turnover, self.asked.position)


class PositionSimulator:
    """Trades known positions on one account's bars: on NumPy up to `most_plain` steps, and otherwise compiled."""

    def __init__(self, market: Market, bars: Bar, most_plain: int = MOST_PLAIN_STEPS) -> None:
        self._market, self._bars, self._most_plain = market, bars, most_plain
        self._eventful = _eventful_bars(bars) if can_skip_bars(market, bars) else None

    def __call__(self, asked: Asked) -> Run:
        if self._eventful is None:
            return self._run(asked, np.ones(len(asked.position), bool))
        eventful = self._eventful | _changes(asked.position) | _any_in_row(asked.renewed)
        run = self._run(asked, eventful)
        # The run is exact up to the first bar that halts the account, so that bar is among the rows at risk.
        at_risk = self._rows_at_risk(run)
        return run if at_risk is None else self._run(asked, eventful | at_risk)

    def _run(self, asked: Asked, eventful: np.ndarray) -> Run:
        taken = eventful.copy()
        taken[1:] |= eventful[:-1]  # an order fills on the next bar
        if self._market.portfolio:  # where the other assets may take up the room that one has just left
            taken[2:] |= eventful[:-2]
        taken[-1] = True
        rows = np.flatnonzero(taken)
        market, bars = self._market, rows_of(self._bars, np.r_[rows, rows[-1]])
        if len(rows) * (1 if fits_scalars(market) else ARRAY_STEP) <= self._most_plain:
            ledger = _on_numpy(market, bars, rows_of(asked, rows))
        else:
            from btprep.simulation.compiled_positions import run_compiled  # which loads TensorFlow

            ledger = run_compiled(take_step, market, bars, rows_of(asked, rows))
        return Run(self._bars, asked, rows, ledger)

    def _rows_at_risk(self, run: Run) -> np.ndarray | None:
        """Mark each stretch of skipped rows in which the account may have met its margin, ruin or its profit limit."""
        market, after, starts = self._market, rows_of(run.ledger.after, np.s_[:-1]), run.rows[1:]
        lowest, highest = self._unit_values
        ends = after.size * np.minimum.reduceat(lowest, starts), after.size * np.maximum.reduceat(highest, starts)
        worst, best = (after.cash + total(np, pick(*ends)) for pick in (np.minimum, np.maximum))
        floor = np.maximum(market.ruin * market.cash, (market.margin or 0) * total(np, abs(ends[1])))
        near = (worst <= floor) | (best >= (1 + (market.max_profit or np.inf)) * market.cash) | after.halted
        lengths = np.diff(starts, append=len(lowest))
        near = near[:, 0] & ~np.r_[False, after.halted[:-1, 0]] & (lengths > 1)
        return np.r_[False, np.repeat(near, lengths)] if near.any() else None

    @cached_property
    def _unit_values(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest value of a unit within each bar."""
        bars = self._bars
        return bars.value(1.0, np.minimum(bars.low, bars.close)), bars.value(1.0, np.maximum(bars.high, bars.close))


def can_skip_bars(market: Market, bars: Bar) -> bool:
    """Tell whether a bar on which nothing new is asked for, and no mark changes, leaves the holdings as they are."""
    watches = market.exits or market.limit_offset is not None or market.max_drawdown or market.sizing
    counts = isinstance(market.rebalance, int) or market.decide_every > 1
    return len(bars.close) > 1 and not (watches or counts) and bars.varying.keys() <= TIMELESS | MARKS


def _eventful_bars(bars: Bar) -> np.ndarray:
    """Mark the bars that may lead to an order or a fill, whatever is asked for."""
    marks = [bars.present, bars.in_hours, *(bars.varying[name] for name in MARKS if bars.has(name))]
    begins = [_any_in_row(bars.begins_period)] if bars.has("begins_period") else []
    return np.logical_or.reduce([*map(_changes, marks), *begins])


def take_step(xp: ModuleType, market: Market, account: Account, asked: Asked, bar: Bar, following: Bar) -> Ledger:
    """Order what is asked for at a close, and settle the bar that follows."""
    return settle(xp, market, order(xp, market, account, asked.position, bar, asked.renewed), following)


def _on_numpy(market: Market, bars: Bar, asked: Asked) -> Ledger:
    account = open_accounts(market, 1, bars.close.shape[1])
    step: Callable[..., Ledger] = partial(take_step, quick, market)
    each_row: tuple = np.s_[:, None]
    if fits_scalars(market):
        step, each_row, account = ScalarRule(take_step, market), np.s_[:, 0], rows_of(account, (0, 0))

    def by_row(nest: Bar | Asked) -> list:
        leaves, structure = optree.tree_flatten(nest)
        return [structure.unflatten(row) for row in zip(*rows_of(leaves, each_row), strict=True)]

    rows, entries = by_row(bars), []
    for each, bar, following in zip(by_row(asked), rows, rows[1:], strict=False):
        entry = step(account, each, bar, following)
        account = entry.after
        entries.append(optree.tree_leaves(entry))
    columns = (np.array(column).reshape(len(entries), -1) for column in zip(*entries, strict=True))
    return optree.tree_structure(entry).unflatten(columns)


def _changes(values: np.ndarray) -> np.ndarray:
    """Mark the first row, and each that differs from the one before: [N, K] -> [N]."""
    return np.r_[True, _any_in_row(values[1:] != values[:-1])]


def _any_in_row(marks: np.ndarray) -> np.ndarray:
    return marks[:, 0] if marks.shape[1] == 1 else np.asarray(marks.any(axis=1))
