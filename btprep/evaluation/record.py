"""The tables of a backtest, from which its statistics and its verdict are worked out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, NamedTuple, Self

import pandas as pd

from btprep.market import Market

# The fields that have a row for each bar.
TABLES = "frame", "opens", "closes", "traded_closes", "point_values", "units", "exposures", "gains", "costs"
EVENTS = "carried", "unfilled", "ambiguous"  # the fields that list bars


class _Deferred(NamedTuple):
    """A field that has not been worked out yet."""

    make: Callable[[], Any]


def deferred(make: Callable[[], Any]) -> Any:
    """Stand in for a field of a record, which `make` works out when it is first read."""
    return _Deferred(cache(make))


@dataclass(frozen=True, repr=False, eq=False)
class BacktestRecord:
    """What a backtest records. `Result` describes each field, and adds the figures that follow from them."""

    frame: pd.DataFrame
    trades: pd.DataFrame
    ruined_at: pd.Timestamp | None
    halted_at: pd.Timestamp | None = None
    opens: pd.DataFrame = field(default_factory=pd.DataFrame)
    closes: pd.DataFrame = field(default_factory=pd.DataFrame)
    exposures: pd.DataFrame = field(default_factory=pd.DataFrame)
    costs: pd.DataFrame = field(default_factory=pd.DataFrame)
    carried: pd.DatetimeIndex = field(default_factory=lambda: pd.DatetimeIndex([]))
    trained_on: float = 0.0
    market: Market = field(default_factory=Market)
    round_trips: pd.DataFrame = field(default_factory=pd.DataFrame)
    unfilled: pd.DatetimeIndex = field(default_factory=lambda: pd.DatetimeIndex([]))
    ambiguous: pd.DatetimeIndex = field(default_factory=lambda: pd.DatetimeIndex([]))
    name: str = ""
    trials: int = 1
    look_ahead: Sequence[str] = ()
    caveats: Sequence[str] = ()
    traded_closes: pd.DataFrame = field(default_factory=pd.DataFrame)
    units: pd.DataFrame = field(default_factory=pd.DataFrame)
    gains: pd.DataFrame = field(default_factory=pd.DataFrame)
    by_asset: pd.DataFrame = field(default_factory=pd.DataFrame)
    risk_free: pd.Series = field(default_factory=lambda: pd.Series(dtype=float, name="risk_free"))
    delistings: pd.DataFrame = field(default_factory=pd.DataFrame)
    limited: Mapping[str, int] = field(default_factory=dict)
    point_values: pd.DataFrame = field(default_factory=pd.DataFrame)
    futures: Sequence[str] = ()

    def __getattribute__(self, name: str) -> Any:
        value = object.__getattribute__(self, name)
        if type(value) is _Deferred:
            value = vars(self)[name] = value.make()
        return value

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def _with(self, **changes: Any) -> Self:
        """Return a copy with these fields changed. Unlike `dataclasses.replace`, it leaves the others unread."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), **changes)
        return other


def targets_of(result: BacktestRecord) -> pd.DataFrame:
    """Return the target chosen at each close, with a column for each position."""
    return result.frame.filter(regex="^target")
