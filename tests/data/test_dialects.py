"""Random bars, written in random dialects, come back as they were. Random damage gets btprep's own error."""

import csv
import gzip
import io
import random
import warnings

import numpy as np
import pandas as pd
import pytest

from btprep.data import read_bars
from btprep.data.bars import as_bars
from btprep.data.io import files
from btprep.errors import BtprepWarning, DataError

DATES = [
    "%Y-%m-%d",
    "%Y.%m.%d",
    "%Y/%m/%d",
    "%Y%m%d",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d.%m.%Y",
    "%d %b %Y",
    "%B %d, %Y",
    "%d-%b-%y",
]
CLOCKS = ["%H:%M", "%H:%M:%S", "%I:%M %p", "%H:%M:%S.%f"]
NAMES = [
    ["Open", "High", "Low", "Close", "Volume"],
    ["<OPEN>", "<HIGH>", "<LOW>", "<CLOSE>", "<VOL>"],
    ["o", "h", "l", "c", "v"],
    ["Open price ", "High price ", "Low price ", "Last price ", "Vol. "],
    ["Eröffnung", "Hoch", "Tief", "Schluss", "Volumen"],
]


def random_bars(rng):
    count, step = rng.randint(25, 60), rng.choice(["1min", "15min", "4h", "1D", "7D"])
    start = pd.Timestamp(rng.randint(1990, 2024), rng.randint(1, 12), rng.randint(13, 28), rng.randint(0, 23))
    times = pd.date_range(start.normalize() if "D" in step else start, periods=count, freq=step, name="time", unit="us")
    level, digits = rng.choice([(2e-8, 12), (1.1, 5), (95, 2), (1000, 2), (60_000, 1), (45_000_000, 1)])
    walk = level * np.exp(np.cumsum([rng.gauss(0, 0.01) for _ in range(count + 1)]))
    opens, closes = walk[:-1], walk[1:]
    prices = [opens, np.maximum(opens, closes) * 1.004, np.minimum(opens, closes) * 0.996, closes]
    columns = [[float(f"{price:.{digits}f}") for price in column] for column in prices]
    columns.append([float(rng.randint(0, 10 ** rng.randint(1, 9))) for _ in times])
    return pd.DataFrame(dict(zip(["open", "high", "low", "close", "volume"], columns, strict=True)), times), digits


def write_times(rng, bars):
    """The time columns by name, and the bars with the zone that these give them."""
    times, date, clock = bars.index, rng.choice(DATES), rng.choice(CLOCKS)
    kind = rng.choice(["together", "together", "apart", "epoch", "offset"])
    daily = times[1] - times[0] >= pd.Timedelta(days=1)
    if kind == "epoch":
        return {
            "Timestamp": map(str, times.as_unit(rng.choice(["s", "ms", "us", "ns"])).asi8)
        }, bars if daily else bars.tz_localize("UTC")
    if kind == "offset":
        zone = rng.choice(["America/New_York", "Asia/Kolkata", "UTC"])
        local = times.tz_localize(zone if daily else "UTC").tz_convert(zone)
        return {"Time": (time.isoformat() for time in local)}, bars if daily else bars.tz_localize("UTC")
    if kind == "apart":
        return {"Date": times.strftime(date), "Time": times.strftime(clock)}, bars
    return {"Date": times.strftime(date if times.is_normalized else f"{date} {clock}")}, bars


def write_numbers(rng, bars, digits):
    decimal, thousands = rng.choice(
        [(".", ""), (".", ""), (".", ","), (".", "'"), (",", ""), (",", "."), (",", "\xa0")]
    )
    marks, dress = str.maketrans({".": decimal, ",": thousands}), rng.choice(["{}", "{}", "${}", "{} €", "£{}"])
    columns = [
        [dress.format(f"{price:,.{digits}f}".translate(marks)) for price in bars[name]] for name in bars.columns[:4]
    ]
    columns.append([f"{volume:,.0f}".translate(marks) for volume in bars["volume"]])
    return dict(zip(rng.choice(NAMES), columns, strict=True))


def random_file(seed):
    """The bytes of a file, and the bars that it holds."""
    rng = random.Random(seed)
    bars, digits = random_bars(rng)
    times, bars = write_times(rng, bars)
    columns, header = list((times | write_numbers(rng, bars, digits)).items()), rng.random() < 0.75
    if header:
        rng.shuffle(columns)
    if rng.random() < 0.2:
        columns.insert(0, ("", range(len(bars))))
    rows = [list(row) for row in zip(*(cells for _, cells in columns), strict=True)][:: rng.choice([1, -1])]
    for _ in range(rng.choice([0, 0, 2])):
        rows.insert(rng.randrange(len(rows)), rng.choice([[], [""] * len(columns)]))
    rows = [[rng.choice([str, str.upper, str.lower])(name) for name, _ in columns]] * header + rows
    rows = rng.choice([[], [], [["Prices, as exported"], []], [["Exported", "2025-01-31"], ["Rows", len(bars)]]]) + rows
    text = io.StringIO()
    quoting, ending = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice(["\n", "\r\n", "\r"])
    trailing = rng.choice([[], [], [""]])
    writer = csv.writer(text, delimiter=rng.choice(",;\t|"), quoting=quoting, lineterminator=ending)
    writer.writerows(row + trailing if row else row for row in rows)
    return text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])), bars


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found, expected, check_exact=True, check_freq=False)


@pytest.mark.parametrize("seed", range(100))
def test_random_bars_come_back_from_a_random_dialect(seed, save):
    content, bars = random_file(seed)
    assert_same(read_bars(save(gzip.compress(content), "bars.csv.gz") if seed % 5 == 0 else save(content)), bars)


@pytest.mark.parametrize("seed", range(150, 190))
def test_a_file_that_comes_in_many_chunks_gives_the_same_bars(seed, save, monkeypatch):
    content, bars = random_file(seed)
    monkeypatch.setattr(files, "CHUNK", len(content) // 3)
    assert_same(read_bars(save(content)), bars)


@pytest.mark.parametrize("footer", ["", "Source: somewhere"])
def test_a_file_of_several_megabytes_is_read_exactly_to_its_last_cell(footer, save):
    """Its volumes are whole numbers until the last, and its only character outside ASCII is there too."""
    times = pd.date_range("2020", periods=40_000, freq="min", unit="us")
    closes = 100 + np.random.default_rng(0).random(len(times))
    lines = [f"{time},{close!r},7,{'x' * 20}" for time, close in zip(times.astype(str), closes.tolist(), strict=True)]
    text = "\n".join(["Date,Close,Volume,Note", *lines[:-1], f"{times[-1]},€5,0.5,x", footer])
    with warnings.catch_warnings(action="ignore"):
        bars = read_bars(save(text, encoding="cp1252"))
    assert bars.index.equals(times)
    assert bars["close"].tolist() == [*closes[:-1], 5]
    assert bars["volume"].sum() == 7 * 39_999 + 0.5


def damaged(seed):
    rng = random.Random(seed)
    content = bytearray(random_file(seed)[0])
    for _ in range(rng.choice([1, 1, 3, 30])):
        at = rng.randrange(len(content) + 1) // rng.choice([1, 1, 20])
        junk = rng.choice([b"", b'"', b"\n", b",", b";", b"-", b"e999", b"9" * 400, rng.randbytes(rng.randint(1, 9))])
        content[at : at + rng.choice([0, 1, 1, 40, 10_000])] = junk
    return bytes(content)


@pytest.mark.parametrize("seed", range(80))
def test_a_damaged_file_gives_sound_bars_or_btpreps_own_error(seed, save):
    path = save(damaged(seed))
    with warnings.catch_warnings(action="ignore", category=BtprepWarning):
        try:
            outcome = read_bars(path, bad_bars="drop" if seed % 2 else "refuse")
        except DataError as error:
            outcome = str(error)
    if isinstance(outcome, str):
        assert path.name in outcome
    else:
        assert_same(as_bars(outcome), outcome)
