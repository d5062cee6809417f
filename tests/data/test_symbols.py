"""Tables of many symbols, whose key is whatever makes the times unique."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from btprep.data import read_bars
from btprep.errors import BtprepWarning, DataError

SAMPLES = Path(__file__).parent / "symbols"
CLOSES = {
    "long_odd_key": {"AAA": [10.2, 10.4, 10.3], "BBB": [71.0, 71.5, 70.4]},
    "long_key_last": {"AAA.NS": [10.2, 10.4], "BBB.NS": [71.0, 71.5]},
    "long_chinese": {"000901.SZ": [10.2, 10.4], "600902.SH": [71.0, 71.5]},
    "wide_symbol_close_names": {
        "9001.TW": [10.2, 10.4, 10.3],
        "9002.TW": [71.0, 71.5, 70.4],
        "9003.TW": [33.1, 33.0, 33.4],
    },
    "exchange_and_pair": {"north_AAAUSDT": [101, 102], "south_AAAUSDT": [101.2, 102.1]},
    "symbol_and_series": {"AAA_EQ": [10.2], "BBB_E1": [20.1], "BBB_EQ": [71.0], "BBB_N4": [994]},
    "numbered_with_delisting": {"90001": [40, 42, 41.16], "90002": [8, 6]},
}


def closes(source, **options):
    with warnings.catch_warnings(action="ignore"):
        return {symbol: x["close"].tolist() for symbol, x in read_bars(source, all_symbols=True, **options).items()}


@pytest.mark.parametrize("name", CLOSES)
def test_each_sample_is_read_by_symbol_and_never_as_one_series(name):
    path = SAMPLES / f"{name}.csv"
    assert (
        closes(path, adjusted=False) == closes(pd.read_csv(path, skipinitialspace=True), adjusted=False) == CLOSES[name]
    )
    for options in ({}, {"repeats": "first"}, {"resample": "1w"}):
        with pytest.raises(DataError, match=f"{'.*'.join(CLOSES[name])}.*--all-symbols") as refusal:
            read_bars(path, **options)
        assert "--repeats" not in str(refusal.value)


def test_the_samples_keep_their_other_columns():
    assert read_bars(SAMPLES / "long_chinese.csv", symbol="600902.sh")["volume"].tolist() == [300, 320]
    assert read_bars(SAMPLES / "exchange_and_pair.csv", symbol="south")["funding_rate"].tolist() == [-0.0002, 0.0003]
    with pytest.warns(BtprepWarning, match="1 row with no prices"):
        bars = read_bars(SAMPLES / "numbered_with_delisting.csv", symbol="90002")
    np.testing.assert_array_equal(bars["delisting_return"], [np.nan, -0.3])


@pytest.mark.parametrize("all_symbols", [False, True])
def test_funding_rates_alone_are_no_prices(all_symbols, save):
    other = save("calc_time,funding_interval_hours,last_funding_rate\n1710288000000,8,0.0001\n1710316800000,8,0.0002\n")
    for path in (SAMPLES / "funding_only.csv", other):
        with pytest.raises(DataError, match="has no prices"):
            read_bars(path, all_symbols=all_symbols)


def long_table(keys, rows=50):
    rng, days = np.random.default_rng(0), pd.bdate_range("2024-01-15", periods=rows, name="Date")
    frames = {
        key: pd.DataFrame({"Sector": "AB"[at % 2], "Close": (10 + at + rng.normal(0, 0.1, rows)).round(2)}, days)[at:]
        for at, key in enumerate(keys)
    }
    return pd.concat(frames, names=["Zork"]).reset_index(), {str(key): x["Close"].tolist() for key, x in frames.items()}


@pytest.mark.parametrize(
    "keys", [["a b", "c", "d"], [7203, 6758, 9984], ["000001", "000002", "600000"], ["7203", "130A"]]
)
@pytest.mark.parametrize("order", ["Zork", "Date"])
def test_a_key_needs_no_known_name(keys, order, save):
    table, expected = long_table(keys)
    table = table.sort_values([order, "Date"])[["Date", "Close", "Zork"] + ["Sector"] * (len(keys) > 2)]
    assert closes(save(table.to_csv(index=False))) == expected
    untidy = pd.concat([table, table[:20]]).to_csv(index=False, date_format="%d/%m/%Y") + "Total,,\nSource: me\n"
    assert closes(save(untidy)) == expected


def test_a_key_is_found_before_prices_are_told_by_their_values():
    rng = np.random.default_rng(0)
    walk = 100 + rng.normal(size=61).cumsum()
    bars = pd.DataFrame({"Aa": walk[:-1], "Bb": np.maximum(walk[:-1], walk[1:]) + 1, "Dd": walk[1:]})
    bars = bars.assign(Cc=np.minimum(walk[:-1], walk[1:]) - 1).set_axis(pd.date_range("2024", periods=60))
    assert closes(pd.concat({"X": bars, "Y": bars * 2}, names=["Zork"])) == {"X": [*walk[1:]], "Y": [*walk[1:] * 2]}


@pytest.mark.parametrize("pattern", ["{symbol}.{role}", "{role}_{symbol}", "('{role}', '{symbol}')"])
def test_a_name_may_hold_both_the_symbol_and_the_price(pattern):
    values = {"Close": [5.0, 6.0], "Volume": [7.0, 8.0]}
    columns = {
        pattern.format(symbol=symbol, role=role): np.multiply(x, scale)
        for symbol, scale in [("MA", 1), ("RY.TO", 2)]
        for role, x in values.items()
    }
    found = read_bars(pd.DataFrame(columns, pd.date_range("2024", periods=2)), all_symbols=True)
    assert {symbol: x[["close", "volume"]].T.to_numpy().tolist() for symbol, x in found.items()} == {
        "MA": [[5, 6], [7, 8]],
        "RY.TO": [[10, 12], [14, 16]],
    }


def test_files_with_one_header_name_their_instruments_alike(save, tmp_path):
    shutil.copy(SAMPLES / "symbol_and_series.csv", tmp_path / "day_1.csv")
    save("\n".join((tmp_path / "day_1.csv").read_text().replace("13-Mar", "14-Mar").split("\n")[:2]), "day_2.csv")
    assert closes(tmp_path)["AAA_EQ"] == [10.2, 10.2]


def test_instruments_with_no_key_get_no_advice_that_would_mix_them():
    with pytest.raises(DataError, match=r"comes twice.*several instruments.*--columns symbol=") as refusal:
        read_bars(long_table("ABC")[0][["Date", "Close"]])
    assert "repeats" not in str(refusal.value)


def test_a_column_that_tells_a_revision_or_two_trades_apart_by_chance_is_no_key():
    table = long_table("A")[0][["Date", "Close"]].assign(Spread=np.arange(50) % 3)
    with pytest.warns(BtprepWarning):
        assert len(read_bars(pd.concat([table, table[-1:].assign(Spread=0)]), repeats="last")) == 50
    times = pd.to_datetime([1, 7, 7, 20, 65, 70], unit="s").rename("time") + pd.Timedelta(days=19_000)
    trades = pd.DataFrame({"price": [5, 6, 7, 6, 5, 4], "size": 1, "side": ["buy", "sell"] * 3}, times)
    assert read_bars(trades, resample="1min")["volume"].tolist() == [4, 2]


@pytest.mark.parametrize(
    ("header", "row", "symbols"),
    [
        ("RowId,Date,Zork,Close", "2024031{day}_130{at},2024-03-1{day},130{at},{close}", ["1300", "1301"]),
        ("Date,Count,Zork,Close", "2024-03-1{day},{day}{at},{at},{close}", ["0", "1"]),
        ("Date,Symbol,Expiry,Close", "2024-03-1{day},X,2024-06-2{at},{close}", ["X_2024-06-20", "X_2024-06-21"]),
        ("Date,Contract,Close", "2024-03-1{day},ESH2{at},{close}", ["ESH20", "ESH21"]),
    ],
)
def test_the_key_is_told_from_other_columns_that_differ_by_row(header, row, symbols, save):
    rows = [row.format(day=day, at=at, close=50 + day + at / 2) for day in (3, 4, 5) for at in (0, 1)]
    assert closes(save("\n".join([header, *rows]))) == {symbols[0]: [53, 54, 55], symbols[1]: [53.5, 54.5, 55.5]}


@pytest.mark.parametrize("pattern", ["{}", "720{}", "S{} Adj Close", "S{} Total Return"])
def test_a_column_of_closes_may_have_any_name_and_begin_late(pattern, save):
    names = [pattern.format(each) for each in ("ABC" if pattern == "{}" else "123")]
    found = closes(save(f"Date,{','.join(names)}\n2024-03-13,1.5,,\n2024-03-14,1.6,2.5,3.5\n"))
    assert found == dict(zip([x.removesuffix(" Adj Close") for x in names], [[1.5, 1.6], [2.5], [3.5]], strict=True))
