"""Containers, damaged files and the limits."""

import gzip
import random
import re
import zipfile

import openpyxl
import pandas as pd
import pytest
from arch.data import nasdaq

from btprep.data import read_bars
from btprep.data.io import files
from btprep.errors import BtprepWarning, DataError

TEXT = "Date,Close\n2024-03-11,5\n2024-03-12,6\n"
WRITERS = {"parquet": pd.DataFrame.to_parquet, "xlsx": pd.DataFrame.to_excel}


@pytest.fixture(scope="module")
def index():
    return nasdaq.load().head(100)


@pytest.mark.parametrize("suffix", ["CSV", "csv.gz", "csv.bz2", "csv.xz", "zip", "tar.gz", "parquet", "xlsx"])
def test_every_container_gives_the_same_bars(suffix, index, tmp_path):
    path = tmp_path / f"bars [1].{suffix}"
    WRITERS.get(suffix, pd.DataFrame.to_csv)(index, path)
    bars = read_bars(path)
    assert list(bars.index) == list(index.index)
    assert (
        bars.to_numpy().tolist() == index[["Open", "High", "Low", "Close", "Volume", "Adj Close"]].to_numpy().tolist()
    )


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
        ("a.csv.gz", gzip.compress(TEXT.encode(), mtime=0)[:-12], "damaged"),
        *[
            (f"a.{suffix}", random.Random(0).randbytes(999), "damaged")
            for suffix in ("csv", "gz", "zip", "xz", "parquet", "xlsx")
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
