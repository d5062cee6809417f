"""A format is decided once, and then holds until the header changes."""

import pandas as pd
import pytest

from btprep.data import ReadOptions, read_bars
from btprep.data.io import files
from btprep.data.io.format import Format
from btprep.data.io.pipe import Pipe
from btprep.data.io.reader import read_series
from btprep.errors import BtprepWarning, DataError

FIRST = "Datum;Schluss;Firma\n31.01.2024;1.200,5;A\n31.01.2024;7,5;B\n"
UNCLEAR = "01.02.2024;1.201;A\n"
HEADER, ALL = FIRST.splitlines(True)[0], ReadOptions(all_symbols=True)


def kept(formats):
    return [Format.model_validate_json(each.model_dump_json()) for each in formats]


@pytest.mark.parametrize("above", [HEADER, f"A new title\n{HEADER}", ""])
def test_a_later_download_is_read_as_the_first_was(above, save):
    formats = kept(read_series(save(FIRST), ALL)[1].formats)
    with pytest.raises(DataError):
        read_series(save(above + UNCLEAR), ALL)
    series, report = read_series(save(above + UNCLEAR), ALL, formats)
    assert series["A"]["close"].to_dict() == {pd.Timestamp("2024-02-01"): 1201}
    assert (len(report.formats), report.given) == (1, {"close"})


def test_a_restarted_pipe_reads_as_it_did():
    first = Pipe(ALL, print)
    list(first.read([FIRST.encode()]))
    (bar,) = next(Pipe(ALL, print, kept(first.formats)).read([UNCLEAR.encode()]))
    assert (bar.symbol, bar.time, bar.values) == ("A", pd.Timestamp("2024-02-01"), {"close": 1201})


def test_another_header_or_an_option_is_heeded(save):
    formats = read_series(save(FIRST), ALL)[1].formats
    series, report = read_series(save("Close,Date\n1.201,01/13/2024\n"), ALL, formats)
    assert (series["bars"]["close"].to_dict(), len(report.formats)) == ({pd.Timestamp("2024-01-13"): 1.201}, 2)
    options = ReadOptions(date_order="mdy", decimal=".")
    series, _ = read_series(save(HEADER + UNCLEAR), options, formats)
    assert series.popitem()[1]["close"].to_dict() == {pd.Timestamp("2024-01-02"): 1.201}


@pytest.mark.parametrize("size", [30, 41, 333])
def test_blocks_of_any_size_give_the_same_bars_and_lines(size, save, monkeypatch):
    notes = ["x", '"two\nlines"', '"a, b"', "", "y\n"]
    rows = [f"{day:%F},{5 + at},{notes[at % 5]}\n" for at, day in enumerate(pd.date_range("2024", periods=60))]
    path = save("Date,Close,Note\n" + "".join(rows) + "The end")
    monkeypatch.setattr(files, "CHUNK", size)
    with pytest.warns(BtprepWarning, match="line 86 .'The end'"):
        assert read_bars(path)["close"].tolist() == list(range(5, 65))


def test_a_format_with_another_separator_lends_only_its_names(save):
    formats = read_series(save(FIRST), ALL)[1].formats
    series, _ = read_series(save("2024-02-01,1.5,A\n2024-02-01,2.5,B\n"), ALL, formats)
    assert series["A"]["close"].item() == 1.5
