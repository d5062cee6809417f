import warnings
from pathlib import Path

import pandas as pd
import pytest

import btprep as bp
from btprep.data import ReadOptions
from btprep.data.io.format import Format
from btprep.data.io.pipe import Pipe

SAMPLES = Path(__file__).parent / "samples"
HEADER = "time,open,high,low,close,volume\n"
FIRST = "2024-01-02,10,12,9,11,5\n"


def is_piped(path):
    return not path.name.startswith(("refuse", "trades", "extra_row", "names_unknown"))  # these need the whole file


def piped(text, whole=False, names=(), **options):
    """The bars, what was said, and any error, with the text sent a line at a time."""
    data = text if isinstance(text, bytes) else text.encode()
    lines, said, error = [], [], ""
    try:
        for batch in Pipe(ReadOptions(**options), said.append, [Format(names=names)]).read(
            [data] if whole else data.splitlines(True)
        ):
            lines += batch
    except bp.DataError as raised:
        error = str(raised)
    return pd.DataFrame([x.values for x in lines], [x.time for x in lines]), said, error


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("path", sorted(x for x in SAMPLES.glob("*.csv") if is_piped(x)), ids=lambda x: x.stem)
def test_a_pipe_gives_a_files_bars_or_asks_for_what_one_line_cannot_show(path, whole):
    with warnings.catch_warnings(action="ignore"):
        expected = bp.read_bars(path)
    bars, _, error = piped(path.read_bytes(), whole or "utf16" in path.name)  # its lines do not end at a byte
    if error and not whole:
        answer = {"date_order": "dmy" if path.stem in ("day_first_decimal_commas", "names_turkish") else "mdy"}
        answer = answer if "date_order" in error else {"columns": {"volume": 6}}
        assert next(iter(answer)) in error
        bars, _, error = piped(path.read_bytes(), **answer)
    assert not error
    bars = bars[~bars.index.duplicated()].sort_index()
    pd.testing.assert_frame_equal(bars, expected[bars.columns], check_names=False, check_freq=False)


def test_each_line_is_answered_before_the_next_is_asked_for():
    sent = []

    def chunks():
        for text in (HEADER, FIRST[:7], FIRST[7:-1] + "\r", "\n2024-01-03,11,12,9,10,5\r", "\n2024-01-04,10,12,9,11,5"):
            sent.append(text)
            yield text.encode()

    answered = [(x.number, len(sent)) for batch in Pipe(ReadOptions(), print).read(chunks()) for x in batch]
    assert answered == [(2, 3), (3, 4), (4, 5)]


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2024-01-03,10,12,9,x,5", "close is 'x'"),
        ("2024-01-03,,12,9,11,5", "open is ''"),
        ("2024-01-03,10,12", "low is ''"),
        ("2024-01-03,10,8,9,11,5", "below low"),
        ("2024-13-45,10,12,9,11,5", "not a date"),
        ("2024-01-03;10;12;9;11;5", "laid out unlike"),
        ("time,close,high,low,open,volume", "other columns"),
    ],
)
def test_a_faulty_line_is_named_after_the_sound_ones_before_it(line, message, whole):
    bars, _, error = piped(f"{HEADER}{FIRST}{line}\n2024-01-04,10,12,9,11,5\n", whole)
    assert len(bars) == 1
    assert error.startswith("Standard input, line 3")
    assert message in error


def test_notes_and_dropped_rows_are_reported():
    text = f"Prices\n{HEADER}{FIRST}\n{HEADER}2024-01-03,null,null,null,null,null\n2024-01-04,10,12,9,-1,5\n"
    bars, said, error = piped(text + "2024-01-05,10,12,9,11,5\n", bad_bars="drop")
    assert (list(bars.index.day), error) == ([2, 5], "")
    assert [message.rpartition("line ")[2][0] for message in said] == ["5", "6", "7"]


def test_the_order_of_day_and_month_holds_once_a_date_has_shown_it():
    assert "date_order" in piped("Date,Close\n01/01/2024,5\n01/02/2024,6\n")[2]
    bars, _, error = piped("Date,Close\n31/01/2024,5\n01/02/2024,6\n02/02/2024,6\n03/02/2024,7\n")
    assert (list(bars.index.month), error) == ([1, 2, 2, 2], "")


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    ("clocks", "step"), [("01:00 01:30 01:00 01:30", "30min"), ("01:00 01:00 02:00", "h"), ("01:00 01:15", "15min")]
)
def test_the_hour_that_the_clocks_repeat_is_read_twice(clocks, step, whole):
    lines = [f"2024-11-03 {clock},{close}\n" for close, clock in enumerate(clocks.split(), 1)]
    bars, _, error = piped("Date,Close\n" + "".join(lines), whole, timezone="America/New_York")
    assert (list(bars.index), error) == (list(pd.date_range("2024-11-03 05:00Z", periods=len(lines), freq=step)), "")


def test_a_line_sent_again_in_that_hour_keeps_its_time():
    text = "Date,Close\n2024-11-03 01:00,5\n2024-11-03 01:30,5\n2024-11-03 01:30,6\n"
    assert list(piped(text, timezone="America/New_York")[0].index.strftime("%R")) == ["05:00", "05:30", "05:30"]


def test_a_first_chunk_may_end_within_a_character():
    data = "Date,Schluss,Eröffnung\n2024-01-02,5 €,4 €\n".encode()
    batches = Pipe(ReadOptions(), print).read([data[:-2], data[-2:]])
    assert [bar.values for batch in batches for bar in batch] == [{"open": 4, "close": 5}]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_line_that_is_not_ascii_settles_the_encoding(encoding):
    bars, _, error = piped("Date,Close\n2024-01-02,4\n2024-01-03,5 €\n".encode(encoding))
    assert (list(bars.close), error) == ([4, 5], "")


def test_what_needs_a_whole_file_is_refused_with_the_way_out():
    assert "--resample ''" in piped(HEADER + FIRST, resample="1h")[2]
    assert "--columns open=" in piped((SAMPLES / "names_unknown.csv").read_bytes())[2]


def test_whole_numbers_leave_the_decimal_mark_open():
    assert "thousands or for decimals" in piped("Date;Close\n2024-01-02;1\n2024-01-03;1,234\n")[2]
    text = "Date;Close\n2024-01-02;1\n2024-01-03;1,5\n2024-01-04;1\n2024-01-05;1,234\n"
    assert list(piped(text)[0].close) == [1, 1.5, 1, 1.234]


def test_without_a_header_an_earlier_one_stands_in_and_a_doubtful_volume_is_refused():
    assert piped(FIRST)[0].close.item() == 11
    assert piped(FIRST, names=["time", "close", "high", "low", "open", "volume"])[0].close.item() == 10
    assert "which number is the volume" in piped("2024-01-02,10,12,9,11,10.5,500\n")[2]


@pytest.mark.parametrize(
    ("text", "error"),
    [("", ""), (HEADER, ""), ("1,2,3\n4,5,6\n", "no date"), ("x" * 200_000, "longer than"), ("a\0b\n", "zero bytes")],
    ids=range(5),
)
def test_input_without_bars_is_refused_unless_it_is_empty_or_a_header(text, error):
    bars, _, found = piped(text)
    assert bars.empty
    assert error in found if error else not found


@pytest.mark.parametrize("whole", [False, True])
def test_a_last_line_that_was_cut_off_gives_no_bar(whole):
    text = "Date,Close,Volume\n2024-01-02,101.25,500\n2024-01-03,102.75,640"
    for cut in range(1, 14):
        bars, _, error = piped(text[:-cut], whole)
        assert list(bars.close) == [101.25]
        assert "line 3, so its last number may be cut short" in error
    bars, said, error = piped(text, whole)
    assert (list(bars.volume), len(said), error) == ([500, 640], 1, "")
