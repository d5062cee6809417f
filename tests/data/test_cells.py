"""The spellings of numbers and times."""

import numpy as np
import pandas as pd
import pytest

from btprep.data import read_bars
from btprep.data.io.table import is_number, to_numbers
from btprep.data.io.times import _as_text, _split_by_pattern, _split_by_place
from btprep.errors import BtprepWarning, DataError

NUMBERS = {
    ".": {
        **{"1,201.5": 1201.5, "1'201.5": 1201.5, "1\u202f201.5": 1201.5, "12,34,567": 1234567, ".5": 0.5, "2e-8": 2e-8},
        **{"US$ 5": 5, "-$5": -5, "5 USD": 5, "\u22120.5%": -0.5, "3.10K": 3100, "8.2 M": 8.2e6, "1.07B": 1.07e9},
        **{"\uff11\uff12": 12, "null": np.nan, "-": np.nan, " ": np.nan},
        **{"1.5万": 15_000, "2.31億": 2.31e8, "1,234.5亿": 1.2345e11, "3만": 30_000, "1.2 Cr": 1.2e7, "1,201円": 1201},
        **dict.fromkeys(["1,5", "0,123", "1,2345", "1.2.3", "about 5", "5 5", "#REF!", "inf", "0x10"], np.inf),
    },
    ",": {
        "2,5 Mio.": 2.5e6,
        "1.201,5": 1201.5,
        "1 201,5 €": 1201.5,
        "1.500": 1500,
        "1,5E+03": 1500,
        "1.5": np.inf,
        "1.500E+03": np.inf,
    },
}


@pytest.mark.parametrize("decimal", NUMBERS)
def test_numbers_are_read_exactly_or_not_at_all(decimal):
    cells, values = zip(*NUMBERS[decimal].items(), strict=True)
    np.testing.assert_array_equal(to_numbers(pd.Series(cells), decimal), values)
    assert all(is_number(cell) for cell, value in NUMBERS[decimal].items() if np.isfinite(value))


@pytest.mark.parametrize(("separator", "cell"), [(";", "1,201"), (";", "1.201"), (",", '"1,201"')])
def test_a_mark_that_could_be_either_is_not_guessed(separator, cell, save):
    path = save(f"Date{separator}Close\n2024-03-11{separator}{cell}\n")
    with pytest.raises(DataError, match=r"line 2: the mark in '1.201'.*--decimal"):
        read_bars(path)
    assert {read_bars(path, decimal=mark)["close"].item() for mark in ".,"} == {1201, 1.201}


def test_three_decimals_are_decimals_where_points_are_usual(save):
    assert read_bars(save("Date\tClose\n2024-03-11\t110.123\n"))["close"].item() == 110.123


@pytest.fixture
def times(save):
    def times(*cells, header="Date", **options):
        path = save("\n".join([f"{header};Close", *(f"{cell};5" for cell in cells)]))
        return [time.isoformat() for time in read_bars(path, **options).index]

    return times


@pytest.mark.parametrize(
    "cell",
    [
        *["2024-03-13T21:30", "2024/3/13 21:30:00.000", "20240313 2130", "20240313-21:30:00", "20240313213000"],
        *["202403132130", "13.03.2024 21.30", "3/13/24 9:30\u202fPM", "13-Mar-24 9:30 p.m.", "13. März 2024, 21:30"],
        *["Wed, March 13th, 2024 21:30", "2024年3月13日 21:30", "45364.8958333333"],
        *[
            "2024년 03월 13일 21:30",
            "13 de marzo de 2024 21:30",
            "13 \u043c\u0430\u0440. 2024 \u0433. 21:30",
            "113/03/13 21:30",
        ],
        *["13 Mart 2024 21:30", "2024/03/13(水) 21:30", "20240313 213000000", "2024-03-13D21:30:00"],
    ],
)
def test_the_usual_spellings_of_a_time(cell, times):
    assert times(cell) == ["2024-03-13T21:30:00"]


@pytest.mark.parametrize(
    "cell",
    [
        *["2024-03-13T21:30:00Z", "2024-03-14 03:00+05:30", "2024-03-13 17:30 EDT", "2024-03-13 18:30 GMT-3"],
        *["2024-03-13 22:30 Europe/Paris", "Wed Mar 13 2024 22:30:00 GMT+0100 (Central European Time)"],
        *["1710365400", "1710365400.0", "1710365400000", "1710365400000000", "1710365400000000000", "1,710,365,400"],
    ],
)
def test_a_time_with_a_zone_is_given_in_utc_whatever_the_option_says(cell, times):
    assert times(cell) == times(cell, timezone="Asia/Tokyo") == ["2024-03-13T21:30:00+00:00"]


@pytest.mark.parametrize(
    ("header", "zone", "hour"),
    [
        ("time (eet)", "", "09"),
        ("Time (EST)", "", "17"),
        ("Time (EST)", "US/Eastern", "16"),
        ("Gmt time", "Asia/Tokyo", "12"),
    ],
)
def test_the_header_may_name_the_zone(header, zone, hour, times):
    assert times("2024-07-01 12:00", header=header, timezone=zone) == [f"2024-07-01T{hour}:00:00+00:00"]


@pytest.mark.parametrize("scale", [1, 1000])
def test_epochs_keep_their_unit_through_1970(scale, times):
    days = [-15_000, -1, 0, 20, 19_000]
    assert times(*(day * 86_400 * scale for day in days)) == [
        time.isoformat() for time in pd.to_datetime(days, unit="D")
    ]


def test_a_spreadsheet_may_strip_zeros_and_midnights(times):
    expected = ["2024-03-13T00:00:00", "2024-03-13T00:05:00", "2024-03-13T09:30:00"]
    assert times("20240313;0", "20240313;500", "20240313;93000", header="Date;Time") == expected
    assert times("20240313;0", "20240313;5", "20240313;930", header="Date;Time") == expected
    assert times("3/13/2024", "3/13/2024 0:05", "3/13/2024 9:30") == expected


def test_a_time_of_something_else_is_not_the_bars(times):
    with pytest.warns(BtprepWarning, match="'time_to_expiry' left over"):
        assert times("2024-03-13;9", header="Date;time_to_expiry") == ["2024-03-13T00:00:00"]
    assert times("2024-05-01 10:00;2024-03-13", header="update_time;Date") == ["2024-03-13T00:00:00"]


@pytest.mark.parametrize("rows", [1, 30])
def test_an_hour_is_a_feature_beside_dates_that_tell_the_bars_apart(rows, times):
    days = pd.date_range("2024-03-13", periods=rows, unit="us")
    frame = pd.DataFrame({"Close": 5, "Volume": 1, "hour": np.arange(rows) + 9, "minute": 30, "month": 3}, days)
    bars = read_bars(frame, columns="open=,high=,low=")
    assert (bars.index.equals(days), list(bars)[5:]) == (True, ["hour", "minute", "month"])
    assert times("2024-03-13;9", "2024-03-13;10", header="Date;Hour") == ["2024-03-13T09:00:00", "2024-03-13T10:00:00"]


@pytest.mark.parametrize("key", ["symbol", "Listing"])
@pytest.mark.parametrize(
    ("days", "expected"), [([13, 14], ["03-13 00h", "03-14 00h"]), ([13, 13], ["03-13 09h", "03-13 10h"])]
)
def test_among_many_symbols_an_hour_is_the_time_only_if_one_symbols_dates_repeat(key, days, expected):
    one = pd.DataFrame({"Date": [f"2024-03-{day}" for day in days], "hour": [9, 10], "Close": [5.5, 5.6]})
    table = pd.concat([one.assign(**{key: "A"}), one.assign(**{key: "B"})], ignore_index=True)
    bars = read_bars(table, symbol="B", columns="open=,high=,low=,volume=")
    assert (list(bars.index.strftime("%m-%d %Hh")), "hour" in bars) == (expected, days == [13, 14])


def test_a_column_of_codes_that_is_taken_for_symbols_can_be_declined_as_the_error_says():
    table = pd.DataFrame({"code": list("ABAB"), "close": 5.5}, pd.date_range("2024-03-13", periods=4))
    with pytest.raises(DataError, match=r"no symbols, set columns=\{'symbol': ''\}"):
        read_bars(table)
    assert len(read_bars(table, columns={"symbol": ""})) == 4


def test_one_late_date_settles_the_order_of_all(times):
    assert times("01/02/2024", "02/02/2024", "13/02/2024")[0] == "2024-02-01T00:00:00"
    assert times("01/02/2024", "01/03/2024", "01/13/2024")[0] == "2024-01-02T00:00:00"


def test_the_order_in_which_dates_run_one_way_is_the_one(times):
    assert times("11/01/2024", "12/01/2024", "01/02/2024")[0] == "2024-01-11T00:00:00"


@pytest.mark.parametrize(("order", "first"), [("dmy", "2003-02-01"), ("mdy", "2003-01-02"), ("ymd", "2001-02-03")])
def test_date_order_settles_what_nothing_else_does(order, first, times):
    with pytest.raises(DataError, match=f"all fit '01/02/03'.*--date-order {order}"):
        times("01/02/03", "01/02/04")
    assert times("01/02/03", "01/02/04", date_order=order)[0].startswith(first)


@pytest.mark.parametrize("years", [(1950, 2024), (1928, 2020), (2020, 2049), (1962, 1968), (1935, 1955)])
def test_years_of_two_digits_are_read_by_the_file_alone(years, times):
    days = pd.date_range(f"{years[0]}-01-15", f"{years[1]}-12-31", freq="73D")
    assert times(*days.strftime("%d-%b-%y")) == [day.isoformat() for day in days]


@pytest.mark.parametrize("spelling", ["%d.%m.%y", "%y-%m-%d"])
def test_the_working_days_of_a_month_are_not_taken_for_years(spelling, times):
    days = pd.bdate_range("2024-03-01", "2024-03-31")
    assert times(*days.strftime(spelling)) == [day.isoformat() for day in days]
    with pytest.raises(DataError, match="both fit"):
        times("31.12.19", "31.12.20", "31.12.21")


@pytest.mark.parametrize(
    ("header", "cell", "expected"),
    [
        ("Day;Month;Year", "4;3;2024", "2024-03-04T00:00:00"),
        ("month;day;year;time", "4;3;2024;9:30", "2024-04-03T09:30:00"),
        ("YEAR;MO;DD;HH", "2024;03;04;9", "2024-03-04T09:00:00"),
        ("Year;Month;Day;Hour;Minute;Second", "2024;3;4;9;30;5", "2024-03-04T09:30:05"),
        ("Year;Month;Day", "2024.0;3.0;4.0", "2024-03-04T00:00:00"),
        ("Rok;Měsíc;Den", "2024;3;4", "2024-03-04T00:00:00"),
    ],
)
def test_each_part_of_a_time_may_have_a_column(header, cell, expected, times):
    assert times(cell, header=header) == [expected]


@pytest.mark.parametrize("cell", ["2024;2;30", "2024;2;105", "2024;;5"])
def test_parts_that_make_no_date_are_refused(cell, times):
    with pytest.raises(DataError, match=f"line 3: '{cell.replace(';', ' ')}' is not a date"):
        times("2024;2;1", cell, "2024;3;9", header="Year;Month;Day")


@pytest.mark.parametrize(("step", "used", "zone"), [(1, "unix", "+00:00"), (-1, "date", "")])
def test_of_an_epoch_and_a_date_the_first_is_used_and_named(step, used, zone, times):
    header, cell = ";".join(["unix", "date"][::step]), ";".join(["1710365400", "2024-03-13 21:30"][::step])
    with pytest.warns(BtprepWarning, match=f"The times are from '{used}'"):
        assert times(cell, header=header) == [f"2024-03-13T21:30:00{zone}"]
    assert times(cell, header=header, columns={"date": "date"}) == ["2024-03-13T21:30:00"]


def test_dates_in_two_orders_are_refused(times):
    with pytest.raises(DataError, match=r"line 2: '13/03/2024' cannot be month-first.*'03/14/2024'.*line 3"):
        times("13/03/2024", "03/14/2024")


@pytest.mark.parametrize(
    ("cell", "date_format", "expected"),
    [
        ("050301", "%y%m%d", "2005-03-01T00:00:00"),
        ("01032024", "%d%m%Y", "2024-03-01T00:00:00"),
        ("60", "s", "1970-01-01T00:01:00+00:00"),
    ],
)
def test_an_unusual_date_needs_its_format(cell, date_format, expected, times):
    with pytest.raises(DataError, match=f"line 2.*{cell}.*--date-format"):
        times(cell)
    assert times(cell, date_format=date_format) == [expected]


def test_a_format_may_span_two_columns(times):
    assert times("2024_073;21h", header="Date;Time", date_format="%Y_%j %Hh", columns={"time": 2}) == [
        "2024-03-13T21:00:00"
    ]


@pytest.mark.parametrize("step", [1, -1])
def test_the_hour_that_comes_twice_is_told_apart_by_order(step, times):
    cells = [f"2023-11-05 {hour}:30" for hour in (0, 1, 1, 2)][::step]
    assert times(*cells, timezone="America/New_York") == [f"2023-11-05T0{hour}:30:00+00:00" for hour in (4, 5, 6, 7)]


@pytest.mark.parametrize("cell", ["2024-03-10 02:30", "2024-11-03 01:30"])
def test_a_time_that_the_clocks_skip_or_repeat_is_not_guessed(cell, times):
    with pytest.raises(DataError, match=f"line 3: '{cell}' is skipped or repeated"):
        times("2024-01-01 00:00", cell, timezone="America/New_York")
    assert len(times("2024-01-01 00:00", cell, timezone="-05:00")) == 2


@pytest.mark.parametrize("cell", ["2024-01-02 10:00 CST", "2024-01-02 10:00"])
def test_an_unclear_zone_needs_the_option(cell, times):
    with pytest.raises(DataError, match=f"line 3: '{cell}' names .*--timezone"):
        times("2024-01-01 00:00Z", cell)
    assert times("2024-01-01 00:00Z", cell, timezone="America/Chicago")[1] == "2024-01-02T16:00:00+00:00"


def test_times_at_the_end_move_back_one_bar(times):
    cells = ["2024-01-02 09:35", "2024-01-02 09:40", "2024-01-03 09:35"]
    assert times(*cells, times_at_end=True) == ["2024-01-02T09:30:00", "2024-01-02T09:35:00", "2024-01-03T09:30:00"]
    with pytest.raises(DataError, match=r"'close_time' seems to be each bar's end.*--times-at-end.*date=close_time"):
        times(*cells, header="close_time")
    assert times(*cells, header="close_time", columns="date=close_time") == times(*cells)
    ends = ["2024-01-02 09:34:59.999", "2024-01-02 09:39:59.999"]
    assert times(*ends, header="close_time", times_at_end=True) == ["2024-01-02T09:30:00", "2024-01-02T09:35:00"]


@pytest.mark.parametrize(
    ("cell", "hour"), [("07-01 12:00 EST", 16), ("01-05 12:00 EST", 17), ("11-03 01:30 EDT", 5), ("11-03 01:30 EST", 6)]
)
def test_one_of_the_given_zones_own_names_means_that_zone_all_year(cell, hour, times):
    assert pd.Timestamp(times(f"2024-{cell}", timezone="America/New_York")[0]).hour == hour


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%SZ", "%Y%m%d  %H%M%S", "%b %d, %Y, %I:%M %p"])
def test_cutting_stamps_by_place_equals_cutting_by_pattern(spelling):
    text = _as_text(pd.Series(pd.date_range("2023-12-30", periods=500, freq="317min").strftime(spelling)))
    quick, slow = _split_by_place(text), _split_by_pattern(text)
    assert [part.cast("string").to_pylist() for part in quick] == [part.to_pylist() for part in slow]


def test_stamps_of_one_length_may_still_differ_in_shape(times):
    assert times("1/13/2024 9:00", "2/1/2024 10:00") == ["2024-01-13T09:00:00", "2024-02-01T10:00:00"]


def test_a_whole_month_of_short_dates_is_not_taken_for_years(save):
    bars = read_bars(save("Date,Close\n" + "".join(f"{day:02}.03.24,{100 + day}\n" for day in range(1, 32))))
    assert bars.index.equals(pd.date_range("2024-03-01", "2024-03-31"))
