import numpy as np
import pandas as pd
import pytest

from btprep.errors import DataError
from btprep.layers import HigherTimeframe, compute_features
from btprep.layers.causality import example_input
from btprep.testing import check_layer

PRICES = ["open", "high", "low", "close", "volume"]
RULES = {"open": "first", "high": "max", "low": "min", "close": "last", "volume": "sum"}


def five_minute_bars(start, share):
    times = pd.date_range(start, periods=400, freq="5min")
    bars = pd.DataFrame(example_input(PRICES, len(times))[0], times, PRICES)
    return bars[np.random.default_rng(0).random(len(bars)) < share]


def completed_by_each_close(bars, starts, span, bar):
    """pandas' coarse bars, each from the moment that it ends."""
    coarse = bars.groupby(starts).agg(RULES)
    return coarse.set_axis(coarse.index + pd.Timedelta(span)).reindex(bars.index + pd.Timedelta(bar), method="ffill")


@pytest.mark.parametrize("share", [1, 0.7, 0.05])
@pytest.mark.parametrize("start", ["2024-03-01 09:00", "2024-03-01 09:05", "1969-12-31 20:55"])
def test_hours_from_minutes_with_and_without_gaps(start, share):
    bars = five_minute_bars(start, share)
    expected = completed_by_each_close(bars, bars.index.floor("h"), "1h", "5min")
    result = compute_features(bars, "timeframe('1h', '5min')")
    np.testing.assert_allclose(result[22:], expected[22:], rtol=1e-14)


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_weeks_from_real_days(bars, scale):
    bars = bars[PRICES] * scale
    expected = completed_by_each_close(bars, bars.index.to_period("W").start_time, "7D", "1D")
    np.testing.assert_allclose(compute_features(bars, "timeframe('1w', '1d')")[12:], expected[12:], rtol=1e-14)


def test_conforms_when_the_first_span_is_whole():
    bars = five_minute_bars("2024-03-01 09:00", 1)
    x = bars.assign(time=bars.index.as_unit("s").asi8).to_numpy()[None]
    check_layer(HigherTimeframe("1h", "5min"), x, reload=False)


def test_bars_finer_than_declared_are_refused():
    with pytest.raises(DataError, match="at least one bar of 15min apart"):
        compute_features(five_minute_bars("2024-03-01", 1), "timeframe('1h', '15min').close")
