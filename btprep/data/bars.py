"""Checks a DataFrame of one instrument's bars, and puts history in front of it."""

import numpy as np
import pandas as pd

from btprep.data.adjusting import adjust, arrays_of, on_one_scale
from btprep.data.bar_rules import (
    COLUMNS,
    CONFIRMED,
    FEWEST_TO_SWAP,
    SAMPLE,
    SPIKE_RULE,
    find_spikes,
    furthest_price,
    is_outside,
    judge,
    look_mislabelled,
    look_swapped,
)
from btprep.data.calendar import are_days, instants
from btprep.data.io.reader import read_bars
from btprep.data.names import identifier
from btprep.errors import DataError


def as_bars(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the frame as checked and adjusted bars. A frame that lacks their form goes through `read_bars`.

    A frame that has their form, and needs no adjusting, is not copied.
    """
    if getattr(frame, "_fields", ()) == ("bars", "expected"):  # the reader would take both for prices
        raise DataError("A planted market is its bars and their expected returns. Pass its .bars alone.")
    if isinstance(frame, pd.DataFrame) and (flags := [name for name, kind in frame.dtypes.items() if kind == "bool"]):
        frame = frame.astype(dict.fromkeys(flags, np.float64))
    if not _has_standard_form(frame):
        return read_bars(frame)
    _check_times(frame.index)
    for judgement in judge(arrays_of(frame)):
        _require(frame, *judgement)
    _check_names(frame)
    bars = adjust(frame.set_axis(_standard_times(frame.index)))
    if (spikes := find_spikes(columns := arrays_of(bars))).any():
        _require(frame, furthest_price(columns, int(spikes.argmax())), ~spikes, SPIKE_RULE)
    return bars


def with_history(history: pd.DataFrame, bars: pd.DataFrame) -> pd.DataFrame:
    """Put the history in front of the bars, restated if the two were adjusted apart.

    The index need not hold times, as a forecaster may have numbered rows.
    """
    if len(history) and len(bars):
        if len({getattr(part.index, "tz", None) is None for part in (history, bars)}) > 1:
            raise DataError("Of the history and the bars, only one has a time zone. Read both with the same options.")
        if history.index[-1] >= bars.index[0]:
            raise DataError(
                f"The history runs to {_label(history.index[-1])}, but the bars start at "
                f"{_label(bars.index[0])}. History must end before the bars: cut one series in two with split."
            )
    return pd.concat(on_one_scale(history, bars))


def absent_columns(bars: pd.DataFrame) -> list[str]:
    """List the standard columns that hold only what the reader puts in place of a missing one."""
    opens, high, low, close, volume = (bars[name].to_numpy() for name in COLUMNS)
    stand_ins = {
        "open": opens == close,
        "high": high == np.maximum(opens, close),
        "low": low == np.minimum(opens, close),
        "volume": volume == 0,
    }
    return [name for name, alike in stand_ins.items() if alike.all()]


def _standard_times(index: pd.DatetimeIndex) -> pd.DatetimeIndex:
    """Put times that have a zone in UTC, except that days keep their local dates."""
    if index.tz is not None:
        local_days = str(index.tz) != "UTC" and are_days(instants(index))
        index = index.tz_localize(None) if local_days else index.tz_convert("UTC")
    return index.rename("time")


def _has_standard_form(frame: pd.DataFrame) -> bool:
    return (
        isinstance(frame, pd.DataFrame)
        and isinstance(frame.index, pd.DatetimeIndex)
        and tuple(frame.columns[: len(COLUMNS)]) == COLUMNS
        and frame.columns.is_unique
        and all(name == identifier(str(name)) for name in frame.columns)
        and all(dtype == np.float64 for dtype in frame.dtypes)
    )


def _check_times(index: pd.DatetimeIndex) -> None:
    if index.hasnans:
        raise DataError(f"The bar in row {index.isna().argmax() + 1} has no time. Give it one, or drop it.")
    times = instants(index)
    if not (rising := times[1:] > times[:-1]).all():
        at = rising.argmin()
        raise DataError(
            f"Times must rise, but the bar at {index[at + 1].isoformat()} follows one at {index[at].isoformat()}. "
            "Pass the frame through btprep.read_bars, which sorts bars and settles repeats."
        )


def _require(frame: pd.DataFrame, name: str, sound: np.ndarray, rule: str) -> None:
    if not sound.all():
        at = sound.argmin()
        raise DataError(
            f"The bar at {frame.index[at].isoformat()} has {name} {frame[name].iloc[at]}, but {rule}. "
            "Mend it, or pass the frame through btprep.read_bars with bad_bars='drop'."
        )


def _check_names(frame: pd.DataFrame) -> None:
    """Apply the reader's checks of whole columns."""
    opens, high, low, close = (frame[name].to_numpy() for name in COLUMNS[:4])
    if any(look_mislabelled(is_outside(price, low, high), low, high) for price in (opens, close)):
        fault = "Most bars' open or close is not between their low and high, so the columns may be mislabelled"
        _require_confirmed(frame, ("high", "low"), fault)
    if len(close) >= FEWEST_TO_SWAP and look_swapped(opens[:SAMPLE], close[:SAMPLE]):
        fault = "The bars' open and close look swapped, as each close is near the open before it"
        _require_confirmed(frame, ("open", "close"), fault)


def _require_confirmed(frame: pd.DataFrame, names: tuple[str, str], fault: str) -> None:
    if not set(names) <= set(frame.attrs.get(CONFIRMED, ())):
        raise DataError(
            f"{fault}. If so, rename them. If not, pass the frame through btprep.read_bars with "
            f"columns={ {name: name for name in names} }."
        )


def _label(row: object) -> object:
    return row.isoformat() if isinstance(row, pd.Timestamp) else row
