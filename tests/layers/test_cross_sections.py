"""Cross-sectional layers against pandas, on assets that list, delist and miss bars."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import btprep as bp
from btprep.layers import CrossSectionalRank, Features, ForecastData, compute_features
from btprep.layers.expressions import tables

TIMES = pd.date_range("2020-01-01", periods=90, name="time")
LIVES = {"a": (0, 90), "b": (0, 60), "c": (12, 90), "d": (12, 90), "e": (30, 75), "f": (3, 90), "g": (87, 90)}


def ragged(scale=1.0):
    """Prices move in ticks, so returns and volumes tie. Sectors change now and then."""
    rng, bars = np.random.default_rng(0), {}
    for symbol, (first, last) in LIVES.items():
        close = scale * (64.0 + np.cumsum(rng.integers(-2, 3, 90)))
        extra = {"volume": 1.0 * rng.integers(1, 4, 90), "sector": np.repeat(10.5 * rng.integers(0, 3, 3), 30)}
        frame = pd.DataFrame(dict.fromkeys(["open", "high", "low", "close"], close) | extra, TIMES)[first:last]
        bars[symbol] = frame[rng.random(len(frame)) > 0.1 * (symbol != "a")]
    return bars


BARS = ragged()


def wide(tables, column=None):
    return pd.DataFrame({symbol: x[column] if column else x.iloc[:, 0] for symbol, x in tables.items()}, TIMES)


PRESENT, CLOSES = wide(BARS, "close").notna(), wide(BARS, "close").ffill()
RETURNS = CLOSES.diff(5) / CLOSES.shift(5)


def by_pandas(name, x, groups=None):
    """NaN for an asset that is no member."""
    x = x.where(PRESENT).stack().dropna()
    by = x.groupby([x.index.get_level_values(0), x * 0 if groups is None else groups.stack()[x.index]])
    mean, count = by.transform("mean"), by.transform("count")
    spread = by.transform("std", ddof=0).where(by.transform("nunique") > 1)
    ranks = ((by.rank() - 1) / (count - 1)).fillna(0.5)
    results = {"cs_mean": mean, "cs_demean": x - mean, "cs_zscore": ((x - mean) / spread).fillna(0), "cs_rank": ranks}
    return results[name].unstack().reindex(TIMES, columns=list(BARS))


def assert_equal(found, expected):
    assert expected.notna().sum().sum() > 100
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", ["cs_mean", "cs_demean", "cs_zscore", "cs_rank"])
def test_equals_pandas_at_any_scale_alone_and_in_groups(name):
    expressions = [f"{name}(returns(close, 5))", f"{name}(returns(close, 5), sector)", f"{name}(volume, group=sector)"]
    found, sectors = compute_features(ragged(2.0**-27), expressions), wide(BARS, "sector")
    assert all(found[symbol].index.equals(x.index) for symbol, x in BARS.items())
    assert_equal(wide(found, expressions[0]), by_pandas(name, RETURNS))
    assert_equal(wide(found, expressions[1]), by_pandas(name, RETURNS, sectors))
    assert_equal(wide(found, expressions[2]), by_pandas(name, wide(BARS, "volume"), sectors))


def test_the_top_k_are_those_of_pandas_and_ties_go_to_the_first():
    expressions = ["cs_top(returns(close, 5), 2)", "cs_top(returns(close, 5), 1, sector)", "cs_top(close * 0, 2)"]
    found, sectors = compute_features(BARS, expressions), wide(BARS, "sector").stack()
    for text, x, k, groups in zip(expressions, [RETURNS, RETURNS, CLOSES * 0], [2, 1, 2], [0, 1, 0], strict=True):
        x = x.where(PRESENT).stack().dropna()
        ranks = x.groupby([x.index.get_level_values(0), groups * sectors[x.index]]).rank(
            method="first", ascending=False
        )
        assert_equal(wide(found, text), (ranks <= k).astype(float).unstack().reindex(TIMES, columns=list(BARS)))


def test_they_nest_with_other_layers_and_an_asset_with_no_bar_is_measured_against_the_rest():
    gaps = RETURNS.sub(RETURNS.where(PRESENT).mean(axis=1), axis=0)
    found = compute_features(
        BARS, ["sma(cs_demean(returns(close, 5)), 3)", "cs_rank(sma(cs_demean(returns(close, 5)), 3))"]
    )
    assert_equal(wide(found), gaps.rolling(3).mean().where(PRESENT))
    assert_equal(wide(found, found["a"].columns[1]), by_pandas("cs_rank", gaps.rolling(3).mean().round(12)))


def test_each_channel_of_a_bank_waits_for_its_own_warm_up():
    found = compute_features(BARS, "cs_zscore(diff(close, [1, 20]), cs_rank(volume) > 0.5)")
    groups = by_pandas("cs_rank", wide(BARS, "volume")) > 0.5
    for lag in (1, 20):
        expected = by_pandas("cs_zscore", CLOSES.diff(lag), groups)
        assert_equal(wide(found, f"cs_zscore(diff(close, {lag}), cs_rank(volume) > 0.5)"), expected)


NESTED = [
    "ema(cs_rank(returns(close, 5)), 10)",
    "cs_zscore(sma(cs_rank(volume), 3), sector)",
    "cs_mean(close / a.close)",
]


def test_neither_later_bars_nor_an_asset_that_lists_later_change_a_value():
    earlier = {symbol: x[: TIMES[29]] for symbol, x in BARS.items() if symbol not in "eg"}
    whole = compute_features(BARS, NESTED)
    for symbol, table in compute_features(earlier, NESTED).items():
        np.testing.assert_allclose(table, whole[symbol][: TIMES[29]], rtol=0, atol=1e-13)


def test_a_batch_of_instruments_equals_one_at_a_time_in_short_chunks(monkeypatch):
    whole = compute_features(BARS, NESTED)
    monkeypatch.setattr(tables, "CHUNK_VALUES", 500)
    monkeypatch.setattr(tables, "MIN_CHUNK_ROWS", 40)
    for symbol, table in compute_features(BARS, NESTED).items():
        np.testing.assert_allclose(table, whole[symbol], rtol=0, atol=1e-12)


def test_a_rank_ties_values_that_differ_only_by_rounding():
    x = np.array([0.1 + 0.2, 0.3, 0.3 + 1e-12, 0.0])[:, None, None]
    assert CrossSectionalRank()(x).numpy().ravel().tolist() == [0.5, 0.5, 1, 0]


def test_separate_sets_of_assets_in_one_batch_do_not_mix():
    features, x = Features("cs_rank(close)", ["close"]), np.array([1.0, 2, 3, 30, 20, 10])[:, None, None]
    present = tf.constant([[True, True, True], [True, False, True]])[..., None]
    assert features.step(x, features.initial_state(6), present)[0].numpy().ravel().tolist() == [0, 0.5, 1, 1, 0.5, 0]


def test_a_blank_spoils_only_its_own_asset():
    bars = {
        symbol: x.assign(value=x.close.mask((x.index == TIMES[40]) & (symbol == "a"))) for symbol, x in BARS.items()
    }
    with pytest.raises(bp.DataError, match=r"of a fails at 2020-02-10.*the column value has no finite value"):
        compute_features(bars, "cs_rank(value)")
    found = wide(compute_features(bars, "ffill(cs_rank(value))"))
    assert_equal(found.drop(columns="a"), by_pandas("cs_rank", wide(bars, "value")).drop(columns="a"))


def test_a_standardiser_is_fitted_through_a_cross_section():
    features, shared = Features("standardise(cs_demean(close))", ["close"]), {"a": BARS["a"], "b": BARS["a"] * 3}
    features.adapt(shared)
    gaps = BARS["a"].close
    assert np.allclose(compute_features(shared, features)["b"].iloc[:, 0], gaps / np.sqrt((gaps**2).mean()))


def test_a_forecaster_is_given_cross_sections_and_labels_that_are_one():
    features = Features(["sma(cs_rank(returns(close)), 2)", "volume"], ["close", "volume"])
    data = ForecastData(features, window=1, target="cs_rank(returns(close, 2))", horizon=2)
    bars = {symbol: x.reindex(TIMES[20:]).ffill().bfill() for symbol, x in BARS.items() if symbol in "acd"}
    inputs, labels = next(iter(data.testing(bars, batch_size=1000)))
    expected, closes = compute_features(bars, features), wide(bars, "close")[20:]
    np.testing.assert_allclose(features(inputs)[:, -1], pd.concat(x[2:-2] for x in expected.values()), atol=1e-12)
    ranks = ((closes.diff(2) / closes.shift(2)).rank(axis=1) - 1) / 2
    np.testing.assert_allclose(labels[:, 0], ranks.shift(-2)[2:-2].T.to_numpy().ravel())


LATE = {"a": BARS["a"], "b": BARS["b"].shift(5, "h")}


@pytest.mark.parametrize(
    ("bars", "expression", "message"),
    [
        (BARS["a"], "cs_rank(close)", "needs several"),
        ({"a": BARS["a"]}, "sma(cs_mean(close), 3)", "needs several"),
        (LATE, "cs_rank(close)", "opens during"),
        ({"a": BARS["a"], "b": BARS["a"][::7]}, "cs_rank(close)", "Resample"),
        (BARS, "cs_rank(close, 20)", r"20 is a constant.*cs_rank\(x, \[group\]\)"),
        (BARS, "cs_rank(close, 'sector')", "is a constant"),
        (BARS, "cs_rank(close, grouped=True)", "wrong arguments"),
        (BARS, "cs_rank(close, sectr)", "no column 'sectr'"),
        (BARS, "cs_rank(ema(close, 5, learn=True))", "cannot follow a trainable layer"),
    ],
)
def test_bad_input_is_refused(bars, expression, message):
    with pytest.raises(bp.BtprepError, match=message):
        compute_features(bars, expression)


@pytest.mark.parametrize("arguments", ["2, sector", "k=2, group=sector"])
def test_a_grouped_channels_name_is_an_expression_for_it(arguments):
    names = Features(f"cs_top(diff(close, [1, 5]), {arguments})", ["close", "sector"]).channel_names
    assert names == [f"cs_top(diff(close, {lag}), {arguments})" for lag in (1, 5)]


def test_a_batch_of_windows_is_never_taken_for_a_cross_section():
    features, windows = Features("cs_rank(close)", ["close"]), np.ones((4, 10, 1))
    with pytest.raises(bp.ConfigError, match="ForecastData"):
        features(windows)
    with pytest.raises(bp.ConfigError, match="side by side"):
        features.step(windows, features.initial_state(4))
