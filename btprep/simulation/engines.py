"""Two ways to take a policy through a span of rows, driven by the same encodings and the same policy step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from btprep._runtime.compiling import Compiled, to_numpy
from btprep._runtime.graphs import Nest
from btprep.market import Market
from btprep.market.broker import Account, Ledger
from btprep.market.panels import Panel
from btprep.simulation.cache import FeatureCache
from btprep.simulation.rollout import Choice, Rollout, RolloutState, Sight, Steps
from btprep.strategies.policies import Policy

# One length of chunk serves any number of bars, so it compiles once. A static graph grows with its length.
LOOP_CHUNK, STATIC_CHUNK = 1024, 32


class Engines:
    """`rows` are the source's. They run to the end of `panel`, which is one of its own."""

    def __init__(self, policy: Policy, market: Market) -> None:
        self._policy, self._market = policy, market
        self._steps = min(
            STATIC_CHUNK if policy.settings.static_graph else LOOP_CHUNK, -(-LOOP_CHUNK // market.decide_every)
        )
        self._bars = self._steps * market.decide_every
        self._rollout = Rollout(policy, market, episodes=False)
        self._encode = Compiled(lambda segments: policy.encode(segments, self._steps + 1), xla=policy.xla)
        self._choose = Compiled(self._most_likely, xla=policy.xla)

    def simulator(self, source: FeatureCache, panel: Panel, rows: range) -> Ledger:
        ledger = self._simulate(source, rows, lambda steps: steps.ledger)
        return tf.nest.map_structure(lambda x: x.reshape(-1, x.shape[-1])[: len(rows)], ledger)

    def backtrader(self, source: FeatureCache, panel: Panel, rows: range) -> Ledger:
        from btprep.market.cerebro import run_cerebro  # backtrader loads only for those who ask for it

        first, traders = len(panel) - len(rows), self._rollout.new_traders(1, source.assets)
        sights: Any = None
        position: Any = None

        def decide(row: int, account: Account) -> np.ndarray:
            nonlocal traders, sights, position
            if (row - first) % self._bars == 0:
                sights = self._sights_from(source, rows[row - first])
            step, between = divmod((row - first) % self._bars, source.stride)
            if not between:
                sight = tf.nest.map_structure(lambda x: x[:, step], sights)
                memory, action, position = self._choose(traders._replace(account=account), sight)
                traders = RolloutState(account, memory, action)
            return position.numpy()

        return run_cerebro(self._market, panel, first, decide)

    def choices(self, source: FeatureCache, rows: range) -> Choice:
        """What lay behind each of the simulator's decisions: [T, ...]."""
        count = len(rows[:: source.stride])
        return tf.nest.map_structure(lambda x: x[:count], self._simulate(source, rows, lambda steps: steps.choice))

    def encodings(self, source: FeatureCache, rows: range) -> dict[str, np.ndarray]:
        """For each stream, [T, A, D]."""
        count = len(rows[:: source.stride])
        chunks = [self._sights_from(source, row).encodings for row in rows[:: self._bars]]
        return tf.nest.map_structure(lambda *xs: np.concatenate([x[0, :-1] for x in xs])[:count], *chunks)

    def _simulate(self, source: FeatureCache, rows: range, keep: Callable[[Steps], Nest]) -> Nest:
        """What is kept of each step, in whole chunks: [T, ...]."""
        traders, chunks = self._rollout.new_traders(1, source.assets), []
        no_noise = np.zeros((1, self._steps, traders.memory.shape[1], self._policy.head.size), np.float32)
        for row in rows[:: self._bars]:
            traders, steps, _ = self._rollout(source, np.array([row]), traders, no_noise)
            chunks.append(keep(steps))
        return tf.nest.map_structure(lambda *xs: np.concatenate(xs, axis=1)[0], *chunks)

    def _sights_from(self, source: FeatureCache, row: int) -> Sight:
        """Of the same stretch as the simulator's rollout from that row, so that they round alike."""
        first = np.array([row])
        bars = tf.nest.map_structure(lambda x: x[:, :: source.stride], source.bars(first, self._bars))
        encodings = to_numpy(self._encode(source.segments(first, self._steps + 1)))
        return Sight(encodings, source.volatility(first, self._steps), bars)

    def _most_likely(self, traders: RolloutState, sight: Sight) -> tuple[tf.Tensor, ...]:
        traders, choice = self._rollout.choose(traders, sight, noise=tf.zeros(1))
        return traders.memory, traders.last_action, choice.position
