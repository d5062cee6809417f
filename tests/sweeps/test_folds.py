from itertools import pairwise

import pandas as pd
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import btprep as bp

DAYS = pd.date_range("2020-01-01", periods=100)
WEEKDAYS = pd.bdate_range("2020-01-02", "2021-04-15")


def rows(folds, times=DAYS, validated=False):
    """Each fold's periods, from the first row to past the last."""
    return [
        [(times.get_loc(span.first), times.get_loc(span.last) + 1) for span in fold if span]
        for fold in folds.lay_out(times, validated=validated)
    ]


def dates(folds, times=WEEKDAYS, validated=False):
    return [[f"{a:%F} {b:%F}" for a, b in filter(None, fold)] for fold in folds.lay_out(times, validated=validated)]


@pytest.mark.parametrize(
    ("folds", "expected"),
    [
        (bp.Folds(3), [[(0, 25), (25, 50)], [(0, 50), (50, 75)], [(0, 75), (75, 100)]]),
        (bp.Folds(3, expand=False, gap=5), [[(0, 20), (25, 50)], [(25, 45), (50, 75)], [(50, 70), (75, 100)]]),
        (bp.Folds(2, train=38, gap=2), [[(0, 38), (40, 70)], [(30, 68), (70, 100)]]),
        (bp.Folds(2, test=10), [[(0, 80), (80, 90)], [(0, 90), (90, 100)]]),
        (bp.Folds(train=50, test=30), [[(0, 50), (50, 80)], [(30, 80), (80, 100)]]),
        (bp.Folds(1, train=50, test=30, expand=True), [[(0, 80), (80, 100)]]),
        (bp.Folds(train="59", test="20"), [[(0, 59), (59, 79)], [(20, 79), (79, 100)]]),  # a lone last bar
    ],
)
def test_by_count(folds, expected):
    assert rows(folds) == expected


@pytest.mark.parametrize("validation", [0.2, "0.2", "20%", 10, "10", "10D"])
def test_validation_is_the_end_of_what_a_fold_learns_from(validation):
    folds = bp.Folds(1, train=50, gap=3, validation=validation)
    assert rows(folds, validated=True) == [[(0, 40), (40, 50), (53, 100)]]


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_train_on_a_year_and_test_on_the_next_month(zone):
    assert dates(bp.Folds(train="1y", test="1M"), WEEKDAYS.tz_localize(zone))[-4:] == [
        ["2020-01-02 2020-12-31", "2021-01-01 2021-01-29"],
        ["2020-02-03 2021-01-29", "2021-02-01 2021-02-26"],
        ["2020-03-02 2021-02-26", "2021-03-01 2021-03-31"],
        ["2020-04-01 2021-03-31", "2021-04-01 2021-04-15"],
    ]


def test_a_gap_and_validation_by_the_calendar():
    folds = bp.Folds(1, train="6M", test="2 weeks", gap="7D", validation="1M")
    assert dates(folds, validated=True) == [["2020-10-05 2021-03-04", "2021-03-05 2021-04-02", "2021-04-12 2021-04-15"]]


def test_days_without_bars_make_no_fold():
    hours = pd.date_range("2024-01-04", "2024-01-09 23:00", freq="h")
    tests = [fold[1] for fold in dates(bp.Folds(train=24, test="1D"), hours[hours.day_of_week < 5])]
    assert tests == [f"2024-01-0{day} 2024-01-0{day}" for day in (5, 8, 9)]


LENGTHS = st.integers(2, 60) | st.sampled_from(["5D", "2W", "1M", "3M", "1y"])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.none() | st.integers(1, 6), st.none() | LENGTHS, st.none() | LENGTHS, st.integers(0, 9), st.booleans())
def test_periods_are_in_order_and_tests_follow_each_other_to_the_end(count, train, test, gap, expand):
    try:
        found = rows(bp.Folds(count, train=train, test=test, gap=gap, expand=expand), WEEKDAYS, validated=True)
    except bp.DataError:
        reject()  # hypothesis fails a test that rejects most of its examples
    assert count in (None, len(found))
    for learnt, validated, tested in found:
        assert learnt[0] < learnt[1] == validated[0] < validated[1] == tested[0] - gap < tested[1] - gap
    assert all(earlier[2][1] == later[2][0] for earlier, later in pairwise(found))
    assert found[-1][2][1] == len(WEEKDAYS)


@pytest.mark.parametrize(
    "asked",
    [
        {"count": 60},
        {"train": 99},
        {"train": "1y", "test": "1M"},
        {"train": "999999y", "gap": "1D"},
        {"test": "1M"},
        {"train": 20, "test": "1D"},
        {"gap": 16},
        {"gap": "999999y"},
        {"validation": 500},
        {"validation": 0.001},
    ],
    ids=str,
)
def test_too_few_bars(asked):
    with pytest.raises(bp.DataError, match=r"too few bars .* the 100 from 2020-01-01"):
        bp.Folds(**asked).lay_out(DAYS, validated=True)


@pytest.mark.parametrize(
    "asked",
    [
        {"count": 0},
        {"count": 10**9},
        {"train": 0},
        {"test": "0D"},
        {"test": 0.2},
        {"test": "soon"},
        {"gap": -1},
        {"gap": True},
        {"validation": 1.5},
        {"validation": ".x"},
        {"slide": True},
    ],
    ids=str,
)
def test_a_bad_length_is_named(asked):
    with pytest.raises(bp.ConfigError, match="|".join(map(str, *asked.items()))):
        bp.Folds(**asked)
