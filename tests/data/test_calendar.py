import numpy as np
import pandas as pd
import pytest
from pandas.tseries.holiday import GoodFriday, USFederalHolidayCalendar

from btprep.data.calendar import TradingCalendar, epoch_seconds, years_spanned

DAY = 86_400


def session(start, end, freq):
    """New York's hours, in UTC."""
    times = pd.date_range(start, end, freq=freq, tz="America/New_York")
    return times[(times.day_of_week < 5) & (times.hour >= 10) & (times.hour < 16)].tz_convert("UTC")


def holes(trained, live, size):
    """The count after each time that a hole follows."""
    seconds = epoch_seconds(live)
    counts = TradingCalendar.of(epoch_seconds(trained), size).missing(seconds[:-1], seconds[1:], size)
    return dict(zip(live[:-1][counts > 0], counts[counts > 0], strict=True))


@pytest.mark.parametrize(("freq", "size"), [("h", 3600), ("5min", 300)])
@pytest.mark.parametrize("months", [("01", "03"), ("06", "08"), ("01", "12")], ids=["winter", "summer", "both"])
def test_nights_weekends_and_changes_of_the_clocks_are_no_holes_in_any_season(months, freq, size):
    trained, live = session(*(f"2022-{x}-01" for x in months), freq), session("2023-01-01", "2024-01-01", freq)
    assert holes(trained, live, size) == {}
    noons = np.flatnonzero((live.hour == 17) & (live.minute == 0))[5::40]
    assert holes(trained, live.delete(np.r_[noons, noons + 1]), size) == dict.fromkeys(live[noons - 1], 2)


def test_a_hole_counts_only_the_bars_of_sessions_wherever_in_them_it_lies():
    trained, live = session("2022-01-01", "2022-03-01", "5min"), session("2023-01-05", "2023-01-11", "5min")
    for start in range(1, len(live) - 101, 7):
        for count in (1, 100):
            assert holes(trained, live.delete(np.s_[start : start + count]), 300) == {live[start - 1]: count}


def test_holidays_are_learnt_by_their_rules_and_another_missing_day_is_a_hole():
    closed = USFederalHolidayCalendar().holidays("2005", "2021").union(GoodFriday.dates("2005", "2021"))
    days = pd.bdate_range("2005", "2020-12-31").difference(closed)
    trained, live = days[days.year < 2012], days[days.year >= 2012]
    assert holes(trained, live.drop("2015-08-12"), DAY) == {pd.Timestamp("2015-08-11"): 1}


def test_a_thin_markets_usual_holes_are_not_counted():
    minutes = pd.date_range("2024-01-01", periods=60_000, freq="min")
    thin = minutes[np.arange(len(minutes)) % 101 > 1].delete(np.s_[50_000:50_010])
    assert holes(thin[:45_000], thin[45_000:], 60) == {thin[49_999]: 10}


def test_with_a_few_days_of_bars_other_weekdays_are_like_them_and_the_weekend_is_closed():
    trained, live = session("2024-01-08", "2024-01-11", "h"), session("2024-01-11", "2024-01-20", "h")
    assert holes(trained, live.delete(2), 3600) == {live[1]: 1}


@pytest.mark.parametrize("first", [60, 75, 90, 105])
def test_three_days_around_a_weekend_are_three_fifths_of_a_week(first):
    hours = pd.date_range("2024-01-01", periods=400, freq="h")
    assert years_spanned(hours[hours.day_of_week < 5][first : first + 73]) * 365.25 == pytest.approx(4.2)
