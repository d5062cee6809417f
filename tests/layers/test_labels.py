"""ForecastData's kinds of label against plain loops and worked examples, and its blanks, lead-in and config."""

import json

import keras
import numpy as np
import pandas as pd
import pytest

from btprep.errors import BtprepWarning, ConfigError, DataError
from btprep.layers import Direction, Features, ForecastData, ForwardReturn, LabelColumn, TripleBarrier, compute_features

pytestmark = pytest.mark.filterwarnings("error::btprep.errors.BtprepWarning")

NAN = np.nan


def data_for(target, expression="close", **settings):
    return ForecastData(Features(expression, ["close"]), target=target, **{"window": 1} | settings)


def labels(target, horizon, bars):
    return data_for(target, horizon=horizon).labels(pd.DataFrame(bars)).to_numpy()[:, 0]


def model_of(data, *layers):
    crop = keras.layers.Cropping1D((data.lead_in, 0), dtype="float64")
    return keras.Sequential([data.input(), data.features, crop, *layers])


def joined(dataset):
    return [np.concatenate(part) for part in zip(*dataset, strict=True)]


@pytest.fixture
def sparse():
    """The close is the row's number. The label is 100 more, on every third row but for a long gap."""
    rows = np.arange(60.0)
    return pd.DataFrame({"close": rows, "y": np.where((rows % 3 == 0) & (abs(rows - 30) > 10), rows + 100, NAN)})


def volatility(close, n, period, horizon):
    return np.std(np.diff(close[n - period : n + 1]) / close[n - period : n]) * horizon**0.5 if n >= period else NAN


def test_forward_returns_and_directions_of_a_worked_example():
    bars = {"close": [100, -50, 110, -25, 110, 0, NAN, 5]}
    np.testing.assert_allclose(labels(ForwardReturn(), 2, bars), [0.1, 0.5, 0, 1, NAN, NAN, NAN, NAN])
    np.testing.assert_array_equal(labels(Direction(), 1, bars), [-1, 1, -1, 1, -1, NAN, NAN, NAN])
    np.testing.assert_array_equal(labels(Direction(0.01), 1, {"close": [1, 1.01, 1.03, 1.03, 1]}), [0, 1, 0, -1, NAN])


@pytest.mark.parametrize("scale", [1, 1e-10])
def test_a_return_in_units_of_volatility_equals_a_loop(bars, scale):
    close = bars.close.to_numpy()[:200]
    expected = [(close[n + 5] / close[n] - 1) / volatility(close, n, 20, 5) for n in range(195)]
    np.testing.assert_allclose(labels(ForwardReturn(20), 5, {"close": close * scale}), expected + [NAN] * 5, rtol=1e-9)


def test_there_is_no_label_in_units_of_no_volatility():
    np.testing.assert_array_equal(labels(ForwardReturn(2), 1, {"close": [1, 1, 1, 2, 2]}), [NAN, NAN, NAN, 0, NAN])


def test_triple_barrier_of_worked_examples():
    close = [100, 101, 102, 100.5, 100.5, 100.5, NAN, 100, 110, 100]
    expected = [1, 0, -1, 0, NAN, NAN, NAN, 1, NAN, NAN]  # the last but one is settled, but too near the end
    np.testing.assert_array_equal(labels(TripleBarrier(0.02, 0.01), 2, {"close": close}), expected)
    wide = {"open": [100, 100, 103, 100], "high": [100, 103, 103, 102], "low": [100, 98, 98, 100], "close": 100}
    np.testing.assert_array_equal(labels(TripleBarrier(0.02, 0.01, intrabar=True), 1, wide), [-1, 1, 1, NAN])


@pytest.mark.parametrize("target", [TripleBarrier(0.03, 0.02), TripleBarrier(1, 0.7, 20, intrabar=True)], ids=str)
def test_triple_barrier_equals_a_loop(bars, target):
    bars = bars[:300]
    close, expected = bars.close.to_numpy(), np.full(300, NAN)
    prices = bars[["open", "high", "low"] if target.intrabar else ["close"] * 3].to_numpy()
    for n in range(target.volatility_period or 0, 300 - 7):
        unit = volatility(close, n, 20, 7) if target.volatility_period else 1
        upper, lower = close[n] * (1 + target.take_profit * unit), close[n] * (1 - target.stop_loss * unit)
        expected[n] = 0
        for open_, high, low in prices[n + 1 : n + 8]:
            if high >= upper or low <= lower:
                expected[n] = -1 if low <= lower and open_ < upper else 1
                break
    assert {-1, 0, 1} <= set(expected)
    np.testing.assert_array_equal(labels(target, 7, bars), expected)


@pytest.mark.parametrize(
    ("target", "horizon", "rows", "lead"),
    [
        (LabelColumn("y"), 6, [*range(0, 20, 3), 42, 45, 48, 51], 0),
        (LabelColumn("y"), 0, [*range(0, 20, 3), *range(42, 60, 3)], 0),
        ("y", 2, [*range(1, 18, 3), *range(40, 58, 3)], 2),
    ],
)
def test_a_column_is_shifted_only_as_an_expression_and_blanks_are_left_out(sparse, target, horizon, rows, lead):
    inputs, found = joined(data_for(target, horizon=horizon).training(sparse))
    assert sorted(inputs.flat) == rows
    np.testing.assert_array_equal(found, inputs[:, 0] + 100 + lead)


def test_blank_labels_in_a_stretch_do_not_count_in_the_loss(sparse):
    data = data_for(LabelColumn("y"), horizon=6, stretch=8)
    inputs, _, weights = joined(data.testing(sparse))
    assert set(inputs[weights > 0].flat) == {*range(0, 20, 3), 42, 45, 48, 51}
    assert weights.any(axis=1).all()
    model = model_of(data)  # which forecasts the close, 100 short of every label
    model.compile(loss="mae")
    assert model.evaluate(data.testing(sparse, batch_size=2), verbose=0) == pytest.approx(100)


@pytest.mark.parametrize("target", ["y", LabelColumn("y")], ids=str)
def test_a_forecast_needs_no_labels(sparse, target):
    data = data_for(target, horizon=1)
    forecasts = data.predict(model_of(data), sparse[["close"]])
    pd.testing.assert_series_equal(forecasts["y"], sparse.close, check_names=False)


@pytest.mark.parametrize(
    ("target", "y", "message"),
    [
        (LabelColumn("y"), [NAN] * 40, "No bar has a label"),
        (LabelColumn("y"), [1, np.inf] * 20, "infinite at 1"),
        (LabelColumn("yy"), [1] * 40, "no column 'yy'"),
        ("y", [1, np.inf] * 20, "label 'y' fails at row 1"),
        ("ema(y, 2)", [1, 1, NAN] + [1] * 37, "row 2.*never recovers"),
        ("log(y)", [1, NAN, -1, 1] * 10, r"row 2: log\(y\) is given -1"),
    ],
)
def test_unusable_labels_are_refused_with_no_advice_to_fill_them(target, y, message):
    with pytest.raises(DataError, match=message) as caught:
        data_for(target, horizon=1).training(pd.DataFrame({"close": 1.0, "y": y}))
    assert "ffill" not in str(caught.value)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: data_for(LabelColumn("y")), "how many bars ahead"),
        (lambda: data_for(LabelColumn("close"), horizon=1), "tells the future"),
        (lambda: data_for(ForwardReturn(), horizon=0), "horizon = 0"),
        (lambda: data_for(ForwardReturn), r"ForwardReturn\(\)"),
        (lambda: data_for(pd.Series([1.0])), "LabelColumn"),
        (lambda: data_for({"kind": "Direction", "band": 1}), "settings are threshold"),
        (lambda: data_for("close", "sma(close, 9)", lead_in=7), "lead_in = 7.*from 8"),
        (lambda: TripleBarrier(0.02, -0.01), "stop_loss = -0.01"),
        (lambda: Direction(-1), "0 or more"),
        (lambda: ForwardReturn(True), "volatility_period = True"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_a_large_lead_in_is_warned_of_and_each_way_out_gets_the_bars_back(bars):
    data, train = data_for("close", "ema(close, 50)"), bars[500:]
    with pytest.warns(BtprepWarning, match=r"takes 452 of the 750 bars \(60%\).*history=.*lead_in, down to 49") as seen:
        assert len(joined(data.training(train))[1]) == 749 - 452
    assert seen[0].filename == __file__
    assert len(joined(data.training(train, history=bars[:500]))[1]) == 749
    assert len(joined(data_for("close", "ema(close, 50)", lead_in=100).training(train))[1]) == 749 - 100


def test_a_chosen_lead_in_starts_the_features_anew_and_is_not_warned_of_after_cloning(bars):
    data = data_for("close", "ema(close, 50)", lead_in=100)
    forecast = data.predict(keras.models.clone_model(model_of(data)), bars[:300]).iloc[-1, 0]
    assert forecast == pytest.approx(compute_features(bars[199:300], "ema(close, 50)").iloc[-1, 0], rel=1e-12)
    assert data_for("close", "hold(close > 1, 0)", lead_in=5).lead_in == 5


@pytest.mark.parametrize(
    "target",
    ["returns(close)", LabelColumn("open"), ForwardReturn(np.int64(9)), Direction(0.01), TripleBarrier(1, 2, 9, True)],
    ids=str,
)
def test_the_config_is_json_and_rebuilds_the_same_data(bars, target):
    data = data_for(target, "ema(close, 3)", window=2, horizon=3, stretch=4, lead_in=5)
    rebuilt = ForecastData(data.features, **json.loads(json.dumps(data.get_config())))
    for found, expected in zip(joined(rebuilt.testing(bars[:100])), joined(data.testing(bars[:100])), strict=True):
        np.testing.assert_array_equal(found, expected)
