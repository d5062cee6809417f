"""Bars from trades, quotes and smaller bars, held to pandas's own resampling."""

import warnings

import numpy as np
import pandas as pd
import pytest

from btprep.data import read_bars
from btprep.data.resampling import require_summed
from btprep.errors import BtprepWarning, DataError

HOW = {"open": "first", "high": "max", "low": "min", "close": "last", "volume": "sum"}


@pytest.fixture(scope="module")
def trades():
    """Trades at random milliseconds, some at the same one, with empty minutes between."""
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2024-03-13") + pd.to_timedelta(np.cumsum(rng.exponential(2e4, 600).astype(int)), "ms")
    times = times.as_unit("us").rename("time")[np.sort(rng.integers(0, 600, 600))]
    return pd.DataFrame({"price": 100 + rng.normal(0, 0.1, 600).cumsum(), "size": rng.integers(1, 9, 600) / 4}, times)


def minutes(prices, sizes=None):
    bars = prices.resample("1min").ohlc().assign(volume=0.0 if sizes is None else sizes.resample("1min").sum())
    return bars.dropna()


def hours(start="2024-03-04", count=24 * 21, zone=None, freq="h"):
    walk = 100 + np.random.default_rng(1).normal(0, 1, count + 1).cumsum() / 4
    values = {"open": walk[:-1], "high": walk[1:] + 2, "low": walk[1:] - 2, "close": walk[1:], "volume": walk[1:] // 1}
    return pd.DataFrame(values, pd.date_range(start, periods=count, freq=freq, tz=zone, unit="us", name="time"))


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found, expected, check_freq=False, rtol=1e-14)


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("step", [1, -1])
def test_trades_become_bars(step, header, trades, save):
    path = save(trades[::step].to_csv(header=header))
    assert_same(read_bars(path, resample="1min"), minutes(trades["price"], trades["size"]))
    with pytest.raises(DataError, match=r"single trades.*--resample 1min"):
        read_bars(path)


@pytest.mark.parametrize("header", [True, False])
def test_quotes_become_bars_of_their_middle(header, trades, save):
    quotes = pd.DataFrame({"<BID>": trades["price"], "<ASK>": trades["price"] + 1})
    if header:  # as MetaTrader leaves blank the side that did not change
        quotes.iloc[5::7, 0] = quotes["<LAST>"] = np.nan
    bid, ask = (quotes.ffill()[side] for side in ("<BID>", "<ASK>"))
    last = {"spread": (ask - bid).clip(lower=0).resample("1min").last(), "ask": ask.resample("1min").last()}
    expected = minutes((bid + ask) / 2).assign(**last)
    path = save(quotes.to_csv(header=header))
    assert_same(read_bars(path, resample="1min"), expected)
    with pytest.raises(DataError, match=r"trades or quotes.*--resample 1min"):
        read_bars(path)


def test_trades_that_never_share_a_time_are_known_by_their_uneven_steps(trades):
    prices = trades["price"][~trades.index.duplicated()]
    with pytest.raises(DataError, match="single trades"):
        read_bars(prices)
    assert len(read_bars(prices, repeats="last")) == len(prices)
    sparse = minutes(prices)["close"].sample(frac=0.3, random_state=0)
    assert len(read_bars(sparse)) == len(sparse)


def test_later_trades_change_no_earlier_bar_and_files_may_part_within_one(trades):
    whole = read_bars(trades, resample="5min")
    for cut in (100, 333):
        assert_same(early := read_bars(trades[:cut], resample="5min")[:-1], whole[: len(early)])
        assert_same(read_bars([trades[cut:], trades[:cut]], resample="5min"), whole)
    with pytest.raises(DataError, match="overlap in time"):
        read_bars([trades[:300], trades[200:]], resample="5min")


@pytest.mark.parametrize(("size", "rule"), [("1h", "1h"), ("4h", "4h"), ("1d", "1D"), ("1w", "W-MON")])
def test_small_bars_become_larger_ones(size, rule):
    bars = hours().assign(quote_volume=2.0, rate=np.arange(24 * 21.0))
    expected = bars.resample(rule, closed="left", label="left").agg(HOW | {"quote_volume": "sum", "rate": "last"})
    assert_same(read_bars(bars, resample=size), expected)
    assert_same(read_bars(bars.shift(freq="h"), resample=size, times_at_end=True), expected)


@pytest.mark.parametrize("start", ["2024-03-08", "2024-11-01"])
@pytest.mark.parametrize("size", ["1h", "1D"])
def test_bars_follow_the_zones_clock_through_its_changes(size, start):
    bars = hours(start, 48 * 5, "America/New_York", "30min")
    with warnings.catch_warnings(action="ignore"):  # that the last day is unfinished
        found = read_bars(bars, resample=size, timezone="America/New_York")
    assert_same(
        found,
        bars.resample(size).agg(HOW).tz_localize(None)
        if size == "1D"
        else bars.resample(size).agg(HOW).tz_convert("UTC"),
    )


@pytest.mark.parametrize(
    ("start", "size"), [("2024-03-04", "30min"), ("2024-03-04", "90min"), ("2024-03-04 09:30", "2h")]
)
def test_a_bar_that_would_reach_past_the_larger_ones_end_is_refused(start, size):
    with pytest.raises(DataError, match=r"The bar of 1 hour at .* does not fit inside"):
        read_bars(hours(start), resample=size)


def test_an_unfinished_last_bar_is_told():
    with pytest.warns(
        BtprepWarning, match="2024-03-06T00:00:00, may be unfinished: it is made of 2 where most have 24"
    ):
        read_bars(hours(count=50), resample="1d")


def test_funding_under_another_name_is_refused_until_it_is_named_and_so_summed():
    bars = hours().assign(fr=0.001)
    require_summed(read_bars(bars), "fr")
    with pytest.raises(DataError, match=r"'fr'.*only its last value.*--columns funding=fr"):
        require_summed(read_bars(bars, resample="8h")[5:], "fr")
    named = read_bars(bars, resample="8h", columns={"funding": "fr"})
    require_summed(named, "funding")
    np.testing.assert_allclose(named["funding"], 0.008)
