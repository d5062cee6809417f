import json

import empyrical
import numpy as np
import pandas as pd
import pytest
from scipy.stats import linregress

import btprep as bp
from btprep.data.names import PRICES
from tests.evaluation.strategies import bars_from, drifting, momentum, trade

ROWS = ["alpha", "beta", "tracking_error", "information_ratio"]
RNG = np.random.default_rng(0)
BARS = bars_from(drifting(RNG, 400))
RESULT = trade(BARS, 0.5 + 0.5 * momentum(RNG, BARS.close), fee=0.001)
INDEX = BARS.close * np.exp(RNG.normal(0, 0.004, len(BARS)).cumsum())


def by_hand(equity, index):
    ours, theirs = equity[index.index].pct_change().dropna(), index.pct_change().dropna()
    year, line = len(ours) * 365.25 / (index.index[-1] - index.index[0]).days, linregress(theirs, ours)
    ratio = np.sqrt(year) * empyrical.excess_sharpe(ours, theirs)
    return [year * line.intercept, line.slope, np.sqrt(year) * (ours - theirs).std(), ratio]


@pytest.mark.parametrize(
    "given",
    [
        INDEX,
        INDEX.to_frame(),
        INDEX[::-1],
        INDEX.tz_localize("America/New_York"),
        pd.DataFrame(dict.fromkeys(PRICES, INDEX)),
    ],
)
def test_the_figures_are_those_of_a_regression(given):
    table = RESULT.statistics(benchmark=given)
    for column, curve in [("agent", "equity"), ("buy_and_hold", "buy_and_hold")]:
        assert table.loc[ROWS, column].tolist() == pytest.approx(by_hand(RESULT.frame[curve], INDEX))
    pd.testing.assert_frame_equal(table.drop(ROWS), RESULT.statistics())


def test_a_result_tracks_itself_exactly():
    figures = json.loads(json.dumps(RESULT.summary(benchmark=RESULT), allow_nan=False))["statistics"]["agent"]
    assert [figures[name] for name in ROWS] == [pytest.approx(0, abs=1e-12), pytest.approx(1), 0, None]


def test_a_benchmark_with_fewer_days_is_compared_between_those_that_it_has():
    weekdays = INDEX[INDEX.index.day_of_week < 5]
    with pytest.warns(bp.BtprepWarning, match="has 286 of the backtest's 400 bars"):
        table = RESULT.statistics(benchmark=weekdays)
    assert table.loc[ROWS, "agent"].tolist() == pytest.approx(by_hand(RESULT.frame.equity, weekdays))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (INDEX.pct_change(), "If these are returns"),
        (INDEX.shift(1000, "D"), "a price at 0 of the backtest's times"),
        (INDEX.resample("W").last(), "Resample"),
        (pd.concat([INDEX, INDEX]), "two prices at"),
        (INDEX.to_numpy(), "must be a Series"),
    ],
)
def test_an_unusable_benchmark_is_refused(given, message):
    with pytest.raises(bp.BtprepError, match=message):
        RESULT.statistics(benchmark=given)


def test_hours_are_matched_across_zones_but_not_with_times_that_have_none():
    hours = pd.date_range("2024-01-01", periods=len(BARS), freq="h", tz="UTC")
    result, index = trade(BARS.set_axis(hours), np.ones(len(BARS))), BARS.close.set_axis(hours)
    assert result.statistics(benchmark=index.tz_convert("Asia/Tokyo")).loc["beta", "agent"] == pytest.approx(1)
    with pytest.raises(bp.DataError, match="Only the backtest's times have a zone"):
        result.statistics(benchmark=index.tz_localize(None))
