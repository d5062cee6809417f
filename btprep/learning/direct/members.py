"""Copies of one policy, each a flat vector of weights: their updates, and their backtests.

They start from the same weights and see the same sequences, less their own blocks. That keeps them close, so that their
mean weights can stand for their ensemble, and what is traded is one ordinary policy.
"""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.compiling import Compiled
from btprep._runtime.graphs import Nest, take
from btprep._runtime.internals import layers_in
from btprep.layers.base import CausalLayer
from btprep.learning.direct.account import follow, gains_and_costs, smooth_positions
from btprep.learning.direct.algorithm import Direct, bonus_for_strength
from btprep.learning.direct.blocks import Sequences
from btprep.learning.optimiser import BETA_2, EPSILON, Adam, OptimiserState, Terms
from btprep.market import Market
from btprep.market.costs import amounts, risk_free_return
from btprep.market.orders import is_forced
from btprep.market.state import HOLDING, floored
from btprep.simulation.rollout import Rollout, Trajectory
from btprep.strategies.policies import Policy
from btprep.strategies.policies.acting import RECURRENT_STATE, PolicyStrategy
from btprep.strategies.policies.policy import ACCOUNT_CHANNELS, AccountObservation
from btprep.strategies.policies.terms import InteractionCell

PAIR_PENALTY = 2.0  # against a single feature's, since there are many more pairs to be lucky among
CELL_PACE, LOG_PACE = 4.0, 10.0  # times the learning rate: for weights that make the aim alone, and for logarithms


class Member(NamedTuple):
    optimiser: OptimiserState
    smoothed: tf.Tensor  # a moving average of its weights, which is what is tested and traded


class Rates(NamedTuple):
    """The numbers that an update takes. They are arguments, so that other bars need no other compilation."""

    learning_rate: np.float32
    penalty: np.float32  # on the L1 norm
    cost_share: np.float32  # how much of the costs is paid
    smoothing: np.float32  # the weight of the newest weights in their moving average
    risk: np.float32  # the unit of returns
    conviction: np.float32  # the weight of `bonus_for_strength`


class Members:
    """Pure, compiled functions of the members' weights. Only `assign` changes the policy."""

    def __init__(self, policy: Policy, market: Market, algorithm: Direct) -> None:
        self._policy, self._market, self._algorithm = policy, market, algorithm
        self._adam = Adam(policy.trainable_weights, algorithm.max_gradient_norm, algorithm.weight_decay)
        self._rollout = Rollout(PolicyStrategy(policy, market), market, episodes=False)
        self._pace, self._penalised = _paces_and_penalties(policy)
        # Members are separate calls in a plain graph, which runs them side by side on one compilation.
        update, test = (tf.function(f, jit_compile=policy.xla, autograph=False) for f in (self._update, self._test))
        self.update = Compiled(partial(_update_each, update), xla=False)
        self.test = Compiled(lambda *each: [test(*one) for one in each], xla=False)

    def policy_weights(self) -> np.ndarray:
        return self._adam.begin().weights.numpy()

    def assign(self, weights: np.ndarray) -> None:
        self._adam.commit(self._adam.begin()._replace(weights=tf.constant(weights)))

    def with_values(
        self, flat: np.ndarray, variables: Sequence[keras.Variable], values: Sequence[np.ndarray]
    ) -> np.ndarray:
        """Return a copy of a flat vector in which some of the policy's variables have other values."""
        given, weights = dict(zip(map(id, variables), values, strict=True)), self._policy.trainable_weights
        pieces = np.split(flat, np.cumsum([math.prod(x.shape) for x in weights])[:-1])
        return np.concatenate(
            [given.get(id(x), old).ravel() for x, old in zip(weights, pieces, strict=True)], dtype="f"
        )

    def starting_from(self, weights: Iterable[np.ndarray]) -> list[Member]:
        """Return a member for each of these flat vectors."""
        return [Member(self._adam.begin()._replace(weights=own), own) for own in weights]

    def _update(self, member: Member, sequences: Sequences, counted: tf.Tensor, rates: Rates) -> tuple[Member, Terms]:
        """A step of Adam, and then the L1 penalty's proximal step, which gives exact zeros."""
        before = member.optimiser
        observations = self._observations(before.weights, sequences)
        gradient, terms = self._adam.gradient(
            before.weights, partial(self._loss, sequences, observations, counted, rates)
        )
        rate = rates.learning_rate * self._pace
        after = self._adam.step(before, gradient, rate)
        deviation = (tf.sqrt(after.square) + EPSILON) / tf.sqrt(1 - BETA_2**after.updates)
        threshold = rate * rates.penalty * self._penalised / deviation
        weights = tf.sign(after.weights) * tf.nn.relu(tf.abs(after.weights) - threshold)
        smoothed = member.smoothed + rates.smoothing * (weights - member.smoothed)
        return Member(after._replace(weights=weights), smoothed), terms

    def _loss(self, sequences: Sequences, observations: AccountObservation, counted: tf.Tensor, rates: Rates) -> Terms:
        policy, market, steps = self._policy, self._market, np.s_[:, :-1]
        segments = {name: sequences.segments[name] for name in policy.market_inputs()}
        encodings = take(policy.encode(segments, counted.shape[1] + 1), steps)
        output: Any
        output, _ = policy.unroll(
            encodings, observations, tf.constant(self._start(sequences).strategy[RECURRENT_STATE])
        )
        actions = follow(market, output, take(sequences.bars, np.s_[:, : -1 : market.decide_every]))
        positions = smooth_positions(actions, market.positions, policy.head.discrete)
        gain, cost = (
            tf.where(counted > 0, tf.cast(x, tf.float32), 0.0)
            for x in gains_and_costs(market, positions, sequences.bars)
        )
        net = (gain - rates.cost_share * cost) / rates.risk
        score = self._algorithm.score(net, counted, rates.risk) + rates.conviction * bonus_for_strength(net, counted)
        count = tf.maximum(tf.reduce_sum(counted), 1)
        means = {"reward": tf.reduce_sum(gain - cost) / count, "cost": tf.reduce_sum(cost) / count}
        return {"loss": -score, **means, "band": tf.reduce_mean(output.band)}

    def _observations(self, weights: tf.Tensor, sequences: Sequences) -> AccountObservation:
        """What the policy sees of its account. The simulator gives that, and the gradient takes it as given."""
        if self._policy.sees_account:
            return self._simulate(weights, sequences).extras.observation
        forced = is_forced(self._market, take(sequences.bars, np.s_[:, : -1 : self._market.decide_every]))
        account, start = tf.zeros([*forced.shape, ACCOUNT_CHANNELS]), tf.zeros(forced.shape[:2], tf.bool)
        return AccountObservation(account, tf.zeros(forced.shape), start, forced)

    def _test(self, weights: tf.Tensor, sequences: Sequences) -> tf.Tensor:
        """[B, T, 2]: the net return after each decision under all the market's rules, and what its fills cost."""
        after, _, charges, *_ = self._simulate(weights, sequences).ledger
        bars = tf.nest.map_structure(lambda x: tf.reshape(x[:, 1:], after.size.shape), sequences.bars)
        paid = sum(amounts({kind: x for kind, x in charges.items() if kind != HOLDING}), tf.zeros_like(after.size))
        parts = after.last_return, risk_free_return(tnp, bars), paid / floored(tnp, self._market, after.equity)
        net, risk_free, cost = (tf.reduce_sum(x, axis=[2, 3]) for x in parts)
        return tf.stack([tf.math.expm1(net) - risk_free, cost], axis=-1)

    def _simulate(self, weights: tf.Tensor, sequences: Sequences) -> Trajectory:
        with self._adam.holding(weights):
            self._policy.head.flat.assign(0.0)  # within this block alone
            return self._rollout.run(*sequences, tf.nest.map_structure(tf.constant, self._start(sequences)), None)[1]

    def _start(self, sequences: Sequences) -> Nest:
        count, _, assets = sequences.bars.close.shape
        return self._rollout.initial_state(count, assets)


def _update_each(
    update: Nest, members: list[Member], sequences: Sequences, counted: tf.Tensor, rates: Rates
) -> tuple[list[Member], Terms]:
    updated, terms = zip(*(update(x, sequences, counted[index], rates) for index, x in enumerate(members)), strict=True)
    return list(updated), tf.nest.map_structure(lambda *xs: tf.add_n(xs) / len(xs), *terms)


def _paces_and_penalties(policy: Policy) -> np.ndarray:
    """[2, W]: for each number in the flat vector, its multiple of the learning rate, and of the L1 penalty.

    Only the linear cell is penalised. Zeros above a hidden layer would cut off its gradient.
    """
    special = {id(policy.head.log_band): (LOG_PACE, 0.0)}
    for layer in layers_in(policy):
        if isinstance(layer, InteractionCell):
            special |= {id(x): (CELL_PACE, 1.0 if x is layer.linear else PAIR_PENALTY) for x in layer.weights}
        elif isinstance(layer, CausalLayer) and hasattr(layer, "shifts"):  # learned periods
            special[id(layer.shifts)] = LOG_PACE, 0
    weights = policy.trainable_weights
    table = np.array([special.get(id(x), (1, 0)) for x in weights], np.float32)
    return np.repeat(table, [np.prod(x.shape, dtype=int) for x in weights], axis=0).T
