"""A policy as a strategy: it observes the account, samples an action from its head, and asks for that position."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf
from tensorflow.experimental import numpy as tnp

from btprep._runtime.graphs import take
from btprep.data.instruments import Universe
from btprep.market import Market
from btprep.market.observation import observe
from btprep.market.orders import is_forced
from btprep.market.state import first_leg
from btprep.strategies.model import as_strategy
from btprep.strategies.policies.heads import HeadOutput
from btprep.strategies.policies.policy import AccountObservation, Policy
from btprep.strategies.policies.streams import Stream
from btprep.strategies.strategy import Decision, Input, Observation, State, StrategyProtocol

# Saved runs and traders' states hold these names.
RECURRENT_STATE, LAST_ACTION = "memory", "last_action"
VOLATILITY = "the volatility"  # no stream can have such a name


class PolicyStep(NamedTuple):
    """What lay behind one action of each of B environments. Only a step that explores has the last two."""

    observation: AccountObservation
    output: HeadOutput
    action: tf.Tensor
    log_prob: tf.Tensor | tuple = ()
    recurrent_state: tf.Tensor | tuple = ()  # before it


def initial_policy_state(policy: Policy, batch_size: int, positions: int) -> State:
    return {
        RECURRENT_STATE: np.zeros((batch_size, positions, policy.recurrent_size), np.float32),
        LAST_ACTION: np.full((batch_size, policy.action_size or positions), policy.head.no_action),
    }


def select_action(
    policy: Policy,
    encodings: Mapping[str, tf.Tensor],
    observation: AccountObservation,
    recurrent_state: tf.Tensor,
    in_hours: tf.Tensor,
    noise: tf.Tensor | None,
) -> tuple[State, PolicyStep]:
    """Take one step, on bars or in a Gymnasium environment. With no `noise` it is the likeliest action."""
    one_step = np.s_[:, None]
    outputs, after = policy.unroll(take(encodings, one_step), take(observation, one_step), recurrent_state)
    output = take(outputs, np.s_[:, 0])
    action = output.choose(tf.zeros(1) if noise is None else noise)
    unchosen = tf.where(in_hours, observation.last_action, policy.head.no_action)
    state = {RECURRENT_STATE: after, LAST_ACTION: tf.where(observation.forced, unchosen, action)}
    for_learning = () if noise is None else (output.log_prob(action), recurrent_state)
    return state, PolicyStep(observation, output, action, *for_learning)


@as_strategy.register(Policy)
class PolicyStrategy(StrategyProtocol):
    """A built `policy`, whose actions stand for the positions of `market`."""

    def __init__(self, policy: Policy, market: Market) -> None:
        self.policy = self.model = policy
        self._positions = market.positions
        self.stride, self.xla, self.static = market.decide_every, policy.xla, policy.settings.static_graph
        self.transferable = () if policy.head.kind == "direct" else (LAST_ACTION,)  # its actions mean other things
        self.inputs = policy.market_inputs() | {VOLATILITY: Input(policy.volatility)}

    def initial_state(self, batch_size: int, positions: int) -> State:
        return initial_policy_state(self.policy, batch_size, positions)

    def decide(self, observation: Observation, state: State) -> Decision:
        encodings, account, bar, market, noise = observation
        encodings = dict(encodings)
        series = observe(tnp, market, account, bar, encodings.pop(VOLATILITY)[..., 0])
        start, forced = account.age[:, 0] == 0, is_forced(market, bar)
        seen = AccountObservation(tf.cast(series, tf.float32), state[LAST_ACTION], start, forced)
        in_hours = first_leg(market, bar.in_hours)
        state, extras = select_action(self.policy, encodings, seen, state[RECURRENT_STATE], in_hours, noise)
        position = self.policy.head.target(extras.action, self._positions)
        if noise is None:  # a network that gives NaN still has a likeliest action, which must not be traded
            position = tnp.where(tf.math.is_finite(extras.output.value)[:, None], position, np.nan)
        return Decision(position, state, extras)

    @property
    def design(self) -> Any:
        return {name: [x.window, *x.expressions] for name, x in self.policy.market_streams().items()}

    def features_shown(self, universe: Universe, symbol: str, rows: int) -> dict[str, pd.DataFrame]:
        streams = self.policy.market_streams().items()
        return {name: _encoder_input(x, x.features.tables_of(universe, [symbol])[symbol], rows) for name, x in streams}


def _encoder_input(stream: Stream, features: pd.DataFrame, rows: int) -> pd.DataFrame:
    channels = features.tail(stream.plan.lookback + rows)
    if stream.preprocessor is None:
        return channels
    output = np.asarray(stream.preprocessor(np.nan_to_num(channels.to_numpy())[None], training=False))[0]
    return pd.DataFrame(output, channels.index).tail(rows).add_prefix("preprocessor, channel ")
