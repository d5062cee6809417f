"""Columns, faulty rows, symbols and the joining of files."""

import contextlib

import numpy as np
import pandas as pd
import pytest
from arch.data import sp500

from btprep.data import ReadOptions, read_bars
from btprep.data.bars import absent_columns, as_bars
from btprep.data.calendar import bar_size
from btprep.errors import BtprepWarning, ConfigError, DataError

HEADER = "Date,Open,High,Low,Close,Volume\n"
ROWS = "2024-03-11,100,102,99,101,10\n2024-03-12,101,103,100,102,20\n2024-03-13,102,104,101,103,30\n"
LATER = "2024-03-15,103,105,102,104,40\n"


@pytest.fixture(scope="module")
def index():
    """Real daily bars, as their source gives them."""
    return sp500.load().head(300)


@pytest.fixture(scope="module")
def bars(index):
    frame = index[["Open", "High", "Low", "Close", "Volume", "Adj Close"]].astype(float)
    frame.columns = ["open", "high", "low", "close", "volume", "adj_close"]
    return frame.set_axis(frame.index.as_unit("us").rename("time")).assign(raw_close=frame["close"].to_numpy())


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found, expected, check_exact=True, check_freq=False)


def test_a_close_alone_stands_in_for_its_own_bar(save):
    bars = read_bars(save("observation_date,SP500\n2024-03-11,5\n2024-03-12,6\n"))
    assert bars.to_numpy().tolist() == [[5, 5, 5, 5, 0], [6, 6, 6, 6, 0]]


@pytest.mark.parametrize("missing", [[], ["volume"], ["open", "high", "low"]])
def test_columns_that_were_filled_in_can_be_told_from_real_ones(missing, bars):
    assert absent_columns(read_bars(bars.drop(columns=missing))) == missing


def test_a_missing_low_is_told(save):
    with pytest.warns(BtprepWarning, match="has no low.*--columns low="):
        assert read_bars(save(HEADER.replace("Low", "Lwo") + ROWS))["low"].tolist() == [100, 101, 102]


def test_a_stand_in_high_is_never_below_the_low(save):
    with pytest.warns(BtprepWarning, match="has no open or high"):
        assert read_bars(save("Date,Low,Close\n2024-03-11,6,5\n"))["high"].item() == 6


def test_a_name_matches_however_its_accent_is_encoded(save):
    path = save("Date,Symbol,A,Cl\xf4t\n2024-03-11,Nestl\xe9 SA,1,5\n2024-03-11,X,1,6\n")
    with pytest.warns(BtprepWarning, match="'A' left over"):
        assert read_bars(path, symbol="nestle\u0301\xa0sa", columns={"close": "Clo\u0302t"})["close"].item() == 5


def test_the_plainest_name_wins_and_the_rest_are_extras(save):
    with pytest.warns(BtprepWarning, match="'52 Week High' left over"):
        bars = read_bars(save("Date,Prev Close,Last,Close,Open Interest,52 Week High,Note\n2024-03-11,1,2,3,4,5,x\n"))
    assert bars.iloc[0].to_dict() == {
        **{"open": 3, "high": 3, "low": 3, "close": 3, "volume": 0},
        **{"prev_close": 1, "last": 2, "open_interest": 4, "_52_week_high": 5},
    }


@pytest.mark.parametrize("header", ["Date,BidClose,AskClose", "Date,Bid,Ask", "Date,Close,Close", ""])
def test_two_candidates_for_the_close_need_the_option(header, save):
    path = save(f"{header}\n2024-03-11,5,6\n")
    with pytest.raises(DataError, match="--columns close=2"):
        read_bars(path)
    assert read_bars(path, columns="close=3,open=,high=,low=,volume=")["close"].item() == 6


def test_columns_mends_wrong_names(save):
    path = save("Date,High,Low,Open,Close,Volume\n" + ROWS)
    mended = read_bars(path, columns={"open": "high", "high": "Low", "low": 4})
    assert_same(mended, read_bars(save(HEADER + ROWS, "clean.csv")))
    with pytest.raises(DataError, match=r"no column 'Clsoe'.*Did you mean 'Close'"):
        read_bars(path, columns={"close": "Clsoe"})


def test_open_and_close_swapped_do_not_pass_unnoticed(index, save):
    swapped = index[["Close", "High", "Low", "Open"]]
    with pytest.raises(DataError, match=r"look swapped.*--columns open=5,close=2"):
        read_bars(save(swapped.to_csv(header=False)))
    named = swapped.set_axis(["open", "high", "low", "close"], axis=1).assign(volume=1.0)
    for way_in in (read_bars, as_bars):
        with pytest.raises(DataError, match=r"look swapped.*columns"):
            way_in(named)
    assert len(as_bars(read_bars(named, columns="open=open,close=close")[50:])) == 250


def test_a_close_that_is_mostly_out_of_range_is_mislabelled(save):
    with pytest.raises(DataError, match=r"line 2: close '10' is not between.*mislabelled"):
        read_bars(save("Date,Open,High,Low,Volume,Close\n" + ROWS), bad_bars="drop")


def test_settlement_prices_out_of_range_are_kept_once_the_columns_are_confirmed(save):
    path = save("Date,Price,Open,High,Low\n2024-03-11,101,100,100,100\n2024-03-12,102,101,101,101\n")
    with pytest.raises(DataError, match="mislabelled"):
        read_bars(path)
    with pytest.warns(BtprepWarning, match="Kept 2 such bars"):
        assert read_bars(path, columns={"high": "High", "low": "Low"})["close"].tolist() == [101, 102]


def test_a_frame_is_refused_as_mislabelled_until_its_columns_are_confirmed():
    opens = np.arange(100.0, 130)
    frame = pd.DataFrame({"open": opens, "high": opens, "low": opens, "close": opens + 1, "volume": 1.0})
    frame.index = pd.date_range("2024", periods=30)
    with pytest.raises(DataError, match=r"mislabelled.*columns=\{'high': 'high', 'low': 'low'\}"):
        as_bars(frame)
    with pytest.warns(BtprepWarning, match="Kept 30 such bars"):
        confirmed = read_bars(frame, columns={"high": "high", "low": "low"})
    assert as_bars(confirmed[5:])["close"].tolist() == list(opens[5:] + 1)


def test_a_rare_close_just_out_of_range_is_kept_and_told(save):
    with pytest.warns(BtprepWarning, match="line 5: close '106' is not between low '102' and high '105'"):
        assert read_bars(save(HEADER + ROWS + LATER.replace("104", "106")))["close"].iloc[-1] == 106


@pytest.mark.parametrize("header", [HEADER, ""])
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    ("row", "told"),
    [
        ("2024-03-14,103,105,102,NaN,5", "close is 'NaN'"),
        ("2024-03-14,,105,102,104,5", "open is ''"),
        ("2024-03-14,103,105,0,104,5", "low is '0'"),
        ("2024-03-14,103,105,102,-104,5", "close is '-104'"),
        ("2024-03-14,103,inf,102,104,5", "high is 'inf'"),
        ("2024-03-14,103,105,102,#REF!,5", "close is '#REF!'"),
        ("2024-03-14,103,105,102,1.0.4,5", "close is '1.0.4'"),
        ("2024-03-14,103,105,102,10,5", "close is '10'"),
        ("2024-03-14,103,102,105,104,5", "high '102' is below low '105'"),
        ("2024-03-14,103,105,102,104,-5", "volume is '-5'"),
        ("2024-02-30,103,105,102,104,5", "'2024-02-30' is not a date"),
        (",103,105,102,104,5", "'' is not a date"),
    ],
)
def test_a_bad_bar_is_refused_by_line_and_value_or_dropped_on_request(row, told, first, header, save):
    path = save(header + (f"{row}\n{ROWS}" if first else f"{ROWS}{row}\n") + LATER)
    line = bool(header) + (1 if first else 4)
    with pytest.raises(DataError, match=f"bars.csv, line {line}: {told}.*--bad-bars drop"):
        read_bars(path)
    with pytest.warns(BtprepWarning, match=f"Dropped 1 row .*line {line}"):
        assert read_bars(path, bad_bars="drop")["close"].tolist() == [101, 102, 103, 104]


def test_a_blank_volume_or_extra_never_drops_a_bar_or_takes_a_later_value(save):
    path = save("Date,Close,Volume,PE\n2024-03-11,5,,\n2024-03-12,5,7,#REF!\n2024-03-13,5,8,3\n2024-03-14,5,9,4\n")
    with pytest.warns(BtprepWarning) as told:
        bars = read_bars(path)
    np.testing.assert_array_equal(bars[["volume", "pe"]].T, [[0, 7, 8, 9], [np.nan, np.nan, 3, 4]])
    assert "1 blank volume as 0" in str(told[0].message)
    assert "line 3: pe is '#REF!'" in str(told[1].message)


@pytest.mark.parametrize(
    "text", ["Total,406,414,402,410,100", "Downloaded 2024-03-16, by me, for a, b, c, d, e", HEADER]
)
def test_a_footer_is_dropped_and_told(text, save):
    with pytest.warns(BtprepWarning, match="1 row of text or totals at .*line 6"):
        assert len(read_bars(save(HEADER + ROWS + LATER + text))) == 4


def test_files_joined_end_to_end_read_as_one(save):
    with pytest.warns(BtprepWarning, match="line 3 .*Date Open"):
        assert read_bars(save(f"\ufeff{HEADER}{LATER}\ufeff{HEADER}{ROWS}"))["close"].tolist() == [101, 102, 103, 104]


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (HEADER + ROWS + "Date,Close,High,Low,Open,Volume\n" + LATER, "line 5 starts a table with other columns"),
        (HEADER + ROWS + LATER.replace(",", ";"), "line 5 looks like a bar"),
        (LATER.replace(",", ";") + HEADER + ROWS, "line 1 looks like a bar"),
        ("Date,Close\n2024-03-11,1,201.5\n", "line 2 has 3 cells"),
        ("Date,Open,Close\n2024-03-11,5,7,4,6,5,1\n", "line 2 has 7 cells"),
        ('Date,Close,Note\n2024-03-11,5,"a\n2024-03-12,6,b"\n2024-03-13,7,c\n', "line 2 opens a quote"),
        ('Date,Close,Note\n2024-03-11,5,"a\nb"\n2024-03-12,0,c\n', "line 4: close is '0'"),
        ('"Date,Close"\n"2024-03-11,5"\n', "each whole line in quotes"),
    ],
)
def test_rows_that_do_not_line_up_are_refused(text, told, save):
    with pytest.raises(DataError, match=told):
        read_bars(save(text))


def test_the_layout_can_be_given(save):
    path = save("Date:Low\n2020-01-01:1\nPäivä:Hinta\n2024-03-11:5\n", encoding="mac-roman")
    bars = read_bars(path, separator=":", header_line=3, encoding="mac-roman", columns={"date": "Päivä"})
    assert bars["close"].to_dict() == {pd.Timestamp("2024-03-11"): 5}


@pytest.mark.parametrize("line", [1, 99])
def test_a_header_line_with_no_names_is_refused(line, save):
    with pytest.raises(DataError, match=f"header_line is {line}, but"):
        read_bars(save("\n" + HEADER + ROWS), header_line=line)


@pytest.mark.parametrize(("keep", "close"), [("first", 102), ("last", 103)])
def test_repeats_keeps_the_first_or_the_last(keep, close, save):
    with pytest.warns(BtprepWarning, match="1 row with the time of another"):
        bars = read_bars(save(HEADER + ROWS + "2024-03-12,101,103,100,103,20\n"), repeats=keep)
    assert bars["close"].tolist() == [101, close, 103]


@pytest.mark.parametrize(
    ("freq", "later", "dropped"),
    [("B", "15:42:07", True), ("B", "16:00:00", True), ("5min", "00:02:07", True), ("B", "24:00:00", False)],
)
def test_a_quote_from_within_the_last_bar_is_dropped(freq, later, dropped, bars):
    times = pd.date_range("2024-03-04", periods=9, freq=freq, unit="us", name="time")
    frame = bars[:10].set_axis(times.insert(9, times[-1] + pd.Timedelta(later)))
    with pytest.warns(BtprepWarning, match="1 row with a quote") if dropped else contextlib.nullcontext():
        assert_same(read_bars(frame), frame[: 10 - dropped])


def test_a_last_day_that_closes_early_is_kept(bars):
    frame = bars[:10].set_axis(bars.index[:10] + pd.to_timedelta([16] * 9 + [13], "h"))
    assert len(read_bars(frame)) == 10


def with_a_split(index):
    raw = index.copy()
    raw.iloc[:150, :4] *= 4
    return raw


def test_an_unadjusted_split_is_told(index):
    with pytest.warns(BtprepWarning, match="1 unadjusted split: at 1999-08-09.*--adjusted"):
        read_bars(with_a_split(index), adjusted=False)
    with pytest.warns(BtprepWarning, match="1 unadjusted split: at 1999-08-09"):
        read_bars(with_a_split(index).drop(columns="Adj Close"))


def test_a_crash_that_the_adjusted_close_shares_is_no_split(index):
    crashed = with_a_split(index).assign(**{"Adj Close": lambda frame: frame["Close"]})
    assert len(read_bars(crashed)) == len(index)


def test_adjusted_takes_a_split_out(index, bars):
    units = np.repeat([4, 1], 150)
    expected = bars.assign(volume=bars["volume"] * units, raw_close=bars["close"] * units)
    pd.testing.assert_frame_equal(read_bars(with_a_split(index)), expected, rtol=1e-14, check_freq=False)
    with pytest.raises(DataError, match="no adjusted close"):
        read_bars(index.drop(columns="Adj Close"), adjusted=True)


SHAPES = {
    "long": lambda pair: pd.concat(pair, names=["Ticker"]).sort_index(level=1),
    "symbols on top": lambda pair: pd.concat(pair, axis=1, names=["Ticker", "Price"]),
    "prices on top": lambda pair: (
        pd.concat(pair, axis=1, names=["Ticker", "Price"]).swaplevel(axis=1).sort_index(axis=1)
    ),
}


@pytest.mark.parametrize("kind", ["frame", "csv", "xlsx"])
@pytest.mark.parametrize("shape", SHAPES)
def test_several_symbols_are_kept_apart(shape, kind, index, bars, tmp_path):
    frame = source = SHAPES[shape]({"NA": index.head(30), "XYZ": index.head(30) * 2})
    if kind != "frame":
        source = tmp_path / f"two.{kind}"
        frame.to_csv(source) if kind == "csv" else frame.to_excel(source, merge_cells=shape != "long")
    with pytest.raises(DataError, match="the symbols 'NA', 'XYZ'"):
        read_bars(source)
    both = read_bars(source, all_symbols=True)
    assert list(both) == ["NA", "XYZ"]
    assert_same(both["NA"], bars.head(30))
    assert_same(read_bars(source, symbol="xyz"), bars.head(30) * 2)


def test_columns_named_after_symbols_are_their_closes(save):
    path = save("Date,C,LOW,V\n2024-03-11,1,2,3\n")
    with pytest.raises(DataError, match="--all-symbols"):
        read_bars(path)
    closes = {symbol: bars["close"].item() for symbol, bars in read_bars(path, all_symbols=True).items()}
    assert closes == {"C": 1, "LOW": 2, "V": 3}
    with pytest.raises(DataError, match="'X' is not among the symbols: 'C', 'LOW', 'V'"):
        read_bars(path, symbol="X")


def test_the_files_of_one_instrument_join(index, bars, save, tmp_path):
    paths = [save(month.to_csv(), f"spx_{name:%b_%Y}.csv") for name, month in index.groupby(pd.Grouper(freq="3MS"))]
    for source in (paths, tmp_path, str(tmp_path / "spx_*.csv"), [tmp_path, paths[0]]):
        assert_same(read_bars(source), bars)


def test_overlapping_files_lose_their_repeats(index, bars):
    with pytest.warns(BtprepWarning, match="Dropped 10 rows repeated exactly"):
        assert_same(read_bars([index[:110], index[100:]]), bars)


def test_one_file_settles_the_order_of_dates_for_the_next(index, bars, save):
    parts = {"spx_1.csv": index["1999-01":"1999-01"], "spx_2.csv": index["1999-02-01":"1999-02-12"]}
    paths = [save(part.to_csv(date_format="%d/%m/%Y"), name) for name, part in parts.items()]
    assert_same(read_bars(paths), bars[:"1999-02-12"])


@pytest.mark.parametrize("start", [0, 150])
def test_files_of_different_instruments_are_not_joined(start, index, bars, save, tmp_path):
    save(index[:150].to_csv(), "abc-1999.csv")
    save((index[start:] * 1.7).to_csv(), "xyz-1999.csv")
    with pytest.raises(DataError, match=r"different instruments.*abc-1999.csv, line.*xyz-1999.csv, line 2.*--join"):
        read_bars(tmp_path, repeats="last")
    assert list(read_bars(tmp_path, all_symbols=True)) == ["abc", "xyz"]
    assert_same(read_bars(tmp_path, symbol="ABC"), bars[:150])


def test_files_with_different_names_are_not_joined_silently(index, bars, save):
    paths = [save(index[:150].to_csv(), "abc.csv"), save(index[150:].to_csv(), "xyz.csv")]
    with pytest.raises(DataError, match=r"'abc', 'xyz' may be different instruments.*--all-symbols.*--join"):
        read_bars(paths)
    assert_same(read_bars(paths, join=True), bars)
    with pytest.warns(BtprepWarning, match="repeated exactly"):  # and so they agree
        assert_same(read_bars([paths[0], save(index[140:].to_csv(), "latest.csv")]), bars)


def test_files_that_do_not_match_are_told(index):
    early, late = index[:150], index[150:]
    with pytest.raises(DataError, match=r"DataFrame 2 have a zone.*--timezone"):
        read_bars([early, late.tz_localize("UTC")], utc_days=True)
    with pytest.raises(DataError, match="a bar every 1 day, but DataFrame 2 every 7 days"):
        read_bars([early, late.resample("W").last()])
    with pytest.warns(BtprepWarning, match="DataFrame 2 lacks 'volume'"):
        read_bars([early, late.drop(columns="Volume")])


FRAMES = {
    "as it comes": lambda frame: frame,
    "a date column": lambda frame: frame.reset_index(),
    "text": lambda frame: frame.reset_index().astype(str),
    "objects": lambda frame: frame.set_axis(frame.index.date).astype(object),
    "Arrow types": lambda frame: frame.reset_index().convert_dtypes(dtype_backend="pyarrow"),
    "periods": lambda frame: frame.to_period("D"),
    "shuffled": lambda frame: frame.sample(frac=1, random_state=0),
}


@pytest.mark.parametrize("kind", FRAMES)
def test_any_frame_becomes_bars_and_is_left_as_it_was(kind, index, bars):
    frame = FRAMES[kind](index)
    before = frame.copy()
    found = as_bars(frame)
    assert_same(found, bars)
    found.iloc[0, 0] = 1.0
    assert_same(frame, before)


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_sound_bars_pass_uncopied_and_as_the_reader_would_give_them(zone, bars):
    frame = bars.tz_localize(zone).rename_axis(None)
    assert_same(as_bars(frame), read_bars(frame))
    assert np.shares_memory(as_bars(frame)["close"].to_numpy(), frame["close"].to_numpy())


@pytest.mark.parametrize(
    ("column", "value"),
    [("close", np.nan), ("open", 0.0), ("low", -10.0), ("high", np.inf), ("high", 1.0), ("volume", np.nan)],
)
def test_a_bad_value_in_bars_is_named(column, value, bars):
    frame = bars.copy()
    frame.loc["1999-01-06", column] = value
    with pytest.raises(DataError, match=f"1999-01-06T00:00:00 has {column} {value}"):
        as_bars(frame)


@pytest.mark.parametrize("rows", [[0, 2, 1], [0, 1, 1]])
def test_the_times_of_bars_must_rise(rows, bars):
    with pytest.raises(DataError, match="Times must rise, but the bar at 1999-01-05"):
        as_bars(bars.iloc[rows])


@pytest.mark.parametrize(("freq", "size"), [("5min", "5min"), ("bh", "1h"), ("B", "1D"), ("W", "7D"), ("BME", "30D")])
def test_bar_size_is_the_same_for_any_segment(freq, size):
    times = pd.date_range("2024-01-01", periods=60, freq=freq, tz="America/New_York").tz_convert("UTC")
    sizes = {bar_size(pd.DataFrame(index=times[start : start + 4])) for start in range(56)}
    assert sizes == {pd.Timedelta(size)}


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"time_zone": "UTC"}, "Did you mean 'timezone'"),
        ({"timezone": "Mars/Olympus"}, "timezone cannot be"),
        ({"columns": {"clsoe": 1}}, "Did you mean 'close'"),
        ({"columns": "close"}, "Write pairs"),
        ({"separator": "::"}, "one character"),
        ({"resample": "1M"}, "a fixed size"),
        ({"resample": "0min"}, "a fixed size"),
        ({"encoding": "base64"}, "encoding cannot be"),
        ({"date_format": "dd/mm/yyyy"}, "strptime"),
        ({"symbol": "A", "all_symbols": True}, "cannot both"),
    ],
)
def test_a_wrong_option_is_refused(options, told, index):
    with pytest.raises(ConfigError, match=told):
        read_bars(index, **options)


def test_the_defaults_survive_a_round_trip_and_need_no_null():
    values = ReadOptions().model_dump()
    assert ReadOptions(**values) == ReadOptions()
    assert None not in values.values()
