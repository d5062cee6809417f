import numpy as np
import pandas as pd
import pytest

from btprep.errors import ConfigError, DataError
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


NEW_YORK = "America/New_York"


def zoned_bars(start, count, size, share=1):
    times = pd.date_range(start, periods=count, freq=size, tz="UTC")
    bars = pd.DataFrame(example_input(PRICES, count)[0], times, PRICES)
    return bars[np.random.default_rng(0).random(count) < share]


@pytest.mark.parametrize("share", [1, 0.8])
@pytest.mark.parametrize(
    ("span", "zone", "offset"),
    [("1d", NEW_YORK, "17h"), ("1d", "Australia/Sydney", "0h"), ("1w", NEW_YORK, "-7h"), ("4h", "Europe/London", "3h")],
)
def test_local_spans_follow_the_clocks_all_year(span, zone, offset, share):
    bars = zoned_bars("2024-01-01", 366 * 24, "h", share)
    length, shift = pd.Timedelta(span.upper() if span != "4h" else span), pd.Timedelta(offset)
    monday = pd.Timestamp("2023-12-18") + shift
    starts = monday + (bars.index.tz_convert(zone).tz_localize(None) - monday) // length * length
    coarse = bars.groupby(starts).agg(RULES)
    ends = (coarse.index + length).tz_localize(zone)
    expected = coarse.set_axis(ends).reindex(bars.index + pd.Timedelta("1h"), method="ffill")
    result = compute_features(bars, f"timeframe({span!r}, '1h', zone={zone!r}, offset={offset!r})")
    np.testing.assert_allclose(result[340:], expected[340:], rtol=1e-13)


def test_new_yorks_trading_day_ends_at_22_utc_in_january_and_21_in_july():
    bars = zoned_bars("2024-01-01", 213 * 24, "h")
    closes = compute_features(bars, f"timeframe('1d', '1h', zone={NEW_YORK!r}, offset='17h').close").iloc[:, 0]
    ends = closes.index[closes == bars.close] + pd.Timedelta("1h")
    assert [set(ends[ends.month == month].hour) for month in (1, 7)] == [{22}, {21}]


def test_the_hour_that_is_repeated_is_a_span_of_its_own_and_half_hour_zones_are_kept():
    bars = zoned_bars("2024-11-03", 150, "5min")
    for zone, offset in {NEW_YORK: "0h", "Asia/Kolkata": "30min"}.items():
        local = compute_features(bars, f"timeframe('1h', '5min', zone={zone!r})")
        np.testing.assert_array_equal(local, compute_features(bars, f"timeframe('1h', '5min', offset={offset!r})"))


def test_a_day_that_ends_within_the_repeated_hour_ends_once():
    bars = zoned_bars("2024-10-29", 8 * 48, "30min").assign(volume=1.0)
    counts = compute_features(bars, f"timeframe('1d', '30min', zone={NEW_YORK!r}, offset='1h30min').volume")
    assert set(counts.dropna().iloc[:, 0]) == {48, 50}


def test_conforms_over_a_day_of_25_hours():
    bars = zoned_bars("2024-10-30", 170, "h")
    x = bars.assign(time=bars.index.as_unit("s").asi8).to_numpy()[None]
    check_layer(HigherTimeframe("1d", "1h", NEW_YORK, "17h"), x, reload=False)


@pytest.mark.parametrize("start", ["1965-01-01", "2006-06-01", "2060-01-01"])
def test_the_time_of_day_and_week_are_those_of_the_local_clock(start):
    bars = zoned_bars(start, 20_000, "30min")
    found = compute_features(bars, [f"time_of_day({NEW_YORK!r})", f"time_of_week(zone={NEW_YORK!r})"])
    local = bars.index.tz_convert(NEW_YORK)
    day = (local.hour + local.minute / 60).to_numpy() / 24
    angles = 2 * np.pi * day, 2 * np.pi * (local.day_of_week.to_numpy() + day) / 7
    np.testing.assert_allclose(found, np.transpose([f(x) for x in angles for f in (np.sin, np.cos)]), atol=1e-12)


def test_bad_zones_and_offsets_are_refused():
    bars = zoned_bars("2024-01-01", 100, "h")
    with pytest.raises(DataError, match="the bars' times have none"):
        compute_features(bars.tz_localize(None), f"time_of_day({NEW_YORK!r})")
    for argument in ("zone='New York'", "zone=5", "offset='5pm'", "offset=17"):
        with pytest.raises(ConfigError, match=f"cannot take {argument.partition('=')[0]}"):
            compute_features(bars, f"timeframe('1d', '1h', {argument})")
