"""The policy and the broker in one compiled loop over consecutive bars, for training and backtests alike."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep.compiling import Compiled, to_numpy
from btprep.graphs import Nest, scan, swap_time
from btprep.market import Market
from btprep.market.broker import Account, Array, Bar, Fill, open_accounts, trade
from btprep.market.episodes import is_over
from btprep.market.series import observe
from btprep.policies.heads import Decision
from btprep.policies.policy import Policy, Situation
from btprep.policies.sources import IndexedSource


class Traders(NamedTuple):
    """What B environments carry from one bar to the next."""

    account: Account
    memory: Array  # [B, A, S]
    last_action: Array  # [B, A]


class Steps(NamedTuple):
    """What happened at each of T closes: [B, T, ...]."""

    situation: Situation
    memory: Array
    action: Array
    log_prob: Array
    decision: Decision
    equity: Array  # at this close
    final: Array  # the episode had already ended, so this observation is only there for its value
    fill: Fill
    after: Account  # at the next close


class Rollout:
    """With `episodes`, an account restarts on the bar after its episode's final observation."""

    def __init__(self, policy: Policy, market: Market, *, episodes: bool) -> None:
        self.policy, self.market, self._episodes = policy, market, episodes
        self._compiled = Compiled(self._run, xla=policy.xla)

    def new_traders(self, count: int, assets: int = 1) -> Traders:
        memory = np.zeros((count, assets, self.policy.memory_size), np.float32)
        return Traders(
            open_accounts(self.market, count, assets), memory, np.full((count, assets), self.policy.head.no_action)
        )

    def __call__(
        self, source: IndexedSource, first: np.ndarray, traders: Traders, noise: np.ndarray
    ) -> tuple[Traders, Steps, np.ndarray]:
        """Step from the bars `first` [B], once for each row of `noise` [B, T, A, ...].

        Returns the traders afterwards, the steps, and the value of where the traders then stand.
        """
        bars = noise.shape[1] + 1
        market = source.stretches(first, bars), source.prices(first, bars), source.volatility(first, bars)
        return to_numpy(self._compiled(*market, traders, noise))

    def _run(self, stretches: Nest, prices: Bar, volatility: tf.Tensor, traders: Traders, noise: tf.Tensor) -> Nest:
        sights, prices, noise = swap_time(((self.policy.encode(stretches), prices.close, volatility), prices, noise))
        rows = _rows(sights, np.s_[:-1]), _rows(prices, np.s_[1:]), noise
        traders, steps = scan(self._step, traders, rows, static=self.policy.settings.static_graph)
        _, decision, _ = self.decide(traders, *_rows(sights, -1))
        return traders, swap_time(steps), decision.value

    def _step(self, traders: Traders, row: Nest) -> tuple[Traders, Steps]:
        (encodings, close, volatility), next_bar, noise = row
        situation, decision, memory = self.decide(traders, encodings, close, volatility)
        action = decision.choose(noise)
        target = self.policy.head.target(action, self.market.positions)
        account, fill = trade(tnp, self.market, traders.account, target, close, next_bar)
        final = is_over(self.market, traders.account)[:, 0] & self._episodes
        step = Steps(
            situation=situation,
            memory=traders.memory,
            action=action,
            log_prob=decision.log_prob(action),
            decision=decision,
            equity=traders.account.equity,
            final=final,
            fill=fill,
            after=account,
        )
        return restart(tnp, final, self.new_traders(1, action.shape[1]), Traders(account, memory, action)), step

    def decide(
        self, traders: Traders, encodings: Nest, close: tf.Tensor, volatility: tf.Tensor
    ) -> tuple[Situation, Decision, tf.Tensor]:
        """The policy's step at one close: what it saw, what it made of that, and its next memory."""
        seen = observe(tnp, self.market, traders.account, close, volatility)
        situation = Situation(tf.cast(seen, tf.float32), traders.last_action, start=traders.account.age[:, 0] == 0)
        encodings, situations = tf.nest.map_structure(lambda x: x[:, None], (encodings, situation))
        decisions, memory = self.policy.unroll(encodings, situations, traders.memory)
        return situation, tf.nest.map_structure(lambda x: x[:, 0], decisions), memory


def restart(xp: Nest, where: Array, fresh: Traders, traders: Traders) -> Traders:
    """`fresh` for the environments marked in `where` [B], and `traders` for the others."""

    def pick(new: Array, old: Array) -> Array:
        return xp.where(xp.reshape(where, [-1] + [1] * (len(old.shape) - 1)), new, old)

    return tf.nest.map_structure(pick, fresh, traders)


def _rows(nest: Nest, index: int | slice) -> Nest:
    return tf.nest.map_structure(lambda x: x[index], nest)
