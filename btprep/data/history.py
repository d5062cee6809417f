"""Earlier bars, put in front of a series to warm up its features."""

import pandas as pd

from btprep.errors import DataError


def with_history(history: pd.DataFrame, bars: pd.DataFrame) -> pd.DataFrame:
    if len(history) and len(bars):
        if (history.index.tz is None) != (bars.index.tz is None):
            raise DataError("Of the history and the bars, only one has a time zone. Read both with the same options.")
        if history.index[-1] >= bars.index[0]:
            raise DataError(
                f"The history runs to {history.index[-1].isoformat()}, but the bars start at "
                f"{bars.index[0].isoformat()}. History must end before the bars: cut one series in two with split."
            )
    return pd.concat([history, bars])
