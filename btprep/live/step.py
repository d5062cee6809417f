"""The `TradingModel` that TensorFlow runs: a strategy's live graph, compiled, on a snapshot of its weights."""

import copy
import functools
import hashlib
import json
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import tensorflow as tf

from btprep._runtime.compiling import Compiled, Packed, Snapshot
from btprep.data.schema import DataSchema
from btprep.errors import ConfigError
from btprep.live.graph import LiveStep, first_fault, requirements_of
from btprep.live.model import CHUNK, LiveInputs, LiveOutputs, StepFunction
from btprep.market import Market
from btprep.market.upgrading import ADDED, as_released, upgraded
from btprep.strategies.strategy import StrategyProtocol

TRAINING_ONLY = {"reward", "drawdown_penalty", "episode_bars", "episodes", "max_gap", "trusted"}
SHORT_HISTORY = 2048  # bars, which single steps take in sooner than a loop is compiled


class CompiledModel:
    """A strategy in a market, with the weights that it has now."""

    symbols: tuple[str, ...] = ()

    def __init__(
        self,
        strategy: StrategyProtocol,
        market: Market,
        schema: DataSchema | None,
        in_market: Callable[[Market], StrategyProtocol] | None = None,
    ) -> None:
        """Take a snapshot of the weights. `in_market` makes the same strategy for another market."""
        self._strategy, self.market, self.schema, self._in_market = strategy, market, schema, in_market
        self._weights = Snapshot(x.value for layer in strategy.layers for x in layer.variables)
        self.identity = identity(strategy, market)
        self.requirements = requirements_of(strategy, market)

    def released(self) -> "CompiledModel | None":
        explicit = set(ADDED) & set(self.market.model_dump(exclude_defaults=True))
        if explicit or not self._in_market or not (market := _as_in_0_2_0(self.market)):
            return None
        return CompiledModel(self._in_market(market), market, self.schema)

    def step_for(self, traded: tuple[str, ...]) -> "CompiledStep":
        return _shared_step(self._strategy, self.market, traded).on(self._weights)


class CompiledStep(StepFunction):
    """Runs a `LiveStep` under XLA. Traders share the compiled code, and each runs it `on` its own weights."""

    def __init__(self, strategy: StrategyProtocol, market: Market, traded: tuple[str, ...]) -> None:
        graph = LiveStep(strategy, market, traded)
        self.layout, self.states, self.watched_names = graph.layout, graph.states, graph.watched_names
        self._weights: Snapshot | None = None
        self._step = _compiled(lambda inputs: graph(inputs)[0], Packed)
        self._warm_up = _compiled(graph.warm_up)
        self._fault = Compiled(lambda inputs: first_fault(graph(inputs)[1]), xla=False)

    def on(self, weights: Snapshot) -> Self:
        bound = copy.copy(self)
        bound._weights = weights
        return bound

    def __call__(self, inputs: LiveInputs) -> LiveOutputs:
        return self._step(self._as_arrays(inputs), weights=self._weights)

    def warm_up(self, state: np.ndarray, times: np.ndarray, tables: np.ndarray) -> tuple[np.ndarray, int]:
        if len(times) <= SHORT_HISTORY:
            return super().warm_up(state, times, tables)
        padded = [np.resize(x, (CHUNK, *x.shape[1:])) for x in (times, tables)]
        after, taken = self._warm_up(state, *padded, len(times), weights=self._weights)
        if int(taken) < len(times):
            after, _ = self._warm_up(state, *padded, int(taken), weights=self._weights)
        return after.numpy(), int(taken)

    def fault(self, inputs: LiveInputs) -> str:
        """Run the step again without XLA, which has no strings."""
        return self._fault(self._as_arrays(inputs), weights=self._weights).numpy().decode()

    def _as_arrays(self, inputs: LiveInputs) -> LiveInputs:
        """Leave the report out until the account is real, since the graph is then a third smaller."""
        state, time, table, in_hours, report, history = inputs
        blank = report is self.layout.no_report or np.isnan(report).all()
        on_paper = blank and not state[self.states.places.live.real].any()
        report = report[:0] if on_paper else report
        return LiveInputs(state, np.float64(time), table, np.bool_(in_hours), report, np.bool_(history))


_shared_step: Callable[..., CompiledStep] = functools.lru_cache(maxsize=8)(CompiledStep)


def identity(strategy: StrategyProtocol, market: Market) -> str:
    """Return a digest of what an agent's decisions depend on. States hold it, so no release may change it."""
    weights = [x for layer in strategy.layers for x in layer.get_weights()]
    digests = sorted(hashlib.sha256(np.asarray(x, "<f8").tobytes()).hexdigest() for x in weights)
    rules: Any = [_rules(market)]  # unlike those of 0.2.0, whose defaults differed
    if (released := _as_in_0_2_0(market)) and [_rules(released)] == rules:
        rules = _released_rules(market)
    return hashlib.sha256(json.dumps([digests, strategy.design, rules], sort_keys=True).encode()).hexdigest()


def identities(strategy: StrategyProtocol, market: Market) -> set[str]:
    """Return the agent's digest, and the one that the same program gave it in release 0.2.0."""
    return {identity(strategy, each) for each in (market, _as_in_0_2_0(market)) if each}


def _rules(market: Market) -> dict[str, Any]:
    return market.model_dump(mode="json", exclude_defaults=True, exclude=TRAINING_ONLY)


def _released_rules(market: Market) -> dict[str, Any]:
    return {name: x for name, x in as_released(market).items() if name not in TRAINING_ONLY}


def _as_in_0_2_0(market: Market) -> Market | None:
    """Return the market that these settings made in that release, if it can be made."""
    try:
        return Market(**upgraded(_released_rules(market)))
    except ConfigError:
        return None


def _compiled(function: Callable[..., Any], kind: type[Compiled] = Compiled) -> Callable[..., Any]:
    """Compile a function with XLA, or without it if a user's layer turns out to be beyond XLA.

    Training would not have shown that, since it never compiles the layers in the features.
    """
    compiled = kind(function, xla=True)

    def call(*arguments: Any, weights: Snapshot | None = None) -> Any:
        nonlocal compiled
        try:
            return compiled(*arguments, weights=weights)
        except tf.errors.InvalidArgumentError:
            compiled = kind(function, xla=False)
            return compiled(*arguments, weights=weights)

    return call
