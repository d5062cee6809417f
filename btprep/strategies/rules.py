"""A rule: a strategy that is one feature expression, whose value is the position."""

from collections.abc import Sequence
from typing import Any

import keras

from btprep._runtime.internals import replace_layer
from btprep.errors import ConfigError
from btprep.layers import Features
from btprep.layers.features import columns_named
from btprep.market import Market
from btprep.strategies.model import StrategyModel, as_strategy
from btprep.strategies.parts import clone
from btprep.strategies.strategy import Decision, Input, Observation, State, StrategyProtocol

POSITION = "position"


@keras.saving.register_keras_serializable(package="btprep")
class Rule(StrategyModel):
    """A policy that holds the value of a feature expression as its position. It needs no training.

    The position is not rounded to the market's `positions`. There is no decision during the expression's warm-up.

    Args:
        expression: one number for each bar, as in "hold(rsi(close, 14) < 30, rsi(close, 14) > 55)".

    Example:
        trend = btprep.Agent(btprep.Rule("sign(ema(close, 12) - ema(close, 48))"), btprep.Market(fee=0.0005))
        print(trend.backtest(bars).verdict())
    """

    def __init__(self, expression: str | Features, **kwargs: Any) -> None:
        super().__init__(**{"name": "rule"} | kwargs)
        self.features = position_layer("A rule", expression)
        self.built = True

    @property
    def expression(self) -> str:
        return self.features.expressions[0]

    def summary(self) -> None:
        print(f"{self}. The first decision needs {self.features.warmup:,} earlier bars.")

    def __str__(self) -> str:
        return f"Rule: {self.expression}"

    def _start_afresh(self) -> None:
        replace_layer(self, "features", position_layer("A rule", clone(self.features, {})))
        self.learnt_from = ()

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "expression": self.features}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Rule":
        return cls(**keras.saving.deserialize_keras_object(config))


class SignalStrategy(StrategyProtocol):
    """A strategy whose position is the one channel of its one input. `model` holds the input's variables."""

    def __init__(self, model: StrategyModel, position: Input) -> None:
        self.model, self.inputs = model, {POSITION: position}
        fitted = isinstance(position.features, Features) and position.features.weights
        self.signal = "" if position.context or fitted else POSITION

    def decide(self, observation: Observation, state: State) -> Decision:
        return Decision(observation.encodings[POSITION][..., 0], state)


@as_strategy.register
def _(rule: Rule, market: Market) -> StrategyProtocol:
    return SignalStrategy(rule, Input(rule.features, explained=rule.features))


def named_features(owner: str, expressions: Sequence[str], name: str) -> Features:
    """Make a layer before there are any bars, over the columns that the expressions name."""
    columns = list(dict.fromkeys(column for text in expressions for column in columns_named(text)))
    if patterns := [column for column in columns if set(column) & set("*?[")]:
        raise ConfigError(f"{owner} names each column that it reads, but {patterns[0]!r} is a pattern. Pick one.")
    return Features(expressions, columns or ["close"], name=name)


def position_layer(owner: str, expression: str | Features) -> Features:
    """Return the built layer for an expression that gives a position. `owner` names it in error messages."""
    if not isinstance(expression, str | Features):
        raise ConfigError(f'{owner} is one expression as text, such as "sign(diff(close))", not {expression!r:.200}.')
    features = named_features(owner, [expression], POSITION) if isinstance(expression, str) else expression
    if len(names := features.channel_names) > 1:
        raise ConfigError(
            f"{owner} must give one position at each bar, but {features.expressions[0]!r} gives {len(names):,} "
            f"channels. Pick one by writing it out, as in {names[0]!r}, or combine them, as by adding them up."
        )
    features.initial_state(1)  # builds it
    return features
