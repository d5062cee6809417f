"""Two ways to take a policy through the bars, driven by the same encodings and the same policy step.

Each gives a row for every close from `first` on: the `equity` there, the `target` chosen, the `size`, `price` and `fee`
of the fill that followed, and whether the account was then `ruined`.
"""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
import tensorflow as tf

from btprep.compiling import Compiled, to_numpy
from btprep.graphs import Nest
from btprep.market import Market
from btprep.market.broker import Account, Bar
from btprep.policies import Policy
from btprep.policies.sources import IndexedSource
from btprep.workers.rollout import Rollout, Steps, Traders

# One length of chunk serves any number of bars, so it compiles once. A static graph grows with its length.
LOOP_CHUNK, STATIC_CHUNK = 1024, 32


class Engines:
    def __init__(self, policy: Policy, market: Market) -> None:
        self._policy, self._market = policy, market
        self._chunk = STATIC_CHUNK if policy.settings.static_graph else LOOP_CHUNK
        self._rollout = Rollout(policy, market, episodes=False)
        self._encode = Compiled(policy.encode, xla=policy.xla)
        self._choose = Compiled(self._most_likely, xla=policy.xla)

    def simulator(self, source: IndexedSource, first: int) -> pd.DataFrame:
        def columns(steps: Steps) -> Mapping[str, np.ndarray]:
            state = {"target": steps.after.target, "equity": steps.equity, "ruined": steps.after.ruined}
            return state | steps.fill._asdict()

        return self._tabulate(source, first, columns)

    def decisions(self, source: IndexedSource, first: int) -> pd.DataFrame:
        """The distribution behind each of the simulator's decisions, and its `value`."""
        positions = self._market.positions
        return self._tabulate(source, first, lambda x: x.decision.table(positions) | {"value": x.decision.value})

    def encodings(self, source: IndexedSource, first: int) -> dict[str, pd.DataFrame]:
        chunks = [self._encodings_from(source, bar) for bar in range(first, len(source), self._chunk)]
        rows = tf.nest.map_structure(lambda *xs: np.concatenate([x[0, :-1, 0] for x in xs]), *chunks)
        return {name: pd.DataFrame(x[: len(source) - first], source.times[first:]) for name, x in rows.items()}

    def backtrader(self, source: IndexedSource, first: int) -> pd.DataFrame:
        from btprep.market.cerebro import run_cerebro  # backtrader loads only for those who ask for it

        start, count = np.array([first]), len(source) - first
        prices, volatility = source.prices(start, count), source.volatility(start, count)
        traders, encodings = self._rollout.new_traders(1), dict[str, np.ndarray]()

        def decide(step: int, account: Account) -> float:
            nonlocal traders, encodings
            if step % self._chunk == 0:
                encodings = self._encodings_from(source, first + step)
            now = {name: x[:, step % self._chunk] for name, x in encodings.items()}
            sight = now, prices.close[:, step], volatility[:, step]
            traders, target = self._choose(traders._replace(account=account), *sight)
            return target.numpy().item()

        bars = pd.DataFrame(dict(zip(Bar._fields, map(np.ravel, prices), strict=True)), index=source.times[first:])
        return run_cerebro(self._market, bars, decide)

    def _tabulate(self, source: IndexedSource, first: int, columns: Callable[[Steps], Mapping]) -> pd.DataFrame:
        no_noise = np.zeros((1, self._chunk, 1, self._policy.head.size), np.float32)
        traders, chunks = self._rollout.new_traders(1), []
        for bar in range(first, len(source), self._chunk):
            traders, steps, _ = self._rollout(source, np.array([bar]), traders, no_noise)
            chunks.append(pd.DataFrame({name: x.ravel() for name, x in columns(steps).items()}))
        return pd.concat(chunks).iloc[: len(source) - first].set_axis(source.times[first:])

    def _encodings_from(self, source: IndexedSource, bar: int) -> dict[str, np.ndarray]:
        """Of the same stretch as the simulator's rollout from that bar, so that they round alike."""
        return to_numpy(self._encode(source.stretches(np.array([bar]), self._chunk + 1)))

    def _most_likely(self, traders: Traders, *sight: Nest) -> tuple[Traders, tf.Tensor]:
        _, decision, memory = self._rollout.decide(traders, *sight)
        action = decision.choose(noise=tf.zeros(1))
        target = self._policy.head.target(action, self._market.positions)
        return traders._replace(memory=memory, last_action=action), target
