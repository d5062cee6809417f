"""The policy and the broker in one compiled loop over consecutive bars, for training and backtests alike."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.compiling import Packed
from btprep._runtime.graphs import Nest, restart, scan, swap_time
from btprep.market import Market
from btprep.market.broker import Account, Array, Bar, Ledger, open_accounts, settle
from btprep.market.episodes import is_over
from btprep.market.observation import observe
from btprep.market.orders import is_forced, order
from btprep.simulation.cache import FeatureCache
from btprep.strategies.policies.heads import Decision
from btprep.strategies.policies.policy import AccountObservation, Policy
from btprep.timers import timer


class RolloutState(NamedTuple):
    """What B environments carry from one bar to the next."""

    account: Account
    memory: Array  # [B, A, S]
    last_action: Array  # [B, A]


class Sight(NamedTuple):
    """The market as a policy meets it at one close."""

    encodings: Nest  # for each stream, [B, A, D]
    volatility: Array  # [B, A]
    bar: Bar


class Given(NamedTuple):
    """All that one step needs from outside the loop. It lasts for k bars."""

    encodings: Nest
    volatility: Array
    closes: Bar  # [k, B, A] the bars at whose closes orders are placed. The policy decides at the first.
    following: Bar  # [k, B, A] the bars over which those orders settle
    noise: Array


class Choice(NamedTuple):
    observation: AccountObservation
    decision: Decision
    action: Array
    position: Array  # [B, A] what the action asks for


class Steps(NamedTuple):
    """What happened at each of T decisions: [B, T, ...]."""

    choice: Choice
    memory: Array  # before it
    log_prob: Array
    final: Array  # the episode had already ended, so this observation is only there for its value
    ledger: Ledger  # [B, T, k, ...] over the bars up to the next decision


class Rollout:
    """With `episodes`, an account restarts on the step after its episode's final observation."""

    def __init__(self, policy: Policy, market: Market, *, episodes: bool) -> None:
        self.policy, self.market, self._episodes = policy, market, episodes
        self._compiled = Packed(self._run, xla=policy.xla)

    def new_traders(self, count: int, assets: int = 1) -> RolloutState:
        shape = count, 1 if self.market.pair else assets
        memory = np.zeros((*shape, self.policy.recurrent_size), np.float32)
        return RolloutState(
            open_accounts(self.market, count, assets), memory, np.full(shape, self.policy.head.no_action)
        )

    @timer("rollout")
    def __call__(
        self, source: FeatureCache, first: np.ndarray, traders: RolloutState, noise: np.ndarray
    ) -> tuple[RolloutState, Steps, np.ndarray]:
        """Step from the rows `first` [B], once for each row of `noise` [B, T, A, ...].

        Returns the traders afterwards, the steps, and the value of where the traders then stand.
        """
        steps = noise.shape[1]
        sights = source.segments(first, steps + 1), source.volatility(first, steps + 1)
        return self._compiled(*sights, source.bars(first, steps * source.stride + 1), traders, noise)

    def choose(self, traders: RolloutState, sight: Sight, noise: tf.Tensor) -> tuple[RolloutState, Choice]:
        """The policy's step at one close. It leaves the account as it is. With zeros for `noise`, it is greedy."""
        market, head, bar = self.market, self.policy.head, sight.bar
        seen = tf.cast(observe(tnp, market, traders.account, bar.close, sight.volatility), tf.float32)
        start, forced = traders.account.age[:, 0] == 0, is_forced(tnp, market, bar)
        observation = AccountObservation(seen, traders.last_action, start, forced)
        encodings, observations = _rows((sight.encodings, observation), np.s_[:, None])
        decisions, memory = self.policy.unroll(encodings, observations, traders.memory)
        decision = _rows(decisions, np.s_[:, 0])
        action = decision.choose(noise)
        unchosen = tf.where(bar.in_hours[:, : action.shape[1]], traders.last_action, head.no_action)
        traders = traders._replace(memory=memory, last_action=tf.where(forced, unchosen, action))
        return traders, Choice(observation, decision, action, head.target(action, market.positions))

    def _run(self, segments: Nest, volatility: tf.Tensor, bars: Bar, traders: RolloutState, noise: tf.Tensor) -> Nest:
        count, stride = noise.shape[1], self.market.decide_every
        encodings = self.policy.encode(segments, count + 1)
        encodings, volatility, bars, noise = swap_time((encodings, volatility, bars, noise))

        def by_step(rows: Bar) -> Bar:
            return tf.nest.map_structure(lambda x: tf.reshape(x, [count, stride, *x.shape[1:]]), rows)

        closes, following = by_step(_rows(bars, np.s_[:-1])), by_step(_rows(bars, np.s_[1:]))
        given = Given(_rows(encodings, np.s_[:-1]), volatility[:-1], closes, following, noise)
        traders, steps = scan(self._step, traders, given, static=self.policy.settings.static_graph)
        _, last = self.choose(traders, _rows(Sight(encodings, volatility, bars), -1), noise[-1])
        return traders, swap_time(steps), last.decision.value

    def _step(self, traders: RolloutState, given: Given) -> tuple[RolloutState, Steps]:
        sight = Sight(given.encodings, given.volatility, _rows(given.closes, 0))
        chosen, choice = self.choose(traders, sight, given.noise)

        def trade(account: Account, bars: tuple[Bar, Bar]) -> tuple[Account, Ledger]:
            close, following = bars
            ordered = order(tnp, self.market, account, choice.position, close)
            entry = Ledger(*settle(tnp, self.market, ordered, following))
            return entry.after, entry

        account, ledger = scan(trade, traders.account, (given.closes, given.following))
        final = is_over(self.market, traders.account)[:, 0] & self._episodes
        step = Steps(choice, traders.memory, choice.decision.log_prob(choice.action), final, swap_time(ledger))
        return restart(tnp, final, self.new_traders(1, account.size.shape[1]), chosen._replace(account=account)), step


def _rows(nest: Nest, index: Nest) -> Nest:
    return tf.nest.map_structure(lambda x: x[index], nest)
