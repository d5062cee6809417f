"""Dividends, splits and rolls, held to worked examples and to an account that holds real units."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pytest

from btprep.data import ReadOptions, read_bars
from btprep.data.adjusting import as_traded, likely_split, likely_splits, restatement
from btprep.data.bars import as_bars, with_history
from btprep.data.instruments import as_instruments
from btprep.data.io.pipe import Pipe
from btprep.errors import BtprepWarning, DataError


def bars_of(closes, **extras):
    closes = np.array(closes, float)
    columns = dict.fromkeys(["open", "high", "low", "close"], closes) | {"volume": 1000.0} | extras
    return pd.DataFrame(columns, pd.date_range("2024-01-01", periods=len(closes), unit="us", name="time")).astype(float)


@pytest.fixture(params=["file", "frame", "form"])
def way_in(request, save):
    return {"file": lambda frame: read_bars(save(frame.to_csv())), "frame": read_bars, "form": as_bars}[request.param]


def assert_close(found, expected):
    pd.testing.assert_frame_equal(found, expected, check_freq=False, check_like=True, rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    ("closes", "extras"),
    [
        ([100, 100, 98, 98], {"dividend": [0, np.nan, 2, 0]}),
        ([100, 100, 98, 98], {"divcash": [0, 0, 2, 0], "splitfactor": 1}),
        ([100, 100, 98, 98], {"adj_close": [49, 49, 49, 49]}),
        ([100, 100, 98, 98], {"adjclose": [98, np.nan, 98, 98], "dividends": [0, 0, 2, 0], "stock_splits": 0}),
        ([100, 100, 80, 80], {"split": [0, 0, 1.25, np.nan]}),
        ([100, 100, 1000, 1000], {"split_ratio": [1, 1, 0.1, 1]}),
        ([100, 100, 48, 48], {"split": [0, 0, 2, 0], "dividend": [0, 0, 2, 0]}),
        ([100, 100, 50, 50], {"split": [0, 0, 2, 0], "adj_close": 50}),
        ([100, 100, 49, 49], {"ret": [0.5, np.nan, 0, 0], "retx": [0.5, 0, -0.02, 0]}),
        ([100, 100, 103, 103], {"contract": [1, 1, 2, np.nan]}),
    ],
)
def test_an_event_is_no_return_by_any_way_in(closes, extras, way_in):
    bars = way_in(bars_of(closes, **extras))
    np.testing.assert_allclose(bars[["open", "high", "low", "close"]], closes[-1], rtol=1e-14)
    np.testing.assert_allclose(bars["close"] * bars["volume"], np.multiply(closes, 1000), rtol=1e-14)
    assert bars["raw_close"].tolist() == closes
    assert way_in(bars).equals(bars)


def test_adjusted_prices_are_not_adjusted_twice(way_in):
    split = way_in(bars_of([50, 50, 51], split=[0, 0, 2]))
    assert (split["close"].tolist(), split["split"].tolist()) == ([50, 50, 51], [0, 0, 0])
    yfinance = bars_of([50, 50, 49], dividends=[0, 0, 1], stock_splits=[0, 2, 0])
    assert way_in(yfinance).equals(yfinance)


def noisy_with_splits(splits, as_traded_prices):
    """Closes that move 2% a day, but 4% on the day of a 21:20 split: up if that hides it, and else down."""
    moves, split = np.resize([1.02, 1 / 1.02], 40), np.zeros(40)
    split[list(splits)] = list(splits.values())
    moves[split == 1.05] = 1.04 if as_traded_prices else 1 / 1.04
    units = np.cumprod(np.where(split > 0, split, 1)) if as_traded_prices else 1
    return bars_of(100 * np.cumprod(moves) / units, split=split), moves


@pytest.mark.parametrize("as_traded_prices", [True, False])
def test_a_small_split_is_in_the_prices_if_the_large_ones_are(as_traded_prices, way_in):
    frame, moves = noisy_with_splits({10: 1.05, 30: 2}, as_traded_prices)
    np.testing.assert_allclose(way_in(frame)["close"].pct_change()[1:] + 1, moves[1:])


def test_a_small_split_that_nothing_settles_is_told(way_in):
    frame, _ = noisy_with_splits({10: 1.05}, True)
    with pytest.warns(BtprepWarning, match="1 small split that the prices do not show.*2024-01-11.*adj_close"):
        assert way_in(frame)["close"].equals(frame["close"])


def test_a_column_of_flags_does_not_have_bars_read_again():
    bars = as_bars(bars_of([100, 101, 100, 50, 50]).assign(member=True))  # the reader would warn of a split
    assert bars["member"].tolist() == [1.0] * 5


def test_unadjusted_bars_stay_so():
    bars = as_bars(read_bars(bars_of([100, 98], dividend=[0, 2], adj_close=98), adjusted=False))
    assert bars["close"].tolist() == bars["raw_close"].tolist() == [100, 98]
    assert "dividend" not in bars


def test_the_option_columns_names_or_declines_an_event():
    assert read_bars(bars_of([100, 98], paid=[0, 2]), columns={"dividend": "paid"})["close"].tolist() == [98, 98]
    assert as_bars(read_bars(bars_of([100, 98], div=[0, 2]), columns={"dividend": ""}))["close"].tolist() == [100, 98]


def test_events_may_be_text_or_have_rows_of_their_own(save):
    text = "Date,Close,Dividend,Split,DLRET\n2024-01-02,150,,,\n2024-01-03,100,,3:2,\n2024-01-04,,2,,\n"
    with pytest.warns(BtprepWarning, match="2 rows with no prices"):
        bars = read_bars(save(text + "2024-01-05,98,,,\n2024-01-08,,,,-0.3\n"))
    np.testing.assert_allclose(bars["close"], 98)
    np.testing.assert_array_equal(
        bars[["dividend", "split", "delisting_return"]].T, [[0, 0, 2], [0, 1.5, 0], [np.nan, np.nan, -0.3]]
    )


def test_a_contracts_name_is_the_same_number_in_every_file(save):
    first = read_bars(save("Date,Close,raw_close,Contract\n2024-01-02,5,4,ESH24\n2024-01-03,6,6,ESM24\n"))
    assert first["close"].tolist() == [5, 6]
    assert first["contract"].nunique() == 2
    assert read_bars(save("Date,Close,Contract\n2024-01-04,7,esm24\n"))["contract"].item() == first["contract"].iloc[1]


@pytest.mark.parametrize(
    ("name", "value"), [("dividend", 150), ("dividend", -1), ("split", -2), ("adj_close", 0), ("raw_close", 0)]
)
def test_a_senseless_event_is_refused_with_its_symbol_and_bar(name, value):
    frame = bars_of([100, 100, 100], **{name: [1, value, 1]})
    with pytest.raises(DataError, match=f"ABC.*2024-01-02.* has {name}"):
        as_instruments({"ABC": frame})
    with pytest.raises(DataError, match=f"(?=.*ABC)(?=.*2024-01-02).*{name}"):
        read_bars(frame.assign(symbol="ABC"))


def story(seed, count=12):
    """Traded bars with dividends and splits, and the value of an account that reinvests at the price after each."""
    rng = np.random.default_rng(seed)
    price, units, rows = 100.0, 1.0, []
    for row in range(count):
        split = rng.choice([0, 0, 0, 0, 2, 0.2, 1.25]) if row else 0
        price, units = price / (split or 1), units * (split or 1)
        dividend = price * rng.choice([0, 0, 0.02]) if row else 0
        units *= 1 + dividend / (price - dividend)
        price = (price - dividend) * np.exp(rng.normal(0, 0.01))
        rows.append((price, dividend, split, price * units))
    closes, dividends, splits, values = np.array(rows).T
    return bars_of(closes, dividend=dividends, split=splits, adj_close=values / units)


SAYING = {"events": ["adj_close"], "adjusted close": ["dividend", "split"], "both": []}


@pytest.mark.parametrize(("seed", "left_out"), list(itertools.product(range(3), SAYING.values())))
def test_parts_join_as_the_whole_wherever_they_are_cut_and_adjusted(seed, left_out):
    traded = story(seed).drop(columns=left_out)
    whole = as_bars(traded)
    np.testing.assert_allclose(whole["close"], story(seed)["adj_close"], rtol=1e-13)
    assert_close(as_traded(whole), traded)
    for cut in range(1, len(whole)):
        assert with_history(whole[:cut], whole[cut:]).equals(whole)
        assert with_history(whole[:cut], whole[cut + 1 :]).equals(whole.drop(whole.index[cut]))
        assert_close(with_history(as_bars(traded[:cut]), as_bars(traded[cut:])), whole)
        assert_close(with_history(as_bars(traded[: cut + 2])[:cut], as_bars(traded[cut:])), whole)
    with warnings.catch_warnings(action="ignore"):  # of the repeated rows
        for cut, overlap in itertools.product((3, 6, 8), (0, 2)):
            assert_close(read_bars([traded[cut:], traded[: cut + overlap]]), whole)
            assert_close(read_bars([as_bars(traded[: cut + overlap]), traded[cut:]]), whole)


@pytest.mark.parametrize("overlap", [0, 1])
def test_downloads_of_different_days_join(overlap):
    later = bars_of([100, 101, 102, 100, 50], adj_close=np.array([100, 101, 102, 102, 102]) * 50 / 102)
    earlier = later[: 2 + overlap].assign(adj_close=later["close"])
    with warnings.catch_warnings(action="ignore"):
        assert_close(read_bars([earlier, later[2:]]), as_bars(later))
    assert_close(with_history(as_bars(earlier[:2]), as_bars(later[2:])), as_bars(later))


def test_joined_futures_are_taken_as_given_and_raw_ones_are_joined():
    given = bars_of([90, 91, 93, 92], raw_close=[100, 101, 98, 97], contract=[1, 1, 2, 2])
    raw = bars_of([100, 101, 98, 97], contract=[1, 1, 2, 2])
    for cut in (1, 2, 3):
        assert with_history(given[:cut], given[cut:]).equals(given)
        assert_close(with_history(as_bars(raw[:cut]), as_bars(raw[cut:])), as_bars(raw))


def test_a_feed_hands_on_its_events_to_be_applied_bar_by_bar():
    traded = story(0).drop(columns="adj_close")
    text = traded.rename(columns={"dividend": "divCash", "split": "splitFactor"}).to_csv()
    bars = [line.values for batch in Pipe(ReadOptions(), print).read([text.encode()]) for line in batch]
    assert bars == traded.to_dict("records")
    returns = [
        bar["close"] / (last["close"] * restatement(np, last["close"], bar["open"], bar["dividend"], bar["split"])) - 1
        for last, bar in itertools.pairwise(bars)
    ]
    np.testing.assert_allclose(returns, story(0)["adj_close"].pct_change()[1:], atol=1e-14)


def test_larger_bars_keep_every_event():
    extras = {"funding_rate": 0.001, "fx": np.arange(1, 9), "contract": 7, "delisting_return": [np.nan] * 7 + [-0.3]}
    frame = bars_of([600, 300, 100, 100, 99, 98, 98, 98], split=[0, 2, 3, 0, 0, 0, 0, 0], **extras)
    bars = read_bars(frame.assign(dividend=[0, 0, 0, 0, 1, 1, 0, 0]).shift(freq="1D"), resample="4d")
    expected = {"close": [98, 98], "raw_close": [100, 98], "split": [6, 0], "dividend": [0, 2], "fx": [4, 8]}
    expected |= {"funding_rate": [0.004, 0.004], "contract": [7, 7], "delisting_return": [np.nan, -0.3]}
    np.testing.assert_allclose(bars[list(expected)].T, list(expected.values()))


@pytest.mark.parametrize(("price", "split"), [(51, 2), (25, 4), (66.9, 1.5), (1010, 0.1), (1, 100), (78, 0), (60, 0)])
def test_a_step_by_a_simple_ratio_is_a_likely_split(price, split):
    assert likely_split(100.0, price) == split
    assert likely_splits(bars_of([100, 101, 100, price, price])).tolist() == [split] * bool(split)
    assert likely_splits(bars_of([100, 101, 100, price, 100, 100])).empty


@pytest.mark.parametrize("factor", [100, 0.01])
@pytest.mark.parametrize(("rows", "whole"), [([3], True), ([3, 4], True), ([3], False)])
def test_a_spike_is_a_bad_bar_and_no_split(factor, rows, whole, way_in):
    frame = bars_of([100, 101, 102, 101, 100, 99, 100])
    frame.loc[frame.index[rows], list(frame)[:4] if whole else ["close", "high" if factor > 1 else "low"]] *= factor
    with pytest.raises(DataError, match=r"(?=.*2024-01-04)(?=.*close).*bad tick.*bad_bars"):
        way_in(frame)
    with pytest.warns(BtprepWarning, match="with a spike"):
        assert read_bars(frame, bad_bars="drop").equals(frame.drop(frame.index[rows]))


def test_a_fall_that_overlapping_downloads_agree_on_is_one_instruments():
    whole = bars_of(np.repeat([100, 78], 30) + np.arange(60) % 2 / 10)
    for stop, start in [(35, 25), (31, 30), (30, 29)]:
        with pytest.warns(BtprepWarning, match="repeated exactly"):
            assert read_bars([whole[:stop], whole[start:]]).equals(whole)


def test_a_blank_traded_price_is_carried_and_a_column_of_blanks_says_nothing(way_in):
    assert way_in(bars_of([50, 51, 52], raw_close=[100, np.nan, 104]))["raw_close"].tolist() == [100, 102, 104]
    assert way_in(bars_of([100, 98], raw_close=np.nan, dividend=[0, 2]))["close"].tolist() == [98, 98]


@pytest.mark.parametrize(
    ("step", "dividend"),
    [("B", [0] * 4 + [0.1] * 20), ("min", [0] * 20 + [0.01] * 4), ("MS", np.linspace(4, 4.2, 24))],
    ids=["carried forward", "on every bar of its day", "a yearly rate"],
)
def test_a_dividend_that_stands_on_every_bar_is_refused(step, dividend, way_in):
    frame = bars_of([100] * 24, dividend=dividend).set_axis(pd.date_range("2024", periods=24, freq=step))
    with pytest.raises(DataError, match=r"carried forward or is a yearly rate.*--columns dividend="):
        way_in(frame)
    assert (way_in(read_bars(frame, columns="dividend="))["close"] == 100).all()


@pytest.mark.parametrize(("step", "dividend"), [("B", 0.02), ("W", 0.1), ("MS", 1.5), ("QS", 2)])
def test_a_fund_may_pay_the_same_on_every_bar(step, dividend, way_in):
    frame = bars_of([100] * 24, dividend=dividend).set_axis(pd.date_range("2024", periods=24, freq=step))
    assert way_in(frame)["close"].iloc[0] == pytest.approx(100 * (1 - dividend / 100) ** 23)
