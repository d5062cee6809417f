import datetime as dt
from types import MappingProxyType

import numpy as np
import pandas as pd
import pytest

from btprep.data.splitting import split, split_at, split_off_validation
from btprep.errors import ConfigError, DataError


def days(start="2024-01-01", count=100, tz=None):
    index = pd.date_range(start, periods=count, name="time", tz=tz)
    return pd.DataFrame(dict.fromkeys(["open", "high", "low", "close", "volume"], np.arange(1.0, count + 1)), index)


@pytest.mark.parametrize("tz", [None, "UTC"])
@pytest.mark.parametrize(
    ("test", "held_out"),
    [
        *[(0.2, 20), ("0.2", 20), ("20%", 20), (np.float32(0.25), 25), (0.001, 1), (0, 0), ("0", 0)],
        *[("2024-04-01", 9), ("20240401", 9), ("1 Apr 2024", 9), ("2024-04", 9), ("2024-03-31T00:01", 9)],
        *[(dt.date(2024, 4, 1), 9), (pd.Timestamp("2024-04-01", tz="UTC"), 9), (np.datetime64("2024-04-01"), 9)],
        *[("30D", 30), ("2 weeks", 14), ("1M", 31), ("48h", 2), (dt.timedelta(days=30), 30), (pd.Timedelta("3D"), 3)],
    ],
)
def test_the_last_bars_are_held_out(test, held_out, tz):
    bars = days(tz=tz)
    train, held = split(bars, test)
    assert len(held) == held_out
    pd.testing.assert_frame_equal(pd.concat([train, held]), bars, check_freq=False)


@pytest.mark.parametrize("mapping", [dict, MappingProxyType])
def test_all_symbols_are_cut_at_one_moment(mapping):
    train, test = split(mapping({"old": days(), "new": days("2024-03-01", 40), "gone": days(count=10)}), 0.2)
    assert {symbol: len(bars) for symbol, bars in train.items()} == {"old": 80, "new": 20, "gone": 10}
    assert test["old"].index[0] == test["new"].index[0] == pd.Timestamp("2024-03-21")
    assert test["gone"].empty


@pytest.mark.parametrize("test", [1, 20, -0.1, float("nan"), "soon", "04/03/2024", "6m", "", None, pd.NaT])
def test_an_unclear_cut_is_refused(test):
    with pytest.raises(ConfigError, match="fraction below 1"):
        split(days(), test)


@pytest.mark.parametrize(
    ("test", "part"),
    [("2030-01-01", "test"), ("2020", "train"), ("5Y", "train"), ("999999Y", "train"), (0.999, "train")],
)
def test_a_cut_outside_the_data_is_refused(test, part):
    with pytest.raises(DataError, match=f"no bars to {part} on.*2024-01-01T00:00:00 to 2024-04-09"):
        split(days(), test)


def test_validation_is_cut_in_the_same_way_under_its_own_name():
    assert [len(part) for part in split_off_validation(days(), "30D")] == [70, 30]
    assert split_off_validation(days(), 0)[1] is None
    with pytest.raises(ConfigError, match=r"^validation cannot be 'latest'"):
        split_off_validation(days(), "latest")
    with pytest.raises(DataError, match=r"^validation=5Y leaves no bars to train on.* 0 for no validation"):
        split_off_validation(days(), "5Y")


@pytest.mark.parametrize(
    ("tz", "date", "before"),
    [
        (None, "2024-01-11", 10),
        ("UTC", "2024-01-11", 10),
        ("UTC", "2024-01-11T00:00:00-05:00", 11),
        (None, "2024-01-11T00:00:00-05:00", 10),
        (None, "1999-01-01", 0),
        (None, dt.datetime(2030, 1, 1), 100),
    ],
)
def test_split_at_copes_with_zones_and_either_end(tz, date, before):
    assert [len(part) for part in split_at(days(tz=tz), date)] == [before, 100 - before]


def test_split_at_takes_only_a_date():
    with pytest.raises(ConfigError, match="'30D' is not a date"):
        split_at(days(), "30D")
