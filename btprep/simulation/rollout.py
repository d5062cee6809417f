"""The loops over `step` that run along many bars: a compiled rollout, and the two engines of a backtest."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import optree
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.compiling import Packed, one_ahead, scan_chunks
from btprep._runtime.graphs import Nest, fold, scan, swap_time, take, tree_where
from btprep.market import Market, quick
from btprep.market.broker import settle
from btprep.market.episodes import is_over
from btprep.market.orders import hold
from btprep.market.panels import Panel
from btprep.market.state import Account, Array, Bar, Ledger, concatenate_rows
from btprep.simulation.cache import FeatureCache
from btprep.strategies.strategy import (
    RolloutState,
    StepInputs,
    StrategyProtocol,
    encode_segments,
    initial_state,
    step,
)
from btprep.timers import timer

# One length of chunk serves any number of bars, so it compiles once. A static graph grows with its length.
LOOP_CHUNK, STATIC_CHUNK = 1024, 32
# Without an encoder, a call costs more than its chunk does. So a long backtest takes this many chunks in each.
LONG_BACKTEST, CHUNKS_AT_ONCE = 2**17, 16


class Trajectory(NamedTuple):
    """The record of T consecutive decisions: [B, T, ...]."""

    extras: Nest  # the strategy's
    final: Array  # the episode had already ended, so this step is only there to be observed
    ledger: Ledger  # [B, T, stride, ...] over the bars up to the next decision


class Rollout:
    """A strategy and the simulator in one compiled loop over consecutive bars, for training and backtests alike.

    With `episodes`, an account restarts on the step after its episode's final observation.
    """

    def __init__(self, strategy: StrategyProtocol, market: Market, *, episodes: bool) -> None:
        self.strategy, self.market, self._episodes = strategy, market, episodes
        self.compiled = Packed(self.run, xla=strategy.xla)

    def initial_state(self, count: int, assets: int = 1) -> RolloutState:
        return initial_state(self.strategy, self.market, count, assets)

    @timer("rollout")
    def __call__(
        self, cache: FeatureCache, first: np.ndarray, state: RolloutState, steps: int, noise: np.ndarray | None = None
    ) -> tuple[RolloutState, Trajectory, Nest]:
        """Take `steps` steps from each of the rows `first` [B], exploring if there is `noise` [B, steps, ...].

        Returns the state afterwards, the trajectory, and the extras that one more step would have.
        """
        bars = cache.bars(first, steps * self.strategy.stride + 1)
        return self.compiled(cache.segments(first, steps + 1), bars, state, noise)

    def run(self, segments: Nest, bars: Bar, state: RolloutState, noise: tf.Tensor | None, taken: Any = None) -> Nest:
        """Do what a call does on tensors, within a larger graph. One row of `bars` may stand for all B.

        With `taken`, bool [T, B], the state that it returns is the one after the last step that is marked.
        """
        steps = (bars.close.shape[1] - 1) // self.strategy.stride
        return self.trade(encode_segments(self.strategy.inputs, segments, steps + 1), bars, state, noise, taken)

    def trade(self, encodings: Nest, bars: Bar, state: RolloutState, noise: tf.Tensor | None, taken: Any) -> Nest:
        """Do the sequential part of `run`, from the encodings [B, T + 1, P, D]."""
        strategy, stride = self.strategy, self.strategy.stride
        steps = (bars.close.shape[1] - 1) // stride
        count = state.account.size.shape[0]
        if bars.close.shape[0] != count:
            bars = optree.tree_map(lambda x: tf.broadcast_to(x, [count, *x.shape[1:]]), bars)
        encodings, bars, noise = swap_time((encodings, bars, noise))
        inputs = StepInputs(take(encodings, np.s_[:-1]), take(bars, np.s_[:-1:stride]), noise)
        following = optree.tree_map(lambda x: tf.reshape(x[1:], [steps, stride, *x.shape[1:]]), bars)
        once = tf.function(self._step, autograph=False)  # or `scan` would trace the step twice
        state, trajectory = scan(once, state, (inputs, following, taken), static=strategy.static)
        _, last = step(strategy, self.market, state, take(StepInputs(encodings, bars, noise), -1))
        return state, swap_time(trajectory), last.extras

    def _step(self, before: RolloutState, given: tuple[StepInputs, Bar, Any]) -> tuple[RolloutState, Trajectory]:
        """Take one decision, and settle the bars [stride, B, A] that follow it."""
        (inputs, following, taken), market = given, self.market
        state, decision = step(self.strategy, market, before, inputs)

        def trade(account: Account, bar: Bar) -> tuple[Account, Ledger]:
            entry = settle(tnp, market, account, bar)._replace(position=decision.position)
            return hold(tnp, market, entry.after, bar), entry

        _, ledger = scan(trade, state.account, following)
        state = state._replace(account=take(ledger.after, -1))  # at the last of those closes, the next step orders
        final = is_over(market, before.account)[:, 0] & self._episodes
        fresh = self.initial_state(1, state.account.size.shape[1])
        state = state if taken is None else tree_where(tnp, taken, state, before)
        return tree_where(tnp, final, fresh, state), Trajectory(decision.extras, final, swap_time(ledger))


class Engines:
    """Two ways to take a strategy through a span of rows: with the simulator filling its orders, or backtrader.

    `rows` are numbered as in the cache, and run to the end of one of its panels.
    """

    def __init__(self, strategy: StrategyProtocol, market: Market) -> None:
        self._market, self._stride, xla = market, strategy.stride, strategy.xla
        self._steps = min(STATIC_CHUNK if strategy.static else LOOP_CHUNK, -(-LOOP_CHUNK // self._stride))
        self._chunk = self._steps * self._stride
        self._is_light = not strategy.static and not any(each.window for each in strategy.inputs.values())
        self._rollout = Rollout(strategy, market, episodes=False)
        self._ledgers, self._extras = (Packed(partial(self._trade, field), xla=xla) for field in ("ledger", "extras"))
        self._encode = Packed(partial(_encode_each_decision, strategy), xla=xla)
        self._step = Packed(partial(_step_with_position, strategy, market), xla=xla)

    def simulator(self, cache: FeatureCache, rows: range) -> Ledger:
        """Trade the rows in the compiled loop, from a new account."""
        return self.resume(cache, rows, None)[1]

    def resume(self, cache: FeatureCache, rows: range, state: RolloutState | None) -> tuple[RolloutState, Ledger]:
        """Simulate some rows from a state, or from a new account, and return the state after them with the ledger.

        Unless they are the panel's last, the rows must hold whole steps.
        """
        return self._simulate(self._ledgers, cache, rows, state, len(rows))

    def backtrader(self, cache: FeatureCache, panel: Panel, rows: range) -> Ledger:
        """Trade the rows of this panel in a Cerebro, with one compiled step for each decision."""
        from btprep.market.cerebro import run_cerebro  # backtrader loads only for those who ask for it

        first, state = len(panel) - len(rows), self._rollout.initial_state(1, cache.data.assets)
        encodings: Any = None
        position: Any = None

        def place_order(row: int, account: Account) -> tuple[Account, np.ndarray]:
            nonlocal state, encodings, position
            bar, (decision, between) = panel.at(np.s_[row : row + 1]), divmod((row - first) % self._chunk, self._stride)
            if between:
                return hold(quick, self._market, account, bar), position
            if not decision:
                encodings = self._encodings_from(cache, rows[row - first], self._steps)
            inputs = StepInputs(take(encodings, np.s_[:, decision]), bar)
            state, position = self._step(state._replace(account=account), inputs)
            return state.account, position

        return run_cerebro(self._market, panel, first, place_order)

    def extras(self, cache: FeatureCache, rows: range) -> Nest:
        """Return what the strategy recorded at each of the simulator's decisions: [T, ...]."""
        return self._simulate(self._extras, cache, rows, None, len(rows[:: self._stride]))[1]

    def encodings(self, cache: FeatureCache, rows: range) -> dict[str, np.ndarray]:
        """Return each input's encoding at each decision: [T, P, D]."""
        chunks = [take(self._encodings_from(cache, row, self._steps), np.s_[0, :-1]) for row in rows[:: self._chunk]]
        return take(concatenate_rows(chunks), np.s_[: len(rows[:: self._stride])])

    def _simulate(
        self, trade: Packed, cache: FeatureCache, rows: range, state: RolloutState | None, count: int
    ) -> Nest:
        """Trade the rows in chunks. Return the state after them, and the first `count` rows of what `trade` records."""
        assets, steps, stride = cache.data.assets, self._steps, self._stride
        if self._is_light and len(rows) >= LONG_BACKTEST:
            steps *= max(CHUNKS_AT_ONCE // assets, 1)

        def chunk(row: int) -> tuple[Nest, Bar, np.ndarray]:
            taken = row + stride * np.arange(steps)[:, None] < rows.stop
            return self._encodings_from(cache, row, steps), cache.bars(np.array([row]), steps * stride + 1), taken

        chunks = one_ahead(map(chunk, rows[:: steps * stride]))  # so that the encoder runs beside the loop
        return scan_chunks(timer("rollout")(trade), state or self._rollout.initial_state(1, assets), chunks, count)

    def _trade(self, field: str, state: RolloutState, encodings: Nest, bars: Bar, taken: tf.Tensor) -> Nest:
        """Trade one chunk, and return the next state with one field of the trajectory. XLA leaves out the others."""
        state, trajectory, _ = self._rollout.trade(encodings, bars, state, None, taken)
        recorded = take(getattr(trajectory, field), 0)
        return state, optree.tree_map(fold, recorded) if field == "ledger" else recorded

    def _encodings_from(self, cache: FeatureCache, row: int, steps: int) -> dict[str, np.ndarray]:
        """Encode a chunk's decisions, and one more. Both engines cut the same chunks, so that they round alike."""
        return self._encode(cache.segments(np.array([row]), steps + 1))


def _encode_each_decision(strategy: StrategyProtocol, segments: Nest) -> dict[str, tf.Tensor]:
    return take(encode_segments(strategy.inputs, segments), np.s_[:, :: strategy.stride])


def _step_with_position(
    strategy: StrategyProtocol, market: Market, state: RolloutState, inputs: StepInputs
) -> tuple[RolloutState, tf.Tensor]:
    after, decision = step(strategy, market, state, inputs)
    return after, decision.position
