import keras
import numpy as np
import pandas as pd
import pytest

from btprep.data import synthetic
from btprep.encoders import CausalConv
from btprep.errors import BtprepWarning, ConfigError, DataError
from btprep.layers import AlongSeries, Features, ForecastData, compute_features

pytestmark = pytest.mark.filterwarnings("error::btprep.errors.BtprepWarning")

EXPRESSIONS = ["zscore(diff(close), 20)", "(close - ema(close, 8)) / atr(5)", "time_of_week().sin"]
COLUMNS = ["high", "low", "close", "time"]


def data_for(expressions=EXPRESSIONS, **settings):
    return ForecastData(Features(expressions, COLUMNS), **{"window": 4, "target": "close"} | settings)


def model_of(data, *layers):
    crop = keras.layers.Cropping1D((data.lead_in, 0), dtype="float64")
    return keras.Sequential([data.input(), data.features, crop, *layers])


def labels_of(dataset):
    return np.concatenate([labels for _, labels in dataset])[..., 0]


def test_the_encoder_sees_the_values_of_compute_features(bars):
    bars = bars + 1e9  # where float32 would leave nothing
    data = data_for()
    seen = data.predict(model_of(data), bars[1000:], history=bars[:1000])
    table = compute_features(bars, EXPRESSIONS)
    expected = pd.concat([table.shift(lag) for lag in (3, 2, 1, 0)], axis=1)[1000:]
    assert seen.index.equals(expected.index)
    np.testing.assert_allclose(seen, expected, atol=1e-6)


@pytest.mark.parametrize("stretch", [None, 16])
def test_each_bar_is_labelled_a_horizon_ahead_and_never_past_the_split(bars, stretch):
    numbered = bars.assign(number=np.arange(len(bars), dtype=float), high=np.arange(len(bars)) + 1e4)
    data = data_for(target="number", horizon=5, stretch=stretch)
    train = data.training(numbered[:1000])
    assert set(labels_of(train).flat) == set(range(data.lead_in + 3 + 5, 1000))
    for inputs, labels in train:
        np.testing.assert_array_equal(inputs[:, -(stretch or 1) :, 0] - 1e4 + 5, np.reshape(labels, (len(inputs), -1)))
    assert set(labels_of(data.testing(numbered[1000:], history=numbered[:1000])).flat) == set(range(1005, 1250))


def test_rows_are_dropped_while_the_target_warms_up(bars):
    data = data_for("close", window=1, target="sma(close, 100)", horizon=2)
    np.testing.assert_allclose(labels_of(data.testing(bars)), bars.close.rolling(100).mean().dropna())


def test_the_order_of_training_follows_the_seed(bars):
    first, again, other = (labels_of(data_for().training(bars, seed=seed)) for seed in (0, 0, 1))
    assert first.tolist() == again.tolist() != other.tolist()


@pytest.mark.parametrize("count", [1, 16, 250])
def test_stretches_forecast_what_windows_do(bars, count):
    encoder, head = CausalConv(window=4, filters=3), keras.layers.Dense(1)
    windows, stretches = data_for(), data_for(stretch=16)
    slow = windows.predict(model_of(windows, encoder, head), bars[-count:], bars[:-count])
    fast = stretches.predict(model_of(stretches, AlongSeries(encoder), head), bars[-count:], bars[:-count])
    assert list(fast.columns) == ["close"]
    pd.testing.assert_frame_equal(fast, slow, atol=1e-5)


def test_a_forecaster_learns_and_reloads(tmp_path):
    bars = synthetic.autocorrelated(6000, correlation=0.6)
    train, test = bars[:5000], bars[5000:]
    data = data_for("standardise(returns(close))", target="standardise(returns(close))", stretch=32)
    model = model_of(data, AlongSeries(CausalConv(window=4, filters=8)), keras.layers.Dense(1))
    model.compile(keras.optimizers.Adam(0.02), "mse")
    model.fit(data.training(train, batch_size=8), epochs=6, verbose=0, shuffle=False)
    forecasts = data.predict(model, test, train)
    assert forecasts.corrwith(data.labels(test, train)).item() > 0.5
    model.save(tmp_path / "model.keras")
    pd.testing.assert_frame_equal(
        data.predict(keras.saving.load_model(tmp_path / "model.keras"), test, train), forecasts
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("method", ["predict", "evaluate", "fit"])
def test_arrays_that_keras_rounds_are_warned_of(dtype, method):
    layers = [Features("diff(close)", ["close"]), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((5, 1), dtype=dtype), *layers])
    model.compile("sgd", "mse")
    x = np.ones((2, 5, 1))
    with pytest.warns(BtprepWarning, match="reached Features as float32"):
        getattr(model, method)(*([x] if method == "predict" else [x, x]), verbose=0)


def test_windows_without_a_lead_in_are_warned_of():
    with pytest.warns(BtprepWarning, match="given 32 bars, but needs 72"):
        Features("ema(close, 8)", ["close"])(np.ones((4, 32, 1)))


def test_what_cannot_be_served_is_refused(bars):
    with pytest.raises(ConfigError, match="never forget"):
        data_for("ffill(close)")
    with pytest.raises(ConfigError, match="horizon = 0"):
        data_for(horizon=0)
    with pytest.raises(ConfigError, match="no encode_series"):
        AlongSeries(keras.layers.Flatten())
    with pytest.raises(DataError, match="but there are 50"):
        data_for().training(bars[:50])
    with pytest.raises(DataError, match="must end before"):
        data_for().testing(bars[500:], history=bars)
    with pytest.raises(DataError, match="is given -"):
        data_for("log(diff(close))").training(bars)
