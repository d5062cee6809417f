"""`Strategy`, the public base class for a strategy that the user writes in code."""

from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from pydantic_core import to_jsonable_python
from tensorflow.experimental import numpy as tnp

from btprep._runtime.internals import replace_layer
from btprep.errors import ConfigError, suggest
from btprep.layers import Features
from btprep.market import Market
from btprep.market.orders import exposure, is_choosing
from btprep.market.state import Account, Array, Bar, first_leg, per_position
from btprep.strategies import strategy as protocol
from btprep.strategies.model import StrategyModel, as_strategy
from btprep.strategies.parts import explained
from btprep.strategies.rules import named_features

FEATURES = "features"
POSITION, OWN_STATE = "position", "state"  # traders' saved states hold these names


class AccountView(NamedTuple):
    """The account as `Strategy.decide` sees it at a close. Each array has a value for every asset, or one for a pair.

    Attributes:
        position: the position that the strategy last chose. Return it to change nothing. It is 0 at the start, and
            after any time outside the market's hours or universe.
        exposure: the value that is held, as a fraction of equity. It is 0 after a stop, whatever `position` is.
        open_return: the open profit before costs, as a fraction of the entry value. It is 0 if nothing is held.
        bars_held: the bars since the asset's allocated weight last changed.
        equity: the value of the whole account.
        drawdown: the account's fall from its peak, as a positive fraction.
    """

    position: Array
    exposure: Array
    open_return: Array
    bars_held: Array
    equity: Array
    drawdown: Array


class _RecordsArguments(type):
    """Records a constructor's arguments once it has returned, which also marks the strategy as finished."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        strategy = super().__call__(*args, **kwargs)
        if "_base_attributes" not in vars(strategy):
            raise ConfigError(f"{cls.__name__}.__init__ must start with super().__init__(features, state).")
        if not isinstance(strategy.features, Features):
            raise ConfigError(f"{cls.__name__} sets self.features, which its base class uses. Choose another name.")
        strategy._given = SimpleNamespace(args=list(args), kwargs=kwargs)  # which Keras does not track
        return strategy


class Strategy(StrategyModel, metaclass=_RecordsArguments):
    """The base class for a strategy of your own, which can read its account and remember earlier decisions.

    Subclass it, write `decide`, and pass an instance to `Agent`. A run saves the class's name and its constructor's
    arguments, but no code, so pass the class to `load` in `custom_objects`. An export needs no code.

    Args:
        features: `{name: expression}`. Each feature expression gives one number for each bar.
        state: `{name: first value}`, for the numbers that `decide` carries from one decision to the next.

    Example:
        class BuyDips(bp.Strategy):
            def __init__(self):
                super().__init__({"rsi": "rsi(close, 14)"})

            def decide(self, xp, features, account, state):
                kept = xp.where(account.open_return > 0.01, 0, account.position)
                return xp.where(features["rsi"] < 30, 1, kept)

        print(bp.Agent(BuyDips()).backtest(test, history=train))
    """

    def __init__(self, features: Mapping[str, str], state: Mapping[str, float] | None = None) -> None:
        super().__init__(name="strategy")
        self.features = _feature_layer(features)
        channels = {name: self.features.expressions.index(text) for name, text in features.items()}
        self._layout = SimpleNamespace(texts=dict(features), channels=channels, state=_checked_state(state))
        self.built = True
        self._base_attributes = frozenset(vars(self))

    def decide(
        self, xp: ModuleType, features: Mapping[str, Array], account: AccountView, state: dict[str, Array]
    ) -> Array:
        """Choose the positions at one close.

        The method is traced into a graph, so write `xp.where` in place of `if`, and `&`, `|` and `~` in place of `and`,
        `or` and `not`. Arrays are float64, with the assets on the last axis. Where the market allows no decision, as on
        a missing bar or between rebalances, the asset's position and state stay as they were.

        Args:
            xp: the array module to compute with, which is TensorFlow's copy of NumPy.
            features: each feature's value at this close, by name. It is 0 for an asset that cannot be held now.
            account: an `AccountView`.
            state: the values that the last decision left, by name. Assign to an entry to change it.

        Returns:
            The position of each asset: 1 is fully long and -1 fully short. The market then sizes and limits it.
        """
        raise ConfigError(f"{type(self).__name__} must define decide(self, xp, features, account, state).")

    def __setattr__(self, name: str, value: Any) -> None:
        finished, is_own = "_given" in vars(self), not (name.startswith("_") or hasattr(Strategy, name))
        if finished and is_own and name not in self._base_attributes:  # compiled code and saves would miss the change
            raise ConfigError(
                f"{type(self).__name__} cannot change its {name} after __init__. To remember a value between "
                "decisions, keep it in `state`. To change a setting, make a new strategy."
            )
        super().__setattr__(name, value)

    def summary(self) -> None:
        print(f"{self}. The first decision needs {self.features.warmup:,} earlier bars.")

    def __str__(self) -> str:
        arguments = [*map(repr, self._given.args), *(f"{name}={x!r}" for name, x in self._given.kwargs.items())]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _start_afresh(self) -> None:
        replace_layer(self, FEATURES, _feature_layer(self._layout.texts))
        self.learnt_from = ()

    def get_config(self) -> dict[str, Any]:
        return keras.saving.serialize_keras_object(vars(self._given))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Strategy":
        given = keras.saving.deserialize_keras_object(config)
        return cls(*given["args"], **given["kwargs"])


@as_strategy.register(Strategy)
class OwnStrategy(protocol.StrategyProtocol):
    """Runs a user's `Strategy.decide`, and keeps its answer only where the market lets it choose."""

    def __init__(self, model: Strategy, market: Market) -> None:
        self.model, self._layout = model, model._layout
        self.inputs = {FEATURES: protocol.Input(model.features, explained=model.features)}

    def initial_state(self, batch_size: int, positions: int) -> protocol.State:
        flat = np.zeros((batch_size, positions))
        return {POSITION: flat, OWN_STATE: {name: flat + first for name, first in self._layout.state.items()}}

    def decide(self, observation: protocol.Observation, state: protocol.State) -> protocol.Decision:
        encodings, account, bar, market, _ = observation
        in_hours, choosing = first_leg(market, bar.in_hours), is_choosing(market, account, bar)
        # Before an asset lists or warms up, a backtest and a live trader have different placeholders for its features.
        channels = tnp.where(in_hours[..., None], encodings[FEATURES], 0)
        features = {name: channels[..., index] for name, index in self._layout.channels.items()}
        last = tnp.where(in_hours, state[POSITION], 0)
        position, own = self._ask(features, _view(market, account, bar, last), state[OWN_STATE])
        position = tnp.where(choosing, tnp.where(tf.math.is_finite(position), position, np.nan), last)
        own = {name: tnp.where(choosing, own[name], before) for name, before in state[OWN_STATE].items()}
        return protocol.Decision(position, {POSITION: position, OWN_STATE: own})

    def _ask(self, features: dict[str, Array], account: AccountView, state: dict[str, Array]) -> tuple[Array, dict]:
        """Call the user's `decide`, and return its position and state as float64 arrays [B, P]."""
        method, after = f"{type(self.model).__name__}.decide", dict(state)
        with explained(method, "failed"):
            try:
                position = self.model.decide(tnp, features, account, after)
            except tf.errors.OperatorNotAllowedInGraphError as error:
                raise ConfigError(
                    f"{method} is traced into a graph, so Python cannot branch on its arrays. Write xp.where in place "
                    "of if, xp.maximum in place of max, and & | ~ in place of and, or, not."
                ) from error
        if changed := sorted(after.keys() ^ state.keys()):
            raise ConfigError(
                f"{method} adds or removes state[{changed[0]!r}]. {suggest(changed[0], state)} Give every entry its "
                "first value in super().__init__(features, state)."
            )

        def as_array(what: str, value: Any) -> Array:
            if value is None or isinstance(value, tuple):
                raise ConfigError(f"{method} must give one array as {what}, but gives {value!r:.80}.")
            with explained(method, f"must give one number for each asset as {what}"):
                return tf.broadcast_to(tnp.asarray(value, np.float64), account.position.shape)

        return as_array("its position", position), {x: as_array(f"state[{x!r}]", after[x]) for x in after}

    @property
    def design(self) -> Any:
        arguments = to_jsonable_python(vars(self.model._given), fallback=_as_plain_value)
        return [type(self.model).__name__, arguments, self._layout.texts, self._layout.state]


def _view(market: Market, account: Account, bar: Bar, position: Array) -> AccountView:
    profit = per_position(market, bar.value(account.size, bar.close - account.entry))
    cost = per_position(market, bar.value(abs(account.size), account.entry))
    zeros = tf.zeros_like(position)
    return AccountView(
        position=position,
        exposure=exposure(tnp, market, account, bar),
        open_return=profit / tnp.where(cost > 0, cost, 1),
        bars_held=first_leg(market, account.bars_held),
        equity=zeros + account.equity,
        drawdown=zeros + 1 - account.equity / account.peak,
    )


def _feature_layer(features: Mapping[str, str]) -> Features:
    """Build one layer with a channel for each distinct expression."""
    if not (isinstance(features, Mapping) and features and all(isinstance(x, str) for x in features.values())):
        raise ConfigError(
            f'features must name one or more expressions, as in {{"rsi": "rsi(close, 14)"}}, not {features!r:.200}.'
        )
    layer = named_features("A strategy", list(dict.fromkeys(features.values())), FEATURES)
    for text in layer.expressions:
        if len(channels := layer.channels_of(text)) > 1:
            raise ConfigError(
                f"A strategy's feature is one channel, but {text!r} gives {len(channels):,}. Give each its own name, "
                f"and write it out as in {layer.channel_names[channels[0]]!r}."
            )
    layer.initial_state(1)  # builds it
    return layer


def _checked_state(state: Mapping[str, float] | None) -> dict[str, float]:
    try:
        return {str(name): float(first) for name, first in ({} if state is None else state).items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f'state must name numbers, as in {{"wait": 0}}, not {state!r:.200}.') from error


def _as_plain_value(argument: Any) -> Any:
    """Return a NumPy value as a list or a number, and anything else, such as a layer, as the name of its type."""
    return argument.tolist() if isinstance(argument, np.ndarray | np.generic) else type(argument).__name__
