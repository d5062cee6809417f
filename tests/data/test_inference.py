"""Columns whose names say nothing are told apart by their values, and nothing is made up in silence."""

import random

import numpy as np
import pandas as pd
import pytest
from arch.data import nasdaq

from btprep.data import read_bars
from btprep.errors import BtprepWarning, DataError

FIVE = ["open", "high", "low", "close", "volume"]


@pytest.fixture(scope="module")
def real():
    return nasdaq.load().rename(columns=str.lower)[FIVE].astype(float)


def disguised(frame):
    return frame.set_axis([f"Sarake {chr(97 + at) * 2}" for at in range(frame.shape[1])], axis=1)


def assert_read(frame, expected, told="by their values", **options):
    with pytest.warns(BtprepWarning, match=told):
        bars = read_bars(frame, **options)
    np.testing.assert_array_equal(bars[expected.columns], expected)
    return bars


@pytest.mark.parametrize("seed", range(20))
def test_real_bars_are_found_among_other_columns_in_any_order(seed, real):
    rng = random.Random(seed)
    bars = real[(start := rng.randrange(4000)) : start + rng.choice([60, 250, 1000])]
    frame = bars.assign(change=bars["close"].diff(), turnover=bars["volume"] * bars["close"], count=range(len(bars)))
    assert_read(disguised(frame[rng.sample(list(frame), frame.shape[1])])[:: rng.choice([1, -1])], bars)


def test_names_settle_what_they_can(real):
    frame = real[:50].rename(columns={"high": "Uchaf", "low": "Isaf"})
    assert_read(frame, real[:50], "took 'Uchaf' for the high, 'Isaf' for the low.*--columns high=3,low=4")
    assert read_bars(frame, columns="high=3,low=4").equals(read_bars(real[:50]))


@pytest.mark.parametrize("order", [["low", "high", "open", "close"], ["open", "close", "high", "low"]])
def test_unnamed_columns_may_be_in_an_exchanges_own_order(order, real, save):
    assert_read(save(real[:50][[*order, "volume"]].to_csv(header=False)), real[:50])


def test_several_symbols_under_foreign_names(real):
    both = pd.concat({"A": disguised(real[:50]), "B": disguised(real[:50] * 3)}, names=["Symbol"]).sort_index(level=1)
    assert_read(both, real[:50] * 3, symbol="B")
    with pytest.warns(BtprepWarning, match="by their values"):
        assert list(read_bars(disguised(real[:50]), all_symbols=True)) == ["DataFrame"]


@pytest.mark.parametrize("rival", ["high", "close"])
def test_two_readings_that_fit_are_refused(rival, real):
    bars = real[:250]
    frame = bars.assign(other=(bars["high"] + 0.01) if rival == "high" else bars["close"] * 0.99 + bars["low"] * 0.01)
    with pytest.raises(DataError, match=r"more than one reading.*--columns open=2.*or.*--columns open=2"):
        read_bars(disguised(frame))


def test_a_previous_close_is_not_taken_for_the_open(real):
    bars = real[:250].assign(before=real["close"].shift())[1:]
    bars = bars.assign(high=bars[["high", "before"]].max(axis=1), low=bars[["low", "before"]].min(axis=1))
    with pytest.raises(DataError, match="more than one reading"):
        read_bars(disguised(bars))


def test_the_closes_of_four_instruments_are_not_a_bar(real):
    closes = pd.DataFrame({at: real["close"][:250] * (1 + at / 100) for at in range(4)})
    with pytest.raises(DataError, match=r"clearly the close.*--all-symbols"):
        read_bars(disguised(closes))


def test_indicators_beside_a_close_are_not_its_prices(real):
    close = real["close"][:500]
    window = close.rolling(20, min_periods=1)
    frame = disguised(pd.concat([window.max(), window.min(), window.mean(), close.shift().bfill()], axis=1))
    bars = assert_read(frame.assign(Close=close), close.to_frame(), "has no open or high or low.*left over")
    assert bars["high"].equals(bars["close"])


def test_an_average_price_is_not_taken_for_a_missing_open(real):
    bars = real[:500].drop(columns="open")
    found = assert_read(bars.assign(Keski=real[:500].iloc[:, :4].mean(axis=1)), bars, "has no open.*'Keski' left over")
    assert found["open"].equals(found["close"])


def test_a_volume_is_not_guessed_but_its_candidates_are_named(real):
    frame = real[:50].rename(columns={"volume": "Cyfaint"})
    with pytest.warns(BtprepWarning, match="has no volume.*'Cyfaint' left over.*--columns volume=6"):
        assert not read_bars(frame)["volume"].any()
    assert not read_bars(frame, columns={"volume": ""})["volume"].any()
    two = disguised(real[:50].assign(trades=real["volume"][50:100].to_numpy()))
    with pytest.warns(BtprepWarning) as told:
        assert not read_bars(two)["volume"].any()
    assert "'Sarake ee', 'Sarake ff' left over" in str(told[1].message)
