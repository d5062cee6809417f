import numpy as np
import pandas as pd
import pytest

from btprep import Market
from btprep.data.calendar import epoch_seconds
from btprep.market.hours import ends
from tests.market.markets import backtrader, bars_of, held, simulator, trade

LONDON_AND_NEW_YORK = "Mon-Fri 08:00-16:30 Europe/London", "Mon-Fri 09:30-16:00 America/New_York"
OFFICE = Market(hours="Mon-Fri 09:00-13:00", fee=0, cash=100)


def inside(hours, times):
    return ends(tuple(hours), epoch_seconds(times)) > epoch_seconds(times)


def test_hours_follow_each_zones_own_clock_through_the_weeks_when_only_one_has_changed():
    times = pd.date_range("2024-03-01", "2024-04-10", freq="10min", tz="UTC")
    expected = np.zeros(len(times), bool)
    for zone, start, end in [("Europe/London", "08:00", "16:30"), ("America/New_York", "09:30", "16:00")]:
        local = times.tz_convert(zone)
        rows = local.indexer_between_time(start, end, include_end=False)
        expected[rows] |= local.day_of_week[rows] < 5
    np.testing.assert_array_equal(inside(LONDON_AND_NEW_YORK, times), expected)


def test_a_session_may_run_overnight_and_days_may_wrap_round_the_week():
    times = pd.DatetimeIndex(["2024-01-05 23:00", "2024-01-06 05:59", "2024-01-06 06:00", "2024-01-09 23:00"])
    assert inside(["Fri-Mon 22:00-06:00"], times).tolist() == [True, True, False, False]


def hourly(without=()):
    times = pd.date_range("2024-01-05 07:00", "2024-01-08 12:00", freq="h")  # from a Friday
    return bars_of([100] * len(times), times=times).drop(pd.to_datetime(list(without)))


@pytest.mark.parametrize("engine", [simulator, backtrader])
def test_the_exit_fills_as_the_last_bar_within_the_hours_opens(engine):
    result = trade(OFFICE, hourly(), [1] * 99, engine)
    assert result.trades.index.strftime("%a %H").tolist() == ["Fri 10", "Fri 12", "Mon 10", "Mon 12"]
    assert not result.frame.target[~inside(OFFICE.hours, result.frame.index)].any()
    assert result.carried.empty


@pytest.mark.parametrize("engine", [simulator, backtrader])
def test_without_that_bar_the_position_is_carried_and_reported(engine):
    result = trade(OFFICE, hourly(pd.date_range("2024-01-05 12:00", "2024-01-08 08:00", freq="h")), [1] * 99, engine)
    assert result.carried.tolist() == [pd.Timestamp("2024-01-05 11:00")]
    assert held(result).loc["2024-01-05 11:00":].tolist()[:2] == [1, 0]


def test_no_target_depends_on_whether_the_next_row_exists():
    whole = trade(OFFICE, hourly(), [1] * 99).frame.target
    for count in range(2, 8):
        assert trade(OFFICE, hourly()[:count], [1] * 99).frame.target.equals(whole[:count])
