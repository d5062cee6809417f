"""Bars of a day or more keep their local dates."""

import numpy as np
import pandas as pd
import pytest

from btprep.data import ReadOptions, read_bars, split
from btprep.data.bars import as_bars
from btprep.data.calendar import like_last_day
from btprep.data.io.pipe import Pipe
from btprep.data.io.reader import read_series

DAYS = pd.bdate_range("2024-03-04", periods=30, unit="us", name="time")
BARS = pd.DataFrame(dict.fromkeys(["open", "high", "low", "close", "volume"], 100 + np.arange(30.0)), DAYS)
ZONES = pytest.mark.parametrize("zone", ["Asia/Kolkata", "America/New_York", "Pacific/Auckland", "Europe/London"])


@ZONES
def test_a_day_keeps_its_date_by_every_way_in(zone, save):
    zoned = BARS.tz_localize(zone)
    epochs = save(zoned.set_axis(zoned.index.as_unit("s").asi8).to_csv(index_label="time"), "epochs.csv")
    found = [as_bars(zoned), read_bars(zoned), read_bars(save(zoned.to_csv())), read_bars(epochs, timezone=zone)]
    found += [read_bars(BARS, timezone=zone), read_bars([zoned[at : at + 1] for at in range(30)])]
    found += [read_bars(BARS.tz_localize("UTC"), timezone=zone)]
    assert all(bars.equals(BARS) for bars in found)
    assert split(zoned, "2024-03-12")[0].equals(BARS[:6])
    assert list(read_bars(zoned, resample="1w").index) == list(DAYS[::5])
    assert read_bars(zoned, utc_days=True).equals(zoned.tz_convert("UTC"))


def test_a_single_bar_is_a_day_if_the_others_are_or_its_reader_is_told(save):
    zoned = BARS.tz_localize("Asia/Kolkata")
    table = pd.concat({"OLD": zoned, "NEW": zoned[-1:]}, names=["symbol"])
    assert read_bars(table, all_symbols=True)["NEW"].equals(BARS[-1:])
    assert read_series(zoned[:1], ReadOptions(), daily=True)[0]["DataFrame"].equals(BARS[:1])
    lines = zoned.to_csv().encode().splitlines(True)
    assert [bar.time for batch in Pipe(ReadOptions(), print, daily=True).read(lines) for bar in batch] == list(DAYS)


@ZONES
def test_dates_carry_on_from_a_day_that_was_stamped_in_utc(zone):
    old = DAYS.tz_localize(zone).tz_convert("UTC")
    for last in range(30):
        moved = like_last_day(DAYS, old[last])
        assert (moved[last], (moved > old[last]).sum()) == (old[last], 29 - last)
    assert like_last_day(DAYS[3], old[2]) == old[3]
    assert like_last_day(DAYS.tz_localize(zone), DAYS[0]).equals(DAYS)
