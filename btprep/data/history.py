"""Earlier bars, put in front of a series to warm up its features."""

import pandas as pd

from btprep.errors import DataError


def with_history(history: pd.DataFrame, bars: pd.DataFrame) -> pd.DataFrame:
    """The index need not hold times, since a forecaster may be given numbered rows."""
    if len(history) and len(bars):
        if len({getattr(part.index, "tz", None) is None for part in (history, bars)}) > 1:
            raise DataError("Of the history and the bars, only one has a time zone. Read both with the same options.")
        if history.index[-1] >= bars.index[0]:
            raise DataError(
                f"The history runs to {_label(history.index[-1])}, but the bars start at "
                f"{_label(bars.index[0])}. History must end before the bars: cut one series in two with split."
            )
    return pd.concat([history, bars])


def _label(row: object) -> object:
    return row.isoformat() if isinstance(row, pd.Timestamp) else row
