import keras
import numpy as np
import pandas as pd
import pytest
import talib
import tensorflow as tf

from btprep.errors import BtprepWarning, ConfigError, DataError
from btprep.layers import Features, compute_features
from btprep.layers.expressions import tables
from btprep.layers.features import columns_used, warn_of_bad_scales
from tests.helpers import cached

EXPRESSIONS = ["zscore(diff(log(close)), 256)", "(close - ema(close, [8, 32, 128])) / atr(64)"]
COLUMNS = ["high", "low", "close"]


def test_expressions_equal_the_same_steps_in_talib(bars):
    returns = talib.MOM(np.log(bars.close), 1)
    atr = talib.ATR(bars.high, bars.low, bars.close, 64)
    expected = [(returns - talib.SMA(returns, 256)) / talib.STDDEV(returns, 256)]
    expected += [(bars.close - talib.EMA(bars.close, period)) / atr for period in (8, 32, 128)]
    np.testing.assert_allclose(compute_features(bars, EXPRESSIONS), np.column_stack(expected), atol=1e-9)


def test_an_average_is_seeded_after_its_inputs_warmup(bars):
    expected = [talib.EMA(talib.SMA(bars.close, inner), outer) for inner in (5, 20) for outer in (3, 10)]
    table = compute_features(bars, "ema(sma(close, [5, 20]), [3, 10])")
    np.testing.assert_allclose(table, np.column_stack(expected), rtol=1e-12)


def test_names_warmup_and_lookback_need_no_build():
    features = Features(EXPRESSIONS, COLUMNS)
    assert features.channel_names == [EXPRESSIONS[0], *(f"(close - ema(close, {n})) / atr(64)" for n in (8, 32, 128))]
    assert (features.warmup, features.lead_in, features.built) == (256, 0, False)
    assert 8 * 128 < features.lookback < 10 * 128


def test_columns_used_keeps_the_order_of_those_available():
    assert columns_used(["time + atr(3)"], ["close", "open", "low", "high", "time"]) == ["close", "low", "high", "time"]
    assert columns_used(["time"], ["time", "close", "time"]) == ["time"]


def test_caching_in_chunks_equals_one_compiled_pass(bars, monkeypatch):
    monkeypatch.setattr(tables, "CHUNK_VALUES", 1)
    monkeypatch.setattr(tables, "MIN_CHUNK_ROWS", 1)
    features = Features(EXPRESSIONS, COLUMNS)
    cache = cached(features, bars)
    whole = tf.function(features, jit_compile=True)(bars[COLUMNS].to_numpy()[None])
    np.testing.assert_allclose(features.finish(cache[None]), whole, atol=1e-10)


def test_a_model_of_any_length_saves_and_loads(bars, tmp_path):
    inputs = keras.Input((None, 3), dtype="float64")
    model = keras.Model(inputs, Features(EXPRESSIONS, COLUMNS)(inputs))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    result = loaded.predict_on_batch(bars[COLUMNS].to_numpy()[None])
    np.testing.assert_allclose(result[0, 256:], compute_features(bars, EXPRESSIONS)[256:], atol=1e-10)


def test_flat_prices_give_zeros_and_finite_gradients():
    x = tf.constant(np.full((1, 300, 3), 0.1))
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = Features([*EXPRESSIONS, "(close - sma(close, 3)) / std(close, 7)"], COLUMNS)(x)
    assert not y.numpy().any()
    assert np.isfinite(tape.gradient(y, x)).all()


def test_time_is_in_epoch_seconds():
    bars = pd.DataFrame({"close": [1.0]}, pd.to_datetime(["1970-01-02 01:00+01:00"]))
    assert compute_features(bars, "time").iloc[0, 0] == 86_400


def test_the_log_of_a_negative_price_is_refused_with_its_bar():
    bars = pd.DataFrame({"close": [10.0, -10, 10]}, pd.date_range("2020-04-19", periods=3))
    with pytest.raises(DataError, match=r"'diff\(log\(close\)\)'.*2020-04-20T00:00:00: log\(close\) is given -10"):
        compute_features(bars, "diff(log(close))")


def test_a_blank_is_refused_with_its_column_and_bar(bars):
    sparse = bars.assign(funding=bars.close.where(bars.index != "2000-03-01"))
    with pytest.raises(DataError, match=r"2000-03-01.*column funding.*ffill\(funding\)"):
        compute_features(sparse, "zscore(close * funding, 5)")


def test_a_warmup_that_is_not_finite_spoils_nothing(bars):
    expected = talib.EMA(np.log(talib.STDDEV(bars.close, 10)), 5)
    features = Features("ema(log(std(close, 10)), 5)", ["close"])
    assert np.isfinite(cached(features, bars)).all()
    np.testing.assert_allclose(compute_features(bars, features).iloc[:, 0], expected, rtol=1e-8)


@pytest.mark.filterwarnings("error")
def test_only_badly_scaled_features_are_warned_of(bars):
    warn_of_bad_scales(Features(EXPRESSIONS, COLUMNS), bars)
    with pytest.warns(BtprepWarning, match=r"'close' is about 1.*e\+03 in size; 'diff\(close\) / 1e6' varies by only"):
        warn_of_bad_scales(Features([*EXPRESSIONS, "close", "diff(close) / 1e6"], COLUMNS), bars)


def test_a_bad_price_inside_the_warmup_is_named_where_it_is(bars):
    spoilt = bars.assign(close=bars.close.where(bars.index != "1999-01-06", 0))
    with pytest.raises(DataError, match=r"1999-01-06.*log\(close\) is given 0"):
        compute_features(spoilt, EXPRESSIONS)
    with pytest.raises(DataError, match=r"row 2: log\(close\) is given 0"):
        Features(EXPRESSIONS, COLUMNS)(spoilt[COLUMNS].to_numpy()[None])


def test_standardisers_are_fitted_once_in_order_and_after_warmup(bars):
    features = Features("standardise(sma(standardise(close), [1, 30]) ** 2)", ["close"])
    with pytest.raises(ConfigError, match="not fitted yet"):
        cached(features, bars)
    features.adapt(bars[:500])
    features.adapt(bars)
    fitted = compute_features(bars, features)[:500]
    np.testing.assert_allclose([fitted.mean(), fitted.std(ddof=0)], [[0, 0], [1, 1]], atol=1e-12)
    inner = ((bars.close[:500] - bars.close[:500].mean()) / bars.close[:500].std(ddof=0)) ** 2
    np.testing.assert_allclose(fitted.iloc[:, 0], (inner - inner.mean()) / inner.std(ddof=0), atol=1e-10)


def test_fitting_a_standardiser_on_the_bars_shown_is_refused(bars):
    with pytest.raises(ConfigError, match="early rows would reflect later ones"):
        compute_features(bars, "standardise(close)")


def test_a_standardiser_needs_bars_past_the_warmup(bars):
    with pytest.raises(DataError, match="0 values to fit"):
        Features("standardise(sma(close, 50))", ["close"]).adapt(bars[:20])


def test_fewer_bars_than_the_warmup_give_a_blank_table(bars):
    for count in (0, 1, 20):
        table = compute_features(bars[:count], EXPRESSIONS)
        assert table.shape == (count, 4)
        assert table.isna().all(axis=None)


@pytest.fixture
def compiling(monkeypatch):
    """Makes short frames count as long, and gives the calls that compiled."""
    calls, compiled = [], tables._compiled

    def start():
        monkeypatch.setattr(tables, "COMPILED_FROM", 1)
        monkeypatch.setattr(tables, "MIN_CHUNK_ROWS", 1)
        monkeypatch.setattr(tables, "COMPILED_CHUNK_ROWS", 300)
        monkeypatch.setattr(tables, "_compiled", lambda *given: calls.append(given) or compiled(*given))
        return calls

    return start


def test_a_long_table_is_compiled_and_equals_the_eager_one(bars, compiling):
    lists = [
        [*EXPRESSIONS, "hold(close > max(lag(high, 1), 9), close < sma(close, 9))"],
        ["sma(close, 5)"],
        ["sma(close, 6)"],
    ]
    cases = [(some, expressions) for some in (bars[:901], bars[7:800]) for expressions in lists]
    eager, calls = [compute_features(*case) for case in cases], compiling()
    for case, expected in zip(cases, eager, strict=True):
        pd.testing.assert_frame_equal(compute_features(*case), expected, rtol=1e-9, atol=1e-10)
    assert len(calls) == len(cases)


def test_a_compiled_table_names_the_cause_of_a_fault(bars, compiling):
    calls, faulty = compiling(), bars.assign(x=np.where(np.arange(len(bars)) == 700, -3.0, 1.0))
    with pytest.raises(DataError, match=rf"{bars.index[700].isoformat()}: log\(x\) is given -3"):
        compute_features(faulty, "sma(log(x), 3)")
    assert calls
