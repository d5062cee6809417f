"""Containers, damaged files and the limits."""

import gzip
import json
import random
import re
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from arch.data import nasdaq

from btprep.data import read_bars
from btprep.data.io import files
from btprep.errors import BtprepWarning, DataError

TEXT = "Date,Close\n2024-03-11,5\n2024-03-12,6\n"
WRITERS = {"parquet": pd.DataFrame.to_parquet, "xlsx": pd.DataFrame.to_excel, "feather": pd.DataFrame.to_feather}


@pytest.fixture(scope="module")
def index():
    return nasdaq.load().head(100)


@pytest.mark.parametrize(
    "suffix", ["CSV", "csv.gz", "csv.bz2", "csv.xz", "zip", "tar.gz", "parquet", "xlsx", "feather"]
)
def test_every_container_gives_the_same_bars(suffix, index, tmp_path):
    path = tmp_path / f"bars [1].{suffix}"
    WRITERS.get(suffix, pd.DataFrame.to_csv)(index, path)
    bars = read_bars(path)
    assert list(bars.index) == list(index.index)
    expected = index[["Open", "High", "Low", "Close", "Volume", "Adj Close", "Close"]]
    assert bars.to_numpy().tolist() == expected.to_numpy().tolist()


def candles(frame):
    return [[int(time.timestamp()) * 1000, *values] for time, *values in frame.itertuples()]


def records(frame):
    return [dict(zip("tohlcv", row, strict=True)) for row in candles(frame)]


JSON = {
    **{
        f"pandas, {orient}": lambda frame, orient=orient: frame.to_json(orient=orient, date_format="iso")
        for orient in ("columns", "index", "split", "table")
    },
    "arrays": lambda frame: json.dumps(candles(frame)),
    "arrays of text": lambda frame: json.dumps([list(map(str, row)) for row in candles(frame)], indent=1),
    "lines of arrays": lambda frame: "\n".join(map(json.dumps, candles(frame))),
    "lines of records": lambda frame: "\ufeff" + "\r\n".join(map(json.dumps, records(frame))),
    "records in a reply": lambda frame: json.dumps({"ticker": "A", "notes": [{"a": 1}], "results": records(frame)}),
    "records in records": lambda frame: json.dumps([{"t": row.pop("t"), "mid": row} for row in records(frame)]),
    "columns": lambda frame: json.dumps({"s": "ok"} | pd.DataFrame(records(frame)).to_dict("list")),
    "columns under their times": lambda frame: json.dumps(
        {"chart": [{"timestamp": [row[0] for row in candles(frame)], "quote": [frame.to_dict("list")]}]}
    ),
    "names beside rows": lambda frame: json.dumps(
        {"set": {"fields": list("vclhot"), "data": [row[::-1] for row in candles(frame)]}}
    ),
}


@pytest.mark.parametrize("shape", JSON)
def test_every_shape_of_json_gives_the_same_bars(shape, index, save):
    frame = index.drop(columns="Adj Close").round(2).tz_localize("UTC")
    bars = read_bars(save(JSON[shape](frame), "bars.json"))
    assert list(bars.index) == list(index.index)
    assert bars.to_numpy().tolist() == frame.to_numpy().tolist()


def test_two_tables_in_json_need_the_option(save):
    path = save(json.dumps({"bars": {"A": [[1710115200, 5], [1710201600, 6]], "B": [[1710115200, 7]]}}), "a.json")
    with pytest.raises(DataError, match=r"'bars.A', 'bars.B'.*--sheet bars.A"):
        read_bars(path)
    assert read_bars(path, sheet="bars.B")["close"].item() == 7


def test_json_in_a_folder_is_read_unless_it_lies_beside_other_files(save, tmp_path):
    save("[[1710115200, 7]]", "a.json")
    assert read_bars(tmp_path)["close"].item() == 7
    save(TEXT)
    with pytest.warns(BtprepWarning, match="Left out 'a.json'"):
        assert len(read_bars(tmp_path)) == 2


def test_any_table_that_speaks_arrow_is_read(index):
    class Foreign:  # as Polars's are
        def __arrow_c_stream__(self, requested_schema=None):
            return table.__arrow_c_stream__(requested_schema)

    table = pa.table({"Date": index.index.date, **{name: index[name].to_numpy() for name in index}})
    for source in (table, Foreign(), [table[:50], table[50:]]):
        assert read_bars(source).equals(read_bars(index))
    with pytest.raises(DataError, match="not a table of times and prices"):
        read_bars(table["Close"])


def test_an_archive_may_hold_notes_but_only_one_table(tmp_path):
    path = tmp_path / "bars.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in {"a.csv": TEXT, "a.txt": "Status report", "__MACOSX/._a.csv": "\0"}.items():
            archive.writestr(name, text)
    assert len(read_bars(path)) == 2
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.csv", TEXT)
    with pytest.raises(DataError, match=r"'a.csv', 'b.csv'"):
        read_bars(path)


def test_the_sheet_with_bars_is_found_and_two_need_the_option(index, tmp_path):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame(["Notes"]).to_excel(book, sheet_name="About")
        index.to_excel(book, sheet_name="Daily", startrow=3, startcol=2)
    assert len(read_bars(path)) == 100
    with pd.ExcelWriter(path, mode="a") as book:
        index.head(5).to_excel(book, sheet_name="Week")
    with pytest.raises(DataError, match=r"'Daily', 'Week'.*--sheet"):
        read_bars(path)
    assert len(read_bars(path, sheet="Week")) == 5


def test_a_folder_tells_what_it_leaves_out(save, tmp_path):
    save(TEXT)
    save("Notes", "README.md")
    with pytest.warns(BtprepWarning, match="Left out 'README.md'"):
        assert len(read_bars(tmp_path)) == 2


@pytest.mark.parametrize(
    ("name", "told"),
    [("bar.csv", "does not exist. Did you mean 'bars.csv'"), ("*.txt", "No file matches"), ("empty", "has no CSV")],
)
def test_a_missing_file_is_named(name, told, save, tmp_path):
    save(TEXT)
    (tmp_path / "empty").mkdir()
    with pytest.raises(DataError, match=told) as refusal:
        read_bars(tmp_path / name)
    assert name in str(refusal.value)


@pytest.mark.parametrize("source", [[], None, {"a": 1}, pd.DataFrame()])
def test_what_is_no_source_is_refused(source):
    with pytest.raises(DataError, match=r"No files|Bars come from|is empty"):
        read_bars(source)


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("a.csv", b"", "is empty"),
        ("a.csv", b"\xef\xbb\xbf \r\n", "is empty"),
        ("a.csv", b"Date,Close\n", "has no bars"),
        ("a.csv", b"<!DOCTYPE html><p>Sign in", "is a web page"),
        ("a.csv", b"Date,Close\n2024-03-11,null\n2024-03-12,\n", "has no bars|no date with a price"),
        ("a.csv", TEXT.encode() + bytes(9), "line 4 has zero bytes"),
        ("a.csv", TEXT.encode("utf-16-le"), "--encoding utf-16-le"),
        ("a.json", b"[[1710115200, 5],\n[17102", "line 2 is not valid JSON"),
        ("a.json", b'{"error": "Too many requests"}', "no rows with a time and a price.*Too many"),
        ("a.json", b"[]", "is empty"),
        ("a.json", b"[" * 10**6, "nested too deeply"),
        ("a.json", b'{"a":' * 20 + b"1" + b"}" * 20, "nested too deeply"),
        ("a.json", json.dumps([[1] * 10_001] * 2).encode(), "10,001 columns"),
        ("a.json", json.dumps([{f"k{at}": 1} for at in range(5000)]).encode(), "nearly empty"),
        ("a.csv", b'Date,Close\n2024-03-11,5\n2024-03-12,"6', "line 3.* never closes"),
        ("a.csv", "Дата;Цена\n11 марта 2024;5\n".encode("cp1251"), "--encoding"),
        ("a.csv", b"\xff\xfe1,2", "no date with a price"),
        ("a.csv.gz", gzip.compress(TEXT.encode(), mtime=0)[:-12], "damaged"),
        *[
            (f"a.{suffix}", random.Random(0).randbytes(999), "damaged")
            for suffix in ("csv", "gz", "zip", "xz", "parquet", "xlsx", "feather")
        ],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_with_no_bars_gets_btpreps_own_error(name, content, told, save):
    with pytest.raises(DataError, match=f"{re.escape(name)}.*(?:{told})"):
        read_bars(save(content, name))


def test_input_past_a_limit_is_refused(save, monkeypatch):
    with pytest.raises(DataError, match="line 4 is longer than the limit of 131,072"):
        read_bars(save(TEXT + "1" * 10**7))
    with pytest.raises(DataError, match="10,001 columns, and the limit is 10,000"):
        read_bars(save("2024-03-11" + ",1" * 10_000))
    with pytest.raises(DataError, match="nearly empty lines"):
        read_bars(save("2024-03-11" + ",1" * 99 + "\n" * 10**6))
    with pytest.raises(DataError, match="line 4 is the first of 30,000 lines that are not bars"):
        read_bars(save(TEXT + "a,b\n" * 30_000))
    monkeypatch.setattr(files, "FREE_BYTES", 2**20)
    with pytest.raises(DataError, match="holds more than its limit"):
        read_bars(save(gzip.compress(TEXT.encode() * 10**5), "a.csv.gz"))
    with pytest.raises(DataError, match="holds more than its limit"):
        read_bars(save(gzip.compress(b"[1710115200,5]\n" * 10**5), "a.jsonl.gz"))
    pd.DataFrame({"time": 1710115200, "close": [5.0] * 10**6}).to_feather(
        path := save("", "a.feather"), compression="zstd"
    )
    with pytest.raises(DataError, match="holds more than its limit"):
        read_bars(path)


def test_a_sheet_with_a_far_stray_cell_is_refused_before_it_is_loaded(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["ZZ100000"] = 1
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(DataError, match="holds more than its limit"):
        read_bars(tmp_path / "a.xlsx")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_line_numbers_hold_across_notes_and_empty_lines(ending, save):
    rows = [
        f'{day:%F},{0 if at == 90 else 5},"two\nlines"\n\n' for at, day in enumerate(pd.date_range("2024", periods=99))
    ]
    with pytest.raises(DataError, match="line 272: close is '0' at '2024-03-31'"):
        read_bars(save(("Date,Close,Note\n" + "".join(rows)).replace("\n", ending)))


def test_the_bars_of_a_file_can_be_written_to(save):
    bars = read_bars(save(TEXT))
    bars.iloc[0, 3] = 7.0
    assert bars.iloc[0].tolist() == [5, 5, 5, 7, 0]


@pytest.mark.parametrize("name", ["bars.parquet", "bars"])
def test_a_partitioned_folder_is_one_table(name, index, tmp_path):
    pd.concat({"A": index, "B": index * 2}, names=["ticker"]).reset_index().to_parquet(
        tmp_path / name, partition_cols=["ticker"]
    )
    assert read_bars(tmp_path / name, all_symbols=True)["B"].equals(read_bars(index * 2))


def test_an_arrow_stream_and_zstandard_are_read(index, tmp_path):
    table = pa.Table.from_pandas(index)
    with pa.ipc.new_stream(tmp_path / "a.arrow", table.schema) as stream:
        stream.write_table(table)
    with pa.output_stream(tmp_path / "a.csv.zst") as stream:
        stream.write(index.to_csv().encode())
    for name in ("a.arrow", "a.csv.zst"):
        assert read_bars(tmp_path / name).equals(read_bars(index))
