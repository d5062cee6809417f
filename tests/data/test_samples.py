"""Each file in samples/ holds the same four bars, or one fault."""

import json
import warnings
from pathlib import Path

import pytest

from btprep.data import read_bars
from btprep.errors import BtprepWarning, DataError

SAMPLES = Path(__file__).parent / "samples"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
READABLE = [name for name, result in EXPECTED["files"].items() if "times" in result]
ZONED = {"epoch_unit_changes.csv", "zone_name.csv", "window_start_nanoseconds.csv", "candles.json", "trades.csv"}
REPORTED = {
    "null_row.csv": "1 row with no prices .* line 4",
    "repeated_row.csv": "1 row repeated exactly .* line 4",
    "extra_row_for_today.csv": "1 row with a quote .* 2024-03-14T15:42:07",
    "names_unknown.csv": "'Agor' for the open, 'Uchaf' for the high, 'Isaf' for the low, 'Cau' for the close",
}
REFUSED = {
    "refuse_legacy_encoding.csv": "may be in another encoding.*--encoding",
    "trades.csv": "looks like single trades.*--resample",
    "refuse_ambiguous_dates.csv": "line 2: day-first and month-first both fit '04/03/2024'.*--date-order dmy",
    "refuse_mislabelled_columns.csv": "line 2: high '1201.5' is below low '1210.25'.*mislabelled.*--columns",
    "refuse_conflicting_repeat.csv": "2024-03-14.*line 5.*line 6.*--repeats first.*--repeats last",
    "refuse_two_tickers.csv": "'ABC', 'XYZ'.*--symbol ABC.*--all-symbols",
}


def test_every_sample_is_tested():
    assert {path.name for path in SAMPLES.glob("[a-z]*")} == {"expected.json", *READABLE, *REFUSED}


@pytest.mark.parametrize("name", READABLE)
def test_a_readable_sample_gives_the_four_bars(name):
    with (
        pytest.warns(BtprepWarning, match=REPORTED[name])
        if name in REPORTED
        else warnings.catch_warnings(action="error")
    ):
        bars = read_bars(SAMPLES / name, **EXPECTED["files"][name].get("options", {}))
    assert list(bars.columns[:5]) == ["open", "high", "low", "close", "volume"]
    assert bars.iloc[:, :5].to_numpy().tolist() == EXPECTED["open_high_low_close_volume_of_every_readable_file"]
    assert list(bars.index.strftime("%Y-%m-%d %H:%M:%S")) == EXPECTED["files"][name]["times"]
    assert (bars.index.name, str(bars.index.tz)) == ("time", "UTC" if name in ZONED else "None")
    assert set(map(str, bars.dtypes)) == {"float64"}


@pytest.mark.parametrize("name", REFUSED)
def test_a_faulty_sample_is_refused_with_the_way_out(name):
    with pytest.raises(DataError, match=REFUSED[name]) as refusal:
        read_bars(SAMPLES / name)
    assert name in str(refusal.value)


def test_a_legacy_encoding_is_read_once_it_is_named():
    bars = read_bars(SAMPLES / "refuse_legacy_encoding.csv", encoding="shift_jis")
    assert bars.equals(read_bars(SAMPLES / "clean.csv"))
