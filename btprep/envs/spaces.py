"""The observations and the actions of the trading environments."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from gymnasium import spaces
from numpy.lib.stride_tricks import sliding_window_view

from btprep.data.calendar import epoch_seconds
from btprep.data.instruments import Instruments, Universe, as_instruments, cross_asset_columns
from btprep.data.names import identifier
from btprep.envs.settings import EnvSettings
from btprep.errors import ConfigError, DataError, suggest
from btprep.market import Market, quick
from btprep.market.observation import ACCOUNT_SERIES, BOUND, observe
from btprep.market.panels import MarketData, Panel, available_columns, make_panels, require_a_trade, universe_of
from btprep.market.scalars import ScalarRule
from btprep.market.state import Account, Bar, per_position, rows_of, traded_symbols

LARGEST = 1e30  # the bound of the spaces: finite, and the same for any bars, so that one agent fits them all
FEATURES = ("zscore(diff(log(close), [1, 4]), 64)", "zscore(close, [16, 64])")  # they need no window and no volume
VOLATILITY_BARS = 32

Observation = dict[str, np.ndarray] | np.ndarray


class EnvTables(NamedTuple):
    """The bars that an environment trades, and the values of the `columns` that it shows: raw bars or features."""

    instruments: Instruments
    panels: list[Panel]
    columns: list[str]
    values: list[np.ndarray]  # [n, C] for each position of each panel
    warmup: int  # the leading rows of a frame that are not to be shown


def make_tables(bars: object, settings: EnvSettings) -> EnvTables:
    instruments = as_instruments(bars)
    if settings.raw:
        return _raw(instruments, settings)
    if settings.columns:
        raise ConfigError("columns picks raw bars, and features replaces them. Give one or the other.")
    return _features(instruments, settings)


def _raw(instruments: Instruments, settings: EnvSettings) -> EnvTables:
    available = available_columns(settings.market, instruments)
    columns = list(settings.columns or _own_columns(settings.market, instruments))
    for name in columns:
        if name not in available:
            raise DataError(f"The bars have no column {name!r} to observe. {suggest(name, available)}")
    panels = _checked_panels(settings.market, instruments, columns)
    # A space cannot hold NaN, so blanks are filled forward.
    tables = (frame[columns].ffill() for panel in panels for frame in panel.frames)
    return EnvTables(instruments, panels, columns, _to_arrays(tables, np.float64), 0)


def _own_columns(market: Market, instruments: Instruments) -> list[str]:
    """List the columns that all the traded instruments have. For a pair, the second leg's columns follow."""
    own = [name for name in available_columns(market, instruments) if "." not in name]
    if market.legs == 1:
        return own
    second = identifier(traded_symbols(market, instruments)[1])
    return own + [name for column in own if (name := f"{second}.{column}") in cross_asset_columns(instruments)]


def _features(instruments: Instruments, settings: EnvSettings) -> EnvTables:
    from btprep.layers.base import TIME
    from btprep.layers.features import Features, columns_used

    layer = settings.features
    if not isinstance(layer, Features):
        expressions = FEATURES if layer is True else layer
        available = [*available_columns(settings.market, instruments), TIME]
        layer = Features(expressions, columns_used(expressions, available))
    panels = _checked_panels(settings.market, instruments, layer.columns)
    values = _to_arrays(layer.tables_of(universe_of(panels)).values(), np.float32)
    return EnvTables(instruments, panels, layer.channel_names, values, layer.warmup)


def _checked_panels(market: Market, instruments: Instruments, columns: Sequence[str]) -> list[Panel]:
    panels = make_panels(market, instruments, columns, _one_channel)
    require_a_trade(market, panels)
    return panels


def _one_channel(universe: Universe, expression: str) -> dict[str, np.ndarray]:
    from btprep.layers.features import one_channel  # TensorFlow loads only if the market has an expression

    return one_channel(universe, expression)


def _to_arrays(tables: Iterable[pd.DataFrame], dtype: type) -> list[np.ndarray]:
    return [_bounded(table.fillna(0)).to_numpy(dtype) for table in tables]


def _bounded(table: pd.DataFrame) -> pd.DataFrame:
    if len(too_large := np.argwhere(table.abs() > LARGEST)):
        row, column = too_large[0]
        raise DataError(
            f"{table.columns[column]!r} is {table.iat[row, column]:.3g} at {table.index[row].isoformat()}, but an "
            f"observation must lie within {LARGEST:g} of 0. Scale it down, or leave it out."
        )
    return table


class Observer:
    """Builds observations. Every array that it returns is a copy, which the agent may keep or change."""

    def __init__(self, settings: EnvSettings, tables: EnvTables, market_data: MarketData) -> None:
        self._market, self._raw, self._window = settings.market, settings.raw, settings.rows
        values = market_data.lay_along(tables.values)
        self._values = _windows(np.ascontiguousarray(values.swapaxes(0, 1)), self._window).swapaxes(0, 1)
        self._times = sliding_window_view(epoch_seconds(market_data.times), self._window)
        volatilities = [volatility(frame["close"].to_numpy())[:, None] for frame in market_data.frames]
        self._volatility = market_data.lay_along(volatilities, blank=True)[..., 0]
        self._bars, self.positions = market_data.bars.for_valuing(), values.shape[1]
        self._observe_scalars = ScalarRule(observe, self._market)
        self._in_hours, self._present = (
            per_position(self._market, mask, np.logical_and).astype(np.int8, order="C")
            for mask in (market_data.bars.in_hours, market_data.bars.present)
        )

    def __call__(self, rows: np.ndarray, account: Account, extra: np.ndarray | None) -> Observation:
        """Observe the accounts at their `rows`. `extra` has more columns for the window, [B, P, W, K]."""
        first = rows - (self._window - 1)
        bars = self._values[first] if extra is None else np.concatenate([self._values[first], extra], axis=-1)
        seen = observe(quick, self._market, account, rows_of(self._bars, rows), self._volatility.take(rows, 0))
        seen = seen.astype(np.float32, order="C")
        masks = {"in_hours": self._in_hours.take(rows, 0), "present": self._present.take(rows, 0)}
        if not self._raw:
            parts = bars, seen, *masks.values()
            return np.concatenate([part.reshape(len(rows), -1) for part in parts], axis=1, dtype=np.float32)
        if not self._market.portfolio:
            bars, seen = bars[:, 0], seen[:, 0]
        return {"bars": bars, "time": self._times[first], "account": seen, **masks}

    def of_scalars(self, row: int, account: Account, bar: Bar) -> Observation:
        """Observe one account of one asset, with no batch axis."""
        first, in_hours, present = row - (self._window - 1), self._in_hours[row], self._present[row]
        seen = self._observe_scalars(account, bar, self._volatility[row, 0])
        bars, seen = self._values[first, 0], seen.astype(np.float32)
        if not self._raw:
            return np.concatenate([bars, seen, in_hours, present], axis=None, dtype=np.float32)
        masks = {"in_hours": in_hours.copy(), "present": present.copy()}
        return {"bars": bars.copy(), "time": self._times[first].copy(), "account": seen, **masks}

    def space(self, columns: int) -> spaces.Space:
        seen, each = 1 + len(ACCOUNT_SERIES), (self.positions,) if self._market.portfolio else ()
        if not self._raw:
            return spaces.Box(-LARGEST, LARGEST, (self.positions * (self._window * columns + seen + 2),), np.float32)
        return spaces.Dict(
            bars=spaces.Box(-LARGEST, LARGEST, (*each, self._window, columns), np.float64),
            time=spaces.Box(-LARGEST, LARGEST, (self._window,), np.float64),
            account=spaces.Box(-BOUND, BOUND, (*each, seen), np.float32),
            in_hours=spaces.MultiBinary(self.positions),
            present=spaces.MultiBinary(self.positions),
        )


def volatility(close: np.ndarray) -> np.ndarray:
    """Return the root mean square of the latest log returns, as a policy computes it, but without TensorFlow."""
    squares = np.diff(np.log(close), prepend=np.log(close[:1])) ** 2
    sums = np.convolve(np.r_[squares, 0], np.ones(VOLATILITY_BARS))  # with a 0, since a frame may be empty
    return np.sqrt(sums[: len(close)] / VOLATILITY_BARS)


def _windows(values: np.ndarray, window: int) -> np.ndarray:
    """Return a view [P, N - W + 1, W, C] of values [P, N, C], in which each window is one block of memory."""
    return sliding_window_view(values, window, axis=1).swapaxes(2, 3)


class Actions:
    """The action space, and the mapping from an action to `count` positions."""

    def __init__(self, market: Market, count: int) -> None:
        self._continuous, self._positions, self._count = market.continuous, np.array(market.positions), count
        self.space: spaces.Space
        if market.continuous:
            self.space = spaces.Box(-1, 1, (count,), np.float32)
        elif market.portfolio:
            self.space = spaces.MultiDiscrete([len(market.positions)] * count)
        else:
            self.space = spaces.Discrete(len(market.positions))

    def positions(self, given: Any, batch: tuple[int, ...]) -> np.ndarray:
        """Check actions [*batch, P], and return their positions [B, P]. If P is 1, that axis may be left out."""
        try:
            actions = np.asarray(given)
        except ValueError:  # ragged
            actions = np.array(None)
        fits = actions.shape == (*batch, self._count) or (actions.shape == batch and self._count == 1)
        if not (fits and self._allows(actions)):
            raise ConfigError(f"The action is {given!r:.200}, but must be {self._rule(batch)}")
        actions = actions.reshape(-1, self._count)
        if not self._continuous:
            return self._positions[actions]
        return self._positions.min() + (actions.astype(np.float64) + 1) / 2 * np.ptp(self._positions)

    def position(self, given: Any) -> np.float64:
        """Return the position for one action, in an account of one asset."""
        if type(given) in (int, np.int64) and not self._continuous and 0 <= given < len(self._positions):
            return self._positions[given]
        return self.positions(given, ())[0, 0]

    def _allows(self, actions: np.ndarray) -> bool:
        if self._continuous:
            return actions.dtype.kind in "iuf" and abs(actions).max() <= 1
        return actions.dtype.kind in "iu" and not np.count_nonzero(actions // np.int64(len(self._positions)))

    def _rule(self, batch: tuple[int, ...]) -> str:
        shape, positions = [*batch, *(self.space.shape or ())], self._positions.tolist()
        array = f"an array of shape {shape}, each " if shape else ""
        if self._continuous:
            return (
                f"{array}a number from -1 to 1, which span the positions {min(positions)} to {max(positions)}. "
                "To clip it, use gymnasium.wrappers.ClipAction."
            )
        return f"{array}a whole number from 0 to {len(positions) - 1}: the index of one of the positions {positions}."
