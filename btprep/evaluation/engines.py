"""Two ways to take a policy through the bars, driven by the same encodings and the same policy step.

Each gives a row for every close from `first` on: the `equity` there, the `target` chosen, the `size`, `price` and `fee`
of the fill that followed, and whether the account was then `ruined`.
"""

import numpy as np
import pandas as pd
import tensorflow as tf

from btprep.compiling import Compiled
from btprep.market import Market
from btprep.market.broker import Account, Bar
from btprep.policies import RecurrentPolicy
from btprep.policies.sources import IndexedSource
from btprep.workers.rollout import Rollout, Traders

# One length of chunk serves any number of bars, so it compiles once. A static graph grows with its length.
LOOP_CHUNK, STATIC_CHUNK = 1024, 32


class Engines:
    def __init__(self, policy: RecurrentPolicy, market: Market) -> None:
        self._policy, self._market = policy, market
        self._chunk = STATIC_CHUNK if policy.settings.static_graph else LOOP_CHUNK
        self._rollout = Rollout(policy, market, episodes=False)
        self._encode = Compiled(policy.encode, xla=policy.xla)
        self._choose = Compiled(self._most_likely, xla=policy.xla)

    def simulator(self, source: IndexedSource, first: int) -> pd.DataFrame:
        no_noise = np.zeros((1, self._chunk, 1, self._policy.head.actions), np.float32)
        traders, chunks = self._rollout.new_traders(1), []
        for bar in range(first, len(source), self._chunk):
            traders, steps, _ = self._rollout(source, np.array([bar]), traders, no_noise)
            columns = {"target": steps.after.target, "equity": steps.equity, "ruined": steps.after.ruined}
            chunks.append(pd.DataFrame({name: x.ravel() for name, x in (columns | steps.fill._asdict()).items()}))
        return pd.concat(chunks).iloc[: len(source) - first].set_axis(source.times[first:])

    def backtrader(self, source: IndexedSource, first: int) -> pd.DataFrame:
        from btprep.market.cerebro import run_cerebro  # backtrader loads only for those who ask for it

        start, count = np.array([first]), len(source) - first
        prices, volatility = source.prices(start, count), source.volatility(start, count)
        traders, encodings = self._rollout.new_traders(1), np.empty(0)

        def decide(step: int, account: Account) -> float:
            nonlocal traders, encodings
            if step % self._chunk == 0:
                encodings = self._encode(source.stretches(start + step, self._chunk + 1)).numpy()
            sight = encodings[:, step % self._chunk], prices.close[:, step], volatility[:, step]
            traders = self._choose(traders._replace(account=account), *sight)
            return self._market.positions[traders.last_action.numpy().item()]

        bars = pd.DataFrame(dict(zip(Bar._fields, map(np.ravel, prices), strict=True)), index=source.times[first:])
        return run_cerebro(self._market, bars, decide)

    def _most_likely(self, traders: Traders, *sight: tf.Tensor) -> Traders:
        _, decision, memory = self._rollout.decide(traders, *sight)
        return traders._replace(memory=memory, last_action=decision.choose(noise=0))
