import numpy as np
import pandas as pd
import pytest

from btprep.data import synthetic
from btprep.data.calendar import epoch_seconds
from btprep.data.schema import MOST_MISSES, DataFingerprint, fraction_covered
from tests.market.markets import REAL

MINUTES = synthetic.autocorrelated(3000)
HOURS = MINUTES.set_axis(pd.date_range("2023-09-01", periods=3000, freq="h")).round(2)
HOURS = HOURS.drop(pd.Timestamp("2023-11-05 01:00"))  # which New York has twice


def share(trained, bars):
    return fraction_covered([DataFingerprint.of(trained)], bars[["close"]])


def in_fives(bars, phase=0):
    closes = bars.close[phase + 4 :: 5]
    return closes.set_axis(bars.index[phase::5][: len(closes)]).to_frame()


CHANGES = {
    "five hours on": lambda x: x.shift(5, "h"),
    "five hours back": lambda x: x.shift(-5, "h"),
    "a year on": lambda x: x.shift(365, "D"),
    "in a zone": lambda x: x.tz_localize("America/New_York").tz_convert("UTC"),
    "in fives": in_fives,
    "in other fives, and moved": lambda x: in_fives(x, 3).shift(5, "h"),
    "in sixties": lambda x: x.resample(60 * (x.index[1] - x.index[0])).last().dropna(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("bars", [MINUTES, HOURS, REAL[:3000]], ids=["minutes", "hours in cents", "real days"])
def test_training_bars_are_known_however_they_are_stamped_or_merged_and_later_ones_are_not(bars, change):
    assert share(bars, change(bars)) > 0.97
    assert share(bars[:1500], change(bars)) == pytest.approx(0.5, abs=0.03)
    assert share(bars[:1500], change(bars[1900:])) == 0


@pytest.mark.parametrize("change", [lambda x: x, *CHANGES.values()])
def test_other_prices_from_the_same_start_are_not_taken_for_them(change):
    others = (synthetic.autocorrelated(3000, seed=seed).round(2) for seed in range(1, 20))
    assert not any(share(MINUTES.round(2), change(x)) for x in others)


@pytest.mark.parametrize("period", [60, 256])
def test_the_later_bars_of_a_sine_wave_are_not_its_earlier_ones_restamped(period):
    bars = MINUTES.assign(close=np.round(1 + 0.01 * np.sin(2 * np.pi * np.arange(3000) / period), 8))
    assert share(bars[:2400], bars[2400:]) == 0


@pytest.mark.parametrize("change", [lambda x: 0.97 * x, lambda x: x[-1:], *CHANGES.values()])
def test_among_many_fingerprints_a_few_comparisons_find_what_all_would(change, monkeypatch):
    others = [synthetic.autocorrelated(3000, seed=seed) for seed in range(1, 41)]
    pieces = [MINUTES[start : start + 400] for start in range(200, 3000, 400)]
    fingerprints, closes = [DataFingerprint.of(x) for x in (*others, *pieces)], change(MINUTES)[["close"]]
    times, values = epoch_seconds(closes.index), closes.close.to_numpy()
    expected = np.any([x.covers(times, values, np.argsort(values)) for x in fingerprints], axis=0).mean()

    compared, covers = [], DataFingerprint.covers
    monkeypatch.setattr(DataFingerprint, "covers", lambda *given: compared.append(1) or covers(*given))
    assert fraction_covered(fingerprints, closes) == expected
    assert len(compared) <= len(pieces) + 2 * MOST_MISSES
