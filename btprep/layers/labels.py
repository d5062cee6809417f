"""What a forecaster learns to predict: a column of the user's, a ready-made kind, or an expression some bars later.

Each gives a table with a row for the bar at whose close the forecast is made. A label that is not known is NaN.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from btprep.data.instruments import Bars, Universe, as_given
from btprep.errors import ConfigError, DataError
from btprep.layers import arguments
from btprep.layers.expressions.syntax import parse_all
from btprep.layers.expressions.tables import Tables, as_array, blank_warmup, evaluate_checked
from btprep.layers.features import Features, features_for

ROUNDING = 1e-15  # of a return, so that a move from 1.00 to 1.01 is 1% and no more or less


class Target:
    """The base of the kinds of label."""

    _label: ClassVar[str]  # the name of a kind that gives one label

    def compute(self, bars: pd.DataFrame, horizon: int) -> np.ndarray:
        """Compute the labels, `[N, K]`. Each may read the `horizon` bars after its own."""
        raise NotImplementedError

    def compute_each(self, universe: Universe, horizon: int) -> Tables:
        """Compute the labels of every instrument."""
        return {symbol: self.compute(bars, horizon) for symbol, bars in universe.frames.items()}

    def names(self, bars: pd.DataFrame) -> list[str]:
        """Return the K names of the labels."""
        return [self._label]

    def adapt(self, universe: Universe) -> None:
        """Fit any standardiser on the training bars."""

    def get_config(self) -> Any:
        """Return the JSON from which `as_target` rebuilds the target."""
        return {"kind": type(self).__name__, **vars(self)}

    def _set_checked(self, **checked: Any) -> None:
        """Replace a frozen instance's fields with their checked values, which are plain Python."""
        vars(self).update(checked)


class ExpressionTarget(Target):
    """The value of a feature expression, `horizon` bars later."""

    def __init__(self, expression: str | Sequence[str]) -> None:
        parse_all(expression)  # refuses a faulty one now, before the columns are known
        self.expression = expression
        self._features: Features | None = None

    def compute_each(self, universe: Universe, horizon: int) -> Tables:
        values = _with_blanks(universe, self._features_for(universe.frames))
        return {symbol: _ahead(x, horizon) for symbol, x in values.items()}

    def names(self, bars: pd.DataFrame) -> list[str]:
        try:
            return self._features_for(bars).channel_names
        except ConfigError:  # bars to forecast need not have the label's columns
            return [self.expression] if isinstance(self.expression, str) else list(self.expression)

    def adapt(self, universe: Universe) -> None:
        self._features_for(universe.frames).adapt(universe)

    def get_config(self) -> Any:
        return self.expression if isinstance(self.expression, str) else list(self.expression)

    def _features_for(self, bars: Bars) -> Features:
        if self._features is None:
            self._features = features_for(bars, self.expression)
        return self._features


@dataclass(frozen=True)
class LabelColumn(Target):
    """Labels of your own, from a column of the bars. Each is on the row of the bar at which it is to be forecast.

    They are not shifted, and blanks are left out. `ForecastData`'s `horizon` must say how many bars ahead they look:
    `ForecastData(features, window=32, target=LabelColumn("y"), horizon=10)`.

    Args:
        name: the name of the column.
    """

    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise arguments.refusal(self, "name", self.name, "the name of a column of the bars")

    def compute(self, bars: pd.DataFrame, horizon: int) -> np.ndarray:
        return _columns(bars, self.name)

    def names(self, bars: pd.DataFrame) -> list[str]:
        return [self.name]


@dataclass(frozen=True)
class ForwardReturn(Target):
    """A label: the return from a bar's close to the close `horizon` bars later.

    Args:
        volatility_period: in bars. With it, the return is divided by sqrt(horizon) times the standard deviation of that
            many one-bar returns, up to the bar itself, and so is about 1 in size.
    """

    volatility_period: int | None = None
    _label = "forward_return"

    def __post_init__(self) -> None:
        self._set_checked(volatility_period=_checked_period(self, self.volatility_period))

    def compute(self, bars: pd.DataFrame, horizon: int) -> np.ndarray:
        return _forward_return(bars, horizon) / _return_unit(bars, self.volatility_period, horizon)


@dataclass(frozen=True)
class Direction(Target):
    """A label: 1 if the close is higher `horizon` bars later, -1 if it is lower, and 0 if it is the same.

    Args:
        threshold: a return no larger than this counts as none. 0.001 leaves moves of up to 0.1% as 0.
    """

    threshold: float = 0.0
    _label = "direction"

    def __post_init__(self) -> None:
        self._set_checked(threshold=arguments.number(self, "threshold", self.threshold))
        if self.threshold < 0:
            raise arguments.refusal(self, "threshold", self.threshold, "0 or more")

    def compute(self, bars: pd.DataFrame, horizon: int) -> np.ndarray:
        returns = _forward_return(bars, horizon)
        return np.where(np.abs(returns) <= self.threshold + ROUNDING, 0.0, np.sign(returns))


@dataclass(frozen=True)
class TripleBarrier(Target):
    """A label: 1 if the price rises by `take_profit` first, -1 if it falls by `stop_loss` first, and otherwise 0.

    It looks `horizon` bars ahead. A bar that spans both counts as the stop, unless it opens at or above the
    take-profit.

    Args:
        take_profit: the upper barrier, as a return from the bar's close. 0.02 is 2%.
        stop_loss: the lower one, also as a positive number.
        volatility_period: in bars. With it, both are in the units of `ForwardReturn`.
        intrabar: highs and lows reach the barriers. Otherwise only closes do.
    """

    take_profit: float
    stop_loss: float
    volatility_period: int | None = None
    intrabar: bool = False
    _label = "triple_barrier"

    def __post_init__(self) -> None:
        if not isinstance(self.intrabar, bool):
            raise arguments.refusal(self, "intrabar", self.intrabar, "True or False")
        self._set_checked(
            take_profit=arguments.number(self, "take_profit", self.take_profit, above=0),
            stop_loss=arguments.number(self, "stop_loss", self.stop_loss, above=0),
            volatility_period=_checked_period(self, self.volatility_period),
        )

    def compute(self, bars: pd.DataFrame, horizon: int) -> np.ndarray:
        close, unit = _columns(bars, "close"), _return_unit(bars, self.volatility_period, horizon)
        prices = _columns(bars, "open", "high", "low") if self.intrabar else np.tile(close, 3)
        upper, lower = self.take_profit * unit - ROUNDING, ROUNDING - self.stop_loss * unit
        labels = np.where(np.isnan(close * unit), np.nan, 0.0)[:, 0]
        rows = np.flatnonzero(labels[: max(len(bars) - horizon, 0)] == 0)  # those that have reached no barrier yet
        for ahead in range(1, min(horizon, len(bars)) + 1):
            returns = _return(close[rows], prices[rows + ahead])
            up, down = returns >= upper[rows], returns <= lower[rows]
            blank = np.isnan(returns).any(axis=1)
            labels[rows] = np.select([blank, up[:, 0], down[:, 2], up[:, 1]], [np.nan, 1, -1, 1])
            rows = rows[labels[rows] == 0]
        return labels[:, None]


KINDS: dict[str, Any] = {kind.__name__: kind for kind in (LabelColumn, ForwardReturn, Direction, TripleBarrier)}


def as_target(target: Any) -> Target:
    """Return the `Target` for an expression or a config. A `Target` is returned as it is."""
    if isinstance(target, Target):
        return target
    if isinstance(target, str | list | tuple):
        return ExpressionTarget(target)
    if isinstance(target, dict) and str(target.get("kind")) in KINDS:
        settings = dict(target)
        kind = KINDS[settings.pop("kind")]
        try:
            return kind(**settings)
        except TypeError:
            known = ", ".join(field.name for field in dataclasses.fields(kind))
            raise ConfigError(f"{kind.__name__} cannot be made from {settings}. Its settings are {known}.") from None
    raise ConfigError(
        f"The target cannot be {target!r:.80}. Give an expression, ForwardReturn(), Direction() or "
        'TripleBarrier(take_profit, stop_loss), or put your own labels in the bars and give LabelColumn("their name").'
    )


def _checked_period(owner: Target, period: Any) -> int | None:
    return None if period is None else arguments.whole(owner, "volatility_period", period, least=2)


def _columns(bars: pd.DataFrame, *names: str) -> np.ndarray:
    """Return columns as `[N, len(names)]`. Blanks are allowed, and infinities are refused."""
    values = as_array(bars, names)
    if np.isinf(values).any():
        row, column = np.argwhere(np.isinf(values))[0]
        raise DataError(
            f"The column {names[column]!r} is infinite at {bars.index[row]}. Make it NaN there to leave that label out."
        )
    return values


def _with_blanks(universe: Universe, features: Features) -> Tables:
    """Compute the features, `[N, K]`, with NaN during their warm-up and where a blank leaves them undefined."""

    def near_blanks(bars: pd.DataFrame) -> np.ndarray:
        blank = pd.Series(np.isnan(as_array(bars, features.columns)).any(axis=1))
        return blank.rolling(int(min(features.lookback, len(bars))) + 1, min_periods=1).max().to_numpy(bool)

    features._ensure_usable()
    program, excused = features._program, {symbol: near_blanks(bars) for symbol, bars in universe.frames.items()}
    found = evaluate_checked(program, program.outputs, universe, excused)
    return {symbol: blank_warmup(x, program.warmups) for symbol, x in found.items()}


def _ahead(x: np.ndarray, count: int) -> np.ndarray:
    """Return x[n + count], or NaN past the end."""
    return np.concatenate([x[count:], np.full_like(x[:count], np.nan)])


def _return(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return (end - start) / |start|, so a rise is positive at a negative price too. From a price of 0 it is NaN."""
    return (end - start) / np.where(start == 0, np.nan, np.abs(start))


def _forward_return(bars: pd.DataFrame, horizon: int) -> np.ndarray:
    close = _columns(bars, "close")
    return _return(close, _ahead(close, horizon))


def _return_unit(bars: pd.DataFrame, period: int | None, horizon: int) -> np.ndarray:
    """Return the move that counts as 1, `[N, 1]`: with a period, the volatility over the horizon, or NaN if flat."""
    if period is None:
        return np.ones((len(bars), 1))
    spread = as_given(_with_blanks(Universe.of(bars), Features(f"_std(_returns(close), {period})", ["close"])))
    return np.where(spread > ROUNDING, spread * math.sqrt(horizon), np.nan)
