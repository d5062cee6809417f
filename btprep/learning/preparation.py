"""What an agent is made of, and all that comes before its first step: building, fitting features, and the checks.

Memory is estimated low, so only what cannot fit is refused.
"""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

from btprep._runtime.devices import warn_of_other_threads
from btprep._runtime.randomness import keras_seeded, redraw_initialisers
from btprep._runtime.settings import require_memory
from btprep.data.instruments import Instruments, cross_asset_columns
from btprep.data.schema import DataSchema
from btprep.encoders import CausalConv
from btprep.errors import ConfigError, DataError, warn
from btprep.layers.features import warn_of_bad_scales
from btprep.learning.algorithm import Algorithm
from btprep.learning.direct.algorithm import Direct
from btprep.learning.own_layers import check_saveable, warn_of_dropout
from btprep.learning.ppo import PPO
from btprep.learning.workers.pool import Workers
from btprep.market import Market
from btprep.market.panels import Panel, available_columns, require_a_trade, universe_of
from btprep.market.state import traded_symbols
from btprep.simulation.cache import FeatureCache, panels_for, require_columns
from btprep.strategies.ensembles import Ensemble, own_settings
from btprep.strategies.forecasters import Forecaster
from btprep.strategies.model import StrategyModel, as_strategy
from btprep.strategies.own import Strategy
from btprep.strategies.policies import Policy, Stream
from btprep.strategies.policies.acting import PolicyStrategy
from btprep.strategies.policies.handover import handed_over
from btprep.strategies.policies.heads import AimHead
from btprep.strategies.rules import Rule
from btprep.timers import timer

FLOAT = 4  # bytes
COPIES_OF_A_WEIGHT = 7  # itself, its gradient, Adam's two moments, and all but the gradient again for rolling back


class AgentSpec(NamedTuple):
    """An agent's parts, in the order of `Agent`'s arguments."""

    policy: StrategyModel
    market: Market
    algorithm: Algorithm
    workers: Workers
    seed: int

    def checked(self) -> "AgentSpec":
        """Validate the parts. A policy that `Direct` built is handed over to an actor-critic as a copy."""
        _require("algorithm", self.algorithm, "Direct()", Algorithm)  # first, as it picks a default policy
        _require("policy", self.policy, 'Rule("sign(diff(close))")', Policy, Rule, Forecaster, Ensemble, Strategy)
        _require("market", self.market, "Market(fee=0.0005)", Market)
        _require("workers", self.workers, "Workers(envs=32)", Workers)
        self.algorithm._check(self.workers.envs)
        spec = self._replace(seed=whole_number("seed", self.seed))
        built_by_direct = isinstance(self.policy, Policy) and self.policy.built and self.policy.head.kind == "direct"
        if built_by_direct and self.algorithm.head == "policy":
            with keras_seeded(spec.seed):
                return spec._replace(policy=handed_over(self.policy, self.market))
        return spec

    def build(self, columns: Sequence[str], choices: int | None, action_size: int | None = None) -> None:
        """Give the policy its weights, from the seed alone."""
        check_precision()
        check_weights_fit(self.policy)
        with keras_seeded(self.seed):
            redraw_initialisers(self.policy)
            self.policy.build_for(columns, choices, head=self.algorithm.head, action_size=action_size)

    def check_trainable(self, first_time: bool) -> None:
        """Refuse a policy that could not be saved or a replay that would not fit, before any training is lost."""
        if not self.policy._needs_learner:
            return
        if first_time:
            check_replay_fits(self.policy, self.algorithm, self.workers)
            with keras_seeded(self.seed):
                check_saveable(self.policy)
            if self.algorithm.head != "direct":
                warn_of_dropout(self.policy)
        warn_of_other_threads(self.workers.tensorflow_threads)


def default_algorithm(policy: StrategyModel | None, market: Market | None, workers: Workers | None) -> Algorithm:
    """Choose `Direct`, unless the agent's other parts are ones that PPO is meant for."""
    if isinstance(head := getattr(policy, "head", None), AimHead):  # PPO would take a copy, which trades differently
        return Direct(discrete=head.discrete)
    is_new = policy is None or (isinstance(policy, Policy) and not policy.built)
    seeks_returns = getattr(market, "reward", "log_return") == "log_return"
    return Direct() if is_new and seeks_returns and workers is None else PPO()


def whole_number(name: str, value: float) -> int:
    """Return a count as an int. Unlike `check_counts`, this takes a float such as 2e6."""
    if not isinstance(value, int | float | np.number) or not value >= 0 or value % 1 != 0:
        raise ConfigError(f"{name} is {value!r}, but must be a whole number, 0 or more.")
    return int(value)


def _require(name: str, part: object, example: str, *kinds: type) -> None:
    if not isinstance(part, kinds):
        wanted = " or ".join(f"btprep.{kind.__name__}" for kind in kinds)
        raise ConfigError(f"{name} must be a {wanted}, but it is {part!r:.80}. Give it as in {name}=btprep.{example}.")


def meet_bars(spec: AgentSpec, bars: Instruments) -> None:
    """Build the policy for the first bars that it sees, and check that it suits any later ones."""
    policy, market = spec.policy, spec.market
    available = available_columns(market, bars)
    if isinstance(policy, Policy):
        if not policy.built:
            policy.choose_features(market, bars, spec.algorithm.head)
            spec.build(available, spec.algorithm.choices(market))
        check_head(policy, spec.algorithm)
        check_actions(policy, spec.algorithm.choices(market))
    elif isinstance(policy, Ensemble):
        for agent in filter(None, policy.agents):
            meet_bars(agent._state.spec._replace(market=Market(**dict(market) | own_settings(agent.market))), bars)
    require_columns(as_strategy(policy, market).columns, available)


def traded(market: Market, bars: Instruments) -> Instruments:
    """Return the instruments that the market trades, without those that the features only read."""
    return {symbol: bars[symbol] for symbol in traded_symbols(market, bars)}


def schema_of(market: Market, bars: Instruments) -> DataSchema:
    held = traded(market, bars)
    return DataSchema.of(held.values(), symbols=held)


def panels_to_train_on(spec: AgentSpec, bars: Instruments) -> list[Panel]:
    panels = panels_for(PolicyStrategy(spec.policy, spec.market), spec.market, bars)
    require_a_trade(spec.market, panels)
    return panels


@timer("preprocessing")
def training_cache(strategy: PolicyStrategy, market: Market, bars: Instruments, panels: list[Panel]) -> FeatureCache:
    """Fit the standardisers on the training bars, cache the features, and warn of any that look wrong."""
    policy = strategy.policy
    universe = universe_of(panels)
    for stream in policy.market_streams().values():
        stream.features.adapt(universe)
    cache = FeatureCache(strategy, bars, market, panels)
    for stream in policy.streams.values():
        if isinstance(stream, Stream) and stream.needs_unit_scale:
            warn_of_bad_scales(stream.features, universe)
    if market.legs > 1:
        _warn_of_one_leg(policy, panels[0].instruments)
    return cache


def _warn_of_one_leg(policy: Policy, legs: Instruments) -> None:
    first, second = legs
    names = [name for name, (symbol, _) in cross_asset_columns(legs).items() if symbol == second]
    if names and not set(names) & set(policy.columns_read):
        warn(
            f"The features read only {first}, the pair's first leg, so the policy cannot see the spread. Name the "
            f'other too, as in "zscore(close - 1.5 * {names[0].partition(".")[0]}.close, 256)".'
        )


def check_head(policy: Policy, algorithm: Algorithm) -> None:
    if policy.head.kind != algorithm.head:
        built = {"q": "DQN", "policy": "PPO or VTrace", "direct": "Direct"}[policy.head.kind]
        raise ConfigError(
            f"The policy's head was built for {built}, and means nothing to {type(algorithm).__name__}. Keep to "
            f"{built}, or start a new policy, which may be given the same encoder."
        )


def check_replay_fits(policy: Policy, algorithm: Algorithm, workers: Workers) -> None:
    steps = algorithm.steps_kept(workers.envs)
    require_memory(FLOAT * steps * (policy.recurrent_size + 16), f"A replay of {steps:,} steps", "Lower replay_steps.")


def check_precision() -> None:
    if keras.config.dtype_policy().name != "float32":
        raise ConfigError(
            f"Keras's global dtype policy is {keras.config.dtype_policy().name}, but an agent needs float32. "
            'Call keras.config.set_dtype_policy("float32") before making its policy.'
        )


def check_trades(policy: StrategyModel) -> None:
    if isinstance(policy, Policy) and policy.built and not policy.is_for_market:
        raise ConfigError(
            "The policy was built for an environment that is not a market, so it cannot trade bars. Run it with "
            "agent.play(env), or train a new one on bars or on btprep's environments with raw observations."
        )


def check_actions(policy: Policy, choices: int | None) -> None:
    check_trades(policy)
    if policy.choices != choices:
        built, offered = (f"{n} positions" if n else "a continuous position" for n in (policy.choices, choices))
        raise ConfigError(
            f"The policy was built for {built}, but the market has {offered}. Keep to that, or start a new policy."
        )


def check_weights_fit(policy: Policy) -> None:
    """Refuse a policy that is too large, before building it would use the memory."""
    trees = [stream.encoder for stream in policy.streams.values() if isinstance(stream.encoder, CausalConv)]
    weights = sum(3 * units**2 for units in policy.settings.units)
    weights += sum(2 * (tree.levels - 1) * tree.filters**2 for tree in trees)
    require_memory(FLOAT * COPIES_OF_A_WEIGHT * weights, "Training the policy's weights", "Use fewer units or filters.")


def check_enough_bars(policy: Policy, algorithm: Algorithm, market: Market, panels: Sequence[Panel]) -> None:
    bars = max(len(frame) for panel in panels for frame in panel.frames)
    rollout = algorithm.unroll * market.decide_every + 1
    if bars < policy.warmup + rollout:
        raise DataError(
            f"Training needs {policy.warmup + rollout} bars ({policy.warmup} to warm up the features and fill the "
            f"window, and {rollout} for one rollout), but it has {bars}. Shorten the window, the longest period or "
            "the unroll, or supply more bars."
        )


def check_round_fits(
    policy: Policy, algorithm: Algorithm, workers: Workers, market: Market, panels: Sequence[Panel]
) -> None:
    envs, steps, streams = workers.envs, algorithm.unroll, policy.market_streams().values()
    bars, positions = sum(map(len, panels)), len(panels[0].frames)
    cached = bars * sum(len(stream.features.channel_names) for stream in streams)
    stored = 4 * envs * steps * (policy.recurrent_size + 32)  # by the rollout, the replay and the learner
    encoding = sum(envs * _floats_to_encode(stream, steps * market.decide_every) for stream in streams)
    require_memory(
        FLOAT * positions * (cached + stored + encoding),
        f"Training {envs:,} environments for {steps:,} steps a round on {bars:,} bars",
        "Use fewer environments, a shorter unroll or window, or fewer features.",
    )


def _floats_to_encode(stream: Stream, steps: int) -> int:
    """Estimate the floats in one sequence's features and in a few layers of its encoder."""
    positions = stream.context + steps if stream.plan.along_series else stream.window * steps
    return positions * (2 * len(stream.features.channel_names) + 4 * getattr(stream.encoder, "filters", 0))
