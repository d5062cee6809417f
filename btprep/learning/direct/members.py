"""Copies of one policy, each a flat vector of weights: their updates, and their backtests.

They start from the same weights and see the same sequences, less their own blocks. That keeps them close, so that their
mean weights can stand for their ensemble, and what is traded is one ordinary policy.
"""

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
from btprep.errors import ConfigError, suggest
from btprep.layers.base import CausalLayer
from btprep.learning.algorithm import value_at
from btprep.learning.direct.account import follow, gains_and_costs, smooth_positions
from btprep.learning.direct.algorithm import Direct, bonus_for_strength
from btprep.learning.direct.blocks import BarSequences
from btprep.learning.optimiser import Adam, OptimiserState, Terms, gradient_spread
from btprep.learning.own_layers import in_training_mode, regularisation
from btprep.market import Market
from btprep.market.costs import amounts, risk_free_return
from btprep.market.orders import is_forced
from btprep.market.state import HOLDING, floored
from btprep.simulation.rollout import Rollout, Trajectory
from btprep.strategies.policies import Policy
from btprep.strategies.policies.across_assets import CategoryStream
from btprep.strategies.policies.acting import RECURRENT_STATE, PolicyStrategy
from btprep.strategies.policies.policy import ACCOUNT_CHANNELS, AccountObservation
from btprep.strategies.policies.scores import LINEAR_PATH
from btprep.strategies.policies.terms import InteractionCell

# Multiples of the L1 penalty. There are many more pairs to be lucky among, and a network's weights act only together.
FEATURE_PENALTY, PAIR_PENALTY, KERNEL_PENALTY = 1.0, 2.0, 0.25
FAST = 3.0  # times the learning rate, for weights that have far to go: the band, periods and embeddings
PACES_OF_0_2_0 = 4.0, 10.0  # a cell's and FAST, for that release's runs, which hold a lower learning rate
SLOPE = 0.1  # the return, in units of its volatility, that a score of 1 forecasts
CENTRE = "centre"  # the term that carries the smoothed score's updated centre out of the loss


class Member(NamedTuple):
    """One copy of the policy, which learns from every block but its own."""

    optimiser: OptimiserState
    smoothed: tf.Tensor  # a moving average of its weights, which is what is tested and traded


class Rates(NamedTuple):
    """The numbers that an update takes. They are arguments, so that other bars need no other compilation."""

    learning_rate: np.float32
    cell_penalty: np.float32  # the L1 penalty on a sparse cell, in the units of the loss
    kernel_penalty: np.float32  # that on a network, as a fraction of the spread of a weight's gradient
    cost_fraction: np.float32  # how much of the costs is paid
    smoothing: np.float32  # the weight of the newest weights in their moving average
    risk: np.float32  # the unit of returns
    conviction: np.float32  # the weight of `bonus_for_strength`
    forecast_weight: np.float32


class TrainingBatch(NamedTuple):
    """What all the members' updates share."""

    sequences: BarSequences
    returns: np.ndarray  # [B, T, P] that followed each decision, in units of volatility
    seed: np.int32  # of dropout


class Members:
    """Pure, compiled functions of the members' weights. Only `assign` changes the policy."""

    def __init__(self, policy: Policy, market: Market, algorithm: Direct) -> None:
        self._policy, self._market, self._algorithm = policy, market, algorithm
        self._adam = Adam(policy.trainable_weights, algorithm.max_gradient_norm, algorithm.weight_decay)
        self._rollout = Rollout(PolicyStrategy(policy, market), market, episodes=False)
        self._moves_linear_path = algorithm._refines(market, sees_account=False)
        by_weight = _paces_and_penalties(policy, algorithm, self._moves_linear_path)
        self._pace, self._on_cells, self._on_kernels = np.repeat(by_weight, self._adam.sizes, axis=0).T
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
        given = dict(zip(map(id, variables), values, strict=True))
        pieces = zip(self._policy.trainable_weights, np.split(flat, np.cumsum(self._adam.sizes)[:-1]), strict=True)
        return np.concatenate([given.get(id(x), old).ravel() for x, old in pieces], dtype=np.float32)

    def starting_from(self, weights: Iterable[np.ndarray]) -> list[Member]:
        """Return a member for each of these flat vectors."""
        return [Member(self._adam.begin()._replace(weights=own), own) for own in weights]

    def _update(self, member: Member, batch: TrainingBatch, counted: tf.Tensor, rates: Rates) -> tuple[Member, Terms]:
        """Take a step of Adam, and then the L1 penalty's proximal step, which gives exact zeros."""
        before, score = member.optimiser, self._policy.trunks[0].score
        observations = self._observations(before.weights, batch.sequences)
        loss = partial(self._loss, batch, observations, counted, rates)
        gradient, terms = self._adam.gradient(before.weights, loss, partial(regularisation, self._policy))
        rate = rates.learning_rate * self._pace
        after = self._adam.step(before, gradient, rate)
        # A cell's penalty is in the units of the loss. As a fraction of the spread, it would hold a faint weight at 0,
        # where the aim never leaves the band and the gradient is nearly all noise.
        penalty = rates.cell_penalty * self._on_cells / gradient_spread(after) + rates.kernel_penalty * self._on_kernels
        weights = tf.sign(after.weights) * tf.nn.relu(tf.abs(after.weights) - rate * penalty)
        if score is not None and score.trainable:
            pieces = zip(self._policy.trainable_weights, tf.split(weights, self._adam.sizes), strict=True)
            weights = tf.concat([terms[CENTRE] if variable is score.centre else x for variable, x in pieces], axis=0)
        terms.pop(CENTRE, None)
        smoothed = member.smoothed + rates.smoothing * (weights - member.smoothed)
        return Member(after._replace(weights=weights), smoothed), terms

    def _loss(self, batch: TrainingBatch, observations: AccountObservation, counted: tf.Tensor, rates: Rates) -> Terms:
        """Return the terms of one member's loss: minus the objective, plus any network's forecasting error."""
        policy, market, bars = self._policy, self._market, batch.sequences.bars
        output, scores = in_training_mode(policy, batch.seed, partial(self._forward, batch.sequences, observations))
        actions = follow(market, output, take(bars, np.s_[:, : -1 : market.decide_every]))
        positions = smooth_positions(actions, market.positions, policy.head.discrete)
        earned = gains_and_costs(market, positions, bars)
        gain, cost = (tf.where(counted > 0, tf.cast(x, tf.float32), 0.0) for x in earned)
        net = (gain - rates.cost_fraction * cost) / rates.risk
        score = self._algorithm.score(net, counted, rates.risk) + rates.conviction * bonus_for_strength(net, counted)
        count = tf.maximum(tf.reduce_sum(counted), 1)
        means = {"reward": tf.reduce_sum(gain - cost) / count, "cost": tf.reduce_sum(cost) / count}
        terms = {"loss": -score, **means, "band": tf.reduce_mean(output.band)}
        if (smoothed := policy.trunks[0].score) is not None:
            error = _forecast_loss(scores[..., 0] + policy.head.bias, batch.returns, observations.forced, counted)
            loss = rates.forecast_weight * error - score
            terms |= {"loss": loss, "forecast_loss": error, CENTRE: smoothed.centre.value}
        return terms

    def _forward(self, sequences: BarSequences, observations: AccountObservation) -> tuple[Any, tf.Tensor]:
        """Return the head's output at each decision, and the head's input."""
        policy = self._policy
        segments = {name: sequences.segments[name] for name in policy.market_inputs()}
        encodings = take(policy.encode(segments, observations.start.shape[1] + 1), np.s_[:, :-1])
        if LINEAR_PATH in encodings and not self._moves_linear_path:
            encodings[LINEAR_PATH] = tf.stop_gradient(encodings[LINEAR_PATH])
        state = tf.constant(self._start(sequences).strategy[RECURRENT_STATE])
        return policy.unroll_with_outputs(encodings, observations, state)[:2]

    def _observations(self, weights: tf.Tensor, sequences: BarSequences) -> AccountObservation:
        """Return what the policy sees of its account, from the simulator. The gradient treats that as constant."""
        if self._policy.sees_account:
            return self._simulate(weights, sequences).extras.observation
        forced = is_forced(self._market, take(sequences.bars, np.s_[:, : -1 : self._market.decide_every]))
        account, start = tf.zeros([*forced.shape, ACCOUNT_CHANNELS]), tf.zeros(forced.shape[:2], tf.bool)
        return AccountObservation(account, tf.zeros(forced.shape), start, forced)

    def _test(self, weights: tf.Tensor, sequences: BarSequences) -> tf.Tensor:
        """Simulate the sequences, and return each decision's net return and trading cost, [B, T, 2]."""
        after, _, charges, *_ = self._simulate(weights, sequences).ledger
        bars = tf.nest.map_structure(lambda x: tf.reshape(x[:, 1:], after.size.shape), sequences.bars)
        paid = sum(amounts({kind: x for kind, x in charges.items() if kind != HOLDING}), tf.zeros_like(after.size))
        parts = after.last_return, risk_free_return(tnp, bars), paid / floored(tnp, self._market, after.equity)
        net, risk_free, cost = (tf.reduce_sum(x, axis=[2, 3]) for x in parts)
        return tf.stack([tf.math.expm1(net) - risk_free, cost], axis=-1)

    def _simulate(self, weights: tf.Tensor, sequences: BarSequences) -> Trajectory:
        with self._adam.holding(weights):
            self._policy.head.flat.assign(0.0)  # within this block alone
            return self._rollout.run(*sequences, tf.nest.map_structure(tf.constant, self._start(sequences)), None)[1]

    def _start(self, sequences: BarSequences) -> Nest:
        count, _, assets = sequences.bars.close.shape
        return self._rollout.initial_state(count, assets)


def _forecast_loss(scores: tf.Tensor, returns: tf.Tensor, forced: tf.Tensor, counted: tf.Tensor) -> tf.Tensor:
    """Return the squared error of SLOPE * scores as a forecast of the returns [B, T, P], less that of no forecast.

    It is scaled so that its gradient has the size of a Sharpe ratio's, whatever the count of positions.
    """
    free = 1 - tf.cast(forced, tf.float32)
    weights = free * counted[..., None] / tf.sqrt(tf.maximum(tf.reduce_sum(free, axis=-1, keepdims=True), 1))
    errors = tf.where(weights > 0, scores * (SLOPE * scores / 2 - returns), 0.0)
    return tf.reduce_sum(weights * errors) / tf.maximum(tf.reduce_sum(counted), 1)


def _update_each(
    update: Nest, members: list[Member], batch: TrainingBatch, counted: tf.Tensor, rates: Rates
) -> tuple[list[Member], Terms]:
    updated, terms = zip(*(update(x, batch, counted[index], rates) for index, x in enumerate(members)), strict=True)
    return list(updated), tf.nest.map_structure(lambda *xs: tf.add_n(xs) / len(xs), *terms)


def _paces_and_penalties(policy: Policy, algorithm: Direct, moves_linear_path: bool) -> np.ndarray:
    """Return each trainable variable's multiples of the learning rate and of the two L1 penalties, [variables, 3]."""
    weights, smoothed = policy.trainable_weights, policy.from_bars.smoothed
    of_cells, fast = (1.0, FAST) if policy.head.sized else PACES_OF_0_2_0
    paces = {id(x): 1.0 for x in weights} | {id(policy.head.log_band): fast}
    on_kernels = {id(x): KERNEL_PENALTY * (smoothed and "kernel" in x.name) for x in weights}
    on_cells: dict[int, float] = {}
    for layer in layers_in(policy):
        if isinstance(layer, InteractionCell):
            paces |= dict.fromkeys(map(id, layer.weights), of_cells)
            on_cells |= {id(x): FEATURE_PENALTY if x is layer.linear else PAIR_PENALTY for x in layer.weights}
        elif isinstance(layer, CausalLayer) and hasattr(layer, "shifts"):  # learned periods
            paces[id(layer.shifts)] = fast
        elif isinstance(layer, CategoryStream):
            paces[id(layer.vectors)] = fast
    if (linear := policy.all_streams().get(LINEAR_PATH)) and not moves_linear_path:
        paces |= dict.fromkeys(map(id, [*linear.weights, policy.head.bias]), 0.0)
    for name, rate in algorithm.layer_rates.items():
        pace = rate / (value_at(algorithm.learning_rate, 0) or 1)
        paces |= {id(x): pace for layer in _layers_named(policy, name) for x in layer.weights}
    return np.array([(paces[id(x)], on_cells.get(id(x), 0), on_kernels[id(x)]) for x in weights], np.float32)


def _layers_named(policy: Policy, name: str) -> list[keras.Layer]:
    """Find the layers that have this name, or this role in the policy."""
    streams = policy.streams.values()
    parts = [(role, getattr(x, role, None)) for x in streams for role in ("encoder", "preprocessor")]
    parts += [("cross_asset", policy.cross_asset), *((layer.name, layer) for layer in layers_in(policy))]
    known = [(key, layer) for key, layer in parts if layer is not None and layer.weights]
    if name not in dict(known):
        raise ConfigError(
            f"layer_rates has {name!r}, but the policy has no such layer with weights. {suggest(name, dict(known))}"
        )
    return [layer for key, layer in known if key == name]
