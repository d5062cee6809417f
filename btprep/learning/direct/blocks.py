"""The training bars cut into blocks of time: the sequences that each member learns from, and is tested on."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from btprep._runtime.graphs import take
from btprep.errors import DataError
from btprep.learning.direct.algorithm import Direct
from btprep.market import Market
from btprep.market.episodes import EpisodeStarts
from btprep.market.orders import units_for
from btprep.market.sizing import unit_target
from btprep.market.state import Bar, per_position
from btprep.simulation.cache import FeatureCache
from btprep.simulation.rollout import LOOP_CHUNK, STATIC_CHUNK
from btprep.strategies.strategy import StrategyProtocol

SHORTEST_BLOCK = 16  # decisions
# An update has a twelfth of the decisions, over all positions, within these limits. It passes USUAL_STEPS only for a
# long history, since more positions at the same times add little.
FEWEST_STEPS, USUAL_STEPS, MOST_STEPS = 2048, 4096, 32_768
# To keep within those when positions are many, an update's sequences grow shorter, and then fewer.
SEQUENCES, FEWEST_SEQUENCES, SHORT_UNROLL = 4, 2, 48
TESTS_AT_ONCE = 16


class BarSequences(NamedTuple):
    """B sequences of T decisions, as a rollout takes them."""

    segments: dict[str, np.ndarray]
    bars: Bar  # [B, T * stride + 1, A]


class Test(NamedTuple):
    """B stretches of a member's held-out block, which are backtested in one call."""

    first: np.ndarray  # [B] their first rows
    rows: np.ndarray  # [B, T] the row of each decision
    counted: np.ndarray  # [B, T] false past the end of the block


class Shapes(NamedTuple):
    """The sizes of what is compiled. Fits that share them share one compilation."""

    batch_size: int
    unroll: int
    tests_at_once: int
    test_length: int


class Blocks:
    """A cache's rows, cut into a block of time for each member, with the sequences to learn from and to test on.

    The cuts go by time and not by row, so that no member learns one instrument's move and is tested on another's.
    """

    def __init__(
        self,
        algorithm: Direct,
        strategy: StrategyProtocol,
        market: Market,
        cache: FeatureCache,
        fingerprint: str,
        shapes: Shapes | None = None,
    ) -> None:
        self.fingerprint = fingerprint  # of the bars
        self.cache, data, stride, members = cache, cache.data, cache.stride, algorithm.members
        spans = [span[:-stride] for span in data.spans if len(span) > stride]  # rows with a whole step after them
        rows = np.concatenate([np.arange(0), *(np.arange(span.start, span.stop) for span in spans)])
        times = data.times[rows].unique().sort_values()
        if len(times) < (needed := members * SHORTEST_BLOCK * stride):
            raise DataError(
                f"Direct needs {needed:,} bars for its {members} blocks, after {strategy.warmup:,} to warm up, but has "
                f"{len(times):,}. Supply more bars, or use fewer members or shorter periods."
            )
        self.times, self.rows = times, rows
        self.moment = times.searchsorted(data.times)  # each row's place among the distinct times
        self.edges = edges = np.linspace(0, len(times), members + 1).astype(int)
        gap = min(strategy.warmup, len(times) // members // 20) if algorithm.gap is None else algorithm.gap
        self.gap = max(gap, stride)
        self._left_out = (edges[:-1] - self.gap, edges[1:] + self.gap)
        if (self._left_out[1] - self._left_out[0]).max() >= len(times):
            raise DataError(f"A gap of {gap:,} leaves a member none of the {len(times):,} bars. Use a smaller gap.")

        self.decisions = len(rows) // stride
        self.risk = _risk_of_full_positions(market, data.at(rows), data.at(rows + stride).adjusted_close)
        positions = data.assets // market.legs
        # Weights that compete must start small enough to fit in the account together.
        self.gain = min(2 / positions, 1) if _weights_compete(market) else 1
        self.starts = EpisodeStarts(market, data.times, data.spans, stride)

        by_member = [[_within(span, self.moment, *block) for span in spans] for block in pairwise(edges)]
        longest = max(len(part[::stride]) for parts in by_member for part in parts)
        length = min(longest, STATIC_CHUNK if strategy.static else max(LOOP_CHUNK // stride, SHORTEST_BLOCK))
        stretches = max(sum(len(part[:: length * stride]) for part in parts) for parts in by_member)
        batch_size, unroll = _batch_shape(algorithm, len(times) // stride, self.decisions, positions)
        self.shapes = shapes or Shapes(batch_size, unroll, min(stretches, TESTS_AT_ONCE), length)
        self.batch_size, self.unroll = self.shapes[:2]
        self.tests = _tests_of(by_member, self.shapes, stride)

    def sequences(self, first: np.ndarray, steps: int) -> BarSequences:
        cache = self.cache
        return BarSequences(cache.segments(first, steps + 1), cache.bars(first, steps * cache.stride + 1))

    def block_of(self, rows: np.ndarray) -> np.ndarray:
        """Return the number of the block in which each of these rows lies."""
        return np.searchsorted(self.edges[1:-1], self.moment.take(rows, mode="clip"), side="right")

    def batch(self, update: int, offset: float, current: np.ndarray) -> tuple[BarSequences, np.ndarray, np.ndarray]:
        """Return an update's sequences, their rows [B, T], and the steps that each member learns from, [members, B, T].

        No member learns from a block that is not `current`.
        """
        first, steps = self.starts.spread(update * self.batch_size, self.batch_size, offset), np.arange(self.unroll)
        ahead = self.cache.stride * steps
        usable = (steps >= self.unroll // 8) & (ahead + self.cache.stride <= self.starts.room(first)[:, None])
        usable &= current[self.block_of(first[:, None] + ahead)]
        moment = self.moment.take(first[:, None] + ahead, mode="clip")
        start, stop = (edges[:, None, None] for edges in self._left_out)
        counted = (usable & ((moment < start) | (moment >= stop))).astype(np.float32)
        return self.sequences(first, self.unroll), first[:, None] + ahead, counted


def _batch_shape(algorithm: Direct, times: int, decisions: int, positions: int) -> tuple[int, int]:
    """Choose the count and length of an update's sequences, for all accounts' `decisions` at so many `times`."""
    unroll = min(algorithm.unroll, max(times // 8, 8))
    if algorithm.batch_size:
        return algorithm.batch_size, unroll
    most = int(np.clip(decisions // 12, USUAL_STEPS, MOST_STEPS))
    unroll = min(unroll, max(most // (SEQUENCES * positions), SHORT_UNROLL))
    steps = np.clip(decisions * positions // 12, FEWEST_STEPS, most) // positions
    fewest = np.clip(most // (unroll * positions), FEWEST_SEQUENCES, SEQUENCES)
    return int(max(steps // unroll, fewest)), unroll


def _weights_compete(market: Market) -> bool:
    """Tell whether an account's weights are scaled down to fit its equity, and start from none of it."""
    return market.weighted and market.allocation != "softmax" and min(market.positions) < 0


def _risk_of_full_positions(market: Market, bars: Bar, later: np.ndarray) -> float:
    """Return the standard deviation of an account's return up to the `later` closes, on full, random positions."""
    full = unit_target(market, later.shape[1]) * np.ptp(market.positions) / 2
    units = units_for(np, market, full, bars.without("lot"))
    gains = per_position(market, np.where(bars.in_hours, bars.value(units, later * bars.scale - bars.close), 0))
    return float(np.sqrt((gains**2).sum(axis=1).mean())) or 1.0


def _within(span: range, moment: np.ndarray, start: int, stop: int) -> range:
    return span[slice(*np.searchsorted(moment[span.start : span.stop], [start, stop]))]


def _tests_of(by_member: list[list[range]], shapes: Shapes, stride: int) -> list[list[Test]]:
    """Cut each member's ranges of rows into tests of one shape, so that they compile once."""
    width, length = shapes.tests_at_once, shapes.test_length
    stretches = [[(row, part.stop) for part in parts for row in part[:: length * stride]] for parts in by_member]

    def tests(own: list[tuple[int, int]]) -> list[Test]:
        first, stop = np.array(own + [(own[0][0], 0)] * (-len(own) % width)).T
        rows = first[:, None] + stride * np.arange(length)
        whole = Test(first, rows, rows < stop[:, None])
        return [take(whole, np.s_[start : start + width]) for start in range(0, len(first), width)]

    return list(map(tests, stretches))
